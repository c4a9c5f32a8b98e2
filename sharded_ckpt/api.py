"""The public calls. docs/engine.md describes them and their options."""

from collections.abc import Mapping
from typing import Any

from sharded_ckpt import folders
from sharded_ckpt.adapters.filling import Filling
from sharded_ckpt.adapters.flatten import Flattened
from sharded_ckpt.adapters.state import LiveState
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.loading.load import Load, LoadReport
from sharded_ckpt.loading.verify import damage_in
from sharded_ckpt.memory import collector_paused
from sharded_ckpt.ranks.assembly import agree_on_path, together
from sharded_ckpt.saving import background
from sharded_ckpt.saving.background import PendingSave
from sharded_ckpt.saving.save import Save
from sharded_ckpt.storage.paths import PathLike


def save(path: PathLike, state: Mapping[Any, Any], **options: Any) -> None:
    """Save `state` as the folder `path`, durably. Every rank calls this.

    A checkpoint that is already there stays whole until the new one is.
    """
    _prepared(path, state, options).write()


def save_async(path: PathLike, state: Mapping[Any, Any], **options: Any) -> PendingSave:
    """Like `save`, but returns as soon as `state` may change. The result's `wait()` returns once it is durable."""
    with collector_paused():
        return background.start(_prepared(path, state, options))


def load(path: PathLike, state: Mapping[Any, Any], **options: Any) -> LoadReport:
    """Fill the entries that `state` names, in place; plain values are replaced in `state`. Every rank calls this."""
    with together(f"load {path}", options) as (team, parsed):
        loading = Load(team, path, parsed)
        loading.into(team, state)
    return loading.report(speak=team.rank == 0)


def latest(folder: PathLike, **options: Any) -> str | None:
    """The newest complete checkpoint in `folder`, or None if none was begun. Every rank calls this."""
    with together(f"search {folder}", options) as (team, parsed):
        return folders.latest(team, agree_on_path(team, folder), parsed)


def remove(path: PathLike, **options: Any) -> None:
    """Delete a checkpoint from every disk, leaving any file that is not ours. Every rank calls this."""
    with together(f"remove {path}", options) as (team, parsed):
        folders.remove(team, agree_on_path(team, path), parsed)


def read(path: PathLike, **options: Any) -> dict[Any, Any]:
    """The whole checkpoint as plain values and CPU tensors, in one process. Per-rank values are rank 0's."""
    with together(f"read {path}", options, alone=True) as (team, parsed):
        loading, filling = Load(team, path, parsed), Filling({})
        tree: dict[Any, Any] = filling.materialize(loading.tree(team, None, as_saved=False))
        loading.carry_out(team, filling, strict=False, live=False)
    return tree


def verify(path: PathLike, **options: Any) -> None:
    """Check every checksum, in one process. Raises an error that lists all that is damaged or missing."""
    with together(f"verify {path}", options, alone=True) as (team, parsed):
        if damage := damage_in(Load(team, path, parsed).checkpoint, parsed):
            raise CheckpointError("\n".join(damage))


def _prepared(path: PathLike, state: Mapping[Any, Any], options: Mapping[str, Any]) -> Save:
    def flatten() -> Flattened:
        if saving.options.async_save:
            raise CheckpointError("async_save is an option of the integrations. Here, call save_async instead.")
        live = LiveState(state)
        return Flattened(live.capture(), live.replicas)

    saving = Save(path, options)
    saving.prepare(flatten)
    return saving
