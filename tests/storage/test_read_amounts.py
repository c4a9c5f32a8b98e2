"""A rank reads little more than the bytes that it needs."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import sharded_ckpt
from sharded_ckpt.storage import local
from tests.storage.states import before
from tests.support import ranks


def state_from(seed):
    mesh, generator = init_device_mesh("cpu", (dist.get_world_size(),)), torch.Generator().manual_seed(seed)
    wholes = {str(rows): torch.rand(rows, 1000, generator=generator) for rows in (6000, 3000, 9000)}
    return {name: distribute_tensor(each, mesh, [Shard(0)], src_data_rank=None) for name, each in wholes.items()}


def share_read(path):
    counts = []
    before(local.FileReader, "read_into", lambda _, buffer, offset: counts.append(len(buffer)))
    sharded_ckpt.load(path, state := state_from(1), memory_budget="4MiB")
    assert all(torch.equal(each.to_local(), state[name].to_local()) for name, each in state_from(0).items())
    return sum(counts) / sum(each.to_local().nbytes for each in state.values())


# At another size, each of the three tensors has a block or two at the edges of a rank's rows.
@pytest.mark.parametrize(("size", "most"), [(2, 1.04), (3, 1.35)])
def test_a_rank_reads_each_block_that_it_needs_once(tmp_path, size, most):
    ranks.run(2, lambda: sharded_ckpt.save(tmp_path, state_from(0)))
    shares = ranks.run(size, share_read, tmp_path)
    assert len(shares) == size and all(1 <= share < most for share in shares), shares
