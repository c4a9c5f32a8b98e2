"""Programs written against these names and signatures must keep working. Add to them; never change one."""

import dataclasses
import inspect

import pytest

import accelerate_ckpt
import lightning_ckpt
import lightning_ckpt.strategies
import sharded_ckpt
from sharded_ckpt.options import Options

OPTIONS = {
    "async_save": False,
    "overlap": False,
    "portable": None,
    "read_from": "auto",
    "replicas": 1,
    "hard_links": False,
    "memory_budget": 256 * 2**20,
    "timeout": 600,
    "strict": True,
    "rename": {},
    "weights_only": True,
    "resume_data": True,
    "keep_batch_size": False,
    "auto_resume": False,
    "save_on_signal": False,
    "local_dir": None,
    "local_every": None,
    "process_group": None,
    "storage_options": {},
}


def test_names():
    assert sharded_ckpt.__all__ == [
        *("CheckpointDamagedError", "CheckpointError", "CheckpointMismatchError", "CheckpointNotFoundError"),
        *("CheckpointUnfinishedError", "Checkpointer", "RankLostError"),
        "latest",
        "load",
        "read",
        "remove",
        "save",
        "save_async",
        "verify",
    ]
    assert lightning_ckpt.__all__ == ["ShardedCheckpointIO", "step"]
    assert lightning_ckpt.strategies.__all__ == [
        "DDPStrategy",
        "DeepSpeedStrategy",
        "FSDPStrategy",
        "ModelParallelStrategy",
    ]
    assert accelerate_ckpt.__all__ == ["enable", "step"]


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        *((getattr(sharded_ckpt, name), ["path", "state", "options"]) for name in ("save", "save_async", "load")),
        *((getattr(sharded_ckpt, name), ["path", "options"]) for name in ("read", "remove", "verify")),
        (sharded_ckpt.latest, ["folder", "options"]),
        (accelerate_ckpt.enable, ["accelerator", "options"]),
        (lightning_ckpt.ShardedCheckpointIO, [*OPTIONS, "unknown"]),
    ],
)
def test_signatures(function, parameters):
    assert list(inspect.signature(function).parameters) == parameters


def test_options_and_results(tmp_path):
    assert dataclasses.asdict(Options()) == OPTIONS
    pending = sharded_ckpt.save_async(tmp_path, {"step": 1})
    assert (pending.wait(), pending.done()) == (None, True)
    fields = ["missing", "unexpected", "cast", "not_carried", "saved_world_size", "bytes", "seconds"]
    assert list(vars(sharded_ckpt.load(tmp_path, {"step": None}))) == fields
