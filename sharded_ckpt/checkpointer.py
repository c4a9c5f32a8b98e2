"""A bare loop's checkpoints: when to save, how many to keep, and which to resume. docs/preemption.md describes it."""

import functools
import re
from collections.abc import MutableMapping
from typing import Any, Self

import torch

from sharded_ckpt import api
from sharded_ckpt.adapters.live_state import LiveState
from sharded_ckpt.adapters.loaders.kinds import is_loader, keeps_its_own_place
from sharded_ckpt.adapters.loaders.tracking import track
from sharded_ckpt.adapters.random_streams import GlobalStreams
from sharded_ckpt.errors import CheckpointDamagedError, CheckpointError
from sharded_ckpt.formats.native.folder import Status
from sharded_ckpt.integration import switches
from sharded_ckpt.integration.checkpoints import HostCheckpoints
from sharded_ckpt.integration.recovery import DURABLE, LOCAL, Recovery, has_signal
from sharded_ckpt.loading.load import LoadReport
from sharded_ckpt.options import Options, parse_interval
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.reporting import warn
from sharded_ckpt.runs.catalogue import Listed
from sharded_ckpt.runs.host_files import HostFiles
from sharded_ckpt.runs.latest import latest_of_any_tool
from sharded_ckpt.runs.tier import RUN_ID, Drain
from sharded_ckpt.saving.saver import saver
from sharded_ckpt.storage.paths import PathLike, as_text

_NAME = r"step-([0-9]+)(?:\.pt)?"
_STREAMS = "random_streams"
_NO_FILES = HostFiles(mark="(?!)", state="(?!)", sharded_folders="(?!)")
_OF_THE_LOOP = ("async_save", "save_on_signal", "local_dir", "local_every")
State = MutableMapping[Any, Any]


