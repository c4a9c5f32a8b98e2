"""The main job: a run saved at one world size and layout continues exactly at another."""

import pytest
import torch.distributed as dist
from safetensors import safe_open

import sharded_ckpt
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.training import Net, adamw, by_name, schedule, stored_by_name, train, uninterrupted_losses, wrap


def start(layout, seed, world_size):
    assert (dist.get_world_size() if dist.is_initialized() else 1) == world_size
    model = wrap(Net(seed), layout)
    optimizer = adamw(model.parameters())
    return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer), "step": 0}


def train_and_save(path, layout, world_size):
    state = start(layout, 0, world_size)
    train(state["model"], state["optimizer"], state["scheduler"], range(3))
    sharded_ckpt.save(path, state | {"step": 3})
    return by_name(state["model"], state["optimizer"])


def load_and_train(path, layout, world_size, **options):
    state = start(layout, 1, world_size)
    report = sharded_ckpt.load(path, state, **options)
    restored = by_name(state["model"], state["optimizer"])
    return restored, train(state["model"], state["optimizer"], state["scheduler"], range(state["step"], 7)), report


def assert_resumed(results, saved, saved_world_size):
    for restored, losses, report in results:
        assert_identical(restored, saved)
        assert losses == pytest.approx(uninterrupted_losses(7)[3:], rel=1e-5)
        assert (report.missing, report.unexpected, report.cast, report.not_carried) == ([], [], [], [])
        assert report.saved_world_size == saved_world_size


@pytest.mark.parametrize("target", ["ddp", "fsdp2"])
@pytest.mark.parametrize("source", ["ddp", "fsdp2"])
@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 3), (3, 2), (4, 1)])
def test_resumes_at_another_world_size(tmp_path, before, after, source, target):
    saved, *_ = ranks.run(before, train_and_save, tmp_path, source, before)
    assert_resumed(ranks.run(after, load_and_train, tmp_path, target, after), saved, before)

    tree = sharded_ckpt.read(tmp_path)
    assert_identical(stored_by_name(tree["model"], tree["optimizer"]), saved)
    sharded_ckpt.verify(tmp_path)
    files = list(tmp_path.glob("*.safetensors"))
    assert len(files) == before, "every rank writes a share"
    for file in files:
        with safe_open(file, "pt") as opened:
            assert all(opened.get_tensor(name).numel() for name in opened.keys())  # noqa: SIM118


def test_needs_no_process_group(tmp_path):
    saved = train_and_save(tmp_path, "plain", 1)
    assert_resumed(ranks.run(3, load_and_train, tmp_path, "fsdp2", 3), saved, 1)
    saved, _ = ranks.run(2, train_and_save, tmp_path, "fsdp2", 2)
    assert_resumed([load_and_train(tmp_path, "plain", 1)], saved, 2)


@pytest.mark.parametrize("target", ["ddp", "fsdp2"])
@pytest.mark.parametrize("options", [{}, {"read_from": "rank0", "memory_budget": "8KiB"}])
def test_resumes_when_only_rank_0_sees_the_files(tmp_path, target, options):
    saved, _ = ranks.run(2, train_and_save, tmp_path / "node0" / "ckpt", "fsdp2", 2)
    nodes = [tmp_path / f"node{rank}" for rank in range(6)]
    assert_resumed(ranks.run(6, load_and_train, "ckpt", target, 6, cwds=nodes, **options), saved, 2)
    assert not any(path for node in nodes[1:] for path in node.iterdir()), "a load writes nothing"
