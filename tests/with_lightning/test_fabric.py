"""Fabric's `save`, `load` and `load_raw`."""

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric, strategies
from torch.distributed.fsdp import FullyShardedDataParallel

import sharded_ckpt
from lightning_ckpt import ShardedCheckpointIO
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.layouts import deepspeed_config, deepspeed_on_cpu
from tests.support.training import (
    Block,
    Net,
    adamw,
    batch,
    gathered,
    mean_over_ranks,
    schedule,
    shard,
    uninterrupted_losses,
)


class CpuFSDPStrategy(strategies.FSDPStrategy):
    def setup_module(self, module):
        return FullyShardedDataParallel(module, device_id=self.root_device, **self._fsdp_kwargs)


class CpuDeepSpeedStrategy(strategies.DeepSpeedStrategy):
    def setup_environment(self):
        self.parallel_devices = [torch.device("cpu", index) for index in range(dist.get_world_size())]
        strategies.DDPStrategy.setup_environment(self)


def start(layout, seed):
    size = dist.get_world_size()
    if layout == "zero3":
        deepspeed_on_cpu()
    strategy = {
        "ddp": strategies.DDPStrategy,
        "fsdp2": lambda: strategies.ModelParallelStrategy(
            lambda model, mesh: shard(model, mesh=mesh["data_parallel"]), size, 1
        ),
        "fsdp1": lambda: CpuFSDPStrategy(auto_wrap_policy={Block}),
        "zero3": lambda: CpuDeepSpeedStrategy(config=deepspeed_config(3), process_group_backend="gloo"),
    }[layout]()
    fabric = Fabric(accelerator="cpu", devices=size, strategy=strategy, plugins=[ShardedCheckpointIO()])
    fabric.launch()
    model = Net(seed)
    if layout == "zero3":
        scheduler = schedule(optimizer := adamw(model.parameters()))
        model, optimizer = fabric.setup(model, optimizer)
    else:
        model = fabric.setup_module(model)
        scheduler = schedule(optimizer := adamw(model.parameters()))
        optimizer = fabric.setup_optimizers(optimizer)
    wrappers = {
        "ddp": "DistributedDataParallel",
        "fsdp2": "FSDPNet",
        "fsdp1": "FullyShardedDataParallel",
        "zero3": "DeepSpeedEngine",
    }
    assert (type(model._forward_module).__name__, fabric.world_size) == (wrappers[layout], size)
    return fabric, {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}


def train(fabric, state, steps):
    losses = []
    for step in range(state["step"], steps):
        fabric.backward(loss := state["model"](batch(step, fabric.global_rank, fabric.world_size)))
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        state["step"] += 1
        losses.append(mean_over_ranks(loss))
    return losses


@pytest.mark.parametrize(
    ("source", "target"), [("ddp", "fsdp2"), ("fsdp2", "fsdp1"), ("fsdp1", "zero3"), ("zero3", "ddp")]
)
@pytest.mark.slow
def test_resumes_under_another_strategy_and_world_size(tmp_path, source, target):
    def save():
        fabric, state = start(source, 0)
        train(fabric, state, 3)
        fabric.save(tmp_path, state | {"notes": {"best": torch.ones(2)}})

    def load():
        fabric, state = start(target, 1)
        return fabric.load(tmp_path, state), train(fabric, state, 7)

    ranks.run(2, save)
    for remainder, losses in ranks.run(3, load):
        assert_identical(remainder, {"notes": {"best": torch.ones(2)}})
        assert losses == pytest.approx(uninterrupted_losses(7)[3:], rel=1e-5)


def test_filters_loading_everything_and_raw_weights(tmp_path):
    torch.save(Net(seed=5).state_dict(), tmp_path / "raw.pt")

    def run():
        fabric, state = start("fsdp2", 0)
        fabric.load_raw(tmp_path / "raw.pt", state["model"])
        fabric.save(tmp_path / "gate", {"model": state["model"]}, filter={"model": lambda name, _: "gate" in name})
        refusal = ranks.error_of(fabric.load, tmp_path / "gate", {"model": state["model"]})
        fabric.load(tmp_path / "gate", {"model": state["model"]}, strict=False)
        return (
            {name: gathered(each) for name, each in state["model"].state_dict().items()},
            fabric.load(tmp_path / "gate"),
            refusal,
        )

    expected = dict(Net(seed=5).state_dict())
    for raw, everything, refusal in ranks.run(2, run):
        assert_identical(raw, expected)
        assert_identical(dict(everything["model"]), {name: expected[name] for name in ("gate.weight", "gate.bias")})
        assert "model.embed.weight" in refusal
    sharded_ckpt.verify(tmp_path / "gate")


def test_plain_tensors_are_replaced_as_on_stock(tmp_path):
    fabric = Fabric(accelerator="cpu", plugins=[ShardedCheckpointIO()])
    saved = {"loss": torch.tensor(0.7), "history": [torch.ones(3)]}
    fabric.save(tmp_path, saved)
    state = {"loss": torch.tensor(0), "history": [torch.empty(0)]}
    fabric.load(tmp_path, state)
    assert_identical(state, saved)


def test_a_background_save_is_of_the_moment_of_the_call(tmp_path):
    fabric, model = Fabric(accelerator="cpu", plugins=[ShardedCheckpointIO(async_save=True)]), Net()
    fabric.save(tmp_path, {"model": model})
    model.gate.bias.data.add_(1)
    fabric.load(tmp_path, {"model": model})
    assert_identical(dict(model.state_dict()), dict(Net().state_dict()))
