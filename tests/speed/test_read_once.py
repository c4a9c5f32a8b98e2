"""How many bytes the ranks take from storage, and how the store's traffic grows with their number."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import sharded_ckpt
from benchmarks import traffic
from sharded_ckpt.storage.local_files import FileReader
from tests.cli.running import data_files, flip
from tests.layouts.test_no_gather import Wide
from tests.storage.states import before
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.layouts import start

SHAPES = [(3000, 1500), (700, 900), *[(64, 32)] * 300, (5, 7)]
SIZE = sum(4 * rows * columns for rows, columns in SHAPES)


def tensors(placement=None, seed=0):
    torch.manual_seed(seed)
    wholes = {str(number): torch.rand(shape) for number, shape in enumerate(SHAPES)}
    if placement is None:
        return wholes
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {name: distribute_tensor(each, mesh, [placement], src_data_rank=None) for name, each in wholes.items()}


def bytes_read(*args, **options):
    counts = []
    undo = before(FileReader, "read_into", lambda _, buffer, offset: counts.append(len(buffer)))
    sharded_ckpt.load(*args, **options)
    undo()
    return sum(counts)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("once")
    ranks.run(2, lambda: sharded_ckpt.save(folder / "ours", {"model": tensors(Shard(0))}))
    sharded_ckpt.save(folder / "portable.pt", {"model": tensors()}, portable=True)
    torch.save({"model": tensors()}, folder / "stock.pt")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("read_from", ["once", "rank0"])
def test_each_byte_is_read_by_one_rank(saved, read_from):
    def job():
        counts = {}
        for placement in (Shard(0), Shard(1), Replicate()):
            expected = {name: each.to_local() for name, each in tensors(placement).items()}
            for name in ("ours", "portable.pt", "stock.pt"):
                counts[name, str(placement)] = bytes_read(
                    saved / name, {"model": (live := tensors(placement, 1))}, read_from=read_from
                )
                assert_identical({name: each.to_local() for name, each in live.items()}, expected)
        return counts

    by_rank = ranks.run(5, job)
    ratios = {case: sum(each[case] for each in by_rank) / SIZE for case in by_rank[0]}
    assert all(1 <= each < 1.1 for each in ratios.values()), ratios


@pytest.mark.parametrize("name", ["ours", "stock.pt"])
def test_damage_that_the_reader_finds_is_every_ranks_error(tmp_path, name):
    sharded_ckpt.save(tmp_path / "ours", {"model": tensors()})
    torch.save({"model": tensors()}, tmp_path / "stock.pt")
    flip(data_files(tmp_path / name)[0] if name == "ours" else tmp_path / name)

    def job():
        return ranks.error_of(sharded_ckpt.load, tmp_path / name, {"model": tensors(Shard(1))}, read_from="once")

    assert "fail their checksum" in ranks.the_same(ranks.run(3, job))


def test_zero_ranks_read_no_more_than_stocks(tmp_path):
    def job():
        (run := start("zero2-bf16", make_model=Wide)).train([0])
        sharded_ckpt.save(tmp_path, run.state)
        resumed = start("zero2-bf16", seed=1, make_model=Wide)
        count = bytes_read(tmp_path, resumed.state)
        assert_identical(resumed.model.module.weight, run.model.module.weight)
        return count / run.model.module.weight.numel()

    assert max(ranks.run(3, job)) <= 2 + 12 / 3


def test_store_calls_messages_and_opens_grow_linearly(tmp_path):
    few, many = (ranks.run(1, traffic.simulate, size, tmp_path / str(size), init=False)[0] for size in (8, 64))
    for operation, counts in many.items():
        assert all(count / 64 <= 1.5 * few[operation][kind] / 8 + 1 for kind, count in counts.items()), (few, many)
