"""Each layout resumes from the others at another world size. SHARDED_CKPT_MATRIX=all runs every pair.

A source checkpoint must match a single-process run by name. What a target then holds must match that checkpoint bit
for bit, and its next losses must match a single process that continues from the same state.
"""

import functools
import os
import traceback

import pytest
import torch.distributed as dist

import sharded_ckpt
from tests.layouts.cases import contents
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.layouts import LAYOUTS, start
from tests.support.training import by_name
from tests.support.versions import older_than

SAVED_AT, STOP = 3, 6
NAMES = list(LAYOUTS)
TWO_DIMENSIONAL = {"fsdp1-hybrid", "fsdp1-hybrid-orig", "hsdp", "fsdp2-tp"}
DYNAMIC_LOSS_SCALE = {"zero1-fp16", "zero2-fp16", "zero3-fp16"}
ALL_PAIRS = os.environ.get("SHARDED_CKPT_MATRIX") == "all"
TIME_LIMIT = 3600 if ALL_PAIRS else 500


def world_sizes(layout):
    """The one that it saves at, and another."""
    if layout == "plain":
        return 1, 1
    if layout in TWO_DIMENSIONAL:
        return 4, 6
    return (2, 3) if NAMES.index(layout) % 2 else (3, 2)


def resuming_size(source, target):
    usual, other = world_sizes(target)
    return other if usual == world_sizes(source)[0] else usual


def pairs():
    if ALL_PAIRS:
        return [(source, target) for source in NAMES for target in NAMES]
    # The offset pairs each layout with one of another library.
    return [(source, NAMES[(index + len(NAMES) // 2) % len(NAMES)]) for index, source in enumerate(NAMES)]


def is_half(layout):
    return layout.endswith(("bf16", "fp16"))


def save_each(folder, layouts, world_size):
    assert dist.get_world_size() == world_size
    for layout in layouts:
        run = start(layout)
        run.train(range(SAVED_AT))
        sharded_ckpt.save(folder / layout, run.state)


def resume_each(folder, chosen, world_size):
    assert dist.get_world_size() == world_size
    results = {}
    for source, target in chosen:
        run = start(target, seed=1)
        try:
            report = sharded_ckpt.load(folder / source, run.state)
        except sharded_ckpt.CheckpointError:
            results[source, target] = traceback.format_exc()
            continue
        sharded_ckpt.save(folder / f"{source} to {target}", run.state)
        results[source, target] = report, run.train(range(SAVED_AT, STOP))
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a checkpoint of each layout."""
    folder = tmp_path_factory.mktemp("matrix")
    for size in sorted({world_sizes(layout)[0] for layout in NAMES}):
        ranks.run(size, save_each, folder, [name for name in NAMES if world_sizes(name)[0] == size], size, timeout=500)
    return folder


@functools.cache
def resumed_on(folder, size):
    chosen = [pair for pair in pairs() if resuming_size(*pair) == size]
    return ranks.run(size, resume_each, folder, chosen, size, timeout=TIME_LIMIT)[0]


@functools.cache
def uninterrupted():
    run = start("plain")
    run.train(range(SAVED_AT))
    return by_name(run.model, run.optimizer), run.train(range(SAVED_AT, STOP))


@functools.cache
def continued_by_torch(path):
    """The losses of one process whose state is set without our loader."""
    tree, run = sharded_ckpt.read(path), start("plain", seed=1)
    run.model.load_state_dict(tree["model"])
    for name, parameter in run.model.named_parameters():
        run.optimizer.state[parameter] = tree["optimizer"]["state"][name]
    run.optimizer.param_groups[0]["lr"] = tree["optimizer"]["param_groups"][0]["lr"]
    run.scheduler.load_state_dict(tree["scheduler"])
    return run.train(range(SAVED_AT, STOP))


def check_source(folder, layout):
    stored, (expected, _) = contents(folder / layout), uninterrupted()
    assert stored.keys() == expected.keys()
    # Without ZeRO, DeepSpeed's half-precision optimizer takes an empty step as it is built.
    extra_step = layout == "zero0-fp16" or (layout == "zero0-bf16" and not older_than("deepspeed", "0.18"))
    for name, value in expected.items():
        if name.endswith(":step"):
            assert stored[name] == SAVED_AT + extra_step, name
        else:
            error = (stored[name].float() - value).norm() / value.norm()
            assert error < (0.3 if extra_step else 0.1 if is_half(layout) else 1e-4), name


def check_pair(folder, source, target):
    result = resumed_on(folder, resuming_size(source, target))[source, target]
    assert not isinstance(result, str), result
    report, losses = result
    assert (report.missing, report.unexpected, report.saved_world_size) == ([], [], world_sizes(source)[0])
    # DeepSpeed may keep a buffer in half precision; every parameter has an fp32 master.
    assert set(report.cast) <= {"model.scale"}
    assert len(report.not_carried) == (source in DYNAMIC_LOSS_SCALE and target not in DYNAMIC_LOSS_SCALE)

    saved, held = contents(folder / source), contents(folder / f"{source} to {target}")
    assert_identical(held, saved | {"scale": saved["scale"].to(held["scale"].dtype)})
    assert (held["scale"].dtype != saved["scale"].dtype) == bool(report.cast)
    tolerance = 5e-3 if is_half(target) else 2e-5
    assert losses == pytest.approx(continued_by_torch(folder / source), rel=tolerance)
    if not is_half(source):
        assert losses == pytest.approx(uninterrupted()[1], rel=tolerance)


def test_the_pairs_cover_every_layout_and_change_the_world_size():
    assert {source for source, _ in pairs()} == {target for _, target in pairs()} == set(NAMES)
    assert all(resuming_size(*pair) != world_sizes(pair[0])[0] for pair in pairs() if pair != ("plain", "plain"))


if ALL_PAIRS:

    @pytest.mark.timeout(2 * TIME_LIMIT)
    @pytest.mark.parametrize(("source", "target"), pairs())
    def test_resumes(folder, source, target):
        check_source(folder, source)
        check_pair(folder, source, target)

else:
    # One test, so that parallel workers do not each train every source.
    @pytest.mark.slow
    def test_each_layout_is_a_source_and_a_target(folder, subtests):
        for source, target in pairs():
            with subtests.test(source=source, target=target):
                check_source(folder, source)
                check_pair(folder, source, target)
