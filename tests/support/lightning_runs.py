"""The test model under Lightning, and what lets its GPU-only strategies run on CPU."""

import importlib

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.support.layouts import deepspeed_config, deepspeed_on_cpu
from tests.support.training import Block, Net, adamw, batch, mean_over_ranks, rank_and_size, schedule, shard

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
WRAPPER_OF = {
    "single": "Task",
    "ddp": "DistributedDataParallel",
    "fsdp2": "Task",
    "fsdp1": "FullyShardedDataParallel",
    "zero2": "DeepSpeedEngine",
    "zero3": "DeepSpeedEngine",
}


class TaskMethods:
    """One step for each epoch, on the batch of that step, so that the losses do not depend on the world size."""

    def __init__(self, seed=0):
        super().__init__()
        self.save_hyperparameters()
        self.net = Net(seed)
        self.losses = []

    def training_step(self, _):
        loss = self.net(batch(self.global_step, *rank_and_size()))
        self.losses.append(mean_over_ranks(loss))
        self.log("loss", self.losses[-1], batch_size=1)
        return loss

    def validation_step(self, _):
        self.log("val", mean_over_ranks(self.net(batch(99, *rank_and_size()))), batch_size=1)

    test_step = validation_step

    def predict_step(self, _):
        return torch.tensor(mean_over_ranks(self.net(batch(99, *rank_and_size()))))

    def configure_optimizers(self):
        optimizer = adamw(self.trainer.model.parameters())
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule(optimizer), "interval": "step"}}

    def train_dataloader(self):
        return DataLoader([0])


class Task(TaskMethods, pl.LightningModule):
    pass


class Fsdp2Methods:
    def configure_model(self):
        if self.device_mesh is not None and not hasattr(self.net, "reshard"):
            shard(self.net, mesh=self.device_mesh["data_parallel"])


def task_for(layout, seed=0, base=Task):
    return (type("Task", (Fsdp2Methods, base), {}) if layout == "fsdp2" else base)(seed)


def checkpoints_in(folder, **kwargs):
    """Stock would make a relative folder absolute, and here a relative one stands for a disk on each node."""
    callback = pl.callbacks.ModelCheckpoint(folder, **{"filename": "{step}", **kwargs})
    callback.dirpath = str(folder)
    return callback


def once():
    return DataLoader([0])


def strategy_for(layout, source="lightning.pytorch.strategies"):
    strategies = importlib.import_module(source)
    if layout == "single":
        return "auto"
    if layout == "ddp":
        return strategies.DDPStrategy(process_group_backend="gloo")
    if layout == "fsdp2":
        return strategies.ModelParallelStrategy(data_parallel_size=world_size(), tensor_parallel_size=1)
    if layout == "fsdp1":

        class CpuFSDPStrategy(strategies.FSDPStrategy):
            def _setup_model(self, model):
                from torch.distributed.fsdp import FullyShardedDataParallel

                return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)

        return CpuFSDPStrategy(auto_wrap_policy={Block})
    deepspeed_on_cpu()

    class CpuDeepSpeedStrategy(strategies.DeepSpeedStrategy):
        def setup_environment(self):
            self.parallel_devices = [torch.device("cpu", index) for index in range(world_size())]
            stock_ddp = next(kind for kind in type(self).__mro__ if kind.__module__.endswith("strategies.ddp"))
            stock_ddp.setup_environment(self)

    return CpuDeepSpeedStrategy(config=deepspeed_config(int(layout[-1])), process_group_backend="gloo")


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def trainer_for(layout, *, strategy=None, package=pl, **kwargs):
    kwargs.setdefault(
        "enable_checkpointing",
        any(isinstance(each, package.callbacks.Checkpoint) for each in kwargs.get("callbacks", ())),
    )
    return package.Trainer(
        accelerator="cpu",
        devices=world_size(),
        strategy=strategy or strategy_for(layout, f"{package.__name__}.strategies"),
        use_distributed_sampler=kwargs.pop("use_distributed_sampler", False),
        **QUIET | kwargs,
    )


class ChecksLayout(pl.Callback):
    def __init__(self, layout, size):
        self.layout, self.size = layout, size

    def on_train_start(self, trainer, task):
        assert (type(trainer.model).__name__, trainer.world_size) == (WRAPPER_OF[self.layout], self.size)
        assert any(hasattr(each, "placements") for each in task.parameters()) == (self.layout == "fsdp2")
