"""A state with one of everything that is stored differently, whose every part tells which step it is from."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import sharded_ckpt
from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.native.file_names import claim_name
from sharded_ckpt.storage.local import LocalFolder
from tests.support.compare import assert_identical
from tests.support.training import rank_and_size


def table(step, rows=7):
    return torch.rand(rows, 64, generator=torch.Generator().manual_seed(step))


def state_at(step, rows=7):
    rank, size = rank_and_size()
    sharded = table(step, rows)
    if dist.is_initialized():
        sharded = distribute_tensor(sharded, init_device_mesh("cpu", (size,)), [Shard(0)], src_data_rank=None)
    return {
        "sharded": sharded,
        "replicated": torch.full((5,), step),
        "own": torch.tensor([step, rank]),
        "history": [step] * 400,  # too long for the manifest
        "step": step,
    }


def _local(state):
    return {key: value.to_local() if hasattr(value, "to_local") else value for key, value in state.items()}


def save(path, step, rows=7, **options):
    sharded_ckpt.save(path, state_at(step, rows), **options)


def loaded_step(path, rows=7, **options):
    """Load, check that every part is from one step, and return that step."""
    state = state_at(0, rows)
    report = sharded_ckpt.load(path, state, **options)
    expected = state_at(state["step"], rows)
    if report.saved_world_size != rank_and_size()[1]:
        expected["own"][1] = 0
    assert_identical(_local(state), _local(expected))
    return state["step"]


def nodes(root, *names):
    """A working directory for each rank. Ranks with one name share a disk."""
    return [Path(root, str(name)) for name in names]


def move_to(cwds):
    """Within a job: from now on, be on these disks."""
    if dist.is_initialized():
        dist.barrier()
    os.makedirs(cwds[rank_and_size()[0]], exist_ok=True)
    os.chdir(cwds[rank_and_size()[0]])


def on_rank_0(action, *args):
    dist.barrier()
    if dist.get_rank() == 0:
        action(*args)
    dist.barrier()


def data_file(folder, rank):
    (found,) = Path(folder).glob(f"*-rank-{rank:05d}.safetensors")
    return found


def flip_bit(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 0x10
    file.write_bytes(data)


def debris(folder):
    """The names in a folder that its manifest does not account for."""
    described = manifest.decode(Path(folder, manifest.MANIFEST).read_bytes(), str(folder))
    return sorted({*os.listdir(folder)} - {manifest.MANIFEST, *(file.name for file in described.files)})


def never_commit(path):
    """Turn a checkpoint into what a kill just before its commit would have left."""
    (path / manifest.MANIFEST).rename(path / claim_name(manifest.peek(LocalFolder(str(path)))[1], 0))


def before(owner, name, action):
    """Have `action(*args)` run before each call of a function or method. Returns what undoes this."""
    original = getattr(owner, name)

    def preceded(*args, **kwargs):
        action(*args)
        return original(*args, **kwargs)

    setattr(owner, name, preceded)
    return lambda: setattr(owner, name, original)
