"""Folders that torch.distributed.checkpoint wrote."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict

import sharded_ckpt
from tests.foreign.runs import SAVED_STEP, assert_is_saved_state, assert_resumes, start, trained
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.ranks import error_of, the_same
from tests.support.training import Net, adamw, gathered
from tests.support.versions import older_than


def _save_all(root):
    run = start("fsdp2", 2)
    run.train(range(SAVED_STEP))
    weights, optimizer = get_state_dict(run.model, run.optimizer)
    state = {"model": weights, "optimizer": optimizer, "scheduler": run.scheduler.state_dict(), "step": SAVED_STEP}
    dcp.save(state, checkpoint_id=root / "named")
    dcp.save(state, checkpoint_id="local")
    dcp.save(state | {"optimizer": run.optimizer.state_dict()}, checkpoint_id=root / "positional")
    dcp.save(weights, checkpoint_id=root / "bare")
    distributed = "save_sharded" if older_than("torch", "2.9") else "save_distributed"
    writers = [
        dcp.HuggingFaceStorageWriter(str(root / "shards"), **{distributed: True}),
        dcp.FileSystemWriter(root / "serialized", serialization_format=SerializationFormat.SAFETENSORS),
    ]
    for writer in writers:
        dcp.save({name: value.clone() for name, value in weights.items()}, storage_writer=writer)  # untied
    return {name: gathered(value) for name, value in weights.items()}


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    root = tmp_path_factory.mktemp("dcp")
    weights, _ = ranks.run(2, _save_all, root, cwds=[root / "node0", root / "node1"])
    return root, weights


@pytest.mark.parametrize("name", ["named", "positional"])
def test_resumes_at_another_world_size(saves, name):
    assert_resumes(saves[0] / name, 3, "ddp", "fsdp2", "fsdp1-full")


def test_resumes_from_node_local_disks_and_from_rank_0_alone(saves):
    root, _ = saves
    assert_resumes("local", 3, "fsdp2", cwds=[root / f"node{number}" for number in (2, 1, 0)])
    assert_resumes(root / "named", 2, "ddp", read_from="rank0")


def test_read_gives_the_nested_tree(saves):
    tree = sharded_ckpt.read(saves[0] / "named")
    assert_is_saved_state(tree["model"], tree["optimizer"])
    assert (tree["step"], tree["optimizer"]["param_groups"][0]["betas"]) == (SAVED_STEP, (0.9, 0.999))
    sharded_ckpt.verify(saves[0] / "named")


def test_weights_alone_in_each_form(saves):
    root, weights = saves
    forms = [root / name for name in ("bare", "shards", "serialized")]

    def load(path):
        run = start("fsdp2", 3, seed=1)
        sharded_ckpt.load(path, {"model": run.model})
        return {name: gathered(value) for name, value in run.model.state_dict().items()}

    for results in ranks.run(3, lambda: list(map(load, forms))):
        assert_identical(results, [weights] * 3)
    for path in forms:
        sharded_ckpt.verify(path)


def test_integer_keys_and_empty_dicts_come_back_to_live_objects(tmp_path):
    def schedulers(optimizer):
        stepped = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5])
        return {"stepped": stepped, "custom": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)}

    saved = schedulers(trained()[1])
    saved["stepped"].step()
    dcp.save(saved, checkpoint_id=tmp_path, no_dist=True)
    live = schedulers(adamw(Net().parameters()))
    sharded_ckpt.load(tmp_path, live)
    for key in saved:
        assert_identical(live[key].state_dict(), saved[key].state_dict())


def test_missing_short_and_damaged_files_are_named(saves, tmp_path):
    path = shutil.copytree(saves[0] / "named", tmp_path / "ckpt")
    first, second = path / "__0_0.distcp", path / "__1_0.distcp"
    data = bytearray(first.read_bytes())
    data[data.index(saves[1]["blocks.0.up.weight"][0].numpy().tobytes())] ^= 1
    first.write_bytes(data)
    second.write_bytes(second.read_bytes()[:-1])
    assert "__1_0.distcp has" in error_of(sharded_ckpt.load, path, {"model": Net()})
    second.unlink()
    assert "__1_0.distcp" in the_same(ranks.run(2, lambda: error_of(sharded_ckpt.load, path, {"model": Net()})))
    listed = error_of(sharded_ckpt.verify, path)
    assert "__1_0.distcp is missing" in listed and "fail their checksum" in listed
    (path / ".metadata").unlink()
    assert "is an incomplete checkpoint" in error_of(sharded_ckpt.read, path)
