"""Stock's checkpoints and those of format 1 have no position, and their data resumes as it did."""

import json
from pathlib import Path

import pytest
import torch

import sharded_ckpt
from lightning_ckpt import ShardedCheckpointIO
from tests.data.hosts import HOSTS, Leg, Task
from tests.data.loaders import make_loader
from tests.support import ranks
from tests.support.lightning_runs import trainer_for

# Saved by the first release from `hosts.py`, on two ranks. The samples are those of that release's own resume.
FORMAT_1 = Path(__file__).parents[1] / "compatibility/format-1/mid-epoch"


@pytest.mark.parametrize(("host", "kind"), [("lightning", "shuffled stateful"), ("accelerate", "shuffled")])
def test_format_1_goes_on_with_the_samples_that_it_did(host, kind):
    steps = ranks.run(2, HOSTS[host], Leg(str(FORMAT_1 / host), kind, 4, epochs=3, resume=8))[1]
    assert [each.samples for each in steps] == json.loads((FORMAT_1 / "rank-1-samples.json").read_text())[host]


def test_a_stateful_loaders_own_state_is_skipped_to_once(tmp_path):
    iterator = iter(loader := make_loader("shuffled stateful"))
    next(iterator), next(iterator)
    torch.save({"loader": loader.state_dict()}, tmp_path / "stock.pt")
    rest = [each["x"].tolist() for each in iterator]
    sharded_ckpt.load(tmp_path / "stock.pt", {"loader": (loader := make_loader("shuffled stateful"))})
    first = next(iterator := iter(loader))["x"].tolist()
    sharded_ckpt.save(tmp_path / "ours", {"loader": loader})
    sharded_ckpt.load(tmp_path / "ours", {"loader": (loader := make_loader("shuffled stateful"))})
    assert [first, *(each["x"].tolist() for each in loader)] == rest


def test_lightning_resumes_stocks_file_in_mid_epoch_as_stock_does(tmp_path):
    def fit(resume, plugins):
        task = Task(leg := Leg(str(tmp_path), "in-order stateful", 8, saves_all=resume is None))
        task.configure_optimizers = lambda: torch.optim.SGD(task.parameters(), lr=0.1)
        trainer_for("single", max_epochs=2, plugins=plugins).fit(task, ckpt_path=resume and leg.path(resume))
        return [each[:3] for each in task.model.steps]

    ((whole, stock, ours),) = ranks.run(1, lambda: (fit(None, []), fit(2, []), fit(2, [ShardedCheckpointIO()])))
    assert ours == stock == whole[2:]
