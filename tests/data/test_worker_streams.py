"""Augmentations that are drawn in a loader's workers go on as in a run that was never interrupted."""

import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

import sharded_ckpt
from tests.data.loaders import Numbers, OwnSampler
from tests.support import ranks


class CountingNumbers(Numbers):
    """A dataset with a state, so that torchdata resumes the loader by itself."""

    def state_dict(self):
        return {"length": self.length}

    def load_state_dict(self, state):
        assert state == {"length": self.length}


def seed_numpy(worker):
    np.random.seed(torch.initial_seed() % 1000)


def mix_up(samples):
    return {"x": default_collate(samples)["x"] + random.random()}


def loader_of(make=DataLoader, dataset=Numbers, **settings):
    settings = {"num_workers": 3, "multiprocessing_context": "fork", "batch_size": 2, "shuffle": True} | settings
    torch.manual_seed(0)
    return make(dataset(14, noise=True), **settings)


LOADERS = {
    "plain": loader_of,
    "persistent": lambda: loader_of(persistent_workers=True),
    "stateful": lambda: loader_of(StatefulDataLoader),
    "stateful and persistent": lambda: loader_of(StatefulDataLoader, persistent_workers=True),
    "a dataset with a state": lambda: loader_of(StatefulDataLoader, CountingNumbers),
    "own hooks": lambda: loader_of(worker_init_fn=seed_numpy, collate_fn=mix_up),
    "no batching": lambda: loader_of(batch_size=None, shuffle=False, sampler=OwnSampler(7)),
}


def train(loader, folder=None, stop=None):
    """Two epochs of seven batches, or what is left of them."""
    state, seen = {"loader": loader, "step": 0, "epoch": 0}, []
    with sharded_ckpt.Checkpointer(folder or "unused", every=stop or 100) as checkpoints:
        if folder is not None:
            checkpoints.resume(state)
        for epoch in range(state["epoch"], 2):
            state["epoch"] = epoch
            for batch in loader:
                seen.append(torch.as_tensor(batch["x"]).tolist())
                if folder is not None and checkpoints.step(state["step"] + 1, state):
                    return seen
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOADERS)
def test_a_run_that_is_resumed_several_times_has_the_batches_of_stock(tmp_path, kind):
    def compare():
        warnings.filterwarnings("error", "The loader's workers")
        legs = [train(LOADERS[kind](), tmp_path, stop) for stop in (2, 4, 7, 9, None)]
        return train(LOADERS[kind]()), [batch for leg in legs for batch in leg]

    ((stock, resumed),) = ranks.run(1, compare)
    assert resumed == stock and len(stock) == 14


@pytest.mark.slow
def test_spawned_workers(tmp_path):
    def compare():
        def make():
            return loader_of(num_workers=1, multiprocessing_context="forkserver", persistent_workers=True)

        return train(make()), train(make(), tmp_path, 3) + train(make(), tmp_path)

    ((stock, resumed),) = ranks.run(1, compare)
    assert resumed == stock


def test_another_number_of_workers_keeps_the_samples_and_warns(tmp_path):
    def compare():
        first = train(loader_of(), tmp_path, 2)
        with pytest.warns(UserWarning, match="augmentations differ"):
            return train(loader_of()), first + train(loader_of(num_workers=2), tmp_path)

    ((stock, resumed),) = ranks.run(1, compare)
    assert torch.equal(torch.tensor(stock).long(), torch.tensor(resumed).long())
