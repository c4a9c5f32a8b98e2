"""Trains from one step to another. Only the config file mentions us."""

import json
import sys
from pathlib import Path

from accelerate import Accelerator
from training import Net, adamw, schedule, train

first, last = map(int, sys.argv[1:])
accelerator = Accelerator(cpu=True, step_scheduler_with_optimizer=False)
model = Net(seed=first)
optimizer = adamw(model.parameters())
prepared = accelerator.prepare(model, optimizer, schedule(optimizer))
if first:
    accelerator.load_state("accelerate.ckpt")
losses = train(*prepared, range(first, last))
accelerator.save_state("accelerate.ckpt")
if accelerator.is_main_process:
    Path("result.json").write_text(
        json.dumps([sys.modules["sharded_ckpt"].__file__, accelerator.num_processes, losses])
    )
accelerator.end_training()
