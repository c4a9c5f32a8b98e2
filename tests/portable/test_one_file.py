"""`portable=True`: one file that `torch.load` opens, and that keeps every promise of the folder."""

import itertools
import os
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import sharded_ckpt
from sharded_ckpt.planning import gathering
from sharded_ckpt.planning.boxes import Box
from sharded_ckpt.storage.local import LocalFolder
from tests.faults import journal
from tests.storage.states import before, flip_bit, loaded_step, nodes, save, state_at, table
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.layouts import start
from tests.support.ranks import error_of, the_same
from tests.support.training import Net, adamw, schedule, train, uninterrupted_losses


def unusual_state():
    torch.manual_seed(0)
    base, convolution = torch.rand(4, 6), nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    return {
        "model": convolution.state_dict(),
        "views": [base, base[1:, ::2], base.T, base[0].expand(3, 6), torch.rand(2, dtype=torch.complex64).conj()],
        "dtypes": [torch.ones(3).to(each) for each in (torch.bfloat16, torch.float8_e5m2, torch.bool, torch.uint16)],
        "odd": (torch.empty(0, 3), nn.Parameter(torch.ones(2)), {1.5: base}),
        "step": 4,
    }


@pytest.mark.parametrize(
    "call", [sharded_ckpt.save, lambda *args, **options: sharded_ckpt.save_async(*args, **options).wait()]
)
def test_torch_opens_it_as_one_of_its_own(tmp_path, call):
    from lightning.fabric.utilities.load import _lazy_load

    state, path = unusual_state(), tmp_path / "new/a.pt"
    call(path, state, portable=True)
    assert os.listdir(path.parent) == ["a.pt"] and zipfile.ZipFile(path).testzip() is None
    for loaded in (torch.load(path), torch.load(path, mmap=True), sharded_ckpt.read(path)):
        assert_identical(loaded, state)
        assert loaded["views"][1].untyped_storage().data_ptr() == loaded["views"][0].untyped_storage().data_ptr()
    assert torch.load(path)["model"]["weight"].is_contiguous(memory_format=torch.channels_last)
    sharded_ckpt.verify(path)
    sharded_ckpt.save(path, {"model": state["model"]}, portable=True)
    assert_identical(_lazy_load(path)["model"]["bias"]._load_tensor(), state["model"]["bias"])


@pytest.mark.parametrize(
    "layouts",
    [
        ("ddp", "zero-redundancy", "fsdp2", "tp", "fsdp1-full", "fsdp1-full-orig"),
        pytest.param(("zero1-fp32", "zero2-round-robin", "zero3-subgroups"), marks=pytest.mark.slow),
    ],
)
def test_plain_torch_and_any_other_size_resume_what_sharded_ranks_wrote(tmp_path, layouts):
    def save_each():
        for layout in layouts:
            (run := start(layout)).train(range(3))
            sharded_ckpt.save(tmp_path / layout, run.state, portable=True)

    def resume_each():
        for layout in layouts:
            sharded_ckpt.load(tmp_path / layout, (run := start("fsdp2", seed=1)).state, read_from="rank0")
            assert run.train(range(3, 6)) == later, layout

    later = pytest.approx(uninterrupted_losses(6)[3:], rel=1e-5)
    ranks.run(3, save_each)
    ranks.run(2, resume_each)
    for layout in layouts:
        stored, model = torch.load(tmp_path / layout), Net(1)
        scheduler = schedule(optimizer := adamw(model.parameters()))
        for key, each in {"model": model, "optimizer": optimizer, "scheduler": scheduler}.items():
            each.load_state_dict(stored[key])
        assert train(model, optimizer, scheduler, range(3, 6)) == later, layout


def test_boxes_stream_up_a_tree_in_the_background_and_each_byte_is_stored_once(tmp_path):
    rows = 20_000

    def job():
        gathering._MAX_CHILDREN = 2  # so that five ranks need relays
        state = state_at(1, rows)
        pending = sharded_ckpt.save_async("a.pt", state, portable=True, memory_budget="1MiB")
        state["sharded"].zero_(), state["own"].zero_()
        pending.wait()
        return loaded_step("a.pt", rows), os.path.exists("a.pt")

    assert ranks.run(5, job, cwds=nodes(tmp_path, *"abbcc")) == [(1, True)] + [(1, False)] * 4
    assert_identical(torch.load(tmp_path / "a/a.pt")["sharded"], table(1, rows))
    assert (tmp_path / "a/a.pt").stat().st_size < table(1, rows).nbytes + 20_000


