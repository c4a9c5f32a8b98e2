"""What is particular to DeepSpeed: masters, frozen weights, the engine's own state, and what is refused."""

import warnings

import pytest
import torch
from torch import nn

import sharded_ckpt
from tests.layouts.cases import contents, run_checks
from tests.support.compare import assert_identical
from tests.support.layouts import DeepSpeedRun, deepspeed_config, deepspeed_engine, deepspeed_on_cpu, start
from tests.support.ranks import error_of
from tests.support.training import Net, adamw, batch, by_name, rank_and_size
from tests.support.versions import older_than


def by_deepspeed(engine):
    """Masters and moments as DeepSpeed itself gathers them."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    found = {}
    for name, parameter in engine.module.named_parameters():
        found[name] = safe_get_full_fp32_param(parameter)
        for key in ("exp_avg", "exp_avg_sq"):
            found[f"{name}:{key}"] = safe_get_full_optimizer_state(parameter, key)
    return found


def masters_are_stored_and_continue_in_fp32(folder):
    for layout in ("zero1-fp16", "zero2-bf16", "zero3-bf16", "zero3-fp16", "zero1-fp32-grads-bf16"):
        run = start(layout)
        run.train(range(3))
        sharded_ckpt.save(folder, run.state)
        expected = by_deepspeed(run.model)
        assert not torch.equal(expected["embed.weight"], expected["embed.weight"].half().float())

        plain = start("ddp", seed=1)
        sharded_ckpt.load(folder, plain.state)
        held = by_name(plain.model, plain.optimizer)
        assert_identical({name: held[name] for name in expected}, expected)

        # In mid-run, with gathered copies about, and into a fresh engine.
        later = run.train(range(3, 6))
        for again in (run, start(layout, seed=1)):
            again.evaluate()
            sharded_ckpt.load(folder, again.state)
            assert_identical(by_deepspeed(again.model), expected)
            assert again.train(range(3, 6)) == later


def partly_frozen(seed):
    model = Net(seed)
    model.blocks[0].up.requires_grad_(False)
    return model


def frozen_weights_are_restored(folder):
    for source, target in (("zero3-fp32", "fsdp2"), ("ddp", "zero3-fp32"), ("zero2-fp32", "zero3-fp32")):
        run = start(source, make_model=partly_frozen)
        run.train(range(2))
        sharded_ckpt.save(folder, run.state)
        assert_identical(contents(folder)["blocks.0.up.weight"], Net().blocks[0].up.weight.detach())
        resumed = start(target, seed=1, make_model=partly_frozen)
        sharded_ckpt.load(folder, resumed.state)
        assert resumed.train(range(2, 5)) == pytest.approx(run.train(range(2, 5)), rel=1e-5)


def engine_state(engine):
    optimizer = engine.optimizer
    scaler = getattr(optimizer, "loss_scaler", None) or getattr(optimizer, "loss_scale_config", optimizer)
    counters = engine.global_steps, engine.global_samples, engine.skipped_steps, engine.micro_steps
    return counters, scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter, scaler.cur_hysteresis


def the_loss_scale_and_counters_carry_over(folder):
    def build(stage, seed):
        config = deepspeed_config(stage, "fp16")
        config["fp16"] |= {"initial_scale_power": 19, "loss_scale_window": 3}
        return DeepSpeedRun(Net(seed), config)

    run = build(2, 0)
    run.train(range(9))
    assert 0 < run.model.skipped_steps < 9
    sharded_ckpt.save(folder, run.state)
    for stage in (0, 3, 2):
        resumed = build(stage, 1)
        assert not sharded_ckpt.load(folder, resumed.state).not_carried
        assert engine_state(resumed.model) == engine_state(run.model)
    assert resumed.train(range(9, 15)) == run.train(range(9, 15))
    assert engine_state(resumed.model) == engine_state(run.model)

    weights_only = build(2, 1)
    sharded_ckpt.load(folder, {"model": weights_only.model})
    assert weights_only.model.global_steps == 0


def a_schedule_keeps_setting_the_rate_that_is_used(folder):
    """DeepSpeed rebuilds Adagrad around the same groups, so the scheduler's optimizer is not the one that steps."""
    rebuilt = [lambda parameters: torch.optim.Adagrad(parameters, lr=0.1)]
    # An older DeepSpeed gives it new groups, which no scheduler reaches even without a resume.
    for make_optimizer in [adamw, *([] if older_than("deepspeed", "0.18") else rebuilt)]:
        for layout in ("zero1-fp32", "zero3-fp32"):
            run = start(layout, make_optimizer=make_optimizer)
            run.train(range(3))
            sharded_ckpt.save(folder, {"model": run.model, "optimizer": run.optimizer})  # the engine has the scheduler
            resumed = start(layout, seed=1, make_optimizer=make_optimizer)
            sharded_ckpt.load(folder, {"model": resumed.model, "optimizer": resumed.optimizer})
            assert resumed.train(range(3, 7)) == run.train(range(3, 7))
            assert resumed.optimizer.optimizer.param_groups[0]["lr"] == run.scheduler.get_last_lr()[0]

    (note,) = sharded_ckpt.load(folder, without_scheduler(start("ddp", make_optimizer=make_optimizer))).not_carried
    assert "CosineAnnealingLR" in note
    sharded_ckpt.save(folder, without_scheduler(start("ddp")))
    (note,) = sharded_ckpt.load(folder, without_scheduler(start("zero1-fp32"))).not_carried
    assert "CosineAnnealingLR" in note


