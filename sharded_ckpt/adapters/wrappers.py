"""Finds the plain model under any nesting of wrappers. They are known by type, never by attribute name."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from sharded_ckpt.adapters import deepspeed_engine, fsdp1, sharded_tensor, torchrec_model
from sharded_ckpt.adapters.libraries import loaded_class
from sharded_ckpt.adapters.model import Model
from sharded_ckpt.adapters.shards import peers_of
from sharded_ckpt.adapters.tensors import identity, is_dense, is_sharded

# DDP makes frozen parameters equal only at the start. Small ones, such as codebooks, are often updated by hand, and
# are compared; comparing a whole frozen base model would slow every save.
_MAX_COMPARED_BYTES = 16 * 2**20


def _peel_ddp(ddp: Any, model: Model) -> nn.Module:
    # Under post-local SGD the ranks' weights differ between averagings.
    drifts = any("post_localSGD" in getattr(hook, "__name__", "") for hook, _ in getattr(ddp, "_comm_hooks", ()))
    named = list(ddp.module.named_parameters(remove_duplicate=False))
    # DDP's reducer knows a parameter of the root module as ".name".
    ignored = {
        id(each) for name, each in named if name in ddp.parameters_to_ignore or f".{name}" in ddp.parameters_to_ignore
    }
    for _, parameter in () if drifts else named:
        synchronised = id(parameter) not in ignored and is_dense(parameter) and not is_sharded(parameter)
        if synchronised and (parameter.requires_grad or parameter.nbytes > _MAX_COMPARED_BYTES):
            model.replicas[identity(parameter)] = peers_of(ddp.process_group)
    inner: nn.Module = ddp.module
    return inner


def _child(name: str) -> Callable[[Any, Model], nn.Module]:
    return lambda wrapper, _: getattr(wrapper, name)


# Module, class, and how to get inside.
_WRAPPERS: list[tuple[str, str, Callable[[Any, Model], nn.Module]]] = [
    ("torch.nn.parallel", "DistributedDataParallel", _peel_ddp),
    ("torch.nn.parallel", "DataParallel", _child("module")),
    ("torch.distributed.fsdp", "FullyShardedDataParallel", fsdp1.peel),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", deepspeed_engine.peel),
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
    fsdp1.require_wrapper(root, modules, model)
    sharded_tensor.expose(modules, model.edits)
    if "torchrec" in sys.modules:
        for module in modules:
            torchrec_model.expose_tables(module, model)
    if "deepspeed" in sys.modules:
        deepspeed_engine.expose_without_engine((each for each in modules if each not in model.in_engine), model)
    return model