@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.sampled_from([1, 2, 17, 300, 1024]), st.integers(1, 4), st.integers(1, 3000))
def test_simulated_ranks_deliver_every_element_once_through_few_links(size, rows_each, batch_bytes):
    rows, holders = size * rows_each, list(range(size))
    held = [Box((rank * rows_each, 0), (rows_each, 3)) for rank in holders]
    values = np.arange(rows * 3, dtype=np.int32).reshape(rows, 3)
    boxes = [Box((start, 0), (min(50, rows - start), 3)) for start in range(0, rows, 50)]
    wanted = [gathering.Wanted(("w",), 4, held, holders, box) for box in boxes]
    duties, arrivals = gathering.plan_gather(wanted, size, batch_bytes, 0)

    def next_message(rank):
        shares, own_bytes, children = duties[rank].messages.pop(0)
        message = bytearray(own_bytes)
        for share in shares:
            data = values[held[rank].slices()][share.part.slices()].tobytes()
            message[share.start : share.start + len(data)] = data
        assert len(children) <= 16 and all(duties[child].parent == rank for child, _ in children)
        received = [next_message(child) for child, _ in children]
        assert list(map(len, received)) == [count for _, count in children]
        return message + b"".join(received)

    parts = ((message, arrival) for each in arrivals for message in [next_message(0)] for arrival in each)
    found = np.full_like(values, -1)
    for box, (message, arrival) in zip(boxes, parts, strict=True):
        for at, part in arrival:
            found[box.slices()][part.slices()] = np.frombuffer(message, np.int32, part.volume, at).reshape(part.size)
    assert (found == values).all() and not any(each.messages for each in duties)


def test_a_large_plain_value_is_stored_once_and_is_still_each_ranks_own(tmp_path):
    def job():
        buffer = np.full((2**20, 2**12)[dist.get_rank()], dist.get_rank(), np.uint8)
        sharded_ckpt.save(tmp_path / "a.pt", {"buffer": buffer}, portable=True)
        sharded_ckpt.load(tmp_path / "a.pt", state := {"buffer": None}, read_from="rank0")
        return len(state["buffer"]), float(state["buffer"][0])

    assert ranks.run(2, job) == [(2**20, 0), (2**12, 1)]
    assert (tmp_path / "a.pt").stat().st_size < 1.2 * 2**20


def test_a_flipped_bit_anywhere_is_an_error_or_harmless(tmp_path):
    state, path = {"w": torch.arange(300.0), "step": 1}, tmp_path / "a.pt"
    sharded_ckpt.save(path, state, portable=True)
    size, unnoticed = path.stat().st_size, 0
    for position in (*range(0, size - 100, 13), *range(size - 100, size)):
        flip_bit(path, position)
        try:
            sharded_ckpt.verify(path)
        except sharded_ckpt.CheckpointError:
            pass
        else:
            unnoticed += 1
            assert_identical(sharded_ckpt.read(path), state)
        flip_bit(path, position)
    assert unnoticed <= 8, "only the field that tells a rewritten file"
    flip_bit(path, 1000)
    assert "they hold w" in error_of(sharded_ckpt.load, path, state)


def test_a_file_that_torch_rewrote_is_read_as_torchs(tmp_path):
    sharded_ckpt.save(tmp_path / "a.pt", {"w": torch.ones(3), "step": 1}, portable=True)
    torch.save(torch.load(tmp_path / "a.pt") | {"w": torch.zeros(3)}, tmp_path / "a.pt")
    assert sharded_ckpt.read(tmp_path / "a.pt")["w"].tolist() == [0, 0, 0]
    assert "left alone" in error_of(sharded_ckpt.remove, tmp_path / "a.pt")


def test_an_older_file_on_another_disk_is_never_loaded(tmp_path):
    ranks.run(2, save, "a.pt", 1, portable=True, cwds=nodes(tmp_path, *"ba"))
    ranks.run(2, save, "a.pt", 2, portable=True, cwds=nodes(tmp_path, *"ab"))
    assert ranks.run(3, loaded_step, "a.pt", cwds=nodes(tmp_path, *"bab")) == [2, 2, 2]


