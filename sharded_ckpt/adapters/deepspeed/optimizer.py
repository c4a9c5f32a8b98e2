"""A DeepSpeed engine's optimizer, with what else the engine counts: steps, the loss scale and its own scheduler."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from sharded_ckpt.adapters.deepspeed.zero import Master
from sharded_ckpt.adapters.libraries import is_a
from sharded_ckpt.adapters.optimizer_access import OptimizerAccess, OptimizerContents
from sharded_ckpt.adapters.scheduler import follow_groups
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.state.tree import ENGINE_STATE

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_NEEDS_ENGINE = (
    "a DeepSpeed optimizer needs its engine. Pass the engine as the model: "
    "{'model': engine, 'optimizer': engine.optimizer}."
)


def is_wrapper(optimizer: Any) -> bool:
    """Whether this is one of DeepSpeed's own optimizers, which keep master weights for the one that they wrap."""
    if not is_a(optimizer, "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer"):
        return False
    return bool(getattr(optimizer, "using_real_optimizer", True))


class WithoutEngine(OptimizerAccess):
    """One of DeepSpeed's optimizers, until an engine in the state claims it."""

    def tensors(self) -> list[list[torch.Tensor]]:
        raise CheckpointError(_NEEDS_ENGINE)

    def contents(self) -> OptimizerContents:
        raise CheckpointError(_NEEDS_ENGINE)


class EngineAccess(OptimizerAccess):
    def __init__(self, engine: Any, masters: Sequence[Master]) -> None:
        self._engine = engine
        self._wrapper = engine.optimizer if is_wrapper(engine.optimizer) else None
        self._masters = masters
        super().__init__(engine.optimizer if self._wrapper is None else self._wrapper.optimizer)

    @property
    def scheduler(self) -> Any:
        return self._engine.lr_scheduler

    def tensors(self) -> list[list[torch.Tensor]]:
        if self._wrapper is None:
            return super().tensors()
        groups: list[list[torch.Tensor]] = [[] for _ in self.optimizer.param_groups]
        for master in self._masters:
            groups[master.group].append(master.tensor)
        return groups

    def require_supported(self) -> None:
        if self._wrapper is not None and any(group.get("use_muon") for group in self.optimizer.param_groups):
            raise CheckpointError("DeepSpeed's Muon is not supported. Use torch.optim.Muon under DDP or FSDP2.")

    def contents(self) -> OptimizerContents:
        self.require_supported()
        with self._masters_listed():
            contents = super().contents()
        own: dict[str, Any] = {name: getattr(self._engine, name) for name in _COUNTERS}
        if (scaler := self._dynamic_scaler()) is not None:
            own["loss_scale"] = {name: getattr(scaler, name) for name in _LOSS_SCALE if hasattr(scaler, name)}
        if (scaler := self._autocast_scaler()) is not None:
            own["grad_scaler"] = scaler.state_dict()
        if hasattr(scheduler := self.scheduler, "state_dict"):
            own["lr_scheduler"] = {"class": type(scheduler).__name__, "state": scheduler.state_dict()}
        contents.extra[ENGINE_STATE] = own
        return contents

    def adopt_engine_state(self, stored: Mapping[str, Any], order: Sequence[int | None], notes: list[str]) -> Any:
        kept = dict(stored)
        if "loss_scale" in kept and self._dynamic_scaler() is None:
            super().adopt_engine_state({"loss_scale": kept.pop("loss_scale")}, order, notes)
        if (saved := kept.pop("lr_scheduler", None)) and (live := self.scheduler) is not None:
            if saved["class"] == type(live).__name__:
                kept["lr_scheduler"] = {"state": follow_groups(saved["state"], order)}
            else:
                notes.append(f"the engine's scheduler was a {saved['class']}, and is now a {type(live).__name__}")
        return kept

    def install(self, contents: OptimizerContents) -> None:
        with self._masters_listed():
            super().install(contents)
        if hasattr(self._wrapper, "_hp_optimizer_states_linked"):
            self._relink(self._wrapper)
        engine, own = self._engine, contents.extra.get(ENGINE_STATE, {})
        for name in own.keys() & _COUNTERS:
            setattr(engine, name, own[name])
        if "global_steps" in own:
            # Gradients are not saved, so a resumed run begins a new accumulation, whatever its length now is.
            engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()
        for name in own.get("loss_scale", {}).keys() & _LOSS_SCALE:
            setattr(self._dynamic_scaler(), name, own["loss_scale"][name])
        if own.get("grad_scaler") and (scaler := self._autocast_scaler()) is not None:
            scaler.load_state_dict(own["grad_scaler"])
        if "lr_scheduler" in own:
            engine.lr_scheduler.load_state_dict(own["lr_scheduler"]["state"])

    @contextmanager
    def _masters_listed(self) -> Iterator[None]:
        """Stage 3 leaves its groups empty between steps."""
        groups = list(self.optimizer.param_groups)
        listed = [group["params"] for group in groups]
        try:
            for group, tensors in zip(groups, self.tensors(), strict=True):
                group["params"] = tensors
            yield
        finally:
            for group, tensors in zip(groups, listed, strict=True):
                group["params"] = tensors

    def _relink(self, wrapper: Any) -> None:
        """`safe_get_full_optimizer_state` reads views of the state, which are made once."""
        wrapper._hp_optimizer_states_linked = False
        if all(self.optimizer.state.get(master.tensor) for master in self._masters):
            wrapper._lazy_init_hp_params_optimizer_state()

    def _dynamic_scaler(self) -> Any:
        """A static loss scale is configuration, not state."""
        if (scaler := getattr(self._wrapper, "loss_scaler", None)) is not None:
            return scaler if scaler.dynamic else None
        # Without ZeRO, older versions keep the scale on the optimizer itself.
        scaler = getattr(self._wrapper, "loss_scale_config", self._wrapper)
        return scaler if getattr(scaler, "dynamic_loss_scale", False) else None

    def _autocast_scaler(self) -> Any:
        own = getattr(self._wrapper, "torch_autocast_gradscaler", None)
        return own or vars(self._engine).get("torch_autocast_z0_gradscaler")
