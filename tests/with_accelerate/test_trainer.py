"""transformers.Trainer, switched on by the variable alone."""

import json
import os

import pytest
import torch
import torch.distributed as dist
from accelerate import PartialState

import sharded_ckpt
from tests.support import ranks
from tests.support.accelerate_runs import allow_fsdp_on_cpu
from tests.support.compare import assert_identical
from tests.support.layouts import deepspeed_config, deepspeed_on_cpu
from tests.support.training import gathered
from tests.support.versions import older_than

WRAPPER_OF = {
    "ddp": "DistributedDataParallel",
    "fsdp1": "FullyShardedDataParallel",
    "fsdp2": "FSDP{}",
    "zero2": "DeepSpeedEngine",
    "zero3": "DeepSpeedEngine",
}


def switch_on():
    """What the start-up hook does when Accelerate is imported with the variable set; the ranks have it imported."""
    import accelerate.accelerator

    from accelerate_ckpt import patches

    patches.attach(accelerate.accelerator)


def train(
    folder,
    layout="ddp",
    *,
    resume=None,
    stop_at=None,
    ours="1",
    dropout=0.0,
    lora=False,
    after=None,
    subclass=None,
    prepare=None,
    make_model=None,
    state_dict_type="FULL_STATE_DICT",
    precision="fp32",
    **arguments,
):
    """An ordinary script. Its global batch is the same twelve rows at any world size."""
    os.environ.update(SHARDED_CKPT=ours, ACCELERATE_USE_CPU="true", PYTHONWARNINGS="ignore")
    switch_on()
    import transformers

    size = dist.get_world_size()
    if layout.startswith("fsdp"):
        allow_fsdp_on_cpu()
        config = {"version": int(layout[-1]), "cpu_ram_efficient_loading": False, "state_dict_type": state_dict_type}
        arguments |= {"fsdp": True, "fsdp_config": config}
        if older_than("transformers", "5") or layout == "fsdp1":
            os.environ.update(FSDP_VERSION=layout[-1], FSDP_STATE_DICT_TYPE=state_dict_type)
            config |= {"sync_module_states": False}
    if layout.startswith("zero"):
        deepspeed_on_cpu()
        del os.environ["ACCELERATE_USE_CPU"]
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        PartialState(backend="gloo")  # the Trainer's own would find no backend, and take every rank for rank 0
        arguments |= {"accelerator_config": {"use_configured_state": True}}
        config = deepspeed_config(int(layout[-1]), precision, stage3_gather_16bit_weights_on_model_save=True)
        arguments |= {"deepspeed": config | {"train_micro_batch_size_per_gpu": "auto"}}
    torch.manual_seed(0 if resume is None or lora or prepare else 1)
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=19, n_positions=8, n_embd=8, n_layer=2, n_head=2, **dropouts)
    )
    model = make_model() if make_model else model
    if prepare:
        prepare(model)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    kind = type(model).__name__
    rows = [
        {"input_ids": row, "labels": row}
        for row in torch.randint(19, (48, 8), generator=torch.Generator().manual_seed(0))
    ]
    settings = {
        "max_steps": 7,
        "save_steps": 3,
        "learning_rate": 0.02,
        "per_device_train_batch_size": 12 // size,
    } | arguments
    fixed = {"logging_steps": 1, "report_to": [], "disable_tqdm": True, "max_grad_norm": 0.0, "ddp_backend": "gloo"}

    class Stops(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop |= state.global_step == stop_at

        def on_evaluate(self, args, state, control, metrics, **kwargs):
            metrics["eval_earliness"] = -state.global_step

    args = transformers.TrainingArguments(
        folder, use_cpu=not layout.startswith("zero"), optim="adamw_torch", **fixed, **settings
    )
    trainer = (subclass(transformers.Trainer) if subclass else transformers.Trainer)(
        model, args, train_dataset=rows, eval_dataset=rows[:12], callbacks=[Stops()]
    )
    trainer.train(resume_from_checkpoint=resume)
    found = type(trainer.model_wrapped).__name__, trainer.args.world_size
    assert found == (WRAPPER_OF[layout].format(kind), size) or size == 1, found
    return after(trainer) if after else [each["loss"] for each in trainer.state.log_history if "loss" in each]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return pytest.approx(ranks.run(2, train, tmp_path_factory.mktemp("stock"), ours="0")[0], rel=1e-4)


@pytest.mark.parametrize(("source", "target"), [("ddp", "fsdp2"), ("fsdp2", "zero3"), ("zero3", "ddp")])
def test_resumes_at_another_world_size_under_another_mode(tmp_path, uninterrupted, source, target):
    ranks.run(2, train, tmp_path, source, stop_at=3)
    others = {path.name for path in (tmp_path / "checkpoint-3").iterdir() if not path.name.startswith("sharded-")}
    assert others >= {"sharded_ckpt.json", "config.json", "model.safetensors", "trainer_state.json"}
    (tmp_path / "checkpoint-6").mkdir()  # as a killed save leaves it
    assert ranks.run(3, train, tmp_path, target, resume=True)[0] == uninterrupted


def test_resumes_from_a_stock_folder_and_from_rank_0s_disk(tmp_path, uninterrupted):
    nodes = [tmp_path / f"node{rank}" for rank in range(3)]
    ranks.run(2, train, "run", ours="0", stop_at=3, cwds=nodes[:1] * 2)
    assert (nodes[0] / "run/checkpoint-3/model.safetensors").is_file()
    ranks.run(
        3, train, "run", resume="run/checkpoint-3", stop_at=6, save_total_limit=1, ours="async_save=true", cwds=nodes
    )
    assert [[path.name for path in (node / "run").iterdir()] for node in nodes] == [["checkpoint-6"]] * 3
    assert ranks.run(2, train, "run", resume=True, cwds=[nodes[0], tmp_path / "new"])[0] == uninterrupted


def test_a_resume_with_dropout_and_accumulation_is_bit_identical(tmp_path):
    settings = {"dropout": 0.3, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 3}
    whole = ranks.run(2, train, tmp_path, **settings)
    assert ranks.run(2, train, tmp_path, resume=str(tmp_path / "checkpoint-3"), **settings) == whole


@pytest.mark.parametrize(("layout", "ours"), [("ddp", "async_save=true"), ("fsdp2", "1")])
def test_the_best_model_is_kept_loaded_and_exported(tmp_path, layout, ours):
    def export(trainer):
        trainer.save_model(tmp_path / "final")
        return trainer.state.best_model_checkpoint, {
            name: gathered(each) for name, each in trainer.model.state_dict().items()
        }

    settings = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 4, "save_total_limit": 2}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "earliness", "greater_is_better": True}
    path, weights = ranks.run(2, train, tmp_path / "run", layout, ours=ours, after=export, **settings, **best)[0]
    assert path == str(tmp_path / "run/checkpoint-1")
    assert sorted(each.name for each in (tmp_path / "run").iterdir()) == ["checkpoint-1", "checkpoint-4"]
    assert json.loads((tmp_path / "run/checkpoint-4/trainer_state.json").read_text())["global_step"] == 4
    assert_identical(weights, dict(sharded_ckpt.read(path)["model"]))

    import transformers

    assert_identical(dict(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "final").state_dict()), weights)


