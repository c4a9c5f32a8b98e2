"""The test model under Accelerate, and what lets its GPU-only modes run on CPU."""

import os

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState, GradientState

from tests.support.layouts import deepspeed_config, deepspeed_on_cpu, tensor_parallel
from tests.support.training import Net, adamw, batch, mean_over_ranks, rank_and_size, schedule

WRAPPER_OF = {
    "ddp": "DistributedDataParallel",
    "fsdp2": "FSDPNet",
    "fsdp1": "FullyShardedDataParallel",
    "tp": "Net",
    "zero2": "DeepSpeedEngine",
    "zero3": "DeepSpeedEngine",
}


def allow_fsdp_on_cpu():
    """Accelerate silently falls back to DDP without a GPU."""
    stock = AcceleratorState.__init__

    def init(state, *args, fsdp_plugin=None, **kwargs):
        stock(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin

    AcceleratorState.__init__ = init
    os.environ.update(ACCELERATE_USE_CPU="true", ACCELERATE_TORCH_DEVICE="cpu")


def forget_accelerators():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def accelerator_for(layout, **kwargs):
    forget_accelerators()
    if layout.startswith("zero"):
        deepspeed_on_cpu()
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        PartialState(backend="gloo")
        return Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=deepspeed_config(int(layout[-1]))), **kwargs)
    if layout.startswith("fsdp"):
        allow_fsdp_on_cpu()
        kwargs["fsdp_plugin"] = FullyShardedDataParallelPlugin(
            fsdp_version=int(layout[-1]),
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=["Block"],
            cpu_ram_efficient_loading=False,
            **({"sync_module_states": False, "use_orig_params": True} if layout == "fsdp1" else {}),
        )
    if layout == "tp":
        from accelerate.parallelism_config import ParallelismConfig

        Accelerator.multi_device = True
        kwargs["parallelism_config"] = ParallelismConfig(tp_size=dist.get_world_size())
    return Accelerator(cpu=True, **kwargs)


class Run:
    def __init__(self, layout, seed=0, **kwargs):
        self.accelerator = accelerator_for(layout, step_scheduler_with_optimizer=False, **kwargs)
        model = Net(seed)
        self.data = (0, 1) if layout == "tp" else rank_and_size()
        if layout == "tp":
            model = tensor_parallel(model, self.accelerator.torch_device_mesh["tp"])
            model.tp_size = self.accelerator.num_processes
        optimizer = adamw(model.parameters())
        self.model, self.optimizer, self.scheduler = self.accelerator.prepare(model, optimizer, schedule(optimizer))
        size = rank_and_size()[1]
        assert self.accelerator.num_processes == size
        assert type(self.model).__name__ == WRAPPER_OF[layout] or (layout, size) == ("ddp", 1)
        assert any(hasattr(each, "placements") for each in self.model.parameters()) == (layout in ("fsdp2", "tp"))

    def train(self, steps):
        losses = []
        for step in steps:
            self.accelerator.backward(loss := self.model(batch(step, *self.data)))
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
            losses.append(mean_over_ranks(loss))
        return losses


class Remembers:
    """A registered object."""

    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def next_draws():
    import random

    import numpy as np

    return random.random(), np.random.rand(), torch.rand(1).item()
