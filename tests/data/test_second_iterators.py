"""A look at a batch, or a second pass over the training loader, does not move the position."""

import itertools
from collections import Counter

import pytest
import torch
from lightning.fabric import Fabric
from torch.utils.data import DataLoader

import accelerate_ckpt
import sharded_ckpt
from lightning_ckpt import ShardedCheckpointIO
from tests.data.hosts import Leg, Task, with_lightning
from tests.support import ranks
from tests.support.accelerate_runs import accelerator_for
from tests.support.ranks import our_warnings

LOOKS = {"a batch": lambda loader: next(iter(loader)), "all of it": list}


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("host", ["bare", "fabric", "accelerate"])
def test_in_a_loop(tmp_path, host, look):
    def leg(done, stop):
        loader, model = DataLoader(range(24), 2, shuffle=True), torch.nn.Linear(1, 1)
        engine, backward, state = sharded_ckpt, torch.Tensor.backward, {"loader": loader}
        if host == "fabric":
            engine = Fabric(accelerator="cpu", plugins=[ShardedCheckpointIO()])
            loader = state["loader"] = engine.setup_dataloaders(loader)
        save, load = (lambda: engine.save(tmp_path / "a", state)), (lambda: engine.load(tmp_path / "a", state))
        if host == "accelerate":
            accelerate_ckpt.enable(accelerator := accelerator_for("ddp"))
            model, loader = accelerator.prepare(model, loader)
            save, load = (lambda: accelerator.save_state(tmp_path)), (lambda: accelerator.load_state(tmp_path))
            backward = accelerator.backward
        load() if done else save()
        next(iter(loader))
        seen = []
        for number, batch in enumerate(
            accelerator.skip_first_batches(loader, done) if host == "accelerate" else loader, done + 1
        ):
            backward(model(batch[:, None].float()).sum())
            seen += batch.tolist()
            if number % 3 == 0:
                LOOKS[look](loader)
            if number == stop:
                save()
                break
        return seen

    (seen,) = ranks.run(1, lambda: leg(0, 4) + leg(4, 9) + leg(9, None))
    assert sorted(seen) == list(range(24))


def test_when_lightning_validates_on_its_training_loader_and_a_hook_looks_at_it(tmp_path):
    class Shares(Task):
        def setup(self, stage):
            self.shared = self.leg.make_loader()

        def train_dataloader(self):
            return self.shared

        val_dataloader = train_dataloader

        def validation_step(self, _):
            pass

        def on_train_epoch_start(self):
            next(iter(self.trainer.train_dataloader))

    def job():
        legs = [Leg(str(tmp_path), steps=6), Leg(str(tmp_path), resume=6, steps=22), Leg(str(tmp_path), resume=28)]
        steps = itertools.chain(*(with_lightning(each, Shares, val_check_interval=4) for each in legs))
        return Counter((each.epoch, sample) for each in steps for sample in each.samples)

    assert ranks.run(1, job) == [Counter(itertools.product(range(2), range(48)))]


def test_a_script_that_takes_its_epoch_from_the_loaders_new_length_is_warned(tmp_path):
    def leg(batch_size, steps):
        accelerate_ckpt.enable(accelerator := accelerator_for("ddp"))
        loader = accelerator.prepare(DataLoader(range(24), batch_size))
        if not steps:
            list(itertools.islice(batches := iter(loader), 8)), accelerator.save_state(tmp_path), batches.close()
            return None
        accelerator.load_state(tmp_path)
        with our_warnings() as said:
            accelerator.skip_first_batches(loader, steps % len(loader))
        return said

    ((_, (message,)),) = ranks.run(1, lambda: (leg(2, 0), leg(4, 8)))
    assert "gives epoch 1, but the run was saved in epoch 0" in message
