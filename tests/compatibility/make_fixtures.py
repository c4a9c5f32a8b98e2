"""Writes small checkpoints in the current format, for every later version to load.

    python -m tests.compatibility.make_fixtures

Run it once for each new format version. Never replace a released version's folder.
"""

import json
import random
import socket
from collections import deque
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import accelerate_ckpt
import sharded_ckpt
from lightning_ckpt import ShardedCheckpointIO
from sharded_ckpt.formats.native.manifest import FORMAT_VERSION
from sharded_ckpt.saving import hard_links
from tests.support import ranks
from tests.support.accelerate_runs import Remembers, Run, next_draws
from tests.support.lightning_runs import task_for, trainer_for
from tests.support.training import Net, adamw, by_name, schedule, train, wrap

SAVED_AT, WORLD_SIZE = 3, 2


def plain_values():
    return {
        "tree": {1: (b"\x00", float("inf"), None), "sets": [{2, 3}, frozenset()], "empty": {}},
        "numpy": [np.float32(0.5), np.arange(3, dtype="<i2")],
        "long": list(range(400)),
        "dtypes": [torch.ones(2, dtype=dtype) for dtype in (torch.bfloat16, torch.complex128, torch.bool)],
    }


def own_value(rank):
    return {"rank": rank, "seen": torch.arange(rank + 1)}


def seed_streams():
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(dist.get_rank())


def engine(path, **options):
    model = wrap(Net(), "fsdp2")
    optimizer = adamw(model.parameters())
    train(model, optimizer, scheduler := schedule(optimizer), range(SAVED_AT))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "own": own_value(dist.get_rank())}
    sharded_ckpt.save(path, state | {"values": plain_values()}, **options)
    return by_name(model, optimizer), None


class Own(pl.Callback):
    value = None

    def state_dict(self):
        return own_value(dist.get_rank())

    def load_state_dict(self, state):
        self.value = state


def lightning(path):
    task = task_for("fsdp2")
    trainer = trainer_for("fsdp2", plugins=[ShardedCheckpointIO()], max_steps=SAVED_AT, callbacks=[Own()])
    trainer.fit(task)
    seed_streams()
    trainer.save_checkpoint(path)
    return by_name(task, trainer.optimizers[0]), next_draws()


def accelerate(path, layout):
    run = Run(layout)
    accelerate_ckpt.enable(run.accelerator)
    run.accelerator.register_for_checkpointing(Remembers(own_value(dist.get_rank())))
    run.train(range(SAVED_AT))
    seed_streams()
    run.accelerator.save_state(path)
    return by_name(run.model, run.optimizer), next_draws()


WRITERS = {
    "engine": engine,
    "engine-portable": lambda path: engine(path, portable=True),
    "lightning": lightning,
    "accelerate-fsdp2": lambda path: accelerate(path, "fsdp2"),
    "accelerate-ddp": lambda path: accelerate(path, "ddp"),
}


def on_a_nameless_host(name, path):
    socket.gethostname = lambda: "node"
    return WRITERS[name](path)


def half_frozen(step):
    return {"base": torch.arange(600.0).view(6, 100), "trained": torch.full((6,), step), "step": step}


def with_kept_files(path):
    """A third save, whose kept files are links to the second one's."""
    socket.gethostname = lambda: "node"
    hard_links._MIN_CHECKPOINT_BYTES = 0
    mesh = init_device_mesh("cpu", (WORLD_SIZE,))
    for step in (0, 1, 2):
        state = half_frozen(step)
        sharded_ckpt.save(
            path,
            state | {key: distribute_tensor(state[key], mesh, [Shard(0)]) for key in ("base", "trained")},
            hard_links=True,
        )


def with_identities(path):
    socket.gethostname = lambda: "node"
    buffer, log = torch.arange(6.0), [1]
    state = {"buffer": buffer, "tail": buffer[4:], "logs": [log, log], "alpha": torch.nn.Parameter(torch.ones(1))}
    sharded_ckpt.save(path, state | {"replay": deque([torch.arange(3)])})


def write_all(root):
    root.mkdir()
    draws = {}
    for name in WRITERS:
        results = ranks.run(WORLD_SIZE, on_a_nameless_host, name, root / name)
        # What the checkpoint must hold, recorded without our format.
        save_file(results[0][0], root / f"{name}.expected.safetensors")
        draws[name] = [each for _, each in results]
    ranks.run(1, with_identities, root / "identities")
    ranks.run(WORLD_SIZE, with_kept_files, root / "kept")
    (root / "draws.json").write_text(json.dumps(draws, indent=1) + "\n")


if __name__ == "__main__":
    from tests.compatibility.make_fixtures import write_all as importable

    importable(Path(__file__).parent / f"format-{FORMAT_VERSION}")
