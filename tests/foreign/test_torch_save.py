"""Files of torch.save, and folders of them."""

import collections
import datetime
import importlib.util
import itertools
import os
import random
import resource
import zipfile

import fsspec
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded_ckpt
from tests.foreign.runs import (
    LAST_STEP,
    SAVED_STEP,
    assert_is_saved_state,
    assert_resumes,
    later_losses,
    resume,
    start,
    trained,
)
from tests.layouts import test_torchrec as torchrec_runs
from tests.storage.states import never_commit
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.ranks import error_of, the_same
from tests.support.s3 import bucket, s3_port  # noqa: F401
from tests.support.training import Net


def save_plain(path, **kwargs):
    model, optimizer, scheduler = trained()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    torch.save(state | {"step": SAVED_STEP}, path, **kwargs)


def test_plain_dict_resumes_under_every_kind_of_layout(tmp_path):
    save_plain(tmp_path / "ckpt.pt")
    targets = ("zero-redundancy", "fsdp2", "fsdp1-full", "fsdp1-full-orig", "zero2-round-robin", "zero3-subgroups")
    assert_resumes(tmp_path / "ckpt.pt", 3, *targets)


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}])
def test_read_gives_the_weights_and_the_optimizer_state(tmp_path, options):
    save_plain(tmp_path / "ckpt.pt", **options)
    tree = sharded_ckpt.read(tmp_path / "ckpt.pt")
    assert_is_saved_state(tree["model"], tree["optimizer"], exact=True)
    assert tree["model"]["head.weight"] is tree["model"]["embed.weight"]
    assert tree["step"] == SAVED_STEP
    sharded_ckpt.verify(tmp_path / "ckpt.pt")


def test_a_long_file_of_every_kind_of_tensor_comes_back_as_torch_load_gives_it(tmp_path):
    """Past its first few tensors, the parser takes a shortcut."""
    shapes = [(), (0,), (3,), (300, 2), (70_000,), (2, 3, 4), (1, 2, 1, 2), (1,) * 9]
    dtypes = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex128, torch.float8_e5m2]
    saved = {}
    for number, (shape, dtype) in enumerate(itertools.product(shapes, dtypes * 2)):
        tensor = (torch.rand(shape) * 9).to(dtype)
        turned = (torch.rand(3, 4) + number)[1:, 1:].t()
        parameter, conjugate = nn.Parameter(torch.rand(2)), torch.rand(2, dtype=torch.complex64).conj()
        saved[str(number)] = [tensor, tensor, turned, turned[0], parameter, conjugate, torch.rand(2).requires_grad_()]
    torch.save(saved, tmp_path / "a.pt")
    tree = sharded_ckpt.read(tmp_path / "a.pt")
    assert_identical(tree, {key: [each.detach() for each in tensors] for key, tensors in saved.items()})
    assert all(first is second for first, second, *_ in tree.values())


@pytest.mark.parametrize("protocol", [2, 5])
def test_values_and_views_come_back_as_torch_load_gives_them(tmp_path, protocol):
    base = torch.randn(6, 8)
    tensors = {
        "views": [base, base.t(), base[2:5, 1::3], base[0, 0], base[:0], base[1].expand(3, 8)],
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "dtypes": [base.to(dtype) for dtype in (torch.bfloat16, torch.bool, torch.float8_e4m3fn, torch.complex64)],
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "parameter": nn.Parameter(base.clone()),
    }
    values = {
        "numbers": (2**80, -1, 1e300, float("inf"), 1j, None, True),
        "text": ["é", b"\x00\xff", b"", bytearray(b"x")],
        "containers": [{1, 2}, frozenset("a"), collections.Counter("aab"), collections.deque([1], 3), {(1, 2): {}}],
        "torch": [torch.Size([1, 2]), torch.float16, torch.device("cuda", 3)],
        "numpy": [np.random.get_state(), np.float32(2), np.arange(6).reshape(2, 3).T, np.array(["ab"])],
        "python": random.getstate(),
    }
    sparse, quantized = base.relu().to_sparse(), torch.quantize_per_tensor(base, 0.1, 0, torch.qint8)
    torch.save({**tensors, **values, "odd": [sparse, quantized]}, tmp_path / "a.pt", pickle_protocol=protocol)
    tree = sharded_ckpt.read(tmp_path / "a.pt", memory_budget="1KiB")
    odd = tree.pop("odd")
    assert_identical(tree, tensors | values)
    assert torch.equal(odd[0].to_dense(), base.relu()) and torch.equal(odd[1], quantized)


