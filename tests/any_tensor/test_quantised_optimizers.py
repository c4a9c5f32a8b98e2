"""Quantised optimizer state resumes to the bit, is moved where its blocks line up, and is otherwise rounded once."""

import pytest
import torch
import torch.distributed as dist

import sharded_ckpt
from tests.any_tensor.runs import decoded, local_state, start
from tests.cli.running import as_json, cli, data_files, flip
from tests.support import ranks
from tests.support.compare import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:Not everything")
SAME_LAYOUT = [
    *((layout, kind) for layout in ("ddp", "fsdp2") for kind in ("AdamW8bit", "AdamW4bit", "AdamWFp8")),
    *((layout, "bitsandbytes") for layout in ("ddp", "zero-redundancy", "fsdp1-full", "fsdp1-full-orig")),
    *((layout, "bitsandbytes") for layout in ("zero2-fp32", "zero3-fp32")),
]


def test_the_same_layout_resumes_to_the_bit(tmp_path):
    def job():
        for number, (layout, kind) in enumerate(SAME_LAYOUT):
            run, resumed = start(layout, kind), start(layout, kind, seed=1)
            run.train(range(3))
            path = tmp_path / f"{layout} {kind}"
            sharded_ckpt.save_async(path, run.state).wait() if number % 2 else sharded_ckpt.save(path, run.state)
            report = sharded_ckpt.load(path, resumed.state, read_from="rank0" if number % 3 else "auto")
            assert not report.not_carried, (layout, kind, report)
            if layout in ("ddp", "fsdp2"):
                held = local_state(run.optimizer)
                assert any(type(each.get("exp_avg")) is tuple or "absmax1" in each for each in held)
                assert_identical(local_state(resumed.optimizer), held, f"{layout} {kind}")
            assert resumed.train(range(3, 6)) == run.train(range(3, 6)), (layout, kind)

    ranks.run(2, job)


def moments(path):
    """Each as numbers, by the library's own decoder where `read` gives its class or its entries."""
    import bitsandbytes.functional as bnb

    found = {}
    for name, state in sharded_ckpt.read(path)["optimizer"]["state"].items():
        state = state | state.get("__bnb_optimizer_quant_state__", {})
        for number, key in enumerate(("exp_avg", "exp_avg_sq"), 1):
            value = state[key] if key in state else state[f"state{number}"]
            if f"absmax{number}" in state:
                absmax, table = state[f"absmax{number}"], state[f"qmap{number}"]
                value = bnb.dequantize_blockwise(value, absmax=absmax, code=table, blocksize=256)
            found[f"{name}:{key}"] = decoded(value)
    return found


# Saved on 2 ranks and resumed on 3: the optimizer, the rows, both layouts, and whether the state is rounded again.
MATRIX = [
    ("AdamW8bit", 192, "fsdp2", "fsdp2", False),
    ("AdamW4bit", 192, "ddp", "fsdp2", False),
    ("AdamWFp8", 192, "fsdp2", "ddp", False),
    ("AdamW8bit", 100, "fsdp2", "ddp", True),
    ("AdamW8bit", 100, "ddp", "fsdp2", None),  # its shards are too odd to be quantised, so nothing is lost
    ("bitsandbytes", 192, "ddp", "ddp", False),
    ("bitsandbytes", 192, "ddp", "zero3-fp32", True),
    ("bitsandbytes", 100, "zero2-fp32", "fsdp1-full-orig", True),
    ("bitsandbytes", 100, "fsdp1-full", "ddp", True),
]


