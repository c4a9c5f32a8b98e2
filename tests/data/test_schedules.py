"""A schedule whose length was worked out from the run's goes on from where it was. One of fixed length is left."""

import pytest
import torch
from torch.optim import lr_scheduler
from transformers import get_cosine_schedule_with_warmup, get_wsd_schedule

from sharded_ckpt.adapters.schedule_length import rescaled, shape_of


def fixed_warmup_then_cosine(optimizer, steps):
    stages = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=20),
        lr_scheduler.CosineAnnealingLR(optimizer, steps - 20),
    ]
    return lr_scheduler.SequentialLR(optimizer, stages, [20])


SCHEDULES = {
    "warmup, stable, decay": lambda optimizer, steps: get_wsd_schedule(optimizer, steps // 10, steps // 5, steps),
    "a fixed warmup in a function": lambda optimizer, steps: get_cosine_schedule_with_warmup(optimizer, 20, steps),
    "a fixed warmup as a stage": fixed_warmup_then_cosine,
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 1.0, steps + 1),
    "milestones": lambda optimizer, steps: lr_scheduler.MultiStepLR(optimizer, [steps * 9 // 10], 0.01),
}


def rates(optimizer, scheduler, steps):
    return [(optimizer.param_groups[0]["lr"], optimizer.step(), scheduler.step())[0] for _ in range(steps)]


def resumed(make, saved_at, before, now, ratio):
    optimizers = [torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1.0) for _ in range(2)]
    old, new = make(optimizers[0], before), make(optimizers[1], now)
    rates(optimizers[0], old, saved_at)
    optimizers[1].load_state_dict(optimizers[0].state_dict())
    new.load_state_dict(rescaled(new, old.state_dict(), [ratio], shape_of(old)))
    return (optimizers[0], old), (optimizers[1], new)


@pytest.mark.parametrize("ratio", [0.5, 2])
@pytest.mark.parametrize("saved_at", [10, 200, 360])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_scaled_schedule_does_not_jump_and_ends_with_the_run(name, saved_at, ratio):
    old, new = resumed(SCHEDULES[name], saved_at, 400, int(400 * ratio), ratio)
    left = min(int((400 - saved_at) * ratio), int(400 * ratio) - new[1].last_epoch)
    expected, found = rates(*old, 2), rates(*new, left)
    assert found[:2] == pytest.approx(expected, abs=0.05)
    assert left >= (400 - saved_at) * ratio - 10
    assert found[-1] < 0.05


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_of_fixed_length_is_left_as_it_is(name):
    old, new = resumed(SCHEDULES[name], 200, 400, 400, 2)
    assert rates(*new, 200) == rates(*old, 200)