def test_a_file_saved_from_a_gpu_loads_without_one(tmp_path):
    def save():
        torch.serialization.register_package(0, lambda storage: "cuda:7", lambda storage, location: None)
        save_plain(tmp_path / "ckpt.pt")

    ranks.run(1, save, init=False)
    assert b"cuda:7" in (tmp_path / "ckpt.pt").read_bytes()
    assert resume(tmp_path / "ckpt.pt", "plain", 1) == later_losses()


def test_bare_weights_are_the_model(tmp_path):
    model = trained()[0]
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    assert_identical(sharded_ckpt.read(tmp_path / "weights.pt"), {"model": model.state_dict()})
    state = {"model": Net(1), "scale": torch.empty(6)}
    sharded_ckpt.load(tmp_path / "weights.pt", state)
    assert_identical(state["model"].state_dict(), model.state_dict())
    assert_identical(state["scale"], model.scale)


def test_wrapper_prefixes_go_but_a_submodule_called_module_stays(tmp_path):
    def save():
        model, optimizer, _ = trained()
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
        assert "_orig_mod.module.gate.bias" in wrapped.state_dict()
        saved = optimizer.state_dict()
        saved["param_groups"][0]["param_names"] = [name for name, _ in wrapped.named_parameters()]
        torch.save({"model": wrapped.state_dict(), "optimizer": saved}, tmp_path / "wrapped.pt")

    ranks.run(1, save)
    assert resume(tmp_path / "wrapped.pt", "plain", 1, keys=("model", "optimizer")) == later_losses()
    holder = nn.ModuleDict({"module": Net(1)})
    sharded_ckpt.load(tmp_path / "wrapped.pt", {"model": holder})
    assert torch.equal(holder["module"].gate.bias, trained()[0].gate.bias)


def save_as_composer(path):
    """Composer is no dependency of the suite. The layout follows `State.state_dict` in its source."""
    model, optimizer, scheduler = trained()
    state = {
        "model": model.state_dict(),
        "optimizers": {"AdamW": optimizer.state_dict()},
        "schedulers": {"CosineAnnealingLR": scheduler.state_dict()},
        "timestamp": {"Timestamp": {"batch": SAVED_STEP, "total_wct": datetime.timedelta(seconds=5)}},
    }
    torch.save({"state": state, "rng": [{"python": random.getstate(), "numpy": np.random.get_state()}]}, path)


def test_only_rank_0_opens_a_monolithic_file(tmp_path):
    nodes = [tmp_path / f"node{rank}" for rank in range(3)]
    for node in nodes:
        node.mkdir()
        (node / "ep1.pt").write_bytes(b"not for this rank to open")
    save_as_composer(nodes[0] / "ep1.pt")
    targets = ("fsdp1-full", "fsdp1-full-orig", "fsdp2")
    assert_resumes("ep1.pt", 3, *targets, cwds=nodes, read_from="rank0", memory_budget="8KiB")
    tree = sharded_ckpt.read(nodes[0] / "ep1.pt")
    assert list(tree) == ["state", "rng"]
    assert_is_saved_state(tree["state"]["model"], tree["state"]["optimizers"]["AdamW"], exact=True)


