"""Fine-tunes under Accelerate with DDP. This is a stock script: accelerate.yaml switches the checkpoints over.

Usage: accelerate launch --config_file accelerate.yaml with_accelerate.py [CHECKPOINT TO RESUME FROM]
"""

import os
import sys

import task
from accelerate import Accelerator

accelerator = Accelerator(step_scheduler_with_optimizer=False)
model, loader = task.model_and_loader(accelerator.num_processes)
model, loader, optimizer, scheduler = accelerator.prepare(model, loader, *task.optimizer_and_scheduler(model))

first = 0
if sys.argv[1:]:
    if not accelerator.is_main_process:
        # As on another node: from this folder the checkpoint's relative path leads nowhere.
        os.makedirs("another-node", exist_ok=True)
        os.chdir("another-node")
    accelerator.load_state(sys.argv[1])
    first = scheduler.scheduler.last_epoch

steps = {}
for step, (numbers, rows) in enumerate(accelerator.skip_first_batches(loader, first), first + 1):
    loss = model(rows, labels=rows).loss
    accelerator.backward(loss)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    steps[step] = accelerator.gather(loss.detach()).mean().item(), accelerator.gather(numbers).tolist()
    if step == task.SAVE_AT:
        accelerator.save_state("accelerate")

if accelerator.is_main_process:
    task.report(steps, accelerator.num_processes)
accelerator.end_training()
