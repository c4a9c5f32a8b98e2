"""Puts a Trainer's loaders where the saved run's were."""

import math
from typing import Any

from lightning_ckpt.fit_progress import FitProgress
from lightning_ckpt.train_loaders import TrainLoaders
from sharded_ckpt import CheckpointMismatchError
from sharded_ckpt.integration.checkpoints import HostCheckpoints, warn
from sharded_ckpt.integration.data import (
    Generators,
    Position,
    cannot_resume,
    has_own_state,
    length_of,
    require_elastic,
    resume_format_1,
)


class LoaderResume:
    def __init__(self, fit_loop: Any, loaders: TrainLoaders, host: HostCheckpoints, *, is_branch: bool) -> None:
        self._fit_loop, self._loaders, self._host, self._is_branch = fit_loop, loaders, host, is_branch
        self._is_wanted = host.options.resume_data
        self._gone_to: FitProgress | None = None
        self._is_own = False  # the position, and not rank 0's
        stateful = [number for number, each in enumerate(loaders.trackers) if has_own_state(each.loader)]
        states, fit_loop._combined_loader_states_to_load = fit_loop._combined_loader_states_to_load, []
        if states and len(states) != len(stateful) and fit_loop.restarting and self._is_wanted:
            fit_loop._combined_loader._load_state_dicts(states)  # which raises
        self._own_states = dict(zip(stateful, states, strict=True)) if len(states) == len(stateful) else {}

    def load_own_states(self, stock_restarts: bool, in_epoch: bool) -> None:
        """A loader that keeps its own place gets its state when stock would give it."""
        for number, state in self._own_states.items():
            if self._loaders.has_own_place[number] and stock_restarts and (self._is_wanted or not in_epoch):
                self._loaders.trackers[number].loader.load_state_dict(state)

    def position_from_format_1(self, shuffles: dict[int, Any], in_epoch: bool) -> None:
        for number, tracker in enumerate(self._loaders.trackers):
            if not self._loaders.has_own_place[number] and (self._is_wanted or not in_epoch):
                shuffle = shuffles.get(number, (None, None))[not in_epoch]
                resume_format_1(tracker, self._own_states.get(number), shuffle, in_epoch=in_epoch)

    def position(self, saved: FitProgress) -> int | None:
        """How many of the epoch's batches now count as done. None if a run that had been stopped has other data."""
        positions, trackers = saved.loader_positions(), self._loaders.trackers
        if saved.in_epoch and not self._is_wanted:
            return 0
        if saved.in_epoch and (fault := self._host.decide("resume the data", self._fault_in(positions), max)):
            is_resized = any(map(self._is_resized, trackers, positions))
            if is_resized or not saved.was_stopped:
                raise CheckpointMismatchError(fault)
            if self._fit_loop.trainer.is_global_zero:
                warn("The saved run was stopped in mid-epoch and the data has changed, so the next epoch begins.")
            return None
        for tracker, position, is_own in zip(trackers, positions, self._loaders.has_own_place, strict=False):
            if not is_own and (saved.in_epoch or not self._is_branch):
                tracker.resume(position)
        self._gone_to = saved
        self._is_own = all(each.rank == self._fit_loop.trainer.global_rank for each in positions)
        return self._batches_done(saved, positions)

    def start(self, fetcher: Any) -> None:
        saved = self._gone_to
        # Where it knows no length, Lightning had fetched the next batch before it trained on the last.
        with Generators().replayed({} if saved is None or not self._is_own else saved.prefetch_streams):
            iter(fetcher)
        # An epoch of such loaders ends once each has run out.
        has_run_out = getattr(self._fit_loop._combined_loader._iterator, "_consumed", [])
        if saved is not None and len(saved.cycled) == len(has_run_out):
            has_run_out[:] = map(any, zip(saved.cycled, has_run_out, strict=True))

    def _fault_in(self, positions: list[Position]) -> str:
        trackers = self._loaders.trackers
        try:
            if len(positions) != len(trackers):
                raise cannot_resume(f"there were {len(positions)} loaders, and there are now {len(trackers)}")
            for tracker, position, is_own in zip(trackers, positions, self._loaders.has_own_place, strict=True):
                if not is_own:
                    tracker.check(position)
                elif self._is_resized(tracker, position):
                    require_elastic(tracker.loader)
        except CheckpointMismatchError as error:
            return str(error)
        return ""

    @staticmethod
    def _is_resized(tracker: Any, position: Position) -> bool:
        return bool(position.division.parts != tracker.view().division.parts)

    def _batches_done(self, saved: FitProgress, positions: list[Position]) -> int:
        trainer, trackers = self._fit_loop.trainer, self._loaders.trackers
        per_epoch = trainer.num_training_batches
        same_steps: int = saved.batches * trainer.accumulate_grad_batches // saved.accumulation
        if not saved.in_epoch:
            return same_steps if per_epoch == math.inf else int(per_epoch)
        pairs = list(zip(trackers, positions, strict=True))
        if all((each.view().division, length_of(each.loader)) == (at.division, at.length) for each, at in pairs):
            return saved.batches
        # The longest loader ends the epoch, or the shortest.
        is_shortest = self._fit_loop._combined_loader._mode == "min_size"
        sizes: list[Any] = [(length_of(each.loader), each.batches_left(position)) for each, position in pairs]
        if any(None in each for each in sizes) or trainer.strategy._takes_batches_itself:
            return same_steps
        if any(self._loaders.has_own_place):
            return saved.batches * saved.global_batch // saved.accumulation // self._loaders.samples_per_step
        length, left = map(min, zip(*sizes, strict=True)) if is_shortest else max(sizes)
        if type(trainer.limit_train_batches) is int and per_epoch < length:
            return int(max(min(same_steps, per_epoch - 1), per_epoch - left))
        return int(min(length - left, per_epoch))
