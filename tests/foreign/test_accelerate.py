"""Folders that stock Accelerate, transformers.Trainer and save_pretrained wrote."""

import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_model

import sharded_ckpt
from sharded_ckpt.adapters.random_streams import GlobalStreams
from tests.foreign.runs import SAVED_STEP, assert_resumes, trained
from tests.support import layouts, ranks
from tests.support.compare import assert_identical
from tests.support.ranks import error_of
from tests.support.training import Net, adamw, batch, by_name, gathered, rank_and_size, schedule


class Counter:
    def state_dict(self):
        return {"seen": 7}

    def load_state_dict(self, state):
        raise AssertionError("only saved")


def _accelerator(layout):
    """Accelerate picks FSDP and DeepSpeed only for GPUs, so it is told."""
    from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, FullyShardedDataParallelPlugin, PartialState

    if layout == "deepspeed":
        layouts.deepspeed_on_cpu()
        PartialState(backend="gloo")
        plugin = DeepSpeedPlugin(hf_ds_config=layouts.deepspeed_config(3), zero3_init_flag=False)
        return Accelerator(deepspeed_plugin=plugin, step_scheduler_with_optimizer=False)
    os.environ["ACCELERATE_USE_CPU"] = "true"
    accelerator = Accelerator(step_scheduler_with_optimizer=False)
    if layout != "ddp":
        accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, state_dict_type=layout, cpu_ram_efficient_loading=False
        )
    return accelerator


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def _train_and_save(path, layout, wrapper):
    accelerator, model = _accelerator(layout), Net()
    optimizer = adamw(model.parameters())
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, schedule(optimizer))
    accelerator.register_for_checkpointing(Counter())
    assert (type(model).__name__, accelerator.num_processes) == (wrapper, 2)
    for step in range(SAVED_STEP):
        accelerator.backward(model(batch(step, *rank_and_size())))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(dist.get_rank())
    accelerator.save_state(path)
    return draws()


def _draw_after_loading(path):
    state = {"random": GlobalStreams(), "step": None, "custom_0": None}
    sharded_ckpt.load(path, state)
    assert (state["step"], state["custom_0"]) == (0, {"seen": 7})
    return draws()


@pytest.mark.parametrize(
    ("layout", "wrapper", "marker", "target"),
    [
        ("ddp", "DistributedDataParallel", "model.safetensors", "fsdp1-full"),
        ("SHARDED_STATE_DICT", "FSDPNet", "optimizer_0/.metadata", "ddp"),
        ("FULL_STATE_DICT", "FSDPNet", "pytorch_model_fsdp.bin", "fsdp1-full-orig"),
        ("deepspeed", "DeepSpeedEngine", "pytorch_model/zero_pp_rank_1_mp_rank_00_optim_states.pt", "fsdp2"),
    ],
)
def test_a_save_state_folder_resumes_at_another_world_size(tmp_path, layout, wrapper, marker, target):
    expected = ranks.run(2, _train_and_save, tmp_path, layout, wrapper)
    assert (tmp_path / marker).is_file()
    assert_resumes(tmp_path, 3, target)
    found = ranks.run(3, _draw_after_loading, tmp_path)
    assert found[:2] == expected and found[2] not in expected
    sharded_ckpt.verify(tmp_path)


def _save_several(path):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True))
    for seed in range(2):
        model = Net(seed)
        optimizer = adamw(model.parameters())
        accelerator.prepare(model, optimizer, schedule(optimizer), torch.utils.data.DataLoader(range(4)))
    accelerator.scaler = torch.amp.GradScaler("cpu")
    accelerator.save_state(path, safe_serialization=False)


@pytest.mark.filterwarnings("ignore:The optimizer state")
def test_several_objects_are_numbered(tmp_path):
    ranks.run(1, _save_several, tmp_path, init=False, env={"WORLD_SIZE": None, "RANK": None, "LOCAL_RANK": None})
    tree = sharded_ckpt.read(tmp_path)
    numbered = {f"{kind}{n}" for kind in ("model", "optimizer", "scheduler", "dataloader") for n in ("", "_1")}
    assert tree.keys() == {*numbered, "scaler", "step", "random"}
    assert_identical(tree["model_1"], Net(1).state_dict())
    (tmp_path / "optimizer.bin").write_bytes(b"damaged")
    sharded_ckpt.load(tmp_path, {"model": Net()})
    assert "optimizer.bin is damaged" in error_of(sharded_ckpt.verify, tmp_path)


def gpt(seed):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))


def _trainer(seed, folder):
    from transformers import Trainer, TrainingArguments

    settings = TrainingArguments(folder, use_cpu=True, max_steps=4, save_steps=2, weight_decay=0.1, report_to=[])
    return Trainer(gpt(seed), settings, train_dataset=[{"input_ids": row, "labels": row} for row in batch(0)])


def _check_transformers(root):
    trainer = _trainer(0, root)
    trainer.train()
    trainer.model.save_pretrained(root / "pretrained", max_shard_size=2000)
    fresh = _trainer(1, root / "unused")
    fresh.create_optimizer_and_scheduler(4)
    state = {"model": fresh.model, "optimizer": fresh.optimizer, "scheduler": fresh.lr_scheduler}
    sharded_ckpt.load(root / "checkpoint-4", state | {"random": GlobalStreams()})
    assert_identical(by_name(fresh.model, fresh.optimizer), by_name(trainer.model, trainer.optimizer))
    assert fresh.lr_scheduler.state_dict() == trainer.lr_scheduler.state_dict()
    return trainer.model.state_dict()


def _load_sharded(path, make_model):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(make_model(1))
    sharded_ckpt.load(path, {"model": model})
    assert dist.get_world_size() == 2 and all(hasattr(each, "placements") for each in model.parameters())
    return {name: gathered(value) for name, value in model.state_dict().items()}


def test_a_trainer_checkpoint_and_a_pretrained_folder(tmp_path):
    alone = {"WORLD_SIZE": None, "RANK": None, "LOCAL_RANK": None, "HF_HUB_OFFLINE": "1"}
    (weights,) = ranks.run(1, _check_transformers, tmp_path, init=False, env=alone)
    shards = sorted((tmp_path / "pretrained").glob("model-*.safetensors"))
    assert len(shards) > 2
    for found in ranks.run(2, _load_sharded, tmp_path / "pretrained", gpt, env={"HF_HUB_OFFLINE": "1"}):
        assert_identical(found, dict(weights))
    (tmp_path / "pretrained/latest").write_text("global_step4")
    with pytest.warns(UserWarning, match="without its optimizer state"):
        assert list(sharded_ckpt.read(tmp_path / "pretrained")) == ["model"]
    (tmp_path / "pretrained/latest").unlink()
    shards[1].unlink()
    assert shards[1].name in error_of(sharded_ckpt.verify, tmp_path / "pretrained")


def test_one_safetensors_file(tmp_path):
    model = trained()[0]
    save_model(model, tmp_path / "weights.safetensors")
    for found in ranks.run(2, _load_sharded, tmp_path / "weights.safetensors", Net):
        assert_identical(found, dict(model.state_dict()))
