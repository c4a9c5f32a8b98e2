"""A save or a load neither calls a collective nor holds a whole sharded tensor, in any thread."""

import contextlib
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import sharded_ckpt
from tests.layouts.cases import run_checks
from tests.support.layouts import start

# Above the size that malloc keeps for reuse, so that a copy cannot hide in memory that is resident already.
SHAPE = (4096, 2304)
WHOLE_BYTES = 4 * SHAPE[0] * SHAPE[1]
LAYOUTS = ("fsdp1-full", "fsdp1-full-orig", "fsdp2", "zero-redundancy", "zero2-bf16", "zero3-bf16")


class Wide(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.blocks = nn.ModuleList()
        self.weight = nn.Parameter(torch.full(SHAPE, seed + 1.0))

    def forward(self, tokens):
        return self.weight[tokens].float().square().mean()


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace:
            self.seen.append(str(func))
        return func(*args, **(kwargs or {}))


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextlib.contextmanager
def watched():
    """Gives a list that will name each sign of a gather in the block."""
    with Collectives() as collectives:
        Path("/proc/self/clear_refs").write_text("5")
        before, sent = peak_bytes(), dist.group.WORLD._get_sequence_number_for_group()
        yield (signs := [])
    if collectives.seen or dist.group.WORLD._get_sequence_number_for_group() != sent:
        signs.append("collective")
    if peak_bytes() - before > WHOLE_BYTES // 3:  # less than a shard, or the whole in bf16
        signs.append("memory")


def nothing_is_gathered(folder):
    sharded_ckpt.save(folder / "warm-up", {"x": torch.ones(2)})
    for layout in LAYOUTS:
        run = start(layout, make_model=Wide)
        run.train([0])
        with watched() as signs:
            sharded_ckpt.save(folder / layout, run.state, memory_budget="4MiB")
        assert not signs, (layout, "save", signs)
        for options in ({}, {"read_from": "rank0"}):
            with watched() as signs:
                report = sharded_ckpt.load(folder / LAYOUTS[0], run.state, memory_budget="4MiB", **options)
            assert not signs, (layout, "load", options, signs)
            assert report.bytes >= 3 * WHOLE_BYTES


def the_watch_notices_a_gather(_):
    weight = start("fsdp2", make_model=Wide).model.weight
    with watched() as signs:
        weight.full_tensor()
    assert signs == ["collective", "memory"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_saves_and_loads_gather_nothing(tmp_path):
    run_checks(2, tmp_path, the_watch_notices_a_gather, nothing_is_gathered)
