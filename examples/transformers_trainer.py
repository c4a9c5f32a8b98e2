"""transformers.Trainer: train on 2 GPUs, continue on 3, and export. The variable switches this stock script on.

    SHARDED_CKPT=1 torchrun --nproc-per-node 2 examples/transformers_trainer.py runs/trainer --steps 4
    SHARDED_CKPT=1 torchrun --nproc-per-node 3 examples/transformers_trainer.py runs/trainer --steps 8 --resume
    sharded-ckpt export runs/trainer/checkpoint-8 runs/my-model --format hf --entry model

`from_pretrained` opens a `checkpoint-N` folder, and the export, which has only the model. Without GPUs it runs on CPU.
"""

import argparse
import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

BATCH = 12  # over all ranks; with that and no dropout, the losses do not depend on their number


class PrintLosses(TrainerCallback):
    def on_log(self, args, state, control, logs, **kwargs):
        if state.is_world_process_zero and "loss" in logs:
            print(f"step {state.global_step} loss {logs['loss']:.5f}")


parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (3 * BATCH, 16))]

has_gpus = torch.cuda.is_available()
settings = TrainingArguments(
    args.folder,  # add `fsdp` or `deepspeed` here as usual, even between the two runs
    max_steps=args.steps,
    per_device_train_batch_size=BATCH // int(os.environ.get("WORLD_SIZE", 1)),
    learning_rate=0.01,
    lr_scheduler_type="constant",
    save_steps=2,
    save_total_limit=2,
    logging_steps=1,
    disable_tqdm=True,
    report_to=[],
    use_cpu=not has_gpus,
    ddp_backend="nccl" if has_gpus else "gloo",
)
trainer = Trainer(model, settings, train_dataset=rows, callbacks=[PrintLosses()])
trainer.remove_callback(PrinterCallback)
trainer.train(resume_from_checkpoint=args.resume)  # True takes the newest complete checkpoint
trainer.accelerator.print(f"{type(trainer.model_wrapped).__name__} on {settings.world_size} ranks")
trainer.accelerator.end_training()
