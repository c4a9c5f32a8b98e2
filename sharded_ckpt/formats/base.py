"""What every format offers: to a load, a tree whose tensors are not read yet; to the writer, files to fill."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.planning.boxes import Box, Shape
from sharded_ckpt.state.stored import StoredTensor
from sharded_ckpt.storage.base import ByteRange, ByteSink, Folder


class Extent(NamedTuple):
    offset: int  # of a box's first element, in bytes from the start of the file
    strides: Shape  # in elements


class DataFile(Protocol):
    """An open file of boxes. Several threads may use it at once."""

    has_blocks: bool  # whether a read takes in whole blocks around it, for their checksums

    def locate(self, address: Hashable, box: Box, dtype: torch.dtype) -> Extent: ...

    def window(self, start: int, stop: int) -> ByteRange:
        """One thread's way to read within these bytes, verified if the format has checksums."""

    def damaged_blocks(self, chunk_bytes: int, advance: Callable[[int], None]) -> Iterator[str]:
        """Read all that has a checksum, and describe each part that fails it."""

    def close(self) -> None: ...


class FileFacts(NamedTuple):
    size: int | None = None
    origin: str = ""  # who wrote it, for the message when it is lost
    fingerprint: int | None = None  # tells it from another save's file of the same name and size
    is_needed: bool = True  # False if it only repeats, for stock tools, what the other files hold


ReadWhole = Callable[[Sequence[StoredTensor]], list[torch.Tensor]]


@dataclass
class TreeRequest:
    """Whose part of the checkpoint is wanted, and how to get the values that lie in data files."""

    entries: Collection[Any] | None  # top-level keys; None for all
    rank: int
    world_size: int | None  # None for `read`, which is given rank 0's values
    weights_only: bool
    read_whole: ReadWhole  # every rank calls it, or none does
    borrowed: list[str] = field(default_factory=list)  # filled with the plain values taken from another rank


class Source(ABC):
    """A checkpoint in any format. It pickles, so a rank that can see it can describe it to the rest."""

    kind: str  # such as "a DeepSpeed folder"
    files: Mapping[str, FileFacts]
    # These are None where the checkpoint does not record them.
    world_size: int | None = None
    step: int | None = None
    producer: str | None = None

    @abstractmethod
    def entries(self) -> list[Any]:
        """The top-level keys."""

    @abstractmethod
    def tree(self, view: TreeRequest) -> dict[Any, Any]: ...

    @abstractmethod
    def inventory(self) -> tuple[list[StoredTensor], list[CheckpointError]]:
        """Every rank's tensors, and why any entry cannot be read. No object is built."""

    @abstractmethod
    def open(self, folder: Folder, name: str) -> DataFile: ...


class FileStream:
    """A file being written, in the form that `zipfile` and `torch.save` take."""

    def __init__(self, writer: ByteSink, advance: Callable[[int], None]) -> None:
        self._advance = advance
        self.position = 0
        self._writer = writer
        self._failure: BaseException | None = None

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data).cast("B")
        try:
            if self._failure is None:
                self._writer.write(view)
        except BaseException as error:
            self._failure = error
            raise
        self.position += len(view)
        self._advance(len(view))
        return len(view)

    def tell(self) -> int:
        return self.position

    def flush(self) -> None:
        pass

    def torch_save(self, value: Any) -> None:
        try:
            torch.save(value, self)  # type: ignore[arg-type]
        except RuntimeError as error:
            raise self._failure or error from None  # torch hides a full disk behind its own error


class OutputFile(NamedTuple):
    """One file as a format lays it out. `fill` writes it front to back, and may return a checksum."""

    name: str
    fill: Callable[[FileStream], object]
    size: int = 0  # roughly, if it is known


def small_file(name: str, data: bytes) -> OutputFile:
    return OutputFile(name, lambda stream: stream.write(data))