def files_and_folders_take_turns(run, **options):
    for step, portable in enumerate((True, True, False, True)):
        save(f"{run}/last", step, portable=portable, **options)
        assert loaded_step(f"{run}/last", **options) == step
    save(f"{run}/a.ckpt", 8, portable=True, **options)
    save(f"{run}/0.ckpt", 7, portable=True, **options)
    assert sharded_ckpt.latest(run, **options) == f"{run}/0.ckpt", "the one that was saved last"
    for name in ("last", "a.ckpt", "0.ckpt"):
        sharded_ckpt.remove(f"{run}/{name}", **options)


def test_it_replaces_and_is_replaced_by_a_folder_on_a_disk(tmp_path):
    ranks.run(2, files_and_folders_take_turns, str(tmp_path))
    assert not os.listdir(tmp_path)


def test_it_replaces_and_is_replaced_by_a_folder_in_a_bucket(bucket):
    ranks.run(2, files_and_folders_take_turns, bucket.url, storage_options=bucket.options)
    ranks.run(1, files_and_folders_take_turns, "memory://bucket/run")
    assert not bucket.keys()


def test_the_users_files_are_never_replaced(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("mine")
    assert "a folder with no checkpoint" in error_of(save, tmp_path / "mine", 1, portable=True)
    save(tmp_path / "mine", 1)
    with pytest.warns(UserWarning, match="are now in"):
        save(tmp_path / "mine", 2, portable=True)
    assert [each.read_text() for each in tmp_path.glob("mine-files-*/*")] == ["mine"]
    assert "need the sharded folder" in error_of(save, tmp_path / "a", 1, portable=True, replicas=2)


def test_a_crash_at_any_storage_operation_leaves_the_old_or_the_new(tmp_path):
    save(tmp_path / "disk/a.ckpt", 1, portable=True)
    start = journal.snapshot(tmp_path / "disk")
    with journal.Recorder(tmp_path / "journal"):
        save(tmp_path / "disk/a.ckpt", 2, portable=True)
    calls, steps = journal.calls_in(tmp_path / "journal"), []
    for count, surviving in itertools.product(range(len(calls) + 1), journal.CRASHES.values()):
        wreck = tmp_path / f"crash-{len(steps)}"
        journal.rebuild(journal.after_crash(start, calls[:count], surviving), tmp_path / "disk", wreck)
        steps.append(loaded_step(sharded_ckpt.latest(wreck)))
        assert torch.load(wreck / "a.ckpt")["step"] == steps[-1]
        save(wreck / "a.ckpt", 3, portable=True)
        assert os.listdir(wreck) == ["a.ckpt"]
    assert steps[0] == 1 and set(steps[-len(journal.CRASHES) :]) == {2}


def test_a_rank_or_a_disk_that_fails_is_every_ranks_error_and_leaves_the_old(tmp_path):
    def job():
        def fail(*_):
            raise OSError(28, "No space left on device")

        save(tmp_path / "a.pt", 1, 20_000, portable=True)
        undo = before(LocalFolder, "create", fail)
        message = error_of(save, tmp_path / "a.pt", 2, 20_000, portable=True, timeout=20)
        undo()
        return message, loaded_step(tmp_path / "a.pt", 20_000)

    message, step = the_same(ranks.run(2, job))
    assert "No space left" in message and step == 1 and os.listdir(tmp_path) == ["a.pt"]


def test_ranks_that_each_save_alone_to_one_path_all_succeed(tmp_path):
    def job():
        groups = [dist.new_group([rank]) for rank in range(3)]
        for step in range(15):
            dist.barrier()
            sharded_ckpt.save(tmp_path / "a.pt", {"step": step}, portable=True, process_group=groups[dist.get_rank()])

    ranks.run(3, job)
    assert torch.load(tmp_path / "a.pt") == {"step": 14} and os.listdir(tmp_path) == ["a.pt"]


def test_a_device_that_cannot_make_a_tensor_of_a_storage_saves(tmp_path, monkeypatch):
    state = {"views": [(base := torch.arange(24).view(4, 6))[1:, ::2], base.T], "mask": base > 9, "mean": base / 2}
    with monkeypatch.context() as patched:
        patched.setattr(torch.Tensor, "set_", None)
        sharded_ckpt.save(tmp_path / "file", state, portable=True)
    assert_identical(torch.load(tmp_path / "file"), state)
    assert_identical(sharded_ckpt.read(tmp_path / "file"), state)