def test_only_rank_0_opens_the_file_for_sharded_tensors_and_their_fused_optimizer(tmp_path):
    if not importlib.util.find_spec("torchrec"):
        pytest.skip("needs torchrec")

    def save():
        run = torchrec_runs.Run("plain", "adagrad", 0)
        run.train(range(SAVED_STEP))
        torch.save({key: value.state_dict() for key, value in run.state.items()}, tmp_path / "node0/whole.pt")
        return run.train(range(SAVED_STEP, LAST_STEP))

    def load():
        run = torchrec_runs.Run("table", "adagrad", 1)
        assert type(run.model.state_dict()[torchrec_runs.USERS]).__name__ == "ShardedTensor"
        sharded_ckpt.load("whole.pt", run.state, memory_budget="8KiB")
        return run.train(range(SAVED_STEP, LAST_STEP))

    (tmp_path / "node0").mkdir()
    (expected,) = ranks.run(1, save)
    losses = ranks.run(2, load, cwds=[tmp_path / "node0", tmp_path / "node1"])
    assert the_same(losses) == pytest.approx(expected, rel=1e-4)


def _load_large_table(path, rows):
    from torch.distributed._shard import sharded_tensor
    from torch.distributed._shard.sharding_spec import ChunkShardingSpec

    table = sharded_tensor.ones(ChunkShardingSpec(1, ["rank:0/cpu", "rank:1/cpu"]), rows, 1024)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    sharded_ckpt.load(path, {"table": table}, read_from="rank0", memory_budget="16MiB")
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
    expected = torch.arange(rows).view(-1, 1) + torch.arange(512) + 512.0 * dist.get_rank()
    assert torch.equal(table.local_tensor(), expected)
    return grown


@pytest.mark.parametrize("zipped", [True, False])
def test_a_tensor_larger_than_the_budget_is_read_in_parts(tmp_path, zipped):
    rows = 40_000  # 164 MB
    table = torch.arange(rows).view(-1, 1) + torch.arange(1024.0)
    torch.save({"table": table, "step": 1}, tmp_path / "large.pt", _use_new_zipfile_serialization=zipped)
    assert max(ranks.run(2, _load_large_table, tmp_path / "large.pt", rows)) < (16 + 32) * 2**20
    (tmp_path / "large.pt").unlink()


def test_a_stale_file_of_the_same_size_on_another_node_is_not_read(tmp_path):
    nodes = [tmp_path / "node0", tmp_path / "node1"]
    for value, node in enumerate(nodes):
        node.mkdir()
        torch.save({"x": torch.full((2, 4), float(value))[0], "step": 1}, node / "last.pt")

    def load():
        state = {"x": torch.ones(4) * 7}
        sharded_ckpt.load("last.pt", state)
        return state["x"].tolist()

    assert ranks.run(2, load, cwds=nodes) == [[0.0] * 4] * 2


def _save_as_olmo(folder, model, optimizer):
    """OLMo is no dependency of the suite. These are the FSDP calls and file names of its FullCheckpointer."""
    from torch.distributed.fsdp import FullStateDictConfig, FullyShardedDataParallel, StateDictType

    run = start("fsdp1-full-orig", 2)
    run.train(range(SAVED_STEP))
    config = FullStateDictConfig(offload_to_cpu=False)
    with FullyShardedDataParallel.state_dict_type(run.model, StateDictType.FULL_STATE_DICT, config):
        weights = run.model.state_dict()
    # On CPU, FSDP's own optim_state_dict mixes up the moments, so the unwrapped run's stand in, under the same names.
    names = {parameter: name for name, parameter in model.named_parameters()}
    group = {**optimizer.param_groups[0], "params": list(names.values()), "param_names": list(names.values())}
    if dist.get_rank() == 0:
        torch.save(weights, folder / "model.pt")
        state = {names[parameter]: each for parameter, each in optimizer.state.items()}
        torch.save({"state": state, "param_groups": [group]}, folder / "optim.pt")
        torch.save({"global_step": SAVED_STEP, "rng": {"numpy": np.random.get_state()}}, folder / "train.pt")


