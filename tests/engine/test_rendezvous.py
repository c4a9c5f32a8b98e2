"""The ranks find each other through any kind of store, and after a restart that keeps the store."""

import os

import torch
import torch.distributed as dist

import sharded_ckpt
from tests.support import ranks


def round_trip(path):
    sharded_ckpt.save(path, {"w": torch.full((2,), dist.get_rank())})
    state = {"w": None}
    sharded_ckpt.load(path, state, read_from="rank0")
    return state["w"].tolist()


def test_works_with_a_file_rendezvous(tmp_path):
    def job():
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=int(os.environ["RANK"]), world_size=2)
        return round_trip(tmp_path / "ckpt")

    assert ranks.run(2, job, init=False) == [[0, 0], [1, 1]]


def test_the_keys_of_an_earlier_group_in_the_same_store_are_ignored(tmp_path):
    def job():
        import torch.testing._internal.distributed.fake_pg  # noqa: F401

        store, rank, size = next(dist.rendezvous("env://"))
        results = []
        for _ in range(3):
            dist.init_process_group("fake", store=store, rank=rank, world_size=size)
            if not results:
                ranks.error_of(sharded_ckpt.load, tmp_path / "nowhere", {})  # a failure leaves its verdict behind
            results.append(round_trip(tmp_path / "ckpt"))
            dist.destroy_process_group()
        return results

    # The fake backend moves no data, so this also shows that the default group is never used.
    assert ranks.run(2, job, init=False) == [[[rank] * 2] * 3 for rank in (0, 1)]
