"""Loads each export with the stock tool, and saves what it found. Run as a program, which never imports the engine."""

import sys
import warnings
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.support.lightning_runs import Task, trainer_for
from tests.support.training import Net, adamw, schedule, train

STEPS = range(3, 6)


def pt(path):
    return torch.load(path)


def safetensors(path):
    model = Net(seed=1)
    model.load_state_dict(weights := load_file(path))
    return weights


def ckpt(path):
    task = Task(seed=1)
    trainer = trainer_for("single", max_steps=STEPS.stop, package=pl)
    trainer.fit(task, ckpt_path=path, weights_only=True)
    return task.losses, trainer.global_step


def hf(path):
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    return {
        "weights": model.state_dict(),
        "tied": model.lm_head.weight is model.get_input_embeddings().weight,
        "problems": [name for names in problems.values() for name in names],
        "tokens": transformers.AutoTokenizer.from_pretrained(path)("b a")["input_ids"],
    }


def adapter(path):
    import peft

    torch.manual_seed(0)
    base = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_pretrained(path.with_name("gpt.hf")))
    return peft.PeftModel.from_pretrained(base, path).state_dict()


def distcp(path):
    model = Net(seed=1)
    optimizer = adamw(model.parameters())
    scheduler = schedule(optimizer)
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments, "scheduler": scheduler.state_dict(), "step": 0}
    state |= {"wide": torch.empty(50, 70), "empty": torch.empty(0, 3)}
    dcp.load(state, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    scheduler.load_state_dict(state["scheduler"])
    return train(model, optimizer, scheduler, STEPS), state["step"], state["wide"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    loaders = {".pt": pt, ".safetensors": safetensors, ".ckpt": ckpt, ".hf": hf, ".peft": adapter, ".dcp": distcp}
    found = {path.name: loaders[path.suffix](path) for path in sorted(Path(sys.argv[1]).iterdir())}
    ours = {name for name in sys.modules if name.split(".")[0].endswith("_ckpt")}
    assert not ours, ours
    torch.save(found, sys.argv[2])
