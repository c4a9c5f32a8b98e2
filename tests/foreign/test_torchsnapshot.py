"""Snapshots that torchsnapshot took on two ranks. make_snapshot.py says what is in them."""

import pytest
import torch
import torch.distributed as dist

import sharded_ckpt
from tests.foreign.make_snapshot import TABLE, sharded_table
from tests.foreign.runs import assert_resumes
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.ranks import error_of, the_same


@pytest.mark.parametrize("name", ["files", "batched"])
def test_resumes_at_another_world_size(snapshots, name):
    assert_resumes(snapshots / name, 3, "fsdp2", "fsdp1-full")


@pytest.mark.parametrize("name", ["files", "batched"])
def test_read_gives_whole_tables_and_plain_values(snapshots, name):
    tree = sharded_ckpt.read(snapshots / name)
    assert_identical(tree["tables"], {"rows": TABLE, "a/b%": TABLE})
    assert_identical(
        tree["odd"], {"values": [1.5, b"\xff", True, "x", None, {3: torch.ones(2, dtype=torch.complex64)}]}
    )
    assert_identical(tree["own"], {"position": 10, "expert": torch.zeros(2), "pair": (0, torch.ones(1))})
    sharded_ckpt.verify(snapshots / name)


def test_tables_reshard_and_each_rank_gets_its_own_values(snapshots):
    def load():
        table = sharded_table(1, [1, 0])
        table.local_tensor().zero_()
        state = {"tables": {"rows": table, "a/b%": torch.empty(7, 5)}, "own": None}
        sharded_ckpt.load(snapshots / "batched", state, read_from="rank0")
        assert torch.equal(table.local_tensor(), TABLE[:, :3] if dist.get_rank() else TABLE[:, 3:])
        return state["own"]["position"], state["own"]["expert"].tolist(), state["own"]["pair"][0]

    assert ranks.run(2, load) == [(10, [0.0, 0.0], 0), (11, [1.0, 1.0], 1)]


def test_parameters_that_differ_between_ranks_are_refused_at_another_world_size(snapshots):
    def load():
        state = {"own": {"position": 0, "expert": torch.nn.Parameter(torch.empty(2)), "pair": None}}
        return error_of(sharded_ckpt.load, snapshots / "files", state)

    assert "own.expert was different on each rank" in the_same(ranks.run(3, load))
