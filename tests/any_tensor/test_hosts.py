"""Under the hosts: quantised state, models that transformers shards as it loads, and refusals at set-up."""

import pytest
import torch
from torch import nn

import sharded_ckpt
from tests.any_tensor.runs import Wide, optimizer_named
from tests.support import ranks
from tests.support.training import batch
from tests.support.versions import older_than

ON = {"SHARDED_CKPT": "1"}


def trainer_for(model, folder, **arguments):
    import transformers

    import accelerate_ckpt.patches

    accelerate_ckpt.patches.ACCELERATOR.watch()  # the fork server imported the hosts before the switch was set
    tokens = torch.randint(32, (96, 6), generator=torch.Generator().manual_seed(0))
    settings = {
        "use_cpu": True,
        "max_steps": 6,
        "save_steps": 3,
        "logging_steps": 1,
        "report_to": [],
        "disable_tqdm": True,
    }
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(folder, learning_rate=0.01, **settings, **arguments),
        train_dataset=[{"input_ids": each, "labels": each} for each in tokens],
    )


def losses_of(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return [each["loss"] for each in trainer.state.log_history if "loss" in each][3:]


@pytest.mark.slow
@pytest.mark.skipif(older_than("transformers", "5.20"), reason="DistributedConfig")
def test_a_model_that_is_sharded_as_it_loads_resumes_in_another_layout(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(
        vocab_size=32, num_hidden_layers=1, num_experts=4, num_experts_per_tok=2, **sizes
    )
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(tmp_path / "base")

    def job(name, batch_size, **layout):
        import accelerate

        accelerate.ParallelismConfig._validate_accelerator = lambda *args: None  # it refuses CPU ranks
        sharding = {"distributed_config": transformers.distributed.DistributedConfig(**layout)} if layout else {}
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", **sharding)
        assert any(hasattr(each, "to_local") for each in model.parameters()) == bool(layout)
        trainer = trainer_for(model, tmp_path / name, per_device_train_batch_size=batch_size)
        return losses_of(trainer, None if name == "first" else tmp_path / "first" / "checkpoint-3")

    expected = ranks.run(2, job, "first", 4, fsdp_size=2, ep_size=2, env=ON)[0]
    assert ranks.run(2, job, "same", 4, fsdp_size=2, ep_size=2, env=ON)[0] == expected
    for name, size, batch_size, layout in (
        ("fsdp", 4, 2, {"fsdp_size": 4}),
        ("tp", 2, 8, {"tp_size": 2, "ep_size": 2}),
        ("ddp", 2, 4, {}),
    ):
        assert ranks.run(size, job, name, batch_size, **layout, env=ON)[0] == pytest.approx(expected, rel=1e-3), name
    published = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "first" / "checkpoint-3")
    stored = sharded_ckpt.read(tmp_path / "first" / "checkpoint-3")["model"]
    assert all(torch.equal(stored[name], each) for name, each in published.state_dict().items())


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw_bnb_8bit", "adamw_torch_8bit"])
def test_a_trainer_resumes_its_quantised_optimizer(tmp_path, optimizer):
    def job(name):
        import transformers

        optimizer_named("AdamW")
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=32, n_embd=64, n_layer=1, n_head=2, n_positions=8)
        trainer = trainer_for(transformers.GPT2LMHeadModel(config), tmp_path / name, optim=optimizer)
        return losses_of(trainer, None if name == "first" else tmp_path / "first" / "checkpoint-3")

    expected = ranks.run(2, job, "first", env=ON)[0]
    assert (tmp_path / "first" / "checkpoint-3" / "sharded_ckpt.json").exists()
    assert ranks.run(2, job, "on", env=ON)[0] == ranks.run(2, job, "off")[0] == expected


def fit(folder, model, make_optimizer, resume=None):
    import lightning

    from lightning_ckpt import ShardedCheckpointIO

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.losses = model, []

        def training_step(self, step):
            self.losses.append(loss := self.model(batch(int(step))))
            return loss

        def configure_optimizers(self):
            return make_optimizer(self.parameters())

    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, logger=False, callbacks=[saving], plugins=[ShardedCheckpointIO()]
    )
    trainer.fit(module := Module(), torch.utils.data.DataLoader(range(6)), ckpt_path=resume)
    return [each.item() for each in module.losses]


def test_lightning_resumes_quantised_state(tmp_path):
    def job():
        for name in ("AdamW8bit", "bitsandbytes"):
            expected = fit(tmp_path / name, Wide(), optimizer_named(name))
            assert fit(tmp_path / name, Wide(1), optimizer_named(name), tmp_path / name / "step=3.ckpt") == expected[3:]

    ranks.run(1, job, init=False)


class Opaque(torch.Tensor):
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (2,), dtype=torch.float32)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        return Opaque()


@pytest.mark.parametrize("host", ["lightning", "fabric", "accelerate"])
def test_what_cannot_be_saved_is_refused_before_the_first_step(tmp_path, host):
    def job():
        import accelerate
        import lightning

        import accelerate_ckpt
        from lightning_ckpt import ShardedCheckpointIO

        (model := Wide()).odd = nn.Parameter(Opaque())
        model.forward = None  # a step would fail in another way
        optimizer = torch.optim.SGD(model.parameters())
        if host == "lightning":
            return ranks.error_of(fit, tmp_path, model, lambda _: optimizer)
        if host == "fabric":
            return ranks.error_of(
                lightning.Fabric(accelerator="cpu", plugins=[ShardedCheckpointIO()]).setup, model, optimizer
            )
        accelerate_ckpt.enable(accelerator := accelerate.Accelerator(cpu=True))
        return ranks.error_of(accelerator.prepare, model, optimizer)

    message = ranks.run(1, job, init=False, env={"LOCAL_RANK": None, "WORLD_SIZE": None})[0]
    assert "odd" in message and "Opaque" in message and "__tensor_flatten__" in message
