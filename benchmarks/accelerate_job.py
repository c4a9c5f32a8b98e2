"""distilgpt2 under Accelerate, with our hook or without."""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist

import accelerate_ckpt
from benchmarks import gpt2
from tests.support.accelerate_runs import accelerator_for

_WRAPPER_OF = {"ddp": "DistributedDataParallel", "fsdp2": "FSDPGPT2LMHeadModel", "zero3": "DeepSpeedEngine"}


class AccelerateJob:
    def __init__(self, layout: str, model: torch.nn.Module, ours: bool, universal: bool = False) -> None:
        self.layout, self.accelerator = layout, accelerator_for(layout)
        if layout == "fsdp2":
            self.accelerator.state.fsdp_plugin.transformer_cls_names_to_wrap = ["GPT2Block"]
            self.accelerator.state.fsdp_plugin.set_state_dict_type("SHARDED_STATE_DICT")
        elif layout == "zero3":
            os.environ["TORCHDYNAMO_DISABLE"] = "1"  # or each new engine spends seconds importing a compiler
            config = self.accelerator.state.deepspeed_plugin.deepspeed_config
            config["checkpoint"] = {"load_universal": universal}
            config["zero_optimization"]["reduce_bucket_size"] = max(each.numel() for each in model.parameters())
        if ours:
            accelerate_ckpt.enable(self.accelerator)
        self.model, self.optimizer = self.accelerator.prepare(model, gpt2.adamw(model.parameters()))
        assert type(self.model).__name__ == _WRAPPER_OF[layout]
        assert self.accelerator.num_processes == dist.get_world_size()
        assert layout != "zero3" or self.model.zero_optimization_stage() == 3

    def step(self) -> None:
        self.accelerator.backward(gpt2.loss_of(self.model))
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step_then(self, action: Callable[[], None]) -> None:
        self.step()
        action()

    def save(self, path: str) -> None:
        self.accelerator.save_state(path)

    def resume(self, path: str) -> None:
        self.accelerator.load_state(path)

    def tensors(self) -> dict[str, torch.Tensor]:
        if self.layout != "zero3":
            return gpt2.local_tensors(self.model, self.optimizer)
        from deepspeed.utils import safe_get_local_fp32_param, safe_get_local_optimizer_state

        found = {}
        for name, weight in self.model.module.named_parameters():
            found |= {name: weight.ds_tensor, f"{name}:master": safe_get_local_fp32_param(weight)}
            found |= {f"{name}:{key}": safe_get_local_optimizer_state(weight, key) for key in gpt2.MOMENTS}
        return {name: each.detach() for name, each in found.items()}
