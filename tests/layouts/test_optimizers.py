"""Optimizer state follows parameter names, whatever the optimizer keeps."""

import copy

import pytest
import torch
from torch import nn

import sharded_ckpt
from tests.layouts.cases import contents, run_checks
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.layouts import Run, start
from tests.support.ranks import error_of
from tests.support.training import Net, adamw, batch, by_name, train, wrap

EVERY_OPTIMIZER = sorted(
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer
)
OPTIONS = {"SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.5, "centered": True}, "Adam": {"amsgrad": True}}
# torch cannot run these on DTensors.
NOT_UNDER_FSDP2 = {"Adafactor", "LBFGS", "Rprop", "SparseAdam"}


class Sparse(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, 3, sparse=True)

    def forward(self, tokens):
        return (self.embed(tokens) - 1).square().mean()


class ClosureRun(Run):
    """Every rank sees the whole batch, since LBFGS decides by the loss."""

    def _step(self, inputs):
        def closure():
            self.optimizer.zero_grad()
            (loss := self.model(inputs)).backward()
            return loss

        return self.optimizer.step(closure)


def suits_muon(parameter):
    return parameter.ndim == 2 and len(parameter) > 1  # torch's Muon fails on a DTensor with one row


def start_with(name, layout, seed):
    model = wrap((Sparse if name == "SparseAdam" else Net)(seed), layout)
    if name == "LBFGS":
        return ClosureRun(model, torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2), data=(0, 1))
    parameters = [each for each in model.parameters() if name != "Muon" or suits_muon(each)]
    return Run(model, getattr(torch.optim, name)(parameters, lr=0.02, **OPTIONS.get(name, {})))


def whole_state(run):
    return copy.deepcopy(by_name(run.model, run.optimizer))  # LBFGS keeps lists


@pytest.mark.parametrize("name", EVERY_OPTIMIZER)
def test_every_optimizer_resumes_in_one_process(tmp_path, name):
    run, resumed = start_with(name, "plain", 0), start_with(name, "plain", 1)
    run.train(range(3))
    sharded_ckpt.save(tmp_path, run.state)
    sharded_ckpt.load(tmp_path, resumed.state)
    assert_identical(resumed.optimizer.state_dict(), run.optimizer.state_dict())
    assert resumed.train(range(3, 6)) == run.train(range(3, 6))


def names_under(layout):
    return [name for name in EVERY_OPTIMIZER if layout != "fsdp2" or name not in NOT_UNDER_FSDP2]


def save_every_optimizer(folder):
    results = {}
    for layout in ("ddp", "fsdp2"):
        for name in names_under(layout):
            run = start_with(name, layout, 0)
            run.train(range(3))
            sharded_ckpt.save(folder / layout / name, run.state)
            results[layout, name] = whole_state(run), run.train(range(3, 6))
    return results


def resume_each(folder, chosen):
    results = {}
    for source, target, name in chosen:
        run = start_with(name, target, 1)
        report = sharded_ckpt.load(folder / source / name, run.state)
        assert (report.cast, report.not_carried) == ([], []), name
        results[source, name] = whole_state(run), run.train(range(3, 6))
    return results


@pytest.mark.long
def test_every_optimizer_resumes_between_ddp_and_fsdp2(tmp_path, subtests):
    saved, _ = ranks.run(2, save_every_optimizer, tmp_path, timeout=300)
    chosen = [(*pair, name) for pair in (("ddp", "fsdp2"), ("fsdp2", "ddp")) for name in names_under("fsdp2")]
    chosen += [("ddp", "ddp", name) for name in sorted(NOT_UNDER_FSDP2)]
    for key, (state, losses) in ranks.run(3, resume_each, tmp_path, chosen, timeout=300)[0].items():
        with subtests.test(saved=key):
            assert_identical(state, saved[key][0])
            assert losses == pytest.approx(saved[key][1], rel=2e-3 if "Muon" in key else 1e-4)  # Muon works in bf16


class LateLayer(Net):
    def __init__(self, seed):
        super().__init__(seed)
        self.late = nn.Linear(3, 5)


def a_layer_with_no_gradient_yet_stays_without_state(folder):
    for layout in ("plain", "fsdp2", "fsdp1-full-orig"):
        run, resumed = (start(layout, seed, make_model=LateLayer) for seed in (0, 1))
        run.data = resumed.data = (0, 1)
        run.train(range(2))
        sharded_ckpt.save(folder, run.state)
        sharded_ckpt.load(folder, resumed.state)
        if not layout.startswith("fsdp1"):  # which gives zeros to whatever shares a buffer with a used parameter
            assert "late.weight" not in sharded_ckpt.read(folder)["optimizer"]["state"]
            assert resumed.model.late.weight not in resumed.optimizer.state
        assert len(resumed.optimizer.state) == len(run.optimizer.state)
        assert resumed.train(range(2, 5)) == run.train(range(2, 5))

    run = start("fsdp2", make_model=LateLayer)
    run.train([0])
    sharded_ckpt.save(folder, run.state)
    (note,) = sharded_ckpt.load(folder, start("fsdp1-full", make_model=LateLayer).state).not_carried
    assert "late.weight" in note and "zeros" in note


