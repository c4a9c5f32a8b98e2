"""What a caller asks of a save."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sharded_ckpt.options import Given
from sharded_ckpt.state.shards import Peers
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import PathLike

Replicas = Mapping[Hashable, Peers]  # the tensors that a wrapper keeps equal on these ranks, by `identity`


@dataclass(frozen=True)
class StockFiles:
    """The files that stock tools open, as part of a save."""

    # Runs on rank 0. It is given the whole state, with stored tensors for the sharded ones, and returns what each file
    # holds, by name. The file that tells stock that the checkpoint is there comes last.
    contents: Callable[[dict[Any, Any]], Mapping[str, Any]]
    is_portable: bool = True  # they are the host's whole checkpoint; if not, the ranks write the rest as usual
    is_one_file: bool = False  # at the save's path
    on_every_disk: bool = False

    @staticmethod
    def one_file(content: Callable[[dict[Any, Any]], Any]) -> "StockFiles":
        return StockFiles(lambda tree: {"": content(tree)}, is_one_file=True)


@dataclass(frozen=True, eq=False)
class SaveRequest:
    path: PathLike
    capture: Callable[[], tuple[Mapping[Any, Any], Replicas]]  # gives the state tree; it runs on the caller's thread
    given: Given
    producer: str
    step: int | None = None  # by default it is looked up in the state
    in_background: bool = False
    replaces_file: bool = False  # a file or link at the path gives way once the new checkpoint is whole
    companions: Sequence[str] = ()  # files that the host writes into the folder as part of this save
    trusted: str = ""  # starts the keys of the entries that the host unpickles with no allowlist
    on_behalf_of: tuple[str, int, list[str]] | None = None  # if rank 0 saves alone: stamp, world size and `by_name`
    patience: float | None = None  # how long rank 0 waits for the others to arrive, if not the timeout
    state: Mapping[Any, Any] | None = None  # the live objects, if `capture` does no more than capture them
    is_supplement: bool = False
    counts_non_finite: bool = False  # for a rotation to spare the last sound checkpoint
    stock_files: StockFiles | None = None
    # The files of the host's own checkpoint in a folder that a save of one file is to replace.
    host_files_in: Callable[[Folder], Sequence[str]] = field(default=lambda folder: ())

    @property
    def is_portable(self) -> bool:
        return self.stock_files is not None and self.stock_files.is_portable
