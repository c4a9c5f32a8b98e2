"""DeepSpeed's own folders, written by DeepSpeed."""

import shutil
import sys

import pytest
import torch
import torch.distributed as dist

import sharded_ckpt
from tests.foreign.runs import SAVED_STEP, assert_is_saved_state, assert_resumes, later_losses, resume, start
from tests.support import layouts, ranks
from tests.support.compare import assert_identical
from tests.support.ranks import error_of, the_same
from tests.support.training import Net
from tests.support.versions import older_than

ALIGNED = () if older_than("deepspeed", "0.20") else ("aligned",)
EXACT = ("zero0-fp32", "zero1-fp32", "zero2-round-robin", "zero3-fp32", "zero3-subgroups")
ROUNDED = ("zero2-fp16", "zero3-bf16", "zero1-fp32-grads-bf16")


def _partly_frozen(seed):
    model = Net(seed)
    model.blocks[0].requires_grad_(False)
    return model


def _two_groups(parameters):
    parameters = [each for each in parameters if each.requires_grad]
    groups = [{"params": [each for each in parameters if each.ndim == n], "weight_decay": n / 10} for n in (2, 1)]
    return torch.optim.AdamW(groups, lr=0.02)


def _save_all(root):
    runs = {layout: start(layout, 2) for layout in (*EXACT, *ROUNDED)}
    runs["frozen"] = start("zero3-subgroups", 2, make_model=_partly_frozen, make_optimizer=_two_groups)
    if ALIGNED:
        runs["aligned"] = layouts.DeepSpeedRun(Net(), layouts.deepspeed_config(2, parameter_alignment=True))
    for name, run in runs.items():
        run.train(range(1))
        run.model.save_checkpoint(root / name)
        run.train(range(1, SAVED_STEP))
        run.model.save_checkpoint(root / name, client_state={"epoch": 5})
        if name in (*ROUNDED, "frozen"):
            sharded_ckpt.save(root / f"{name}-ours", {"model": run.model, "optimizer": run.optimizer})


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    root = tmp_path_factory.mktemp("deepspeed")
    ranks.run(2, _save_all, root, timeout=300)
    return root


@pytest.mark.parametrize("name", [*EXACT, *ALIGNED])
def test_read_follows_latest_and_gives_plain_names(saves, name):
    tree = sharded_ckpt.read(saves / name)
    assert tree.keys() == {"model", "optimizer", "scheduler", "epoch"}
    assert_is_saved_state(tree["model"], tree["optimizer"])
    assert tree["model"]["head.weight"] is tree["model"]["embed.weight"]
    assert sharded_ckpt.read(saves / name / "global_step1")["scheduler"]["last_epoch"] == 1
    sharded_ckpt.verify(saves / name)


@pytest.mark.parametrize("name", [*ROUNDED, "frozen"])
def test_masters_frozen_weights_and_loss_scale_equal_the_live_engines(saves, name):
    theirs, ours = sharded_ckpt.read(saves / name), sharded_ckpt.read(saves / f"{name}-ours")
    assert theirs["model"]["gate.weight"].dtype == torch.float32
    assert_identical(dict(theirs["model"]), dict(ours["model"]))
    assert_identical(theirs["optimizer"]["state"], ours["optimizer"]["state"])
    assert theirs["optimizer"]["param_groups"] == ours["optimizer"]["param_groups"]
    engines = [tree["optimizer"]["deepspeed"] | {"lr_scheduler": None} for tree in (theirs, ours)]
    assert engines[0] == engines[1] and ("loss_scale" in engines[0]) == name.endswith("fp16")


def test_resumes_at_another_world_size_without_deepspeed(saves):
    def resume_all():
        # The ranks start with it loaded. From here on, importing any part of it fails.
        sys.modules.update({name: None for name in sys.modules if name.partition(".")[0] == "deepspeed"})
        return [resume(saves / name, target, 3) for name in EXACT for target in ("fsdp2", "fsdp1-full")]

    assert the_same(ranks.run(3, resume_all)) == [later_losses()] * 2 * len(EXACT)


def test_resumes_when_only_rank_0_may_look(saves):
    assert_resumes(saves / "zero3-subgroups", 3, "fsdp2", read_from="rank0", memory_budget="8KiB")


