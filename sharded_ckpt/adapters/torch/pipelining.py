"""The stages of torch.distributed.pipelining. Each holds some of the model's layers, under the model's own names."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from sharded_ckpt.adapters.libraries import is_a
from sharded_ckpt.errors import CheckpointError


def model_in(value: Any) -> nn.Module | None:
    """Of a stage, or of a list of this rank's stages. None for anything else."""
    stages = value if type(value) in (list, tuple) else [value]
    if not stages or not all(is_a(each, "torch.distributed.pipelining.stage", "_PipelineStageBase") for each in stages):
        return None
    return _merged([each.submod for each in stages])


def _merged(modules: Sequence[nn.Module]) -> nn.Module:
    """One tree with the layers of all. Only the containers that they have in common are new."""
    if len(modules := list(dict.fromkeys(modules))) == 1:
        return modules[0]
    merged = nn.Module()
    for name in dict.fromkeys(name for each in modules for name in each._modules):
        if children := [child for each in modules if (child := each._modules.get(name)) is not None]:
            merged._modules[name] = _merged(children)
    for module in modules:
        merged._non_persistent_buffers_set |= module._non_persistent_buffers_set
        merged._buffers |= {name: each for name, each in module._buffers.items() if each is not None}
        for name, parameter in module._parameters.items():
            if parameter is not None and merged._parameters.setdefault(name, parameter) is not parameter:
                raise CheckpointError(
                    f"two of this rank's stages each have a {name!r} in a {type(module).__name__} of the same name. "
                    "Keep the whole model's layer names in each stage, as a ModuleDict does."
                )
    return merged