def _resume_olmo_and_save(folder, later):
    assert "LOCAL_WORLD_SIZE" not in os.environ
    run = start("fsdp1-full-orig", 3, seed=1)
    state = {"model": run.model, "optimizer": run.optimizer, "global_step": None}
    sharded_ckpt.load(folder, state)
    run.scheduler.last_epoch = state["global_step"]
    losses = run.train([SAVED_STEP])
    with ranks.our_warnings() as warned:
        sharded_ckpt.save(later, run.state)
    assert not warned
    again = start("fsdp1-full-orig", 3, seed=2)
    sharded_ckpt.load(later, again.state)
    rest = range(SAVED_STEP + 1, LAST_STEP)
    continued = run.train(rest)
    assert again.train(rest) == continued
    return losses + continued


def test_every_rank_restores_from_an_unsharded_folder_and_the_next_sharded_save_is_exact(tmp_path):
    ranks.run(2, _save_as_olmo, tmp_path, *trained()[:2])
    losses = ranks.run(3, _resume_olmo_and_save, tmp_path, tmp_path / "later", env={"LOCAL_WORLD_SIZE": None})
    assert the_same(losses) == later_losses()
    state = sharded_ckpt.read(tmp_path / "later")["optimizer"]["state"]
    assert {float(each["step"]) for each in state.values()} == {SAVED_STEP + 1}


def test_loads_from_a_bucket(tmp_path, bucket):  # noqa: F811
    save_plain(tmp_path / "ckpt.pt")
    bucket.filesystem.put_file(str(tmp_path / "ckpt.pt"), f"{bucket.name}/run/ckpt.pt")
    assert_resumes(f"{bucket.url}/run/ckpt.pt", 2, "fsdp2", storage_options=bucket.options)


def test_a_folder_at_a_url(tmp_path):
    with fsspec.open(f"memory://{tmp_path.name}/model.pt", "wb") as file:
        torch.save(Net().state_dict(), file)
    assert_identical(sharded_ckpt.read(f"memory://{tmp_path.name}"), {"model": Net().state_dict()})


def test_ours_wins_once_it_is_complete(tmp_path):
    torch.save(Net().state_dict(), tmp_path / "model.pt")
    sharded_ckpt.save(tmp_path, {"model": Net(1)})
    assert torch.equal(sharded_ckpt.read(tmp_path)["model"]["scale"], Net(1).scale)
    never_commit(tmp_path)
    with pytest.warns(UserWarning, match="the other tool's checkpoint there is used"):
        assert torch.equal(sharded_ckpt.read(tmp_path)["model"]["scale"], Net().scale)


def test_damage_is_found_by_verify_and_by_load(tmp_path):
    path, marker = tmp_path / "a.pt", torch.full((5000,), 7.0)
    torch.save({"x": marker, "step": 1}, path)
    data = bytearray(path.read_bytes())
    data[data.index(marker[:8].numpy().tobytes()) + 100] ^= 1
    path.write_bytes(data)
    assert "fail their checksum" in error_of(sharded_ckpt.verify, path)
    assert "fail their checksum" in error_of(sharded_ckpt.read, path)
    path.write_bytes(data[:-100])
    assert "a.pt is damaged: it is truncated" in error_of(sharded_ckpt.read, path)


def test_what_cannot_be_read_says_what_to_do(tmp_path):
    torch.save(nn.Linear(1, 1), tmp_path / "module.pt")
    assert "pickled torch.nn.modules.linear.Linear and not a dict" in error_of(
        sharded_ckpt.read, tmp_path / "module.pt"
    )
    (tmp_path / "notes.txt").write_text("hello")
    assert "is not a checkpoint" in error_of(sharded_ckpt.read, tmp_path / "notes.txt")
    assert "is not a checkpoint" in error_of(sharded_ckpt.read, tmp_path)
    save_plain(tmp_path / "a.pt")
    with (
        zipfile.ZipFile(tmp_path / "a.pt") as old,
        zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert "was compressed" in error_of(sharded_ckpt.read, tmp_path / "b.pt")
