"""An overlapped save is of one step, whatever training does behind it. The copy is slowed to make it overlap."""

import gc
import threading
import time
import weakref

import pytest
import torch
from torch import nn

import sharded_ckpt
from sharded_ckpt.adapters import module
from sharded_ckpt.saving import host_memory
from sharded_ckpt.saving.stage import Stage
from tests.layouts.cases import contents
from tests.storage.states import before
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.layouts import start
from tests.support.training import adamw, by_name


def slow_the_copy():
    """Returns an event that is set while the late tensors are still to be copied."""
    copy, is_copying = Stage.copy, threading.Event()

    def slow(stage, pairs, device_is_idle):
        if (pairs := list(pairs)) and not device_is_idle:
            is_copying.set()
            time.sleep(0.15)
        copy(stage, pairs, device_is_idle=device_is_idle)
        is_copying.clear()

    Stage.copy = slow
    return is_copying


@pytest.mark.slow
def test_every_kind_of_layout_saves_the_step_that_it_was_asked_to(tmp_path):
    def job():
        is_copying = slow_the_copy()
        for layout in ("ddp", "zero-redundancy", "fsdp1-full", "fsdp1-full-orig", "fsdp2", "zero2-bf16", "zero3-fp32"):
            run = start(layout)
            for step, portable in enumerate((False, False, True)):
                run.train([step])
                sharded_ckpt.save(expected := tmp_path / "blocking", run.state)
                pending = sharded_ckpt.save_async(
                    path := tmp_path / "overlapped.pt", run.state, overlap=True, portable=portable
                )
                assert (portable and torch.distributed.get_rank()) or is_copying.wait(10), layout
                run.train([step + 3])
                pending.wait()
                assert_identical(contents(path), contents(expected), layout)
                torch.distributed.barrier()

    ranks.run(2, job)


def small_run():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(8, 4, max_norm=1.0), nn.BatchNorm1d(4), nn.Linear(4, 64))
    optimizer = adamw(model.parameters())

    def forward():
        (loss := model(torch.arange(8)).square().mean()).backward()
        return loss

    optimizer.step(forward)
    return model, optimizer, forward


def test_passes_overlap_the_copy_and_known_writers_wait(tmp_path):
    def job():
        is_copying, (model, optimizer, forward), seen = slow_the_copy(), small_run(), []

        def closure():
            seen.append(is_copying.wait(10))
            return model[1:](torch.randn(8, 4)).sum().backward()

        def clip():
            model[2].weight.data[40].clamp_(-0.01, 0.01)

        through_new_aliases = (
            lambda: optimizer.state[model[2].weight]["exp_avg"].data[40].zero_(),
            lambda: model[2].weight.detach().numpy()[41].fill(0),
            lambda: model.load_state_dict(small_run()[0].state_dict()),
        )
        steps = (lambda: optimizer.step(closure), lambda: optimizer.step(closure=closure))
        for behind in (forward, *steps, *through_new_aliases, clip):
            expected = by_name(model, optimizer)
            pending = sharded_ckpt.save_async(tmp_path, {"model": model, "optimizer": optimizer}, overlap=True)
            behind()
            pending.wait()
            assert_identical(contents(tmp_path), expected)
        assert seen == [True, True] and "data" not in vars(torch.Tensor)

    ranks.run(1, job)


@pytest.mark.parametrize("through", ["an older alias", "no_grad"])
def test_an_unseen_write_fails_one_save_and_is_copied_first_from_then_on(tmp_path, through):
    def job():
        slow_the_copy()
        model, optimizer, _ = small_run()
        state = {"model": model, "optimizer": optimizer, "average": (average := small_run()[0])}
        tensors = [each.data if through == "an older alias" else each.detach()[-1] for each in average.parameters()]
        sharded_ckpt.save(tmp_path, state)
        outcomes = []
        for _ in range(3):
            before, expected = (
                sharded_ckpt.read(tmp_path)["average"],
                {k: v.clone() for k, v in average.state_dict().items()},
            )
            pending = sharded_ckpt.save_async(tmp_path, state, overlap=True)
            torch._foreach_add_(tensors, 1)
            try:
                outcomes.append(pending.wait())
            except sharded_ckpt.CheckpointError as error:
                outcomes.append(str(error))
                expected = before
            assert_identical(dict(sharded_ckpt.read(tmp_path)["average"]), dict(expected))
            torch.distributed.barrier()
        return outcomes

    failure, *later = ranks.the_same(ranks.run(2, job))
    assert "average.0.weight" in failure and "changed outside an optimizer's step" in failure and later == [None, None]