def test_an_engine_gets_its_counters_and_scheduler_with_its_optimizer(saves):
    def resume_engine(source, target):
        run = start(target, 3, seed=1)
        report = sharded_ckpt.load(saves / source, {"model": run.model, "optimizer": run.optimizer})
        assert (run.model.global_steps, report.saved_world_size, report.not_carried) == (SAVED_STEP, 2, [])
        return run.train(range(SAVED_STEP, 7))

    pairs = [("zero1-fp32", "zero3-fp32"), ("zero3-subgroups", "zero2-fp32")]
    assert the_same(ranks.run(3, lambda: [resume_engine(*pair) for pair in pairs])) == [later_losses()] * 2


def _save_on_own_disks():
    for stage in (2, 3):
        config = layouts.deepspeed_config(stage) | {"checkpoint": {"use_node_local_storage": True}}
        run = layouts.DeepSpeedRun(Net(), config)
        run.train(range(SAVED_STEP))
        run.model.save_checkpoint(f"zero{stage}")


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    root = tmp_path_factory.mktemp("nodes")
    nodes = [root / f"node{number}" for number in range(3)]
    ranks.run(2, _save_on_own_disks, cwds=nodes, env={"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"})
    assert [len(list(node.rglob("*_optim_states.pt"))) for node in nodes] == [2, 2, 0]
    return nodes


@pytest.mark.parametrize("path", ["zero2", "zero3"])
@pytest.mark.parametrize("order", [(1, 0), (2, 1, 0)])
def test_resumes_from_node_local_disks_in_any_order(nodes, path, order):
    assert_resumes(path, len(order), "fsdp2", "ddp", cwds=[nodes[number] for number in order])


def test_each_rank_may_pass_the_path_of_its_own_disk(nodes):
    losses = ranks.run(2, lambda: resume(nodes[1 - dist.get_rank()] / "zero3", "fsdp2", 2))
    assert the_same(losses) == later_losses()


def _error_on_two_ranks(path, cwds):
    return the_same(ranks.run(2, lambda: error_of(resume, path, "ddp", 2), cwds=cwds))


@pytest.mark.parametrize(
    ("path", "kept", "lost"),
    [("zero2", 0, "zero_pp_rank_1_mp_rank_00_optim_states.pt"), ("zero3", 1, "rank_0_mp_rank_00_model_states.pt")],
)
def test_every_rank_names_a_file_that_is_gone(nodes, path, kept, lost):
    assert lost in _error_on_two_ranks(path, [nodes[2], nodes[kept]])


def test_files_of_different_saves_are_never_mixed(saves, tmp_path):
    name, disks = "zero_pp_rank_1_mp_rank_00_optim_states.pt", [tmp_path / "a", tmp_path / "b"]
    for disk in disks:
        shutil.copytree(saves / "zero1-fp32" / "global_step3", disk / "last")
    shutil.copy(saves / "zero1-fp32" / "global_step1" / name, disks[1] / "last")
    assert f"see different files at last/{name}" in _error_on_two_ranks("last", disks)
    assert "its step count is not rank 0's" in error_of(sharded_ckpt.read, disks[1] / "last")


def test_weights_load_when_the_optimizer_files_were_deleted(saves, tmp_path):
    shutil.copytree(saves / "zero1-fp32", tmp_path / "slim", ignore=shutil.ignore_patterns("*optim_states.pt"))
    model = Net(1)
    sharded_ckpt.load(tmp_path / "slim", {"model": model})
    assert_identical(model.state_dict(), sharded_ckpt.read(saves / "zero1-fp32")["model"])
    assert "optim_states.pt" in error_of(resume, tmp_path / "slim", "plain", 1)


def test_model_parallel_folders_are_refused(saves, tmp_path):
    shutil.copytree(saves / "zero1-fp32" / "global_step3", tmp_path / "split")
    shutil.copy(tmp_path / "split/mp_rank_00_model_states.pt", tmp_path / "split/mp_rank_01_model_states.pt")
    assert "tensor, pipeline or expert parallelism" in error_of(sharded_ckpt.read, tmp_path / "split")
