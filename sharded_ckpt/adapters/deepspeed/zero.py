"""Where each of DeepSpeed's optimizers keeps its master weights, and which part of each parameter this rank has."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from sharded_ckpt.adapters.deepspeed.experts import replicas_of
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.state.shards import FlatRange, Peers, Shards, peers_of, require_memory


class Master(NamedTuple):
    """A tensor that the inner optimizer updates, and the module's parameters within it."""

    tensor: torch.Tensor
    group: int
    members: list[tuple[torch.Tensor, FlatRange | None]]  # no range if the master has its parameter's shape


def masters_of(optimizer: Any, replicas: Peers) -> list[Master]:
    kind = type(optimizer).__name__
    if kind not in _MASTERS:  # by exact type: the subclasses keep state elsewhere, some in other processes
        raise CheckpointError(
            f"DeepSpeed's {kind} is not supported. Use ZeRO stage 0 to 3 without ZenFlow, SuperOffload or Reflow."
        )
    return list(_MASTERS[kind](optimizer, replicas))


def is_partitioned(parameter: torch.Tensor | None) -> bool:
    return getattr(parameter, "ds_tensor", None) is not None


def partition_of(parameter: Any) -> Shards:
    """This rank's part of a ZeRO-3 parameter, in the dtype that the module computes in."""
    partition = parameter.ds_tensor
    if partition.final_location == "nvme":
        raise CheckpointError("ZeRO's NVMe offload keeps state outside memory. Set the offload device to 'cpu'.")
    if partition.dtype != parameter.dtype and not partition.is_floating_point():
        raise CheckpointError(
            "ZeRO has quantised this model's frozen weights. Turn off zero_quantized_nontrainable_weights."
        )
    require_memory(partition)
    return _partition_range(parameter, 0).cut(partition)


def _partition_range(parameter: Any, offset: int) -> FlatRange:
    group, length = parameter.ds_process_group, parameter.ds_tensor.ds_numel
    start = min(dist.get_rank(group) * length, parameter.ds_numel)
    return FlatRange(tuple(parameter.ds_shape), start, min(start + length, parameter.ds_numel), offset, peers_of(group))


def _slice(
    master: torch.Tensor, group: int, parameters: list[Any], offsets: Iterable[int], index: int, peers: Peers
) -> Master:
    """A master that is the `index`th equal slice of a buffer, in which the parameters lie at `offsets`."""
    low, high = index * master.numel(), (index + 1) * master.numel()
    members: list[tuple[torch.Tensor, FlatRange | None]] = []
    for parameter, offset in zip(parameters, offsets, strict=False):
        start, stop = (min(max(edge - offset, 0), parameter.numel()) for edge in (low, high))
        members.append((parameter, FlatRange(tuple(parameter.shape), start, stop, offset + start - low, peers)))
    return Master(master, group, members)


def _end_to_end(parameters: list[Any]) -> Iterable[int]:
    return accumulate((parameter.numel() for parameter in parameters), initial=0)


def _stages_1_and_2(optimizer: Any, _: Peers) -> Iterator[Master]:
    # These lists are in buffer order whether or not round_robin_gradients is on. `_hp_mapping` is not.
    for group, master in enumerate(optimizer.single_partition_of_fp32_groups):
        ranks, parameters = optimizer.real_dp_process_group[group], optimizer.round_robin_bit16_groups[group]
        # Older versions put no padding between parameters, and so record no offsets.
        recorded = getattr(optimizer, "round_robin_bit16_offsets", None)
        offsets = _end_to_end(parameters) if recorded is None else recorded[group]
        yield _slice(master, group, parameters, offsets, dist.get_rank(ranks), peers_of(ranks))


def _stage_1_with_fp32_gradients(optimizer: Any, _: Peers) -> Iterator[Master]:
    for group, master in enumerate(optimizer.fp32_groups_flat_partition):
        ranks, parameters = optimizer.real_dp_process_group[group], optimizer.bf16_groups[group]
        yield _slice(master, group, parameters, _end_to_end(parameters), dist.get_rank(ranks), peers_of(ranks))


def _stage_3(optimizer: Any, _: Peers) -> Iterator[Master]:
    if getattr(optimizer, "backup_optimizer", None) is not None:
        raise CheckpointError("ZeRO's partial offload is not supported. Set offload_optimizer's ratio to 1.")
    for number, master in enumerate(optimizer.fp32_partitioned_groups_flat):
        parameters = optimizer.fp16_groups[number]
        offsets = accumulate((parameter.ds_tensor.ds_numel for parameter in parameters), initial=0)
        members: list[tuple[torch.Tensor, FlatRange | None]] = [
            (parameter, _partition_range(parameter, offset))
            for parameter, offset in zip(parameters, offsets, strict=False)
        ]
        yield Master(master, optimizer.sub_group_to_group_id[number], members)


def _stage_0_fused(optimizer: Any, replicas: Peers) -> Iterator[Master]:
    for group, (master, parameters) in enumerate(zip(optimizer.fp32_groups_flat, optimizer.fp16_groups, strict=True)):
        yield _slice(
            master,
            group,
            parameters,
            _end_to_end(parameters),
            0,
            replicas_of(parameters[0], replicas) if parameters else replicas,
        )


def _stage_0_unfused(optimizer: Any, _: Peers) -> Iterator[Master]:
    for group, (masters, parameters) in enumerate(zip(optimizer.fp32_groups, optimizer.fp16_groups, strict=True)):
        for master, parameter in zip(masters, parameters, strict=True):
            yield Master(master, group, [(parameter, None)])


_MASTERS: dict[str, Callable[[Any, Peers], Iterator[Master]]] = {
    "FP16_Optimizer": _stage_0_fused,
    "FP16_UnfusedOptimizer": _stage_0_unfused,
    "BF16_Optimizer": _stage_1_with_fp32_gradients,
    "DeepSpeedZeroOptimizer": _stages_1_and_2,
    "DeepSpeedZeroOptimizer_Stage3": _stage_3,
}