@pytest.mark.slow
def test_quantised_state_reshards(tmp_path, subtests):
    def save():
        later = []
        for number, (kind, rows, source, _, _) in enumerate(MATRIX):
            (run := start(source, kind, rows=rows)).train(range(3))
            sharded_ckpt.save(tmp_path / str(number), run.state)
            later.append(run.train(range(3, 7)))
        return later

    def resume():
        assert dist.get_world_size() == 3
        results = []
        for number, (kind, rows, _, target, _) in enumerate(MATRIX):
            run = start(target, kind, seed=1, rows=rows)
            report = sharded_ckpt.load(tmp_path / str(number), run.state)
            sharded_ckpt.save(tmp_path / f"{number} again", run.state)
            results.append((report.not_carried, run.train(range(3, 7))))
        return results

    uninterrupted, resumed = ranks.run(2, save)[0], ranks.run(3, resume)[0]
    for number, (case, expected, (notes, losses)) in enumerate(zip(MATRIX, uninterrupted, resumed, strict=True)):
        with subtests.test(case=str(case)):
            assert ["requantised" in each for each in notes] == [True] * bool(case[-1])
            saved, held = moments(tmp_path / str(number)), moments(tmp_path / f"{number} again")
            assert saved.keys() == held.keys()
            for name, value in saved.items():
                if case[-1]:
                    assert (held[name] - value).norm() < 0.05 * value.norm(), name
                else:
                    assert_identical(held[name], value, name)
            assert losses == pytest.approx(expected, rel=1e-4 if case[-1] is False else 3e-3)


def test_quantised_and_ordinary_optimizers_take_each_others_state(tmp_path):
    def job():
        for source, target in (("AdamW8bit", "AdamW"), ("AdamW", "AdamW8bit"), ("AdamW4bit", "AdamW8bit")):
            run, resumed = start("fsdp2", source), start("fsdp2", target, seed=1)
            run.train(range(3))
            sharded_ckpt.save(tmp_path, run.state)
            report = sharded_ckpt.load(tmp_path, resumed.state)
            assert len(report.not_carried) == (target != "AdamW")
            saved, held = (
                decoded(each.optimizer.state[each.model.blocks[0].weight]["exp_avg"]) for each in (run, resumed)
            )
            assert (held - saved).norm() <= 0.05 * saved.norm() * (target != "AdamW")
            assert resumed.train(range(3, 5)) == pytest.approx(run.train(range(3, 5)), rel=1e-2)

    ranks.run(2, job)


def test_a_portable_file_holds_the_classes_that_stock_would_store(tmp_path):
    def job():
        for layout, kind in (("ddp", "AdamW8bit"), ("ddp", "bitsandbytes"), ("fsdp2", "AdamW8bit")):
            run, ours, stock = (start(layout, kind, seed) for seed in range(3))
            run.train(range(3))
            sharded_ckpt.save(path := tmp_path / f"{layout} {kind}.pt", run.state, portable=True)
            sharded_ckpt.load(path, ours.state)
            assert_identical(local_state(ours.optimizer), local_state(run.optimizer))
            if layout == "ddp":
                stock.optimizer.load_state_dict(torch.load(path)["optimizer"])
                assert_identical(local_state(stock.optimizer), local_state(run.optimizer))

    ranks.run(2, job)


def test_the_commands_take_quantised_state(tmp_path):
    def job(name, steps):
        (run := start("fsdp2", "AdamW8bit")).train(range(steps))
        sharded_ckpt.save(tmp_path / name, run.state)
        if name == "moved":
            sharded_ckpt.load(tmp_path / "saved", run.state)
            sharded_ckpt.save(tmp_path / name, run.state)

    ranks.run(2, lambda: (job("saved", 2), job("later", 3)))
    ranks.run(3, job, "moved", 1)
    saved = tmp_path / "saved"
    assert "optimizer" in cli("inspect", saved).stdout
    assert as_json("verify", saved)["ok"]
    assert as_json("diff", saved, tmp_path / "moved")["identical"]
    assert "optimizer.state.blocks.0.weight.exp_avg " in cli("diff", saved, tmp_path / "later", status=1).stdout
    cli("export", saved, tmp_path / "whole.pt")
    exported = torch.load(tmp_path / "whole.pt")["optimizer"]["state"]["blocks.0.weight"]["exp_avg"]
    assert_identical(exported, moments(saved)["blocks.0.weight:exp_avg"])
    flip(data_files(saved)[1])
    assert as_json("verify", saved, status=1)["damage"]
