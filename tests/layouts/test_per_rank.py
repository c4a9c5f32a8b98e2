"""Equal names are no proof of equal values: whatever differs between ranks is kept for each."""

import torch
import torch.distributed as dist
from torch import nn

import sharded_ckpt
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.layouts import Run
from tests.support.training import Net, adamw, by_name


class Loader:
    def __init__(self, position):
        self.position = position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def with_own_values(offset):
    rank = dist.get_rank() + offset
    torch.manual_seed(offset)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    model(torch.arange(8.0).view(4, 2) * (rank + 1))
    return {"model": model, "loader": Loader(10 * rank), "tensor": torch.full((2,), rank), "value": f"rank {rank}"}


def seen(state):
    return dict(state["model"].module.state_dict()), state["loader"].position, state["tensor"], state["value"]


def save_own_values(path):
    sharded_ckpt.save(path, state := with_own_values(0))
    return seen(state)


def load_own_values(path):
    with ranks.our_warnings() as warned:
        sharded_ckpt.load(path, state := with_own_values(5))
    return seen(state), warned


def test_each_rank_gets_its_own_values_back_or_a_warning(tmp_path):
    saved = ranks.run(2, save_own_values, tmp_path)
    assert not torch.equal(saved[0][0]["1.running_mean"], saved[1][0]["1.running_mean"])
    assert_identical(ranks.run(2, load_own_values, tmp_path), [(each, []) for each in saved])

    results = ranks.run(4, load_own_values, tmp_path)
    assert_identical([values for values, _ in results], [saved[0]] * 4)
    (warning,) = [message for _, warned in results for message in warned]
    assert "loader" in warning and "running_mean" in warning and "0.weight" not in warning


def with_experts(seed):
    """The gate stands for an expert: it has one name, and other values on each rank."""
    model = Net(seed)
    nn.init.constant_(model.gate.weight, 0.1 * (seed + dist.get_rank()))
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["gate.weight"])
    return Run(nn.parallel.DistributedDataParallel(model))


def save_and_resume_experts(path):
    run, resumed = with_experts(0), with_experts(1)
    run.train(range(2))
    sharded_ckpt.save(path, run.state)
    sharded_ckpt.load(path, resumed.state)
    assert_identical(by_name(resumed.model, resumed.optimizer), by_name(run.model, run.optimizer))
    assert resumed.train(range(2, 5)) == run.train(range(2, 5))
    return resumed.model.module.gate.weight.tolist()


def test_experts_resume_at_the_same_world_size_only(tmp_path):
    first, second = ranks.run(2, save_and_resume_experts, tmp_path)
    assert first != second
    message = ranks.the_same(ranks.run(3, lambda: ranks.error_of(sharded_ckpt.load, tmp_path, with_experts(1).state)))
    assert "model.gate.weight" in message and "Resume at the saved world size" in message


def stages(seed, names):
    layers = {}
    for name in names:
        torch.manual_seed(seed + int(name))
        layers[name] = nn.Linear(2, 2)
    model = nn.ModuleDict(layers)
    optimizer = adamw(model.parameters())
    sum(layer(torch.ones(2)).square().sum() for layer in model.values()).backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def save_and_resume_stage(path):
    state, resumed = (stages(seed, str(dist.get_rank())) for seed in (0, 5))
    sharded_ckpt.save(path, state)
    sharded_ckpt.load(path, resumed)
    assert_identical(by_name(**resumed), by_name(**state))


def test_pipeline_stages_with_their_own_names_make_one_model(tmp_path):
    ranks.run(2, save_and_resume_stage, tmp_path)
    whole = stages(5, "01")
    assert not sharded_ckpt.load(tmp_path, whole).not_carried
    assert_identical(by_name(**whole), by_name(**stages(0, "01")))
