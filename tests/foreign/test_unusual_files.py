"""Files that are old, new, damaged or incomplete in ways that only a part of a load would meet."""

import collections

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.fsdp import fully_shard

import sharded_ckpt
from tests.storage.states import flip_bit, nodes
from tests.support import ranks
from tests.support.ranks import error_of, the_same


@pytest.mark.parametrize("disks", ["aa", "ab"])
@pytest.mark.parametrize("tool", ["torch.save", "DCP"])
def test_a_flipped_bit_is_caught_when_each_rank_reads_only_a_slice(tmp_path, tool, disks):
    (tmp_path / "a").mkdir()
    state = {"model": nn.Linear(200, 200).state_dict()}
    if tool == "DCP":
        dcp.save(state, checkpoint_id=tmp_path / "a/ckpt", no_dist=True)
    else:
        torch.save(state, tmp_path / "a/ckpt")
    flip_bit(next(tmp_path.glob("a/ckpt/*.distcp"), tmp_path / "a/ckpt"), 120_000)

    def job():
        model = fully_shard(nn.Linear(200, 200))
        before = model.weight.to_local().clone()
        return error_of(sharded_ckpt.load, "ckpt", {"model": model}), torch.equal(model.weight.to_local(), before)

    message, unchanged = the_same(ranks.run(2, job, cwds=nodes(tmp_path, *disks)))
    assert "fail their checksum" in message and unchanged


@pytest.mark.skipif(not hasattr(dcp, "HuggingFaceStorageWriter"), reason="this torch cannot write them")
def test_sharded_safetensors_without_their_last_file(tmp_path):
    def save():
        writer = dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True)
        dcp.save(fully_shard(nn.Linear(4, 6)).state_dict(), storage_writer=writer)

    ranks.run(2, save)
    max(tmp_path.glob("shard-*.safetensors")).unlink()
    assert "has shape [6, 4] here, but [3, 4]" in error_of(sharded_ckpt.load, tmp_path, {"model": nn.Linear(4, 6)})
    with pytest.warns(UserWarning, match="last rank's file is missing"):
        sharded_ckpt.read(tmp_path)


def test_an_ordered_dict_as_python_2_pickled_it(tmp_path):
    class Old:
        def __reduce__(self):
            return collections.OrderedDict, ([["layer.weight", torch.ones(2)]],)

    torch.save(Old(), tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    assert sharded_ckpt.read(tmp_path / "old.pth")["model"]["layer.weight"].tolist() == [1, 1]


def test_fp4_in_safetensors(tmp_path):
    bits = torch.arange(12, dtype=torch.uint8).view(3, 4)
    save_file({"packed": bits.view(torch.float4_e2m1fn_x2)}, tmp_path / "model.safetensors")
    packed = sharded_ckpt.read(tmp_path / "model.safetensors")["model"]["packed"]
    assert packed.dtype == torch.float4_e2m1fn_x2 and torch.equal(packed.view(torch.uint8), bits)
