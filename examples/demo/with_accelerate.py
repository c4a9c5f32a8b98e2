"""Fine-tunes under Accelerate with DDP. This is a stock script: accelerate.yaml switches the checkpoints over.

Usage: accelerate launch --config_file accelerate.yaml with_accelerate.py [CHECKPOINT TO RESUME FROM]
"""

import os
import sys

import task
from accelerate import Accelerator

accelerator = Accelerator(step_scheduler_with_optimizer=False)
model, rows = task.model_and_rows()
model, optimizer, scheduler = accelerator.prepare(model, *task.optimizer_and_scheduler(model))

first = 0
if sys.argv[1:]:
    if not accelerator.is_main_process:
        # As on another node: from this folder the checkpoint's relative path leads nowhere.
        os.makedirs("another-node", exist_ok=True)
        os.chdir("another-node")
    accelerator.load_state(sys.argv[1])
    first = scheduler.scheduler.last_epoch

losses = {}
for step in range(first, task.STEPS):
    mine = rows[step, accelerator.process_index :: accelerator.num_processes]
    loss = model(mine, labels=mine).loss
    accelerator.backward(loss)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    losses[step + 1] = accelerator.gather(loss.detach()).mean().item()
    if step + 1 == task.SAVE_AT:
        accelerator.save_state("accelerate")

if accelerator.is_main_process:
    task.report(losses, accelerator.num_processes)
accelerator.end_training()
