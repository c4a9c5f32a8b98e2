"""`SHARDED_CKPT` alone switches on a script that imports nothing of ours, whatever launches it."""

import re

import pytest

import sharded_ckpt
from tests.support import ranks

TRAINER_SCRIPT = """
import sys, torch, transformers

model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(9, (16, 4))]
arguments = transformers.TrainingArguments("run", max_steps=2, use_cpu=True, report_to=[], ddp_backend="gloo")
transformers.Trainer(model, arguments, train_dataset=rows).train()
"""

FABRIC_SCRIPT = """
import torch, lightning_fabric

fabric = lightning_fabric.Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
fabric.save("run/checkpoint-2", {"model": fabric.setup(torch.nn.Linear(2, 2))})
"""

LAUNCHERS = {
    "torchrun": (
        TRAINER_SCRIPT,
        lambda port: ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"],
    ),
    "deepspeed": (
        FABRIC_SCRIPT,
        lambda port: ["deepspeed", "--num_gpus=2", "--master_addr=127.0.0.1", f"--master_port={port}"],
    ),
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.long
def test_the_variable_reaches_every_rank(tmp_path, launcher):
    script, command = LAUNCHERS[launcher]
    (tmp_path / "train.py").write_text(script)
    variables = {"SHARDED_CKPT": "async_save=true,timeout=120"}
    output = ranks.command([*command(ranks.free_port()), "train.py"], tmp_path, **variables)
    assert output.count("Saved run/checkpoint-2") == 1
    assert "from 2 ranks" in output
    sharded_ckpt.verify(tmp_path / "run/checkpoint-2")


@pytest.mark.slow
def test_installed_but_off_nothing_of_ours_is_loaded_and_lightning_saves_a_file(tmp_path):
    script = """
import sys, torch, lightning_fabric, accelerate

lightning_fabric.Fabric(accelerator="cpu").save("stock.ckpt", {"step": 1})
assert torch.load("stock.ckpt") == {"step": 1}
assert accelerate.Accelerator.save_state.__module__ == "accelerate.accelerator"
assert not hasattr(accelerate.Accelerator.save_state, "__wrapped__")
print("LOADED", sorted(name for name in sys.modules if name.partition(".")[0].endswith("_ckpt")))
"""
    output = ranks.command(["python", "-c", script], tmp_path, SHARDED_CKPT="0")
    loaded = re.search("LOADED (.*)", output)[1]
    assert "sharded_ckpt.api" not in loaded and "lightning_ckpt" not in loaded
