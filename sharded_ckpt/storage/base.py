"""What the engine needs from a place that holds files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, closing
from typing import Literal, Protocol

from sharded_ckpt.reporting import warn

_COPY_BYTES = 4 * 2**20


class ByteRange(Protocol):
    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill the whole buffer from this offset in the file, or raise."""


class OpenFile(ByteRange, Protocol):
    """An open file. Several threads may read from it at once."""

    def window(self, start: int, stop: int) -> ByteRange:
        """Prepare for many small reads within these bytes, which an object store fetches in one request."""

    def close(self) -> None: ...


class ByteSink(Protocol):
    def write(self, data: memoryview) -> None:
        """Append all of the data, or raise. The caller may reuse the buffer afterwards."""


class Folder(ABC):
    """A folder that may not exist yet. Reading from it changes nothing."""

    path: str
    parallel_reads: int  # how many reads in flight suit this storage
    is_remote: bool  # then it has no links, and a reader's window takes memory
    publishes_late = False  # whether `publish` may still take effect just after its claim has been deleted
    is_object_store = False  # then a file appears only once it is whole, and a rename is a copy

    @property
    def name(self) -> str:
        return self.path.rstrip("/").rpartition("/")[2]

    def __truediv__(self, name: str) -> str:
        return f"{self.path.rstrip('/')}/{name}"

    @abstractmethod
    def read(self, name: str, limit: int) -> bytes | None:
        """Up to `limit` bytes from the start of a file, even one that is being replaced; None if there is none."""

    @abstractmethod
    def modified(self) -> int:
        """When the file or folder at this path last changed, in nanoseconds since 1970; 0 if that is unknown."""

    @abstractmethod
    def files_below(self) -> dict[str, int]:
        """The relative paths of the files here and in subfolders, with their `modified`. Links are not followed."""

    def hold(self, names: Iterable[str]) -> bool:
        """Where possible, keep these files readable until `release`, even if they are deleted. False if one is gone."""
        return True

    def release(self) -> None:  # noqa: B027
        """Let go of the files that are held."""

    @abstractmethod
    def rename(self, name: str, new_name: str) -> None:
        """Replace whatever file has the new name. Raises FileNotFoundError if `name` is gone."""

    @abstractmethod
    def kind(self) -> Literal["missing", "file", "folder"]: ...

    @abstractmethod
    def child(self, name: str) -> "Folder": ...

    @abstractmethod
    def parent(self) -> "Folder": ...

    @abstractmethod
    def identity(self) -> str:
        """A hint that is equal for ranks that see the very same folder. Nothing's safety depends on it."""

    @abstractmethod
    def files(self) -> list[str]:
        """The names of the files here; none if the folder is missing."""

    @abstractmethod
    def folders(self) -> list[str]:
        """The names of the folders here, with links to folders after real ones."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """None if there is no such file."""

    def sizes(self) -> Mapping[str, int]:
        """Those of the files here, where one request for all is cheaper than `size`. Any may be left out."""
        return {}

    @abstractmethod
    def open(self, name: str) -> OpenFile: ...

    @abstractmethod
    def make(self) -> None:
        """Create the folder and its parents. Its own name is durable only after `sync_name`."""

    def sync_name(self) -> None:  # noqa: B027
        """Call it even for a folder that was there: whoever made it may have been killed before this step."""

    @abstractmethod
    def touch(self, name: str) -> None:
        """Create an empty file that other ranks can see at once."""

    @abstractmethod
    def create(self, name: str, memory_budget: int, size: int = 0) -> AbstractContextManager[ByteSink]:
        """Write a new file, which is durable, its name included, once the block ends. `size` is a hint."""

    def link(self, target: str, name: str) -> bool:
        """Give the file at the path `target` another name here, durably. False if it would not pass for a new file."""
        return False

    def watch(self, name: str) -> None:  # noqa: B027
        """Where `publish` cannot be a rename, have it refuse if `name` changes from now on."""

    def reserve(self, claim: str, data: bytes) -> None:  # noqa: B027
        """Do now whatever part of `publish` can run out of space."""

    def abort_uploads(self, abandoned: Callable[[str], bool]) -> None:  # noqa: B027
        """Free the space of half-written files that `files` does not list."""

    @abstractmethod
    def publish(self, claim: str, name: str, data: bytes) -> None:
        """Turn the existing file `claim` into `name` holding `data`, durably and in one step.

        Raises FileNotFoundError, and leaves `name` as it was, if the claim has been deleted.
        """

    @abstractmethod
    def delete(self, name: str) -> None:
        """Delete a file, if it is there."""

    def discard(self, name: str) -> None:
        """Delete a file that is no longer needed. A role may be allowed to write and not to delete."""
        try:
            self.delete(name)
        except OSError as error:
            warn(f"{self / name} is no longer needed, but could not be deleted: {error}", once="not deleted")

    def copy(self, name: str, new_name: str) -> None:
        """Durably, to a name that is not taken."""
        size, buffer = self.size(name) or 0, memoryview(bytearray(_COPY_BYTES))
        with closing(self.open(name)) as source, self.create(new_name, 0, size) as target:
            for start in range(0, size, len(buffer)):
                source.read_into(chunk := buffer[: size - start], start)
                target.write(chunk)

    @abstractmethod
    def sync(self) -> None:
        """Make earlier deletions durable."""

    @abstractmethod
    def remove_if_empty(self) -> None: ...

    def unlink(self) -> bool:
        """If this path is a link, remove the link alone and answer True."""
        return False