def test_a_peft_checkpoint_holds_only_the_adapter(tmp_path):
    whole = ranks.run(2, train, tmp_path, lora=True)[0]
    names = list(sharded_ckpt.read(tmp_path / "checkpoint-3")["model"])
    assert len(names) == 4
    assert all("lora_" in name for name in names)
    assert (tmp_path / "checkpoint-3/adapter_model.safetensors").is_file()
    resumed = ranks.run(3, train, tmp_path, "zero3", lora=True, resume=str(tmp_path / "checkpoint-3"))[0]
    assert resumed == pytest.approx(whole, rel=1e-4)


def weights_of(trainer):
    return dict(trainer.model.state_dict())


def test_a_subclass_that_overrides_the_optimizers_saving_and_loading_keeps_its_weights_and_files(tmp_path):
    def subclass(base):
        class Own(base):
            def _save_optimizer_and_scheduler(self, folder):
                super()._save_optimizer_and_scheduler(folder)
                torch.save(1, f"{folder}/own.pt")

            def _load_optimizer_and_scheduler(self, folder):
                """Wants a fresh optimizer."""

        return Own

    saved = ranks.run(1, train, tmp_path, subclass=subclass, stop_at=3, after=weights_of)[0]
    assert (tmp_path / "checkpoint-3/own.pt").is_file()
    resumed = ranks.run(1, train, tmp_path, subclass=subclass, resume=True, learning_rate=0.0, after=weights_of)[0]
    assert_identical(resumed, saved)


def test_an_earlier_stock_run_in_the_same_folder_is_replaced_and_not_resumed(tmp_path):
    def watching(base):
        import transformers

        class Uploads(transformers.TrainerCallback):
            def on_save(self, args, state, control, **kwargs):
                sharded_ckpt.verify(tmp_path / f"checkpoint-{state.global_step}")
                assert (tmp_path / f"checkpoint-{state.global_step}/trainer_state.json").is_file()

        return lambda *args, callbacks, **kwargs: base(*args, callbacks=[*callbacks, Uploads()], **kwargs)

    ranks.run(1, train, tmp_path, ours="0", max_steps=9)
    (tmp_path / "checkpoint-9/sharded-0123456789abcdef-claim-0").touch()  # a killed save does not hide it
    assert ranks.run(
        1,
        train,
        tmp_path,
        resume=True,
        stop_at=10,
        max_steps=20,
        save_strategy="no",
        after=lambda t: t.state.global_step,
    ) == [10]
    ranks.run(1, train, tmp_path, ours="async_save=true", stop_at=6, subclass=watching)
    sharded_ckpt.verify(tmp_path / "checkpoint-6")
    ranks.run(1, train, tmp_path, resume=True, save_total_limit=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-6", "checkpoint-7"]


def test_an_adapter_added_in_place_resumes_with_the_embeddings_that_peft_keeps(tmp_path):
    def prepare(model):
        import peft

        model.add_adapter(peft.LoraConfig(r=2, target_modules=["c_attn", "lm_head"], fan_in_fan_out=True))

    whole = ranks.run(1, train, tmp_path, prepare=prepare)
    stored = sharded_ckpt.read(tmp_path / "checkpoint-3")["model"]
    assert "lm_head.base_layer.weight" in stored
    assert "transformer.wpe.weight" not in stored
    assert ranks.run(1, train, tmp_path, prepare=prepare, resume=str(tmp_path / "checkpoint-3")) == whole
