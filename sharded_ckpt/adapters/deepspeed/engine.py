"""A DeepSpeed engine as a plain model whose weights are the fp32 masters."""

import functools
import inspect
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from sharded_ckpt.adapters.deepspeed.experts import replicas_of
from sharded_ckpt.adapters.deepspeed.optimizer import EngineAccess, is_wrapper
from sharded_ckpt.adapters.deepspeed.zero import Master, is_partitioned, masters_of, partition_of
from sharded_ckpt.adapters.libraries import is_a
from sharded_ckpt.adapters.model import Model, ParameterPart
from sharded_ckpt.adapters.tensors import identity, is_dense, is_sharded
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.state.shards import Peers, StandIn, peers_of, whole_shards

_ENGINE = "deepspeed.runtime.engine"


def peel(engine: Any, model: Model) -> nn.Module:
    _refuse_unsupported(engine)
    inner: nn.Module = engine.module
    optimizer, replicas = engine.optimizer, peers_of(engine.seq_data_parallel_group)
    masters = masters_of(optimizer, replicas) if is_wrapper(optimizer) else []
    stand_ins = {key: each for master in masters for key, each in _expose(master, replicas, model).items()}
    for module in inner.modules():
        _substitute(module, stand_ins, model)
        model.in_engine.add(module)
    parameters = list(inner.parameters())
    for parameter in parameters:
        if id(parameter) not in stand_ins and is_dense(parameter) and not is_sharded(parameter):
            model.replicas[identity(parameter)] = replicas_of(parameter, replicas)
    if engine.zero_optimization_partition_weights():
        # The coordinator also has gathers in flight to wait for.
        model.before_load.append(getattr(optimizer, "parameter_offload", optimizer).partition_all_parameters)
        model.before_load.append(functools.partial(_drop_gathered_copies, parameters))
    if engine.basic_optimizer is not None:
        access = EngineAccess(engine, masters)
        for each in (optimizer, engine.basic_optimizer, access.optimizer):
            model.optimizers[id(each)] = access
    return inner


def expose_without_engine(root: nn.Module, modules: Iterable[nn.Module], model: Model) -> None:
    """An engine's module by itself, or one built under `zero.Init`, offers the weights that it computes with."""
    stand_ins: dict[int, StandIn] = {}
    parameters = {}
    outside = [each for each in modules if "deepspeed" in sys.modules and each not in model.in_engine]
    for module in outside:
        _substitute(module, stand_ins, model)
        parameters.update({id(each): each for each in module._parameters.values()})
    model.before_load.append(functools.partial(_drop_gathered_copies, list(parameters.values())))
    owners = {
        id(owner): owner
        for parameter in parameters.values()
        for link in ("_z3_optimizer", "_zero_optimizer")
        if (owner := getattr(parameter, link, None)) is not None
    }
    # Or the next step would put the old masters back over what was loaded.
    model.after_load += [owner.refresh_fp32_params for owner in owners.values()]
    if not owners and (
        any(hasattr(each, "_hp_mapping") for each in parameters.values()) or any(map(_has_masters, outside))
    ):
        model.cannot_load = (
            "belongs to a DeepSpeed engine, whose master weights would undo the load at the next step. "
            "Pass the engine as the model."
        )


def _has_masters(module: nn.Module) -> bool:
    """At stage 0 only the forward hook that an engine gives its module leads back to it."""
    hooks = (each for each in module._forward_pre_hooks.values() if getattr(each, "__module__", "") == _ENGINE)
    engines = (inspect.getclosurevars(each).nonlocals.get("self") for each in hooks if inspect.isfunction(each))
    return any(is_wrapper(getattr(each, "optimizer", None)) for each in engines)


def _expose(master: Master, replicas: Peers, model: Model) -> dict[int, StandIn]:
    stand_ins, parts = {}, []
    for parameter, held in master.members:
        shards = (
            whole_shards(master.tensor, replicas_of(parameter, replicas)) if held is None else held.cut(master.tensor)
        )
        computed_with = partition_of(parameter) if is_partitioned(parameter) else whole_shards(parameter)
        stand_ins[id(parameter)] = StandIn.for_parameter(parameter, shards, [computed_with])
        parts.append(ParameterPart(stand_ins[id(parameter)], held))
        if held is None:
            model.replicas[identity(master.tensor)] = shards.peers
    model.parts[id(master.tensor)] = parts
    return stand_ins


def _substitute(module: nn.Module, stand_ins: dict[int, StandIn], model: Model) -> None:
    for name, parameter in module._parameters.items():
        if parameter is not None and id(parameter) not in stand_ins and is_partitioned(parameter):
            stand_ins[id(parameter)] = StandIn.for_parameter(parameter, partition_of(parameter))  # frozen
        if id(parameter) in stand_ins:
            model.substitute(module, name, stand_ins[id(parameter)])


@torch.no_grad()
def _drop_gathered_copies(parameters: list[Any]) -> None:
    """The next forward pass gathers again, from the partitions that the load fills."""
    for parameter in filter(is_partitioned, parameters):
        if parameter.ds_status.name == "AVAILABLE":
            parameter.partition()
        parameter.ds_secondary_tensor = None


def _refuse_unsupported(engine: Any) -> None:
    if any(is_a(each, "deepspeed.module_inject.auto_ep_layer", "AutoEPMoELayer") for each in engine.module.modules()):
        raise CheckpointError("DeepSpeed's AutoEP is not supported. Use its MoE layer, or engine.save_checkpoint.")
    slices = engine.grid.get_slice_parallel_world_size() if engine.pipeline_parallelism else engine.mp_world_size
    if engine.autotp_size() > 1 or slices > 1:
        raise CheckpointError(
            "DeepSpeed's tensor parallelism (AutoTP, or an mpu) does not say how its weights are split. "
            "Use torch's parallelize_module, or engine.save_checkpoint."
        )
    offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
    if any(each is not None and each.device == "nvme" for each in offloads):
        raise CheckpointError("ZeRO's NVMe offload keeps state outside memory. Set the offload device to 'cpu'.")
    if getattr(engine.optimizer, "offloaded_states", None):
        raise CheckpointError("DeepSpeed's state has been moved by offload_states. Call engine.reload_states() first.")
