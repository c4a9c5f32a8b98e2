"""What every source must do: continue, under any layout, the run that an unwrapped model would have had."""

import functools

import pytest
import torch.distributed as dist

import sharded_ckpt
from tests.support import layouts, ranks
from tests.support.compare import assert_identical
from tests.support.training import Net, adamw, by_name, schedule, stored_by_name, train, uninterrupted_losses

SAVED_STEP, LAST_STEP = 3, 7
KEYS = ("model", "optimizer", "scheduler")
_WRAPPERS = {"plain": "Net", "ddp": "DistributedDataParallel", "fsdp1": "FullyShardedDataParallel", "fsdp2": "FSDPNet"}


def start(layout, world_size, seed=0, **kwargs):
    assert (dist.get_world_size() if dist.is_initialized() else 1) == world_size
    run = layouts.start(layout, seed, **kwargs)
    kind = "ddp" if layout == "zero-redundancy" else layout.partition("-")[0]
    assert type(run.model).__name__ == _WRAPPERS.get(kind, "DeepSpeedEngine")
    return run


def trained(make_optimizer=adamw):
    """The model, optimizer and scheduler at the saved step, with no wrapper."""
    model = Net()
    optimizer = make_optimizer(model.parameters())
    scheduler = schedule(optimizer)
    train(model, optimizer, scheduler, range(SAVED_STEP))
    return model, optimizer, scheduler


@functools.cache
def later_losses():
    return pytest.approx(uninterrupted_losses(LAST_STEP)[SAVED_STEP:], rel=2e-5)


def resume(path, layout, world_size, keys=KEYS, **options):
    run = start(layout, world_size, seed=1)
    report = sharded_ckpt.load(path, {key: run.state[key] for key in keys}, **options)
    assert (report.missing, report.unexpected, report.cast) == ([], [], [])
    if "scheduler" not in keys:
        run.scheduler.last_epoch = SAVED_STEP
    return run.train(range(SAVED_STEP, LAST_STEP))


def resume_each(path, targets, world_size, **kwargs):
    return [resume(path, layout, world_size, **kwargs) for layout in targets]


def assert_resumes(path, world_size, *targets, cwds=None, **kwargs):
    for results in ranks.run(world_size, resume_each, path, targets, world_size, cwds=cwds, **kwargs):
        assert results == [later_losses()] * len(targets)


def assert_is_saved_state(weights, optimizer, *, prefix="", exact=False):
    """By name, against the unwrapped run. Ranks sum gradients in another order, so most runs are only close to it."""
    if any(type(key) is not str or key.isdigit() for key in optimizer["state"]):  # `read` does not guess the order
        names = [prefix + name for name, _ in trained()[0].named_parameters()]
        optimizer = {"state": {names[int(key)]: each for key, each in optimizer["state"].items()}}
    found = {name.removeprefix(prefix): value for name, value in stored_by_name(weights, optimizer).items()}
    expected = by_name(*trained()[:2])
    if exact:
        assert_identical(found, expected)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name].numpy() == pytest.approx(value.numpy(), rel=1e-3, abs=1e-6), name
