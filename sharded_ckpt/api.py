"""The public calls. docs/engine.md describes them and their options."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sharded_ckpt.adapters.live_state import LiveState
from sharded_ckpt.adapters.load_plan import LoadPlan
from sharded_ckpt.errors import CheckpointDamagedError, CheckpointError
from sharded_ckpt.loading.load import Load, LoadReport
from sharded_ckpt.loading.overwrites import retry_if_overwritten
from sharded_ckpt.loading.verify import verify_files
from sharded_ckpt.options import Given, alone, as_switch, parse_options
from sharded_ckpt.planning.boxes import KeyPath
from sharded_ckpt.ranks.assembly import agree_on_path
from sharded_ckpt.runs.latest import latest_of_any_tool
from sharded_ckpt.runs.removal import remove_checkpoint
from sharded_ckpt.saving.pending import PendingSave
from sharded_ckpt.saving.request import Replicas, SaveRequest, StockFiles
from sharded_ckpt.saving.saver import saver
from sharded_ckpt.saving.stock_view import StockOptimizer, stock_optimizers, with_stock_optimizers
from sharded_ckpt.storage.paths import PathLike


def save(path: PathLike, state: Mapping[Any, Any], **options: Any) -> None:
    """Save `state` at `path`, durably: as a folder, or with `portable=True` as a torch.save file.

    Every rank calls this. A checkpoint that is already there stays whole until the new one is.
    """
    _submit(path, state, options, in_background=False)


def save_async(path: PathLike, state: Mapping[Any, Any], **options: Any) -> PendingSave:
    """Like `save`, but returns as soon as `state` may change. The result's `wait()` returns once it is durable."""
    return _submit(path, state, options, in_background=True)


def load(path: PathLike, state: Mapping[Any, Any], **options: Any) -> LoadReport:
    """Fill the entries that `state` names, in place; plain values are replaced in `state`. Every rank calls this."""

    def attempt() -> LoadReport:
        with saver.loading(f"load {path}", options) as (team, parsed):
            loading = Load(team, path, parsed)
            saver.follow(loading.checkpoint.source)
            with _released(loading):
                loading.into(team, state)
        return loading.finish(speak=team.rank == 0)

    return retry_if_overwritten(path, options, attempt)


def latest(folder: PathLike, **options: Any) -> str | None:
    """The newest complete checkpoint in `folder`, or None if none was ever committed. Every rank calls this."""
    found = saver.run(
        f"search {folder}", options, lambda team, parsed: latest_of_any_tool(team, agree_on_path(team, folder), parsed)
    )
    return None if found is None else found.path


def remove(path: PathLike, **options: Any) -> None:
    """Delete a checkpoint from every disk, leaving any file that is not ours. Every rank calls this."""
    saver.run(
        f"remove {path}", options, lambda team, parsed: remove_checkpoint(team, agree_on_path(team, path), parsed)
    )


def read(path: PathLike, **options: Any) -> dict[Any, Any]:
    """The whole checkpoint as plain values and CPU tensors, in one process. Per-rank values are rank 0's."""

    def attempt() -> dict[Any, Any]:
        with (
            saver.reading(f"read {path}", alone(options)) as (team, parsed),
            _released(Load(team, path, parsed)) as loading,
        ):
            saver.follow(loading.checkpoint.source)
            plan = LoadPlan()
            tree: dict[Any, Any] = plan.materialize(loading.tree(team, None, as_saved=False))
            loading.carry_out(team, plan, live=False)
        return tree

    return retry_if_overwritten(path, alone(options), attempt)


def verify(path: PathLike, **options: Any) -> None:
    """Check every checksum, in one process. Raises an error that lists all that is damaged or missing."""

    def attempt() -> None:
        with (
            saver.reading(f"verify {path}", alone(options)) as (team, parsed),
            _released(Load(team, path, parsed)) as loading,
        ):
            report = verify_files(loading.checkpoint, parsed)
            if problems := report.damage + report.unchecked:
                raise (CheckpointDamagedError if report.damage else CheckpointError)("\n".join(problems))

    retry_if_overwritten(path, alone(options), attempt)


def _submit(path: PathLike, state: Mapping[Any, Any], options: Given, *, in_background: bool) -> PendingSave:
    return saver.submit(request_for(path, state, options, in_background=in_background))


def request_for(path: PathLike, state: Mapping[Any, Any], options: Given, **details: Any) -> SaveRequest:
    """`details` are further fields of the request."""
    is_portable = as_switch(options.get("portable")) is True
    optimizers: dict[KeyPath, StockOptimizer] = {}

    def capture() -> tuple[Mapping[Any, Any], Replicas]:
        if (parsed := parse_options(options)).async_save and "async_save" in options:
            raise CheckpointError("async_save is an option of the integrations. Here, call save_async instead.")
        if parsed.saves_by_itself:
            raise CheckpointError("save_on_signal and local_dir need a loop to act in. Use sharded_ckpt.Checkpointer.")
        live = LiveState(state)
        tree = live.capture()
        optimizers.update(stock_optimizers(live) if is_portable else {})
        return tree, live.replicas

    file = StockFiles.one_file(lambda tree: with_stock_optimizers(tree, optimizers)) if is_portable else None
    return SaveRequest(path, capture, options, "sharded-ckpt", stock_files=file, state=state, **details)


@contextmanager
def _released(loading: Load) -> Iterator[Load]:
    try:
        yield loading
    finally:
        loading.checkpoint.release()