def without_scheduler(run):
    return {"model": run.model, "optimizer": run.optimizer}


def a_scheduler_from_the_config_carries_over(folder):
    def build(seed):
        model, warmup = Net(seed), {"type": "WarmupLR", "params": {"warmup_max_lr": 0.05, "warmup_num_steps": 8}}
        return deepspeed_engine(model, adamw(model.parameters()), deepspeed_config(2) | {"scheduler": warmup})

    def rates(engine, steps):
        for step in steps:
            engine.backward(engine(batch(step, *rank_and_size())))
            engine.step()
            yield engine.get_lr()

    engine, resumed = build(0), build(1)
    assert len({rate for (rate,) in rates(engine, range(3))}) == 3
    sharded_ckpt.save(folder, {"model": engine, "optimizer": engine.optimizer})
    sharded_ckpt.load(folder, {"model": resumed, "optimizer": resumed.optimizer})
    assert list(rates(resumed, range(3, 6))) == list(rates(engine, range(3, 6)))


def any_handle_on_the_optimizer_works(folder):
    from accelerate import Accelerator
    from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper

    Accelerator(cpu=True)
    source = start("ddp")
    source.train(range(3))
    sharded_ckpt.save(folder / "source", source.state)
    expected = source.train(range(3, 6))
    for layout in ("zero0-fp32", "zero2-fp32", "zero3-fp32"):
        for handle in (lambda run: run.client, lambda run: DeepSpeedOptimizerWrapper(run.optimizer)):
            run = start(layout, seed=1)
            state = run.state | {"model": nn.ModuleDict({"net": run.model}), "optimizer": handle(run)}
            sharded_ckpt.load(folder / "source", state, rename={"": "net."})
            sharded_ckpt.save(folder / "again", state)
            assert_identical(
                contents(folder / "again"), {f"net.{k}": v for k, v in contents(folder / "source").items()}
            )
            assert run.train(range(3, 6)) == pytest.approx(expected, rel=1e-5)


def an_engine_with_no_optimizer_holds_weights(folder):
    sharded_ckpt.save(folder / "source", {"model": Net(0)})
    for stage, precision in ((0, "fp32"), (0, "bf16"), (3, "fp32"), (3, "bf16")):
        engine = deepspeed_engine(Net(1), None, deepspeed_config(stage, precision))
        engine.eval()
        with torch.no_grad():
            engine(batch(0))
            report = sharded_ckpt.load(folder / "source", {"model": engine})
            assert engine(batch(0)).item() == pytest.approx(Net(0)(batch(0)).item(), rel=5e-3)
        assert ("model.gate.weight" in report.cast) == (precision == "bf16")
        sharded_ckpt.save(folder / "again", {"model": engine})
        stored = sharded_ckpt.read(folder / "again")["model"]
        assert_identical(stored["gate.weight"], Net(0).gate.weight.detach().to(engine.module.gate.weight.dtype))


