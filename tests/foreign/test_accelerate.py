"""Folders that stock Accelerate, transformers.Trainer and save_pretrained wrote."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration, PartialState
from safetensors.torch import save_model

import sharded_ckpt
from sharded_ckpt.adapters.random_streams import GlobalStreams
from tests.foreign.runs import SAVED_STEP, assert_resumes, trained
from tests.support import layouts, ranks
from tests.support.accelerate_runs import Remembers, Run, next_draws
from tests.support.compare import assert_identical
from tests.support.ranks import error_of
from tests.support.training import Net, adamw, batch, by_name, gathered, schedule


def _train_and_save(path, layout):
    run = Run(layout)
    run.accelerator.register_for_checkpointing(Remembers(7))
    run.train(range(SAVED_STEP))
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(dist.get_rank())
    run.accelerator.save_state(path)
    return next_draws()


def _draw_after_loading(path):
    state = {"random": GlobalStreams(), "step": None, "custom_0": Remembers()}
    sharded_ckpt.load(path, state)
    assert (state["step"], state["custom_0"].value) == (0, 7)
    return next_draws()


@pytest.mark.parametrize(
    ("layout", "form", "marker", "target"),
    [
        ("ddp", None, "model.safetensors", "fsdp1-full"),
        ("fsdp2", "SHARDED_STATE_DICT", "optimizer_0/.metadata", "ddp"),
        ("fsdp2", "FULL_STATE_DICT", "pytorch_model_fsdp.bin", "fsdp1-full-orig"),
        ("zero3", None, "pytorch_model/zero_pp_rank_1_mp_rank_00_optim_states.pt", "fsdp2"),
    ],
)
def test_a_save_state_folder_resumes_at_another_world_size(tmp_path, layout, form, marker, target):
    expected = ranks.run(2, _train_and_save, tmp_path, layout, env={"FSDP_STATE_DICT_TYPE": form})
    assert (tmp_path / marker).is_file()
    assert_resumes(tmp_path, 3, target)
    found = ranks.run(3, _draw_after_loading, tmp_path)
    assert found[:2] == expected and found[2] not in expected
    sharded_ckpt.verify(tmp_path)


def _save_several(path):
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


def test_a_rank_gets_its_own_devices_stream(tmp_path):
    """Needs no GPU: the files are laid out as Trainer's `_save_rng_state` lays them out on one."""
    devices = [torch.full((16,), number, dtype=torch.uint8) for number in range(2)]
    host = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    for rank in range(2):
        torch.save(host | {"cuda": devices}, tmp_path / f"rng_state_{rank}.pth")

    def load():
        state = {"random": None}
        sharded_ckpt.load(tmp_path, state)
        (streams,) = state["random"].values()
        return streams["rank"], streams["cuda"]

    found = ranks.run(2, load, env={"CUDA_VISIBLE_DEVICES": ""})
    assert found == [(0, bytes(16)), (1, b"\x01" * 16)]


def gpt(seed):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))


def _trainer(seed, folder, **kwargs):
    from transformers import Trainer, TrainingArguments

    settings = TrainingArguments(
        folder, use_cpu=not kwargs, max_steps=4, save_steps=2, weight_decay=0.1, report_to=[], **kwargs
    )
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


def test_a_trainer_checkpoint_under_deepspeed(tmp_path):
    def train():
        layouts.deepspeed_on_cpu()
        PartialState(backend="gloo")
        config = layouts.deepspeed_config(2) | {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
        trainer = _trainer(0, tmp_path, deepspeed=config, ddp_backend="gloo")
        trainer.train()
        engine = trainer.model_wrapped
        assert (type(engine).__name__, engine.world_size) == ("DeepSpeedEngine", 2)
        sharded_ckpt.save(tmp_path / "ours", {"model": engine, "optimizer": engine.optimizer})

    ranks.run(2, train, env={"HF_HUB_OFFLINE": "1"})
    theirs, ours = sharded_ckpt.read(tmp_path / "checkpoint-4"), sharded_ckpt.read(tmp_path / "ours")
    assert theirs.keys() == {"model", "optimizer", "scheduler", "random"}
    assert_identical(theirs["model"], ours["model"])
    assert_identical(theirs["optimizer"]["state"], ours["optimizer"]["state"])
    assert theirs["scheduler"]["last_epoch"] == 4


def test_one_safetensors_file(tmp_path):
    model = trained()[0]
    save_model(model, tmp_path / "weights.safetensors")
    for found in ranks.run(2, _load_sharded, tmp_path / "weights.safetensors", Net):
        assert_identical(found, dict(model.state_dict()))