@pytest.mark.parametrize("is_capturable", [False, True])
def test_a_step_that_is_replayed_from_a_graph_never_mixes_a_checkpoint(tmp_path, is_capturable):
    """It runs no hook and raises no version, and here it leaves one weight's first row as it is."""

    def job():
        slow_the_copy()
        model, optimizer, _ = small_run()
        optimizer.param_groups[0]["capturable"], failures = is_capturable, 0
        written = [model[0].weight.data[1:], model[2].weight.data]
        for _ in range(3):
            expected = by_name(model, optimizer)
            pending = sharded_ckpt.save_async(tmp_path, {"model": model, "optimizer": optimizer}, overlap=True)
            torch._foreach_add_(written, 1)
            try:
                pending.wait()
                assert_identical(contents(tmp_path), expected)
            except sharded_ckpt.CheckpointError:
                failures += 1
        return failures

    assert ranks.run(1, job) == [0 if is_capturable else 1]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_copy_that_would_not_fit_is_saved_in_the_foreground(tmp_path, overlap):
    def job():
        host_memory.available_bytes = lambda: 1000
        (run := start("fsdp2")).train([0])
        expected = by_name(run.model, run.optimizer)
        with ranks.our_warnings() as said:
            assert sharded_ckpt.save_async(tmp_path, run.state, overlap=overlap).done()
        run.train([1])
        assert_identical(contents(tmp_path), expected)
        return ["in the foreground" in each for each in said]

    assert ranks.run(2, job) == [[True], []]


def test_a_jobs_memory_limit_counts(tmp_path, monkeypatch):
    for name, text in {
        "memory.max": "9000",
        "memory.current": "5000",
        "memory.stat": "anon 1\ninactive_file 700\n",
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "_limited_cgroups", lambda: [(tmp_path, *host_memory._CGROUPS[0][1:])])
    assert host_memory.available_bytes() == 4700


def test_a_later_save_calls_no_state_dict_and_still_sees_every_change(tmp_path):
    def job():
        model, optimizer, forward = small_run()
        model[2].bias.requires_grad_(False)
        state = {"model": model, "optimizer": optimizer, "log": [], "mean": torch.zeros(2)}
        changes = {
            "nothing": lambda: None,
            "the rate": lambda: optimizer.param_groups[0].update(lr=0.5),
            "new data": lambda: setattr(model[2].weight, "data", model[2].weight.data * 2),
            "a new buffer": lambda: model[1].register_buffer("extra", torch.ones(2)),
            "a buffer replaced": lambda: setattr(model[1], "extra", torch.zeros(2)),
            "a new layer": lambda: model.append(nn.Linear(64, 64)),
            "a new group": lambda: optimizer.add_param_group({"params": model[3].parameters()}),
            "state replaced": lambda: optimizer.state[model[2].weight].update(exp_avg=torch.ones(64, 4)),
            "a hook": lambda: model[1].register_state_dict_post_hook(
                lambda _, found, *rest: found.update({"1.extra": torch.rand(0)})
            ),
        }
        slow_the_copy()
        captures, was_quick = [], {}
        before(module, "capture", captures.append)
        for name, change in changes.items():
            sharded_ckpt.save_async(tmp_path / "ours", state, overlap=True).wait()
            change()
            sharded_ckpt.save(tmp_path / "blocking", state)
            captures.clear()
            pending = sharded_ckpt.save_async(tmp_path / "ours", state, overlap=True)
            was_quick[name] = not captures
            state["log"].append(name), state["mean"].add_(1), model[1](torch.randn(8, 4)), optimizer.step(forward)
            pending.wait()
            assert_identical(sharded_ckpt.read(tmp_path / "ours"), sharded_ckpt.read(tmp_path / "blocking"), name)
        return [name for name in changes if was_quick[name]]

    assert ranks.run(1, job) == [["nothing", "the rate"]]


def test_an_overlapped_save_does_not_keep_the_model_alive(tmp_path):
    def job():
        model, optimizer, forward = small_run()
        for _ in range(2):
            sharded_ckpt.save_async(tmp_path, {"model": model, "optimizer": optimizer}, overlap=True).wait()
        moment = weakref.ref(optimizer.state[model[2].weight]["exp_avg"])
        del model, optimizer, forward
        gc.collect()
        return moment() is None

    assert ranks.run(1, job) == [True]