def flat_state_that_nothing_fills_is_zero(folder):
    run = start("fsdp2", make_model=LateLayer)
    run.train([0])
    sharded_ckpt.save(folder / "without", run.state)
    for layout in ("fsdp1-full", "zero2-fp32", "zero3-fp32"):
        resumed = start(layout, make_model=LateLayer)
        resumed.train([0])
        states = getattr(resumed.optimizer, "optimizer", resumed.optimizer).state.values()
        moments = [state[key].fill_(torch.nan) for state in states for key in ("exp_avg", "exp_avg_sq")]
        sharded_ckpt.load(folder / "without", resumed.state)
        assert moments and all(each.isfinite().all() for each in moments)  # padding too
        sharded_ckpt.save(folder / layout, resumed.state)
        saved, kept = (sharded_ckpt.read(folder / name)["optimizer"]["state"] for name in ("without", layout))
        for name, state in kept.items():
            expected = saved[name]["exp_avg"] if name in saved else torch.zeros_like(state["exp_avg"])
            assert torch.equal(state["exp_avg"], expected), (layout, name)
        assert "late.weight" in kept.keys() - saved.keys()


def a_save_changes_nothing_even_before_the_first_step(folder):
    for layout in ("ddp", "zero-redundancy", "fsdp1-full", "fsdp1-full-orig", "fsdp2"):
        run, control = start(layout), start(layout)
        stream = torch.get_rng_state()
        sharded_ckpt.save(folder / "start", run.state)
        assert torch.equal(torch.get_rng_state(), stream)
        assert not run.optimizer.state and not sharded_ckpt.read(folder / "start")["optimizer"]["state"]
        for step in range(3):
            assert run.train([step]) == control.train([step])
            run.evaluate()
            sharded_ckpt.save(folder / "later", run.state)
        # Loading it takes away the state that has been built since.
        sharded_ckpt.load(folder / "start", run.state)
        assert run.train(range(3)) == start(layout).train(range(3))


def gradients_survive_a_save_in_mid_step(folder):
    for layout in ("fsdp1-full", "fsdp1-grad-op-orig", "fsdp2"):
        run, control = start(layout), start(layout)
        for each in (run, control):
            each.model(batch(7)).backward()
        sharded_ckpt.save(folder, run.state)
        assert run.train(range(3)) == control.train(range(3))


def two_optimizers_each_resume(folder):
    def build(layout, seed):
        model = wrap(Net(seed), layout)
        kind = getattr(torch.optim, "Muon", torch.optim.RMSprop)  # Muon is new in torch 2.9
        matrices = kind([each for each in model.parameters() if suits_muon(each)], lr=0.02)
        return {
            "model": model,
            "optimizers": [matrices, adamw(each for each in model.parameters() if not suits_muon(each))],
        }

    for layout in ("ddp", "fsdp2"):
        state, resumed = build(layout, 0), build(layout, 1)
        train(state["model"], state["optimizers"], None, range(3))
        sharded_ckpt.save(folder, state)
        sharded_ckpt.load(folder, resumed)
        assert train(*resumed.values(), None, range(3, 6)) == train(*state.values(), None, range(3, 6))


