"""At the same world size a resume is bit-identical, wherever the checkpoint falls among epochs and validations."""

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support import ranks
from tests.support.lightning_runs import checkpoints_in
from tests.with_lightning.test_features import Noisy, fit

# The Trainer's settings, the checkpoint callback's, and the loader's. An epoch has four batches.
EVERY_STEP, BY_EPOCH = {"every_n_train_steps": 1}, {}
CASES = {
    "a limit in steps": ({"max_epochs": None}, BY_EPOCH, {}),
    "a limit in steps, saved at every step": ({"max_epochs": None}, EVERY_STEP, {}),
    "validation after each epoch": ({}, BY_EPOCH, {}),
    "saved before each validation": ({}, EVERY_STEP, {}),
    "saved after each validation": ({}, {"save_on_train_epoch_end": False}, {}),
    "validation twice an epoch": ({"val_check_interval": 0.5}, BY_EPOCH, {}),
    "validation twice an epoch, saved at every step": ({"val_check_interval": 2}, EVERY_STEP, {}),
    "validation every other epoch": ({"check_val_every_n_epoch": 2}, BY_EPOCH, {}),
    "validation every other epoch, saved at every step": ({"check_val_every_n_epoch": 2}, EVERY_STEP, {}),
    "a plain loader": ({}, BY_EPOCH, {"kind": DataLoader}),
    "a plain loader and a limit in steps": ({"max_epochs": None}, BY_EPOCH, {"kind": DataLoader}),
    "persistent workers": ({}, BY_EPOCH, {"kind": DataLoader, "num_workers": 1, "persistent_workers": True}),
}


class Validated(Noisy):
    def __init__(self, kind=StatefulDataLoader, **loading):
        super().__init__()
        self.rows = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
        self.loader = lambda: kind(self.rows, batch_size=4, shuffle=True, **loading)

    def train_dataloader(self):
        return self.loader()

    def val_dataloader(self):
        return DataLoader(self.rows, batch_size=8)

    def validation_step(self, rows):
        self.net(rows)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_resumes_bit_for_bit_from_every_checkpoint(tmp_path, case):
    training, saving, loading = CASES[case]
    settings = {"max_epochs": 3} | training

    def run(path, callbacks):
        torch.multiprocessing.set_start_method("fork", force=True)  # for the loader's workers
        task = Validated(**loading)
        fit(task, 12 if settings["max_epochs"] is None else -1, path, callbacks=callbacks, **settings)
        return task.losses

    def compare():
        whole = run(None, [checkpoints_in(tmp_path, filename="{step:02d}", save_top_k=-1, **saving)])
        steps = sorted(int(path.stem[-2:]) for path in tmp_path.iterdir())
        return (
            len(whole),
            steps,
            [step for step in steps if run(tmp_path / f"step={step:02d}.ckpt", []) != whole[step:]],
        )

    ((batches, steps, inexact),) = ranks.run(1, compare, init=False)
    assert (batches, inexact) == (12, [])
    assert 8 in steps
