"""The host libraries on a real GPU. A run with dropout that we save and resume has the losses of stock's whole run."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import accelerate_ckpt
import lightning_ckpt
from tests.support import ranks
from tests.support.accelerate_runs import forget_accelerators

pytestmark = pytest.mark.cuda
DEVICE = "cuda"
OPTIONS = [{}, {"overlap": True}, {"portable": False, "async_save": True}]


def lightning_losses(folder, strategy, steps, options):
    losses = []
    wrapper = {"auto": "Task", "ddp": "DistributedDataParallel", "fsdp": "FullyShardedDataParallel"}[strategy]

    class Task(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(64, 512), nn.Dropout(), nn.Linear(512, 64))

        def training_step(self, inputs):
            assert type(self.trainer.model).__name__ == wrapper and inputs.device.type == DEVICE
            losses.append((loss := (self.net(inputs) - inputs).square().mean()).item())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.trainer.model.parameters())

    pl.seed_everything(0)
    trainer = pl.Trainer(
        accelerator=DEVICE,
        devices=1,
        strategy=strategy,
        precision="16-mixed" if strategy == "auto" else "32-true",
        plugins=[] if options is None else [lightning_ckpt.ShardedCheckpointIO(auto_resume=True, **options)],
        callbacks=[pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=3)],
        max_steps=steps,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Task(), DataLoader(torch.randn(20, 64), batch_size=4, shuffle=True))
    return losses


@pytest.mark.parametrize("strategy", ["auto", "ddp", "fsdp"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_lightning_resumes_exactly(tmp_path, strategy, options):
    def job():
        expected = lightning_losses(tmp_path / "stock", strategy, 8, None)
        assert lightning_losses(tmp_path / "ours", strategy, 4, options) == expected[:4]
        assert lightning_losses(tmp_path / "ours", strategy, 8, options) == expected[3:]

    ranks.run(1, job, init=False)


def trainer_losses(folder, resume_from, options):
    import transformers

    forget_accelerators()
    transformers.set_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2))
    steps = {"max_steps": 8, "save_steps": 3, "logging_steps": 1, "per_device_train_batch_size": 4}
    arguments = transformers.TrainingArguments(folder, use_cpu=DEVICE == "cpu", bf16=True, report_to=[], **steps)
    samples = [{"input_ids": each, "labels": each} for each in torch.randint(50, (20, 8))]
    trainer = transformers.Trainer(model, arguments, train_dataset=samples)
    if options is not None:
        accelerate_ckpt.enable(trainer.accelerator, **options)
    trainer.train(resume_from)
    assert model.device.type == DEVICE
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_trainer_resumes_exactly(tmp_path, options):
    def job():
        expected = pytest.approx(trainer_losses(tmp_path / "stock", None, None), rel=1e-5)
        assert trainer_losses(tmp_path / "ours", None, options) == expected
        assert trainer_losses(tmp_path / "resumed", str(tmp_path / "ours/checkpoint-3"), options) == expected

    ranks.run(1, job, init=False)