class EightBit(torch.optim.SGD):
    """Keeps state as block-wise quantised optimizers do: bytes, and a scale for each block of this rank's memory."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
            self.state[parameter] = {"codes": torch.ones(local.shape, dtype=torch.uint8), "scales": torch.ones(2)}


def state_that_a_layout_cannot_express_is_refused(folder):
    def adafactor(parameters):
        return torch.optim.Adafactor(parameters, lr=0.02)

    for source, target, cause in (("ddp", "fsdp1-full", "factored"), ("fsdp1-full", "ddp", "Adafactor")):
        run, other = start(source, make_optimizer=adafactor), start(target, make_optimizer=adafactor)
        run.train(range(2))
        sharded_ckpt.save(folder / source, run.state)
        before = other.evaluate()
        assert cause in error_of(sharded_ckpt.load, folder / source, other.state)
        assert other.evaluate() == before
    resumed = start("fsdp1-full", seed=1, make_optimizer=adafactor)
    sharded_ckpt.load(folder / "fsdp1-full", resumed.state)
    assert resumed.train(range(2, 5)) == run.train(range(2, 5))

    for layout in ("fsdp1-full", "fsdp1-full-orig", "fsdp2", "ddp"):
        run = start(layout, make_optimizer=EightBit)
        run.train([0])
        if layout != "ddp":
            assert "quantised" in error_of(sharded_ckpt.save, folder / "bytes", run.state)
    sharded_ckpt.save(folder / "bytes", run.state)
    resumed = start("ddp", make_optimizer=EightBit)
    sharded_ckpt.load(folder / "bytes", resumed.state)
    assert_identical(whole_state(resumed), contents(folder / "bytes"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    [
        a_layer_with_no_gradient_yet_stays_without_state,
        flat_state_that_nothing_fills_is_zero,
        a_save_changes_nothing_even_before_the_first_step,
        gradients_survive_a_save_in_mid_step,
        two_optimizers_each_resume,
        state_that_a_layout_cannot_express_is_refused,
    ],
)
def test_on_two_ranks(tmp_path, check):
    run_checks(2, tmp_path, check)


def test_groups_in_another_order_follow_their_names(tmp_path):
    def build(seed, order):
        model = Net(seed)
        first, second = (list(block.parameters()) for block in model.blocks)  # equal shapes
        groups = [{"params": first[::order], "weight_decay": 0.0, "lr": 0.05}, {"params": second[::order]}]
        return Run(model, adamw(groups[::order]))

    run, resumed = build(0, 1), build(1, -1)
    run.train(range(3))
    sharded_ckpt.save(tmp_path, run.state)
    sharded_ckpt.load(tmp_path, resumed.state)
    assert_identical(whole_state(resumed), whole_state(run))
    assert resumed.scheduler.get_last_lr() == run.scheduler.get_last_lr()[::-1]
    assert resumed.train(range(3, 7)) == run.train(range(3, 7))


def test_tied_weights_have_one_state_found_under_either_name(tmp_path):
    def head_first(seed):
        model = Net(seed)
        model._modules["embed"] = model._modules.pop("embed")
        assert "embed.weight" not in dict(model.named_parameters())
        return model

    run, resumed = start("plain"), start("plain", 1, make_model=head_first)
    run.train(range(3))
    sharded_ckpt.save(tmp_path, run.state)
    tree = sharded_ckpt.read(tmp_path)
    assert tree["model"]["head.weight"] is tree["model"]["embed.weight"]
    assert "head.weight" not in tree["optimizer"]["state"]
    sharded_ckpt.load(tmp_path, resumed.state)
    assert resumed.model.head.weight is resumed.model.embed.weight
    assert resumed.train(range(3, 6)) == run.train(range(3, 6))


@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("cpu", {"fused": True}),
        pytest.param("cuda", {"fused": True}, marks=pytest.mark.cuda),
        pytest.param("cuda", {"capturable": True}, marks=pytest.mark.cuda),
    ],
)
@pytest.mark.parametrize("step", [torch.tensor(3.0, dtype=torch.float64), 3], ids=["double", "int"])
def test_step_counters_are_as_the_optimizer_expects(tmp_path, device, options, step):
    run = start("plain")
    run.train(range(3))
    for state in run.optimizer.state.values():
        state["step"] = step
    sharded_ckpt.save(tmp_path, run.state)

    model = Net(1).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    sharded_ckpt.load(tmp_path, {"model": model, "optimizer": optimizer})
    assert optimizer.param_groups[0].items() >= options.items()
    model(batch(3).to(device)).backward()
    optimizer.step()
    steps = {(each["step"].item(), each["step"].dtype, each["step"].device.type) for each in optimizer.state.values()}
    assert steps == {(4, torch.float32, device)}


def test_moments_wider_than_their_weights_are_not_rounded(tmp_path):
    run, resumed = start("plain"), start("plain", 1, make_model=lambda seed: Net(seed).bfloat16())
    run.train(range(2))
    run.model.bfloat16()
    sharded_ckpt.save(tmp_path, run.state)
    assert not sharded_ckpt.load(tmp_path, resumed.state).cast
    assert_identical(whole_state(resumed), whole_state(run))


def test_another_kind_of_optimizer_is_refused(tmp_path):
    sharded_ckpt.save(tmp_path, start("plain").state)
    other = start("plain", make_optimizer=torch.optim.SGD)
    assert "another kind of optimizer" in error_of(sharded_ckpt.load, tmp_path, other.state)
    assert "Add its model" in error_of(sharded_ckpt.load, tmp_path, {"optimizer": start("plain").optimizer})
