"""On a real GPU: NCCL, streams and memory. `make test-gpu` runs these, with the other tests that are marked `cuda`."""

import os
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded_ckpt
from sharded_ckpt.saving import saver as saving
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.training import Net, adamw, batch, by_name, wrap

pytestmark = pytest.mark.cuda
MIB = 2**20


def join_nccl():
    torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl")


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
@pytest.mark.parametrize("options", [{}, {"async_save": True}, {"overlap": True}, {"portable": True}], ids=str)
def test_a_run_resumes_exactly_under_nccl(tmp_path, layout, options):
    def train(seed, stop):
        model = wrap(Net(seed).cuda(), layout)
        state, losses = {"model": model, "optimizer": (optimizer := adamw(model.parameters())), "step": 0}, []
        with sharded_ckpt.Checkpointer(tmp_path, every=3, **options) as checkpoints:
            checkpoints.resume(state)
            for step in range(state["step"], stop):
                (loss := model(batch(step).cuda()) * torch.rand((), device="cuda")).backward()
                optimizer.step(), optimizer.zero_grad()
                checkpoints.step(step + 1, state)
                losses.append(loss.item())
        return losses, by_name(model, optimizer)

    def job():
        join_nccl()
        (expected, saved), (losses, held) = train(0, 8), train(1, 8)
        assert losses == pytest.approx(expected[6:], rel=1e-6)
        torch.testing.assert_close(held, saved)

    ranks.run(1, job, init=False)


def test_an_overlapped_copy_runs_beside_a_busy_stream_and_the_step_waits(tmp_path):
    def job():
        model = nn.Linear(8192, 8192, bias=False, device="cuda")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        model.weight.grad = torch.ones_like(model.weight)
        for _ in range(3):
            optimizer.step()
            expected = by_name(model, optimizer)
            pending = sharded_ckpt.save_async(tmp_path, {"model": model, "optimizer": optimizer}, overlap=True)
            torch.cuda._sleep(10**8)
            optimizer.step()
            pending.wait()
            stored = sharded_ckpt.read(tmp_path)
            assert_identical(stored["model"]["weight"], expected["weight"])
            assert_identical(stored["optimizer"]["state"]["weight"]["exp_avg"], expected["weight:exp_avg"])

    ranks.run(1, job)


def test_pinned_memory_is_about_the_state_and_is_given_back(tmp_path):
    def job():
        import psutil

        sharded_ckpt.save_async(tmp_path, {"weights": torch.ones(2, device="cuda")}).wait()
        weights, before = torch.ones(300 * MIB // 4, device="cuda"), psutil.Process().memory_info().rss
        sharded_ckpt.save_async(tmp_path, {"weights": weights}).wait()
        assert saving.saver._stage._buffer.is_pinned() and psutil.Process().memory_info().rss < before + 360 * MIB
        saving.saver.release_memory()
        assert psutil.Process().memory_info().rss < before + 60 * MIB and weights.sum().item() > 0

    ranks.run(1, job)


def test_a_failure_to_pin_leaves_no_error_for_a_later_kernel(tmp_path):
    def job():
        runtime, weights = torch.cuda.cudart(), torch.ones(64, 64, device="cuda")
        failing = types.SimpleNamespace(cudaHostRegister=lambda address, size, flags: runtime.cudaHostRegister(0, 0, 0))
        torch.cuda.cudart = lambda: failing
        with ranks.our_warnings() as said:
            sharded_ckpt.save_async(tmp_path, {"weights": weights.T[::2]}).wait()
        assert "could not be pinned" in said[0] and sharded_ckpt.read(tmp_path)["weights"].sum() == (weights / 2).sum()

    ranks.run(1, job)


@pytest.mark.parametrize("keeps_what_it_is_given", [False, True])
def test_a_load_takes_little_device_memory(tmp_path, keeps_what_it_is_given):
    def job():
        held, weights = {"average": torch.zeros(16 * MIB, device="cuda")}, torch.zeros(4096, 4096, device="cuda").T
        load = held.update if keeps_what_it_is_given else lambda state: held["average"].copy_(state["average"])
        sharded_ckpt.save(tmp_path, {"ema": {"average": torch.ones(16 * MIB)}, "weights": torch.ones(4096, 4096)})
        torch.cuda.reset_peak_memory_stats()
        before, average = (
            torch.cuda.memory_allocated(),
            types.SimpleNamespace(state_dict=held.copy, load_state_dict=load),
        )
        sharded_ckpt.load(tmp_path, {"ema": average, "weights": weights})
        assert keeps_what_it_is_given or torch.cuda.max_memory_allocated() < before + 24 * MIB
        assert held["average"].is_cuda and held["average"].min() == weights.min() == 1

    ranks.run(1, job)


def test_doctor_copies_from_the_gpu(tmp_path):
    assert "copied to cuda and back" in ranks.command(["python", "-m", "sharded_ckpt", "doctor", tmp_path], tmp_path)
