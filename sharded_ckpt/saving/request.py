"""What a caller asks of a save."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sharded_ckpt.options import Given
from sharded_ckpt.state.shards import Peers
from sharded_ckpt.storage.paths import PathLike

Replicas = Mapping[Hashable, Peers]  # the tensors that a wrapper keeps equal on these ranks, by `identity`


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
    is_logged: bool = True
