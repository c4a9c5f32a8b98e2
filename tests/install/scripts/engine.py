"""A bare loop that saves and resumes, where neither Lightning nor Accelerate is installed."""

import importlib
import json
from pathlib import Path

from training import Net, adamw, schedule, train

import sharded_ckpt


def start(seed):
    model = Net(seed)
    optimizer = adamw(model.parameters())
    return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}


saved, resumed = start(0), start(1)
train(*saved.values(), range(3))
sharded_ckpt.save("engine.ckpt", saved)
sharded_ckpt.load("engine.ckpt", resumed)
Path("result.json").write_text(json.dumps([sharded_ckpt.__file__, 1, train(*resumed.values(), range(3, 7))]))

for name in ("lightning_ckpt", "accelerate_ckpt"):
    try:
        importlib.import_module(name)
    except ImportError as error:
        print(error)
