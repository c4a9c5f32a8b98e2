"""What a folder of checkpoints holds, which one a run resumes from, and which ones a limit deletes."""

import json
import os
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

import sharded_ckpt
from sharded_ckpt.formats.native.folder import Status
from sharded_ckpt.options import Options
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.runs.catalogue import Listed, scan_levels
from sharded_ckpt.runs.retention import to_delete
from tests.cli.running import as_json
from tests.storage.states import never_commit, nodes
from tests.support import ranks
from tests.support.ranks import our_warnings, the_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def state(step):
    return {"model": {"fc.weight": torch.ones(2)}, "step": step}


def write(path, kind, contents=None):
    time.sleep(0.02)  # file times are coarse
    step = int("".join(filter(str.isdigit, path.name)) or 0)
    contents = state(step) if contents is None else contents
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "dcp":
        dcp.save(contents, checkpoint_id=path)
    elif kind in ("torch", "cut short", "empty"):
        torch.save(contents, path)
    else:
        sharded_ckpt.save(path, contents)
    if kind == "unfinished":
        never_commit(path)
    elif kind == "damaged":
        next(path.glob("*.safetensors")).unlink()
    elif kind in ("cut short", "empty"):
        os.truncate(path, 100 if kind == "cut short" else 0)


WEIGHTS = {"fc.weight": torch.ones(2)}
# What is saved, in order; what `latest` gives; and whether it warns.
RUNS = {
    "torch.save files": ([("step-900.pt", "torch"), ("step-80.pt", "torch")], "step-900.pt", False),
    "DCP folders": ([("step-80", "dcp"), ("step-900", "dcp")], "step-900", False),
    "switched off": ([("step-100", "ours"), ("step-900", "dcp")], "step-900", False),
    "switched on": ([("step-100.pt", "torch"), ("step-900", "ours")], "step-900", False),
    "rolled back": ([("step-900.pt", "torch"), ("step-100", "ours")], "step-100", True),
    "an export beside ours": ([("step-100", "ours"), ("final.pt", "torch", WEIGHTS)], "step-100", False),
    "later weights alone": ([("step-1", "ours"), ("step-9.pt", "torch", WEIGHTS)], "step-1", True),
    "only pretrained weights": ([("model.pt", "torch", WEIGHTS)], None, True),
    "a dataset": ([("data/0001.pt", "torch", WEIGHTS)], None, False),
    "nested": (
        [("v0/checkpoints/a1.ckpt", "ours"), ("v1/checkpoints/a2.ckpt", "ours")],
        "v1/checkpoints/a2.ckpt",
        True,
    ),
    "nested beside shallow": ([("step-1", "ours"), ("eval/step-2", "ours")], "step-1", False),
    "a killed first save": ([("step-1", "unfinished")], None, True),
    "killed twice": ([("step-1", "unfinished"), ("step-2", "unfinished")], None, True),
    "a killed later save": ([("step-1", "ours"), ("step-2", "unfinished")], "step-1", True),
    "a killed torch.save": ([("step-1.pt", "torch"), ("step-2.pt", "cut short")], "step-1.pt", True),
}


@pytest.mark.parametrize(("saves", "expected", "warns"), RUNS.values(), ids=RUNS)
def test_latest(tmp_path, saves, expected, warns):
    for name, *how in saves:
        write(tmp_path / name, *how)
    with our_warnings() as said:
        assert sharded_ckpt.latest(tmp_path) == (expected and str(tmp_path / expected))
    assert len(said) == warns, said


def test_every_rank_agrees_on_another_tools_checkpoint_that_only_one_sees(tmp_path):
    write(tmp_path / "b/run/step-1", "ours")
    write(tmp_path / "b/run/step-2", "dcp")
    assert the_same(ranks.run(2, sharded_ckpt.latest, "run", cwds=nodes(tmp_path, *"ab"))) == "run/step-2"


@pytest.mark.parametrize(
    ("name", "kind"),
    [("step-1", "damaged"), ("step-1.pt", "cut short"), ("v0/step-1", "damaged"), ("step-1.pt", "empty")],
)
def test_damage_is_never_a_fresh_start(tmp_path, name, kind):
    write(tmp_path / name, kind)
    write(tmp_path / "step-2", "unfinished")
    with pytest.raises(sharded_ckpt.CheckpointDamagedError, match="no checkpoint there is complete"):
        sharded_ckpt.latest(tmp_path)


def test_ls_shows_each_state_with_the_recorded_step_and_producer(tmp_path):
    for name, kind in {"1.pt": "torch", "2": "ours", "deep/3": "damaged", "4": "unfinished"}.items():
        write(tmp_path / name, kind)
    (tmp_path / "logs").mkdir()
    assert [
        (each["name"], each["state"], each["step"], each["producer"]) for each in as_json("ls", tmp_path)["checkpoints"]
    ] == [
        ("1.pt", "another tool's", 1, None),
        ("2", "committed", 2, "sharded-ckpt"),
        ("deep/3", "damaged", 3, "sharded-ckpt"),
        ("4", "unfinished", None, None),
    ]
    assert json.loads((tmp_path / "2/sharded_ckpt.json").read_text())["step"] == 2


@given(st.lists(st.sampled_from(Status), max_size=9), st.integers(1, 5), st.integers(0, 9))
def test_a_limit_never_deletes_more_than_stock_nor_what_is_no_checkpoint(older, limit, best):
    states = dict(enumerate([*older, Status.COMMITTED]))
    catalogue = [Listed(str(number), "", state, number=number) for number, state in reversed(states.items())]
    protected = {str(len(older)), *(each.name for each in catalogue if each.is_whole and each.number == best)}
    doomed = to_delete(catalogue, limit, protected)
    by_stock = [each for each in reversed(catalogue) if each.name not in protected]
    by_stock = by_stock[: max(0, len(catalogue) - max(limit, len(protected)))]
    assert set(doomed) <= set(by_stock) and all(each.state is not Status.NONE for each in doomed)
    whole = [each for each in catalogue if each.is_whole]
    assert len(set(whole) - set(doomed)) == min(len(whole), max(limit, len(protected)))


def test_another_tools_checkpoint_takes_its_place_among_ours(tmp_path):
    for name, kind in {"step-1": "ours", "step-2.pt": "torch", "step-3": "ours"}.items():
        write(tmp_path / name, kind)
    levels = scan_levels(Team("search", (0,), 60), str(tmp_path), Options())
    assert [each.name for each in next(levels)] == ["step-3", "step-2.pt", "step-1"]


def test_stock_weights_do_not_stand_in_for_a_lost_manifest(tmp_path):
    write(tmp_path / "step-1", "ours")
    torch.save(WEIGHTS, tmp_path / "step-1/pytorch_model.bin")
    (tmp_path / "step-1/sharded_ckpt.json").unlink()
    for call, path in ((sharded_ckpt.latest, tmp_path), (sharded_ckpt.read, tmp_path / "step-1")):
        with pytest.raises(sharded_ckpt.CheckpointDamagedError):
            call(path)
