"""An optimizer's state, keyed by parameter name. Its keys are discovered, and it never takes a step."""

from collections.abc import Hashable

import torch

from sharded_ckpt.adapters import owned_state
from sharded_ckpt.adapters.optimizer_access import FusedTable, OptimizerAccess, State
from sharded_ckpt.adapters.parameters import NamedParameter, ParameterNames
from sharded_ckpt.adapters.quantised.optimizers import quantises, split_off_moments, unnested
from sharded_ckpt.adapters.quantised.pieces import portion_in_buffer, portion_of, stored_node
from sharded_ckpt.adapters.tensors import identity, is_dense, is_sharded, shards_of
from sharded_ckpt.adapters.torchrec import table_state
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.state.shards import Peers, StandIn
from sharded_ckpt.state.subclasses import is_quantised
from sharded_ckpt.state.tree import RankUnion, UnclaimedState


def named_groups(
    access: OptimizerAccess, names: ParameterNames
) -> list[list[tuple[torch.Tensor, list[NamedParameter]]]]:
    """For each group, the tensors that it updates, each with the parameters within it."""
    groups = access.tensors()
    named = iter(names.of([tensor for group in groups for tensor in group]))
    return [[(tensor, next(named)) for tensor in group] for group in groups]


def named_tables(access: OptimizerAccess, names: ParameterNames) -> list[tuple[FusedTable, NamedParameter]]:
    tables = access.fused_tables()
    if not tables:
        return []
    # Positions differ between ranks, so a table whose model is not in the state goes by the optimizer's own key.
    keys = {id(tensor): key for key, tensor in access.optimizer.params.items()}
    return [
        (table, part._replace(names=[keys[id(table.tensor)]]) if part.names[0].startswith("#") else part)
        for table, (part,) in zip(tables, names.of([table.tensor for table in tables]), strict=True)
    ]


def updated_names(access: OptimizerAccess, names: ParameterNames) -> set[str]:
    parts = [part for group in named_groups(access, names) for _, each in group for part in each]
    return {name for part in (*parts, *(part for _, part in named_tables(access, names))) for name in part.names}


def capture(access: OptimizerAccess, names: ParameterNames, replicas: dict[Hashable, Peers]) -> RankUnion:
    contents = access.contents()
    groups = named_groups(access, names)
    state = RankUnion()
    for (tensor, parts), live in zip((pair for group in groups for pair in group), contents.states, strict=True):
        # Adagrad makes state for an empty shard too, and its step count then stays at zero.
        for part in parts if live and (parts[0].flat is None or tensor.numel()) else ():
            if quantises(access.optimizer) and (part.flat is not None or is_sharded(tensor)):
                state[part.names[0]] = _in_pieces(tensor, part, live)
            else:
                state[part.names[0]] = (
                    _whole(access, tensor, part, live) if part.flat is None else _cut(tensor, part, unnested(live))
                )
        # State that is computed from equal gradients should be equal too.
        if replicas and not is_sharded(tensor) and (peers := replicas.get(identity(tensor))):
            replicas.update({identity(each): peers for each in live.values() if is_dense(each) and each.ndim})
    param_groups = [
        {**settings, "params": [part.names[0] for _, parts in group for part in parts]}
        for settings, group in zip(contents.groups, groups, strict=True)
    ]
    captured = RankUnion(state=state, param_groups=param_groups, **contents.extra)
    for table, part in named_tables(access, names):
        state[part.names[0]] = table_state.capture(table)
        if "lr" in table.group:
            captured.setdefault(table_state.TABLE_RATES, RankUnion())[part.names[0]] = table.group["lr"]
    return captured


def _in_pieces(tensor: torch.Tensor, part: NamedParameter, live: State) -> RankUnion:
    moments, rest = split_off_moments(live)
    state = RankUnion(rest) if part.flat is None else _cut(tensor, part, rest)
    portion = portion_of(tensor) if part.flat is None else portion_in_buffer(part.flat)
    for key, local in moments.items():
        if part.flat is not None and local.length != tensor.numel():
            raise CheckpointError(
                f"the optimizer's {key!r} for {part.names[0]} is not shaped like its flat shard. Use DDP."
            )
        state[key] = stored_node(tuple(part.parameter.shape), torch.float32, local, portion)
    return state


def _whole(access: OptimizerAccess, parameter: torch.Tensor, part: NamedParameter, live: State) -> RankUnion:
    state = UnclaimedState(live) if owned_state.is_unclaimed(access, parameter, live) else RankUnion(live)
    if not access.shared_among and not is_sharded(parameter):
        return state
    for key, value in live.items():
        if not is_dense(value) or is_sharded(value) or not value.ndim:
            continue
        if access.shared_among and is_quantised(value):
            continue  # its pieces are stored by name, which serves as well
        if access.shared_among:
            state[key] = StandIn(shards_of(value)._replace(peers=access.shared_among))
        elif value.numel() != 1:
            raise CheckpointError(
                f"the optimizer's {key!r} for {part.names[0]} is a plain tensor, though the parameter is a DTensor, "
                "so its place in the whole is unknown (it may be quantised). Use an optimizer that supports DTensor."
            )
    return state


def _cut(flat: torch.Tensor, part: NamedParameter, live: State) -> RankUnion:
    """One parameter's share of a flat buffer's state."""
    assert part.flat is not None
    share = RankUnion()
    for key, value in live.items():
        if not isinstance(value, torch.Tensor | list | tuple | dict):
            share[key] = value
        elif isinstance(value, torch.Tensor) and value.ndim == 0:
            share[key] = value.clone()  # or it would be stored as tied, and come back as one counter for all
        elif isinstance(value, torch.Tensor) and value.shape == flat.shape and value.is_floating_point():
            share[key] = StandIn(part.flat.cut(value))
        else:
            raise CheckpointError(
                f"the optimizer's {key!r} for {part.names[0]} is not one float for each element of a flat shard "
                "(it is factored or quantised), so it cannot be resharded. Use an element-wise optimizer such as "
                "AdamW, or a layout that keeps parameters' shapes, such as DDP or FSDP2."
            )
    return share
