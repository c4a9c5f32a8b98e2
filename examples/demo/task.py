"""The model, text and schedule that both demo jobs train with."""

import json
import os
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

MODEL = "distilbert/distilgpt2"
SAVE_AT, STEPS = 3, 6  # of the one epoch
BATCH, LENGTH = 6, 32  # each step's six rows are shared out among two ranks or three
TEXT = (Path(__file__).parents[2] / "LICENSE").read_text()
# Dropout differs from rank to rank, so losses could not be compared between world sizes with it on.
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def model_and_loader(ranks: int) -> tuple[GPT2LMHeadModel, DataLoader]:
    """An ordinary loader. It gives the rows' numbers too, so that the demo can count them."""
    if os.environ.get("DEMO_RANDOM_MODEL"):
        torch.manual_seed(0)
        config = GPT2Config(
            vocab_size=256, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0, **NO_DROPOUT
        )
        model, tokens = GPT2LMHeadModel(config), list(" ".join(TEXT.split()).encode())
    else:
        model = AutoModelForCausalLM.from_pretrained(MODEL, **NO_DROPOUT)
        tokens = AutoTokenizer.from_pretrained(MODEL)(" ".join(TEXT.split()), verbose=False)["input_ids"]
    rows = torch.tensor(tokens[: STEPS * BATCH * LENGTH]).view(-1, LENGTH)
    return model.train(), DataLoader(list(enumerate(rows)), BATCH // ranks, shuffle=True)


def optimizer_and_scheduler(model: torch.nn.Module) -> tuple[torch.optim.AdamW, torch.optim.lr_scheduler.LinearLR]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
    return optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=STEPS)


def report(steps: dict[int, tuple[float, list[int]]], world_size: int) -> None:
    """Each step's loss, and the rows that all ranks trained on."""
    print(f"RESULT {json.dumps({'world_size': world_size, 'steps': steps})}\n", end="", flush=True)