class Checkpointer:
    """Saves a run as `folder/step-N`. Every rank makes each call. Options not given come from `SHARDED_CKPT`."""

    def __init__(
        self, folder: PathLike, every: int | str | None = None, keep: int | None = None, **options: Any
    ) -> None:
        try:
            interval = parse_interval(every)
        except (TypeError, ValueError, OverflowError):
            raise CheckpointError(f"every must be a number of steps or a time such as '15m', not {every!r}.") from None
        if keep is not None and (type(keep) is not int or keep < 1):
            raise CheckpointError(f"keep must be a whole number, 1 or more, or None to keep all, not {keep!r}.")
        self._folder, self._keep = as_text(folder), keep
        host = self._host = HostCheckpoints((switches.from_environment() or {}) | options, "sharded-ckpt", _NO_FILES)
        parsed = self._options = host.options
        host.check_setup(self._folder, all_write=not parsed.portable, streams_to_rank_0=False)
        self._recovery = Recovery(host, self._folder, interval)
        self._drain = Drain(host.given) if parsed.local_dir and not parsed.portable else None
        self._last: tuple[int, State] | None = None
        self._versions: list[int] = []  # of the last step's state
        self._durable_step: int | None = None
        self._undrained: tuple[int, str] | None = None  # the newest local checkpoint

    def __enter__(self) -> Self:
        self._recovery.start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.close()
            return
        self._recovery.close()
        try:
            self._wait()
        except CheckpointError as error:
            warn(str(error))  # the exception that stopped the loop is the one to raise

    def resume(self, state: State) -> LoadReport | None:
        """Load the newest whole checkpoint of any tier. None if the run starts afresh."""
        if (found := self._newest(state)) is None:
            for each in LiveState(state).objects.values():
                if is_loader(each) and not keeps_its_own_place(each):
                    track(each)  # so that its place is known whenever the first save comes
            return None
        assert found.opened is not None
        streams = {_STREAMS: GlobalStreams()} if _STREAMS in found.opened.source.entries() else {}
        loaded = {**state, **streams, **state}
        report = api.load(found.path, loaded, **self._given_to_the_engine(self._host.with_options(replicas=1)))
        state.update({key: loaded[key] for key in state})
        if self._recovery.is_local(found) and found.number is not None:
            # It may have lost a replica, and only the ranks that wrote a checkpoint can drain it.
            self._last, self._versions = (found.number, state), _versions_in(state)
            self._save_locally(found.number)
        return report

    def _newest(self, state: State) -> Listed | None:
        def is_of_this_loop(listed: Listed) -> bool:
            """Other things may have been saved in the folder, such as the best weights."""
            stored = () if listed.opened is None else listed.opened.source.entries()
            return re.fullmatch(_NAME, listed.name) is not None or all(key in stored for key in state)

        durable = saver.run(f"search {self._folder}", self._host.given, self._newest_durable)
        if not any(each.is_whole and not is_of_this_loop(each) for each in durable):
            return self._recovery.newest(durable)
        others = self._host.catalogue(self._folder, f"(?!{re.escape(RUN_ID)}).*")
        return self._recovery.newest(others, is_of_this_loop) or durable[0]

    def step(self, step: int, state: State) -> bool:
        """Call after each optimizer step, with the number of steps done. Returns whether it saved."""
        if type(state.get("step")) is int:
            state["step"] = step
        self._last, reasons = (step, state), self._recovery.due(step)
        self._versions = _versions_in(state)
        if has_signal(reasons) or DURABLE in reasons:
            self._save_durably(at_once=has_signal(reasons))
        elif LOCAL in reasons:
            self._save_locally(step)
        self._recovery.served(reasons)
        return bool(reasons)

    def close(self) -> None:
        """Wait for what is being saved, and make the newest local checkpoint durable."""
        try:
            self._recovery.finish(self._save_the_last_step)
            self._wait()
            if self._drain is not None and self._undrained is not None:
                self._start_drain(*self._undrained)
                self._wait()
        finally:
            self._recovery.close()
        saver.release_memory()

    def _newest_durable(self, team: Team, options: Options) -> list[Listed]:
        try:
            return list(filter(None, [latest_of_any_tool(team, team.from_rank(0, self._folder), options)]))
        except CheckpointDamagedError as error:
            if not options.local_dir:
                raise
            return [Listed("", self._folder, Status.DAMAGED, flaw=str(error))]  # a local one may still be whole

    def _save_the_last_step(self) -> None:
        is_changed = self._last is not None and _versions_in(self._last[1]) != self._versions
        if self._host.decide("finish training", is_changed, any):
            warn("A signal came after the last step, which is not saved, because its weights have changed since.")
        else:
            self._save_durably(at_once=True)

    def _save_durably(self, *, at_once: bool) -> None:
        if self._last is not None and (step := self._last[0]) != self._durable_step:
            self._durable_step = step
            if self._drain is not None:
                self._drain.wait()
                self._recovery.save_locally(step, self._save, functools.partial(self._start_drain, step))
            else:
                name = f"step-{step}{'.pt' * bool(self._options.portable)}"
                host = self._host.with_options(replicas=self._options.durable_replicas)
                self._save(host.with_options(async_save=False) if at_once else host, f"{self._folder}/{name}")
                if self._keep is not None:
                    self._host.rotate(self._folder, _NAME, self._keep, [name])
        if at_once:
            self._wait()

    def _save_locally(self, step: int) -> None:
        self._recovery.save_locally(step, self._save, lambda path: setattr(self, "_undrained", (step, path)))

    def _save(self, host: HostCheckpoints, path: str) -> None:
        assert self._last is not None
        step, state = self._last
        details = {"step": step, "in_background": host.options.async_save, "counts_non_finite": True}
        whole = {**state, _STREAMS: GlobalStreams(), **state}
        saver.submit(api.request_for(path, whole, self._given_to_the_engine(host), **details))

    def _start_drain(self, step: int, local: str) -> None:
        def rotate(team: Team, options: Options) -> None:
            if self._keep is not None:
                self._host.rotate_now(team, options, self._folder, _NAME, self._keep, [f"step-{step}"])

        assert self._drain is not None
        self._undrained = None
        self._drain.start(local, f"{self._folder}/step-{step}", rotate)

    def _wait(self) -> None:
        saver.settle() if self._drain is None else self._drain.wait()

    @staticmethod
    def _given_to_the_engine(host: HostCheckpoints) -> dict[str, Any]:
        return {name: each for name, each in host.given.items() if name not in _OF_THE_LOOP}


def _versions_in(state: State) -> list[int]:
    """Cheap enough for every step. They rise when other weights are loaded, as the best are for a last evaluation."""
    modules = (each for each in state.values() if isinstance(each, torch.nn.Module))
    firsts = (next((each for each in module.parameters() if each.requires_grad), None) for module in modules)
    tensors = (each for each in (*state.values(), *firsts) if isinstance(each, torch.Tensor))
    return [each._version for each in tensors if not each.is_inference()]
