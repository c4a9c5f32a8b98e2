"""Whose a value is: replicas are proved, owners keep their state, and ranks go on sharing random streams."""

import glob
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

import accelerate_ckpt
import sharded_ckpt
from sharded_ckpt.adapters.random_streams import GlobalStreams
from sharded_ckpt.memory import ScratchBuffer
from sharded_ckpt.state.fingerprints import block_sums, fingerprint
from tests.support import ranks
from tests.support.accelerate_runs import Remembers, accelerator_for
from tests.support.compare import assert_identical
from tests.support.ranks import error_of, our_warnings, the_same
from tests.support.training import Net, adamw, batch, by_name, mean_over_ranks, rank_and_size, stored_by_name, wrap


def step(model, optimizer, number):
    (loss := model(batch(number, *rank_and_size()))).backward()
    optimizer.step()
    optimizer.zero_grad()
    return mean_over_ranks(loss)


def test_ddp_ranks_that_have_drifted_store_rank_0s_whole_state(tmp_path):
    def job():
        model = wrap(Net(), "ddp")
        optimizer = adamw(model.parameters())
        with model.no_sync():
            step(model, optimizer, 0)
        with our_warnings() as said:
            sharded_ckpt.save(tmp_path, {"model": model, "optimizer": optimizer})
        return by_name(model.module, optimizer), said

    (first, (warning,)), (second, _), _ = ranks.run(3, job)
    assert "under no_sync" in warning and not torch.equal(first["gate.bias:exp_avg"], second["gate.bias:exp_avg"])
    tree = sharded_ckpt.read(tmp_path)
    assert_identical(stored_by_name(tree["model"], tree["optimizer"]), first)


def test_a_meshs_replicas_are_proved_too(tmp_path):
    def job():
        mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
        state = {str(n): DTensor.from_local(torch.full((50,), 10.0 * n + rank), mesh, [Replicate()]) for n in range(4)}
        with our_warnings() as said:
            sharded_ckpt.save(tmp_path, state)
        return len(said)

    assert ranks.run(2, job) == [1, 0]
    assert [each[0].item() for each in sharded_ckpt.read(tmp_path).values()] == [0, 10, 20, 30]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_the_sums_that_a_device_hashes_show_any_one_changed_element(dtype, device):
    def summed(tensor):
        return fingerprint([tensor] if tensor.is_cuda else block_sums(tensor), ScratchBuffer(), quick=True)

    tensor = (torch.rand(70_001) * 100).to(device, dtype)
    assert sum(each.numel() for each in block_sums(tensor)) < 1000 and summed(tensor) == summed(tensor.clone())
    for position in (0, 35_000, 70_000):
        changed = tensor.clone()
        changed.view(torch.uint8)[position * dtype.itemsize] ^= 1
        assert summed(changed) != summed(tensor)


class OwnerMomentum(torch.optim.Optimizer):
    """Only one rank has a parameter's state. It updates the parameter, and broadcasts it."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        rank, size = rank_and_size()
        for number, parameter in enumerate(each for each in self.param_groups[0]["params"] if each.grad is not None):
            if number % size == rank:
                state = self.state[parameter]
                state["count"] = state.get("count", 0) + 1
                momentum = state.setdefault("momentum", torch.zeros_like(parameter))
                parameter -= 0.05 / state["count"] * momentum.mul_(0.9).add_(parameter.grad)
            dist.broadcast(parameter, number % size)


def leg(host, folder, number, steps):
    model = Net(number)
    if host == "engine":
        model = wrap(model, "ddp")
        state = {"model": model, "optimizer": (optimizer := OwnerMomentum(model.parameters()))}
        load, save = (lambda path, call=call: call(path, state) for call in (sharded_ckpt.load, sharded_ckpt.save))
    else:
        accelerate_ckpt.enable(accelerator := accelerator_for("ddp"))
        model, optimizer = accelerator.prepare(model, OwnerMomentum(model.parameters()))
        load, save = accelerator.load_state, accelerator.save_state
    assert type(model).__name__ == "DistributedDataParallel" or dist.get_world_size() == 1
    if number:
        load(folder / str(number - 1))
    losses = [step(model, optimizer, each) for each in steps]
    save(folder / str(number))
    return losses


@pytest.mark.slow
@pytest.mark.parametrize("host", ["engine", "accelerate"])
def test_state_that_only_its_owner_has_survives_many_resumes_at_any_size(tmp_path, host):
    expected = ranks.run(2, leg, host, tmp_path / "whole", 0, range(12))[0]
    losses = []
    # Some legs save again before they have taken a step.
    for number, (size, count) in enumerate([(2, 2), (2, 2), (3, 0), (3, 2), (3, 2), (2, 2), (1, 2)]):
        losses += ranks.run(size, leg, host, tmp_path, number, range(len(losses), len(losses) + count))[0]
    assert losses == pytest.approx(expected, rel=1e-5)
    if host == "engine":  # the copies that nobody uses are not stored
        sizes = [sum(each.stat().st_size for each in (tmp_path / name).glob("*.safetensors")) for name in "04"]
        assert sizes[1] < 1.1 * sizes[0]


@pytest.mark.parametrize(
    ("seeds", "groups"),
    [([0, 0], [0, 0, 0, 0]), ([0, 1], [0, 1, 2, 3]), ([0, 0, 1, 1], [0, 0, 1, 1, 2, 2]), ([0, 1, 0, 1], [0, 1] * 3)],
)
def test_new_ranks_share_random_streams_as_the_old_ones_did(tmp_path, seeds, groups):
    def draws():
        return torch.rand(()).item(), np.random.rand()

    def before():
        torch.manual_seed(seeds[dist.get_rank()])
        np.random.seed(dist.get_rank())  # each generator has its own pattern
        sharded_ckpt.save(tmp_path, {"random": GlobalStreams()})
        return draws()

    def after():
        sharded_ckpt.load(tmp_path, {"random": GlobalStreams()})
        return draws()

    old, new = ranks.run(len(seeds), before), ranks.run(len(groups), after)
    of_torch, of_numpy = zip(*new, strict=True)
    assert new[: len(old)] == old and len(set(of_numpy)) == len(groups)
    assert [list(dict.fromkeys(of_torch)).index(each) for each in of_torch] == groups


@pytest.mark.parametrize("harm", [os.remove, lambda file: os.truncate(file, 50)], ids=["missing", "truncated"])
def test_a_ranks_own_values_that_are_damaged_are_an_error(tmp_path, harm):
    def job(action):
        accelerate_ckpt.enable(accelerator := accelerator_for("ddp"))
        accelerator.prepare(Net())
        accelerator.register_for_checkpointing(Remembers(dist.get_rank()))
        getattr(accelerator, action)(tmp_path)

    ranks.run(2, job, "save_state")
    harm(*glob.glob(f"{tmp_path}/*/sharded_ckpt.json"))
    assert "-rank-1" in the_same(ranks.run(2, error_of, job, "load_state"))
