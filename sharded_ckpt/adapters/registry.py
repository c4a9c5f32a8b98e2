"""The libraries whose wrappers and optimizers we know. They are recognised by type, never by attribute name."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sharded_ckpt.adapters.deepspeed import engine, experts
from sharded_ckpt.adapters.deepspeed.optimizer import WithoutEngine
from sharded_ckpt.adapters.libraries import is_a, loaded_class
from sharded_ckpt.adapters.model import Model
from sharded_ckpt.adapters.optimizer_access import OptimizerAccess
from sharded_ckpt.adapters.torch import ddp, fsdp1, sharded_tensor
from sharded_ckpt.adapters.torch.zero_redundancy import ZeroRedundancyAccess
from sharded_ckpt.adapters.torchrec import tables
from sharded_ckpt.adapters.torchrec.optimizer import KEYED, KeyedAccess
from sharded_ckpt.state.tree import is_optimizer


def _child(name: str) -> Callable[[Any, Model], nn.Module]:
    return lambda wrapper, _: getattr(wrapper, name)


# Module, class, and how to get inside.
_WRAPPERS: list[tuple[str, str, Callable[[Any, Model], nn.Module]]] = [
    ("torch.nn.parallel", "DistributedDataParallel", ddp.peel),
    ("torch.nn.parallel", "DataParallel", _child("module")),
    ("torch.distributed.fsdp", "FullyShardedDataParallel", fsdp1.peel),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", engine.peel),
    ("torchrec.distributed.model_parallel", "DistributedModelParallel", _child("_dmp_wrapped_module")),
    ("torch._dynamo.eval_frame", "OptimizedModule", _child("_orig_mod")),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        _child("_checkpoint_wrapped_module"),
    ),
    ("lightning.fabric.wrappers", "_FabricModule", _child("_forward_module")),
    ("lightning_fabric.wrappers", "_FabricModule", _child("_forward_module")),
]
# What runs on the plain model's modules, for libraries that keep shards with no wrapper around them.
_EXPOSERS = (fsdp1.require_wrapper, sharded_tensor.expose, tables.expose, engine.expose_without_engine, experts.expose)
# Hosts' wrappers, which only pass calls on to `.optimizer`.
_PROXIES = [
    ("accelerate.optimizer", "AcceleratedOptimizer"),
    ("lightning.pytorch.core.optimizer", "LightningOptimizer"),
    ("pytorch_lightning.core.optimizer", "LightningOptimizer"),
    ("lightning.fabric.wrappers", "_FabricOptimizer"),
    ("lightning_fabric.wrappers", "_FabricOptimizer"),
]
_ACCESS: list[tuple[str, str, Callable[[Any], OptimizerAccess]]] = [
    ("deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer", WithoutEngine),
    ("torch.distributed.optim", "ZeroRedundancyOptimizer", ZeroRedundancyAccess),
    (KEYED, "KeyedOptimizer", KeyedAccess),
    ("torch.optim", "Optimizer", OptimizerAccess),
]


def access_to(value: Any) -> OptimizerAccess | None:
    """None if this is not an optimizer, or one whose `state_dict` is its own invention and is stored as it comes."""
    while any(is_a(value, *proxy) for proxy in _PROXIES):
        value = value.optimizer
    found = next((access(value) for module, name, access in _ACCESS if is_a(value, module, name)), None)
    is_overridden = type(found) is OptimizerAccess and type(value).state_dict is not torch.optim.Optimizer.state_dict
    return None if is_overridden and not is_optimizer(dict(value.state_dict())) else found


def unwrap(root: nn.Module) -> Model:
    model = Model(root)
    known = [(kind, peel) for module, name, peel in _WRAPPERS if (kind := loaded_class(module, name))]
    kinds = tuple(kind for kind, _ in known)
    plain_of: dict[nn.Module, nn.Module] = {}

    def visit(module: nn.Module) -> nn.Module:
        if module in plain_of:
            return plain_of[module]
        if isinstance(module, kinds):
            peel = next(peel for kind, peel in known if isinstance(module, kind))
            plain_of[module] = visit(peel(module, model))
            return plain_of[module]
        plain_of[module] = module
        for name, child in module._modules.items():
            if child is not None and (plain := visit(child)) is not child:
                model.edits.append((module._modules, name, plain))
        return module

    model.module = visit(root)
    modules = list(dict.fromkeys(plain_of.values()))
    for expose in _EXPOSERS:
        expose(root, modules, model)
    return model