def weights_loaded_past_the_engine_reach_the_masters(folder):
    sharded_ckpt.save(folder, {"model": Net(0)})
    for layout in ("zero2-fp32", "zero0-bf16", "zero0-fp16"):
        run = start(layout)
        assert "Pass the engine" in error_of(sharded_ckpt.load, folder, {"model": run.model.module})
    for layout in ("zero2-offload", "zero3-offload"):
        run = start(layout, seed=1)
        sharded_ckpt.load(folder, {"model": run.model.module})
        assert run.train(range(3)) == pytest.approx(start("ddp").train(range(3)), rel=1e-5)
        assert "needs its engine" in error_of(sharded_ckpt.save, folder, run.state | {"model": run.model.module})


def one_buffer_cannot_hold_two_step_counts(folder):
    run = start("ddp")
    run.train(range(3))
    next(iter(run.state["optimizer"].state.values()))["step"] -= 2  # as if it had been unfrozen later
    sharded_ckpt.save(folder, run.state)
    assert "different values of 'step'" in error_of(sharded_ckpt.load, folder, start("zero2-fp32").state)
    with warnings.catch_warnings(action="ignore"):
        report = sharded_ckpt.load(folder, start("zero2-fp32").state, strict=False)
    assert any("the largest, 3" in note for note in report.not_carried)


def one_buffer_holds_each_group(folder):
    def two_groups(parameters, order=1):
        parameters = list(parameters)
        groups = [
            {"params": [each for each in parameters if each.ndim == 1], "weight_decay": 0.0, "lr": 0.05},
            {"params": [each for each in parameters if each.ndim > 1]},
        ]
        return adamw(groups[::order])

    for source, target in (("zero3-subgroups", "zero2-round-robin"), ("zero-redundancy", "zero3-fp32")):
        run = start(source, make_optimizer=two_groups)
        run.train(range(3))
        sharded_ckpt.save(folder, run.state)
        resumed = start(target, seed=1, make_optimizer=lambda parameters: two_groups(parameters, -1))
        sharded_ckpt.load(folder, resumed.state)
        assert resumed.train(range(3, 6)) == pytest.approx(run.train(range(3, 6)), rel=1e-5)


def what_cannot_be_stored_is_refused(folder):
    deepspeed_on_cpu()
    from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum

    def refusal(engine):
        return error_of(sharded_ckpt.save, folder, {"model": engine, "optimizer": engine.optimizer})

    # The asynchronous I/O extension needs a compiler and libaio, so the setting is changed on a running engine.
    engine = start("zero3-offload").model
    engine.zero_offload_optimizer().device = "nvme"
    assert "NVMe" in refusal(engine)
    if not older_than("deepspeed", "0.18"):  # before, only its CUDA optimizer could be offloaded
        engine = start("zero2-fp32").model
        engine.offload_states(include=[OffloadStateTypeEnum.hp_params], pin_memory=False)
        assert "reload_states" in refusal(engine)
    assert not folder.exists()


@pytest.mark.slow
def test_deepspeed(tmp_path):
    run_checks(
        2,
        tmp_path,
        masters_are_stored_and_continue_in_fp32,
        frozen_weights_are_restored,
        the_loss_scale_and_counters_carry_over,
        a_schedule_keeps_setting_the_rate_that_is_used,
        a_scheduler_from_the_config_carries_over,
        an_engine_with_no_optimizer_holds_weights,
        weights_loaded_past_the_engine_reach_the_masters,
        one_buffer_holds_each_group,
        one_buffer_cannot_hold_two_step_counts,
        any_handle_on_the_optimizer_works,
        what_cannot_be_stored_is_refused,
    )
