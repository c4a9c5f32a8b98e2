"""FullyShardedDataParallel, read and written in each unit's flat shard. Its own state_dict hooks all-gather."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from sharded_ckpt.adapters.model import Model, ParameterPart
from sharded_ckpt.adapters.tensors import identity
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.state.shards import FlatRange, Peers, StandIn, peers_of, require_memory


def peel(fsdp: Any, model: Model) -> nn.Module:
    if fsdp.training_state.name == "SUMMON_FULL_PARAMS":
        raise CheckpointError("FSDP's shards are out of date inside summon_full_params. Make this call outside it.")
    if fsdp._handle is not None:
        _expose(fsdp, fsdp._handle, model)
    inner: nn.Module = fsdp._fsdp_wrapped_module
    return inner


def require_wrapper(root: nn.Module, modules: Iterable[nn.Module], model: Model) -> None:
    """A module from inside a wrapper has lost its parameters to a flat one, or kept only pieces of them."""
    marked = [each for each in modules if "_fsdp_use_orig_params" in vars(each) and not model.has_changed(each)]
    has_lost = root in marked and not root._fsdp_use_orig_params
    if has_lost or any(hasattr(each, "_fsdp_flattened") for module in marked for each in module._parameters.values()):
        raise CheckpointError(
            f"this {type(root).__name__} is inside a FullyShardedDataParallel, which holds its parameters. "
            "Pass the wrapper."
        )


def _expose(fsdp: Any, handle: Any, model: Model) -> None:
    flat = handle.flat_param
    if any(extension is not None for extension in flat._param_extensions):
        raise CheckpointError(
            "FullyShardedDataParallel over tensor parallelism is not supported. Use fully_shard (FSDP2) over it."
        )
    # `_local_shard` appears at the first forward pass, and from then on `data` may be a gathered copy.
    shard = getattr(flat, "_local_shard", flat.data)
    require_memory(shard)
    peers = _peers(fsdp)
    is_replica = not handle.uses_sharded_strategy or len(peers) > fsdp.process_group.size()
    parts = []
    for number, (name, owner, _) in enumerate(flat._param_infos):
        held = _range(flat, number, peers)._replace(is_replica=is_replica)
        original = flat._params[number] if handle._use_orig_params else flat
        if original is not flat and _has_own_data(original, held, handle):
            stand_in = StandIn.for_parameter(
                original, held._replace(offset=0).cut(original.view(-1)), [held.cut(shard)]
            )
        else:
            stand_in = StandIn.for_parameter(original, held.cut(shard))
        model.substitute(owner, name, stand_in)
        parts.append(ParameterPart(stand_in, held))
        if original is flat:
            continue
        if handle.uses_sharded_strategy:
            model.parts[id(original)] = [ParameterPart(stand_in, held._replace(offset=0))]
        else:  # NO_SHARD leaves the original parameters their shapes
            model.parts[id(original)] = [ParameterPart(stand_in)]
            model.replicas[identity(original)] = peers
    model.parts[id(flat)] = parts
    for name, owner, _, first_name, first_owner, _ in flat._shared_param_infos:
        model.substitute(owner, name, model.parameters_of(first_owner)[first_name])
    model.parameters_of(fsdp.module).pop("_flat_param", None)
    model.before_load.append(functools.partial(_drop_gathered_copy, handle))


def _has_own_data(parameter: Any, held: FlatRange, handle: Any) -> bool:
    """After `parameter.data = ...`, FSDP copies the new values into its flat shard only at the next forward pass."""
    flat = handle.flat_param
    buffers = (getattr(flat, name, flat) for name in ("data", "_local_shard", "_full_param_padded", "_mp_shard"))
    is_view = any(parameter.untyped_storage()._cdata == each.untyped_storage()._cdata for each in buffers)
    return not is_view and parameter.numel() == len(held.span) > 0 and not handle._skipped_use_sharded_views


def _range(flat: Any, number: int, peers: Peers) -> FlatRange:
    shape, strides, info = tuple(flat._shapes[number]), flat._strides[number], flat._shard_param_infos[number]
    if not info.in_shard:
        return FlatRange(shape, 0, 0, 0, peers)
    # A channels_last weight is flattened as it lies in memory.
    order = None if flat._contiguities[number] else tuple(sorted(range(len(shape)), key=lambda dim: -strides[dim]))
    return FlatRange(
        shape, info.intra_param_start_idx, info.intra_param_end_idx + 1, info.offset_in_shard, peers, order
    )


def _peers(fsdp: Any) -> Peers:
    """A hybrid strategy's replicas count too, if they are all the other ranks. If not, hashes prove them equal."""
    replicas = getattr(fsdp, "_inter_node_pg", None)
    if replicas is not None and replicas.size() * fsdp.process_group.size() == dist.get_world_size():
        return peers_of(None)
    return peers_of(fsdp.process_group)


@torch.no_grad()
def _drop_gathered_copy(handle: Any) -> None:
    """One survives a forward pass that had no backward, and the next pass would use it in place of the shards."""
    if hasattr(handle.flat_param, "_local_shard"):
        handle.reshard(free_unsharded_flat_param=handle.uses_sharded_strategy)
        handle.post_reshard()
        handle._prefetched = False
