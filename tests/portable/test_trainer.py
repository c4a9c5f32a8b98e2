"""Every `checkpoint-N` opens with `from_pretrained` or PEFT, and a switched-off Trainer resumes it or fails."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import sharded_ckpt
from tests.cli.running import cli
from tests.storage.states import nodes
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.training import gathered
from tests.support.versions import older_than
from tests.with_accelerate.test_trainer import train

SIZES = {"vocab_size": 19, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
SHARDED = {"state_dict_type": "SHARDED_STATE_DICT"}


def mixtral():
    torch.manual_seed(0)
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=3)
    )


def weights_in(folder, pattern="model*.safetensors"):
    return {name: each for file in folder.glob(pattern) for name, each in load_file(file).items()}


def final_weights(trainer):
    return {name: gathered(each) for name, each in trainer.model.state_dict().items()}


@pytest.mark.parametrize(
    ("layout", "arguments"),
    [
        ("ddp", {"dropout": 0.2}),
        ("ddp", {"lora": True}),
        pytest.param("fsdp2", {}, marks=pytest.mark.slow),
        pytest.param("fsdp2", {"lora": True}, marks=pytest.mark.slow),
    ],
)
def test_the_files_are_stocks_and_stock_resumes_them_exactly(tmp_path, layout, arguments):
    def job():
        whole = train(tmp_path / "stock", layout, ours="0", **arguments)
        train(tmp_path / "ours", layout, ours="async_save=true", stop_at=3, **arguments)
        torch.distributed.barrier()
        resumed = [
            train(tmp_path / "more", layout, ours="0", resume=str(tmp_path / side / "checkpoint-3"), **arguments)
            for side in ("ours", "stock")
        ]
        assert resumed[0] == resumed[1] == pytest.approx(whole)

    ranks.run(2, job)
    ours, stock = (tmp_path / side / "checkpoint-3" for side in ("ours", "stock"))
    assert {each.name for each in ours.iterdir()} - {"sharded_ckpt.json", "sharded_ckpt.bin"} == {
        each.name for each in stock.iterdir()
    }
    expected = weights_in(stock, "*.safetensors")
    expected.pop("lm_head.weight", None)  # stock's gather under FSDP2 unties it
    assert_identical(weights_in(ours, "*.safetensors"), expected)
    for config in stock.glob("*config.json"):
        assert json.loads((ours / config.name).read_text()) == json.loads(config.read_text())


@pytest.mark.parametrize(
    ("layout", "arguments"), [("fsdp2", SHARDED), ("zero3", {}), ("ddp", {"ours": "portable=false"})]
)
@pytest.mark.slow
def test_a_sharded_folder_has_the_published_weights_once_and_stock_needs_its_export(tmp_path, layout, arguments):
    whole = ranks.run(2, train, tmp_path / "stock", ours="0", make_model=mixtral)[0]
    ranks.run(2, train, tmp_path / "ours", layout, make_model=mixtral, stop_at=3, **arguments)
    ours, stock = (tmp_path / side / "checkpoint-3" for side in ("ours", "stock"))
    torch.testing.assert_close(weights_in(ours), weights_in(stock), atol=1e-4, rtol=1e-3)
    assert not any(name.startswith("model/") for name in weights_in(ours, "sharded-*.safetensors"))
    assert_identical(
        dict(transformers.AutoModelForCausalLM.from_pretrained(ours).state_dict()),
        dict(sharded_ckpt.read(ours)["model"]),
    )
    assert ranks.run(3, train, tmp_path / "more", "fsdp2", make_model=mixtral, resume=str(ours))[0] == pytest.approx(
        whole, rel=1e-4
    )
    with pytest.raises(AssertionError, match="FileNotFoundError"):
        ranks.run(1, train, tmp_path / "more", ours="0", make_model=mixtral, resume=str(ours))
    cli("export", ours, tmp_path / "export", "--format", "hf")
    assert_identical(weights_in(tmp_path / "export"), weights_in(ours))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.long
def test_stock_resumes_the_export_of_a_zero_run(tmp_path, lora):
    whole = ranks.run(2, train, tmp_path / "ours", "zero2", lora=lora)[0]
    cli("export", tmp_path / "ours/checkpoint-3", tmp_path / "export", "--format", "hf")
    resumed = ranks.run(2, train, tmp_path / "more", ours="0", lora=lora, resume=str(tmp_path / "export"))[0]
    assert resumed == pytest.approx(whole, rel=1e-4)


@pytest.mark.slow
def test_half_precision_zero_publishes_its_weights_and_keeps_its_masters(tmp_path):
    def job():
        transformers.training_args.is_torch_bf16_gpu_available = lambda: True
        return train(tmp_path, "zero2", precision="bf16", bf16=True, stop_at=3, after=final_weights)

    weights = ranks.run(2, job)[0]
    assert_identical(
        dict(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-3", dtype="auto").state_dict()),
        weights,
    )
    assert {each.dtype for each in sharded_ckpt.read(tmp_path / "checkpoint-3")["model"].values()} == {torch.float32}


@pytest.mark.slow
def test_fsdp1_publishes_its_weights_and_resumes(tmp_path):
    whole = ranks.run(2, train, tmp_path, "fsdp1")[0]
    folder = tmp_path / "checkpoint-3"
    stored = dict(sharded_ckpt.read(folder)["model"])
    assert_identical(dict(transformers.GPT2LMHeadModel.from_pretrained(folder).state_dict()), stored)
    assert_identical(dict(torch.load(folder / "pytorch_model_fsdp.bin")), stored)
    assert ranks.run(3, train, tmp_path / "more", resume=str(folder))[0] == pytest.approx(whole, rel=1e-4)


@pytest.mark.slow
def test_each_adapter_is_published_and_exported(tmp_path):
    def make_model():
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(mixtral(), config)
        model.add_adapter("second", peft.LoraConfig(r=3, target_modules=["v_proj"], init_lora_weights=False))
        return model

    weights = ranks.run(2, train, tmp_path, "zero2", make_model=make_model, stop_at=3, after=final_weights)[0]
    cli("export", tmp_path / "checkpoint-3", tmp_path / "export", "--format", "hf")
    for folder in (tmp_path / "checkpoint-3", tmp_path / "export"):
        model = peft.PeftModel.from_pretrained(mixtral(), folder)
        model.load_adapter(folder / "second", "second")
        assert_identical(dict(model.state_dict()), weights)


@pytest.mark.parametrize(
    ("source", "target", "arguments"),
    [
        ("ddp", "fsdp2", {"make_model": mixtral}),
        ("zero2", "zero2", {"lora": True}),
        ("ddp", "fsdp2", {"lora": True}),
        ("fsdp2", "ddp", {"lora": True, **SHARDED}),
    ],
)
@pytest.mark.slow
def test_stocks_own_folders_reshard(tmp_path, source, target, arguments):
    whole = ranks.run(2, train, tmp_path, source, ours="0", **arguments)[0]
    resumed = ranks.run(3, train, tmp_path / "more", target, resume=str(tmp_path / "checkpoint-3"), **arguments)[0]
    assert resumed == pytest.approx(whole, rel=1e-4)


def test_a_subclass_with_its_own_loader_is_shown_the_files_on_every_rank(tmp_path):
    def subclass(base):
        class OwnLoader(base):
            def _load_from_checkpoint(self, path):
                self.model.load_state_dict(transformers.GPT2LMHeadModel.from_pretrained(path).state_dict())

            def _load_best_model(self):
                self._load_from_checkpoint(self.state.best_model_checkpoint)

        return OwnLoader

    def outcome(trainer):
        return [each["loss"] for each in trainer.state.log_history if "loss" in each], final_weights(trainer)

    best = {
        "eval_strategy": "steps",
        "eval_steps": 3,
        "load_best_model_at_end": True,
        "metric_for_best_model": "earliness",
    }
    arguments = {"subclass": subclass, "after": outcome, "greater_is_better": True, **best}
    whole = ranks.run(2, train, "run", cwds=nodes(tmp_path, *"aa"), **arguments)
    assert_identical(
        ranks.run(2, train, "run", resume="run/checkpoint-3", cwds=nodes(tmp_path, *"ab"), **arguments), whole
    )


def test_weights_that_were_saved_again_as_shards_are_used(tmp_path):
    whole, folder = ranks.run(1, train, tmp_path), tmp_path / "checkpoint-3"
    transformers.GPT2LMHeadModel.from_pretrained(folder).save_pretrained(folder, max_shard_size="2KB")
    (folder / "model.safetensors").unlink()
    assert ranks.run(1, train, tmp_path / "more", resume=str(folder)) == whole


def test_an_edited_trainer_state_is_used(tmp_path):
    ranks.run(1, train, tmp_path, stop_at=3)
    file = tmp_path / "checkpoint-3/trainer_state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"log_history": []}))
    assert len(ranks.run(1, train, tmp_path, resume=True)[0]) == 4


@pytest.mark.skipif(older_than("transformers", "5"), reason="it has no weight conversions")
@pytest.mark.parametrize("operation", ["Transpose", "Interleave", "Chunk"])
def test_any_conversion_is_the_hosts_own(tmp_path, operation):
    def make_model():
        from transformers import core_model_loading as loading

        model = mixtral()
        converters = {
            "Transpose": ("o_proj.transposed", "o_proj.weight", loading.Transpose(0, 1)),
            "Interleave": ("o_proj.mixed", "o_proj.weight", loading.Interleave(dim=0)),
            "Chunk": ("qk.weight", ["q_proj.weight", "k_proj.weight"], loading.Chunk(dim=0)),
        }
        *names, convert = converters[operation]
        model._weight_conversions = [loading.WeightConverter(*names, [convert])]
        return model

    def job():
        def save_as_the_host_does(trainer):
            make_model().save_pretrained(tmp_path / "host", state_dict=final_weights(trainer))
            return final_weights(trainer)

        return train(
            tmp_path,
            "fsdp2",
            make_model=make_model,
            stop_at=3,
            after=save_as_the_host_does,
            ours="memory_budget=1KiB",
            **SHARDED,
        )

    weights = ranks.run(2, job)[0]
    assert weights_in(tmp_path / "host").keys() != weights.keys()
    assert_identical(weights_in(tmp_path / "checkpoint-3"), weights_in(tmp_path / "host"))
    assert_identical(dict(sharded_ckpt.read(tmp_path / "checkpoint-3")["model"]), weights)


def llama(kind=None):
    torch.manual_seed(0)
    return (kind or transformers.LlamaForCausalLM)(transformers.LlamaConfig(**SIZES))


def test_a_models_own_save_pretrained_gets_real_weights(tmp_path):
    def job():
        from safetensors.torch import save_file

        class WithHead(transformers.LlamaForCausalLM):
            def save_pretrained(self, folder, state_dict=None, **kwargs):
                save_file({"head": (state_dict or self.state_dict())["lm_head.weight"]}, f"{folder}/head.safetensors")
                super().save_pretrained(folder, state_dict=state_dict, **kwargs)

        WithHead.__module__ = __name__
        return train(tmp_path, make_model=lambda: llama(WithHead), max_steps=3, after=final_weights)

    (weights,) = ranks.run(1, job)
    assert_identical(load_file(tmp_path / "checkpoint-3/head.safetensors"), {"head": weights["lm_head.weight"]})


def test_a_learnt_prompt_is_saved_under_zero(tmp_path):
    def prompted():
        return peft.get_peft_model(llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))

    for ours in "01":
        ranks.run(2, train, tmp_path / ours, "zero2", ours=ours, make_model=prompted, max_steps=3)
    assert_identical(*(weights_in(tmp_path / f"{ours}/checkpoint-3", "adapter_model.safetensors") for ours in "01"))


def test_a_subclass_finds_the_files_that_it_has_just_saved_and_its_own_best_weights(tmp_path):
    def subclass(base):
        class Averaging(base):
            def _save(self, output_dir=None, state_dict=None):
                super()._save(output_dir, {name: each / 2 for name, each in self.model.state_dict().items()})

            def _save_optimizer_and_scheduler(self, folder):
                super()._save_optimizer_and_scheduler(folder)
                assert torch.load(f"{folder}/optimizer.pt")["state"]

            def _save_checkpoint(self, model, trial):
                super()._save_checkpoint(model, trial)
                assert (tmp_path / f"checkpoint-{self.state.global_step}/trainer_state.json").exists()

        return Averaging

    best = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "earliness",
        "eval_strategy": "steps",
        "eval_steps": 3,
    }
    (weights,) = ranks.run(
        1, train, tmp_path, ours="async_save=true", subclass=subclass, make_model=llama, after=final_weights, **best
    )
    assert_identical(dict(sorted(weights.items())), dict(sorted(weights_in(tmp_path / "checkpoint-3").items())))
    sharded_ckpt.verify(tmp_path / "checkpoint-3")
