"""Builds an optimizer's state from what was stored, following names and not positions."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sharded_ckpt.adapters import owned_state
from sharded_ckpt.adapters.load_plan import LoadPlan, for_training, is_saved_tensor
from sharded_ckpt.adapters.optimizer import named_groups, named_tables
from sharded_ckpt.adapters.optimizer_access import OptimizerAccess, OptimizerContents, State
from sharded_ckpt.adapters.parameters import NamedParameter, ParameterNames
from sharded_ckpt.adapters.quantised.loading import fill_local
from sharded_ckpt.adapters.quantised.optimizers import (
    is_bitsandbytes,
    new_state,
    quantises,
    split_off_moments,
    unnested,
    with_blocks_as_pieces,
)
from sharded_ckpt.adapters.quantised.pieces import local_from, portion_in_buffer, portion_of
from sharded_ckpt.adapters.tensors import is_dense, is_sharded
from sharded_ckpt.adapters.torch import dtensor
from sharded_ckpt.adapters.torchrec import table_state
from sharded_ckpt.errors import some
from sharded_ckpt.memory import prefer_huge_pages
from sharded_ckpt.planning.boxes import KeyPath, dotted
from sharded_ckpt.state.shards import Flat, Shards, zero_around
from sharded_ckpt.state.stored import StoredTensor
from sharded_ckpt.state.tree import ENGINE_STATE, is_optimizer, is_stored_quantised, map_leaves

# How this process runs the optimizer, which is no part of its state.
_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
# Hyperparameters that tell one algorithm from another, whoever implemented it.
_SIGNATURE = frozenset({"betas", "dampening", "alpha", "rho", "lr_decay", "etas", "beta2_decay", "ns_steps", "lambd"})
_HANDLED = ("state", "param_groups", table_state.TABLE_RATES)


class OptimizerRestore:
    """`weights` are the checkpoint's modules, under live names. They show which names were tied, and their dtypes."""

    def __init__(self, path: KeyPath, weights: Sequence[Mapping[str, Any]], plan: LoadPlan) -> None:
        self._path = path
        self._plan = plan
        self._weights = {
            name: saved for each in reversed(weights) for name, saved in each.items() if is_saved_tensor(saved)
        }
        self._ties: dict[int, list[str]] = {}
        for name, saved in self._weights.items():
            self._ties.setdefault(id(saved), []).append(name)
        self._state: Mapping[Any, Any] = {}
        self._optimizer: Any = None
        self._counters: set[Any] = {"step"}

    @for_training
    def add(self, access: OptimizerAccess, names: ParameterNames, stored: Any) -> list[int | None]:
        """Returns the stored group that each live group continues."""
        plan, path = self._plan, self._path
        if not is_optimizer(stored):
            plan.problem(path, "is an optimizer here, but not in the checkpoint. Check the key.")
            return []
        self._state = plan.rename_keys(path, stored["state"])
        saved_groups = stored["param_groups"]
        group_of = {plan.renamed(name): n for n, group in enumerate(saved_groups) for name in group["params"]}
        if not names.has_modules and not all(str(name).startswith("#") for name in group_of):
            parts = [part for group in named_groups(access, names) for _, each in group for part in each]
            if any(part.names[0].startswith("#") for part in parts):
                plan.problem(path, "is stored by parameter name. Add its model to the state, to supply the names.")
                return []
        self._optimizer = access.optimizer
        self._find_counters()

        live = access.contents()
        existing = iter(live.states)
        order: list[int | None] = []
        owner_only: set[int] = set()
        states, settings, found, missing = [], [], set(), []
        for group, live_settings in zip(named_groups(access, names), live.groups, strict=True):
            sources = []
            for tensor, parts in group:
                keys = [self._stored_name(part, group_of) for part in parts]
                found.update(keys)
                sources += [group_of[key] for key in keys if key in group_of]
                if tensor.requires_grad:
                    missing += [part.names[0] for part, key in zip(parts, keys, strict=True) if key is None]
                is_whole = parts[0].flat is None and not is_sharded(tensor) and not access.shared_among
                if is_whole and owned_state.is_owner_only(self._state.get(keys[0]) or {}):
                    owner_only.add(id(tensor))
                current = next(existing)
                kept_here = access.keeps_state_for(tensor)
                states.append(self._build(tensor, parts, keys, current, live_settings) if kept_here else {})
            if not group and len(saved_groups) == len(live.groups) and not saved_groups[len(order)]["params"]:
                sources = [len(order)]  # an empty group has only its position to go by
            order.append(sources[0] if sources else None)
            settings.append(self._settings(live_settings, [saved_groups[n] for n in dict.fromkeys(sources)]))
        rates = plan.rename_keys(path, stored.get(table_state.TABLE_RATES, {}))
        for table, part in named_tables(access, names):
            if (key := self._stored_name(part, group_of)) is None:
                missing += part.names[:1]
                continue
            found.add(key)
            rows, saved = part.parameter.shape[0], self._state.get(key) or {}
            table_state.restore((*path, "state", part.names[0]), table, rows, saved, plan)
            if (rate := saved_groups[group_of[key]].get("lr") if key in group_of else rates.get(key)) is not None:
                plan.after.append(functools.partial(table_state.set_rate, table, plan.materialize(rate)))
        plan.compare_names((*path, "state"), missing, [name for name in self._state if name not in found])
        extra = {key: value for key, value in stored.items() if key not in _HANDLED}
        extra = live.extra | plan.materialize(extra)
        engine_state = extra[ENGINE_STATE] if ENGINE_STATE in stored else {}
        extra[ENGINE_STATE] = access.adopt_engine_state(engine_state, order, plan.findings.notes)
        contents = OptimizerContents(settings, states, extra)
        plan.after.append(for_training(lambda: access.install(contents)))
        plan.after.append(functools.partial(owned_state.remember, access, owner_only))
        return order

    def _stored_name(self, part: NamedParameter, group_of: Mapping[Any, int]) -> str | None:
        tied = (other for name in part.names if name in self._weights for other in self._ties[id(self._weights[name])])
        return next(
            (name for each in (part.names, tied) for name in each if name in group_of or name in self._state), None
        )

    def _find_counters(self) -> None:
        """Keys that hold one number for a whole parameter. A scalar parameter alone would not show which they are."""
        for state in self._state.values():
            tensors = {key: value for key, value in state.items() if is_saved_tensor(value)}
            if any(value.shape for value in tensors.values()):
                self._counters.update(key for key, value in tensors.items() if not value.shape)

    def _settings(self, live: dict[str, Any], sources: list[Mapping[str, Any]]) -> dict[str, Any]:
        if not sources:
            return live
        saved, *others = [
            {key: value for key, value in source.items() if key not in ("params", "param_names", *_IMPLEMENTATION)}
            for source in sources
        ]
        if (_SIGNATURE & saved.keys()) != (_SIGNATURE & live.keys()):
            self._plan.problem(
                self._path,
                f"is another kind of optimizer than the stored one, whose settings are {some(saved, 12)}. "
                "Use the same kind, or leave the optimizer out of the load.",
            )
        if any(other != saved for other in others):
            self._plan.problem(
                self._path,
                "has a group whose parameters were saved in groups with different settings. Group them as they were.",
            )
        for key, value in saved.items():
            if isinstance(value, StoredTensor):
                saved[key] = self._plan.fresh(value, getattr(live.get(key), "device", "cpu"))
            elif key == "lr" and torch.is_tensor(live.get(key)) and quantises(self._optimizer):
                saved[key] = torch.full_like(live[key], value)  # torchao's steps take no other
        # DeepSpeed finds a group of experts' ranks by its name, which has the present expert-parallel size in it.
        return {**live, **self._plan.materialize(saved), **({"name": live["name"]} if live.get("moe") else {})}

    def _build(
        self, tensor: torch.Tensor, parts: list[NamedParameter], keys: list[str | None], current: State, group: State
    ) -> State:
        saved, quantising = [self._state.get(key) or {} for key in keys], quantises(self._optimizer)
        if is_bitsandbytes(self._optimizer) and parts[0].flat is not None:
            saved, current = list(map(with_blocks_as_pieces, saved)), unnested(current)
        is_in_pieces = any(is_stored_quantised(value) for each in saved for value in each.values())
        if not (is_in_pieces or quantising) or not any(saved) or not tensor.numel():
            return self._build_ordinary(tensor, parts, keys, saved, current, group)
        if is_bitsandbytes(self._optimizer) and parts[0].flat is None and not is_in_pieces:
            return self._build_ordinary(tensor, parts, keys, saved, current, group)
        return self._build_quantised(tensor, parts, keys, saved, current, group)

    def _build_quantised(
        self,
        tensor: torch.Tensor,
        parts: list[NamedParameter],
        keys: list[str | None],
        saved: list[State],
        current: State,
        group: State,
    ) -> State:
        """Where the stored moments, the live ones or both are quantised."""
        path, is_flat = (*self._path, "state", parts[0].names[0]), parts[0].flat is not None
        stored = {key for each in saved for key, value in each.items() if is_stored_quantised(value)}
        if quantises(self._optimizer):
            made = new_state(self._optimizer, group, tensor, {key for each in saved for key in each})
            moments = split_off_moments(made)[0]
        elif is_flat or is_sharded(tensor) or type(self._optimizer).__module__.startswith(("torch.optim", "deepspeed")):
            made = {key: torch.zeros_like(tensor, requires_grad=False) for key in stored}
            moments = {key: local_from(each) for key, each in made.items()}
        else:  # an optimizer that we do not know gets its own classes back
            made, moments = {key: self._plan.materialize(saved[0][key]) for key in stored}, {}
        rest = [{key: value for key, value in each.items() if key not in made} for each in saved]
        state = self._build_ordinary(tensor, parts, keys, rest, current, group)
        for key, local in moments.items():
            members = []
            for part, each in zip(parts, saved, strict=True):
                portion = portion_of(tensor) if part.flat is None else portion_in_buffer(part.flat)
                wanted = Shards(tuple(part.parameter.shape), tensor.dtype, (), (), ())
                if key in each and self._plan.fits((*path[:-1], part.names[0], key), wanted, each[key]) and portion:
                    members.append((portion, each[key]))
            fill_local(self._plan, (*path, key), local, members)
        state.update(made)
        return state

    def _build_ordinary(
        self,
        tensor: torch.Tensor,
        parts: list[NamedParameter],
        keys: list[str | None],
        saved: list[State],
        current: State,
        group: State,
    ) -> State:
        path = (*self._path, "state", parts[0].names[0])
        state: State = {}
        if self._is_another_ranks(keys[0], saved[0]):
            return state
        if table_state.is_from_a_kernel(saved[0]) and tensor.numel():
            state, saved[0] = table_state.for_torch(path, parts[0].parameter, saved[0], current, group, self._plan)
        if parts[0].flat is not None:
            # An empty shard has nothing to load, but keeps what an optimizer such as Adagrad made for it up front.
            return self._build_flat(tensor, parts, saved, current) if tensor.numel() else current
        if "variance" in saved[0] and tensor.ndim > 1 and tensor.shape == saved[0]["variance"].shape:
            self._refuse_unfactored(path)
        for key, value in saved[0].items():
            if is_saved_tensor(value) and key not in self._counters:
                dtype = self._dtype(value, tensor, keys[0], current.get(key))
                state[key] = _allocate(tensor, tuple(value.shape), dtype, current.get(key))
                self._plan.fill((*path, key), state[key], value, trained=True)
            else:
                state[key] = self._copy(value)
        return state

    def _is_another_ranks(self, name: str | None, saved: State) -> bool:
        """An expert that has had no gradient has no state, though the same name has some on other ranks."""
        per_rank = getattr(self._weights.get(name or ""), "per_rank", False)
        return per_rank and any(getattr(value, "elsewhere", False) for value in saved.values())

    def _build_flat(self, flat: torch.Tensor, parts: list[NamedParameter], saved: list[State], current: State) -> State:
        state: State = {}
        counters: dict[Any, list[Any]] = {}
        filled: dict[Any, list[Flat]] = {}
        for part, each in zip(parts, saved, strict=True):
            assert part.flat is not None
            for key, value in each.items():
                path = (*self._path, "state", part.names[0], key)
                if key in self._counters or not (is_saved_tensor(value) or type(value) in (list, tuple, dict)):
                    counters.setdefault(key, []).append(self._copy(value))
                elif is_saved_tensor(value) and tuple(value.shape) == part.flat.shape:
                    if key not in state:
                        dtype = self._dtype(value, flat, part.names[0], current.get(key))
                        state[key] = _allocate(flat, tuple(flat.shape), dtype, current.get(key))
                    filled.setdefault(key, []).append(part.flat)
                    self._plan.fill_shards(path, part.flat.cut(state[key]), value, trained=True)
                else:
                    self._plan.problem(
                        path,
                        "is not shaped like its parameter (it is factored or quantised), and a flat shard cannot "
                        "hold it. Resume under a layout that keeps parameters' shapes, such as DDP or FSDP2.",
                    )
        # Padding, and parameters with no state.
        self._plan.before += [functools.partial(zero_around, state[key], each) for key, each in filled.items()]
        stateless = [part.names[0] for part, each in zip(parts, saved, strict=True) if not each]
        if stateless and any(saved):
            self._plan.findings.notes.append(
                f"{some(stateless)} had no optimizer state, but share a flat buffer with parameters that do, and start "
                "from zeros at their step count"
            )
        self._plan.after.append(lambda: state.update(self._agree(counters)))
        return state

    def _agree(self, counters: dict[Any, list[Any]]) -> State:
        """A flat buffer has one counter for all of its parameters."""
        agreed = {}
        for key, values in counters.items():
            same = all(value == values[0] for value in values)
            agreed[key] = values[0] if same else max(values)
            if not same:
                self._plan.findings.inexact.append(
                    f"parameters in one flat buffer of {dotted(self._path)} had different values of {key!r}, and can "
                    f"only all continue from the largest, {float(agreed[key]):g}"
                )
        return agreed

    def _refuse_unfactored(self, path: KeyPath) -> None:
        self._plan.problem(
            path,
            "was saved by Adafactor from a flat shard, where it keeps no row and column factors. "
            "Resume under a flat layout, such as FSDP1 or ZeRO.",
        )

    def _copy(self, value: Any) -> Any:
        """Never shared with another parameter, since optimizers update their state in place."""
        return map_leaves(value, lambda leaf: self._plan.fresh(leaf) if is_saved_tensor(leaf) else leaf)

    def _dtype(self, saved: Any, tensor: torch.Tensor, name: str | None, current: Any) -> torch.dtype:
        """State keeps its dtype, unless it only followed a parameter whose dtype has changed."""
        dtype: torch.dtype = saved.dtype
        if is_dense(current):
            return current.dtype
        weight = self._weights.get(name or "")
        if dtype.is_floating_point and tensor.is_floating_point() and (weight is None or weight.dtype == dtype):
            return tensor.dtype
        return dtype


def _allocate(parameter: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, current: Any) -> torch.Tensor:
    """State that exists is loaded in place, so that a load in mid-run needs no second copy."""
    if is_dense(current) and current.shape == shape and (not is_sharded(current) or shape == parameter.shape):
        return current
    if dtensor.is_dtensor(parameter):
        fresh = dtensor.allocate_state(parameter, shape, dtype)
    elif shape == parameter.shape:
        fresh = torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    else:
        fresh = torch.empty(shape, dtype=dtype, device=parameter.device)
    prefer_huge_pages(dtensor.local_tensor(fresh) if dtensor.is_dtensor(fresh) else fresh)
    return fresh
