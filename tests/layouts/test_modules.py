"""A module's names, and its own say in how it is saved and loaded, under each kind of wrapper."""

import copy

import pytest
import torch
from torch import nn

import sharded_ckpt
from tests.layouts.cases import contents, run_checks
from tests.support.compare import assert_identical
from tests.support.layouts import checkpointed, compiled, fsdp1, start
from tests.support.ranks import error_of
from tests.support.training import Net

# One of each way in which parameters reach a module's hooks.
WRAPPERS = ("ddp", "fsdp2", "fsdp1-full", "fsdp1-full-orig", "zero2-fp32", "zero3-fp32")


def weights(path):
    return dict(sharded_ckpt.read(path)["model"])


class Trainable(Net):
    """Saves only what it trains, as adapter libraries do."""

    def __init__(self, seed):
        super().__init__(0)
        torch.manual_seed(seed)
        nn.init.normal_(self.gate.weight)
        self.blocks.requires_grad_(False)

    def state_dict(self, *args, **kwargs):
        frozen = {name for name, each in self.named_parameters() if not each.requires_grad}
        return {name: each for name, each in super().state_dict(*args, **kwargs).items() if name not in frozen}


class Hooked(Net):
    """Stores the gate under another name, as a copy, and has state that is no tensor."""

    def __init__(self, seed):
        super().__init__(seed)
        self.vocabulary, self.loads = {"seed": seed, "words": ("a", "b")}, 0
        self.register_state_dict_post_hook(rename_gate)
        self.register_load_state_dict_pre_hook(rename_gate_back)
        self.register_load_state_dict_post_hook(count_load)

    def get_extra_state(self):
        return self.vocabulary

    def set_extra_state(self, state):
        self.vocabulary = state


def rename_gate(module, state, prefix, _):
    assert module.gate.weight.shape == (1, 6), "a hook sees whole shapes"
    state[f"{prefix}door"] = state.pop(f"{prefix}gate.weight").double()


def rename_gate_back(module, state, prefix, *_):
    state[f"{prefix}gate.weight"] = state.pop(f"{prefix}door")


def count_load(module, _):
    module.loads += 1


def resumes(folder, layout, make_model):
    run, model = start(layout, make_model=make_model), make_model(1)
    run.train(range(2))
    sharded_ckpt.save(folder, run.state)
    resumed = start(layout, make_model=lambda _: model)
    sharded_ckpt.load(folder, resumed.state)
    assert resumed.train(range(2, 5)) == run.train(range(2, 5)), layout
    return model


def a_state_dict_override_is_honoured(folder):
    for layout in WRAPPERS:
        resumes(folder, layout, Trainable)
        assert set(weights(folder)) == {"scale", "embed.weight", "head.weight", "gate.weight", "gate.bias"}


def hooks_and_extra_state_are_honoured(folder):
    for layout in WRAPPERS:
        model = resumes(folder, layout, Hooked)
        assert (model.vocabulary, model.loads) == ({"seed": 0, "words": ("a", "b")}, 1)
        assert weights(folder)["door"].dtype == torch.float64 and "gate.weight" not in weights(folder)


def a_hook_that_computes_on_a_flattened_parameter_is_refused(folder):
    model = Net()
    model.register_state_dict_post_hook(lambda module, state, *_: state.update(norm=module.gate.weight.norm()))
    assert "exists only in shards" in error_of(sharded_ckpt.save, folder, {"model": fsdp1(model)})


def inference_mode_is_no_obstacle(folder):
    for layout in WRAPPERS:
        run, resumed = start(layout), start(layout, seed=1)
        run.train(range(2))
        with torch.inference_mode():
            sharded_ckpt.save(folder, run.state)
            sharded_ckpt.load(folder, resumed.state)
        assert resumed.train(range(2, 4)) == run.train(range(2, 4)), layout


def a_prefix_is_renamed_for_weights_and_optimizer(folder):
    run = start("fsdp2")
    run.train(range(2))
    sharded_ckpt.save(folder, run.state | {"model": nn.ModuleDict({"net": run.model})})
    expected = run.train(range(2, 5))
    for layout in WRAPPERS:
        resumed = start(layout, seed=1)
        assert "rename=" in error_of(sharded_ckpt.load, folder, resumed.state)
        sharded_ckpt.load(folder, resumed.state, rename={"net.": ""})
        assert resumed.train(range(2, 5)) == pytest.approx(expected, rel=1e-5)


def what_matches_loads_when_not_strict(folder):
    def with_extra(name):
        return lambda seed: (model := Net(seed), model.add_module(name, nn.Linear(2, 2, bias=False)))[0]

    run = start("fsdp2", make_model=with_extra("old"))
    run.train(range(2))
    sharded_ckpt.save(folder / "old", run.state)
    for layout in ("fsdp1-full", "zero3-fp32"):
        resumed = start(layout, seed=1, make_model=with_extra("new"))
        report = sharded_ckpt.load(folder / "old", resumed.state, strict=False)
        assert report.missing == ["model.new.weight", "optimizer.state.new.weight"]
        assert report.unexpected == ["model.old.weight"]
        sharded_ckpt.save(folder / "new", resumed.state)
        old, new = contents(folder / "old"), contents(folder / "new")
        assert_identical(new["new.weight"], with_extra("new")(1).new.weight.detach())
        assert_identical(
            {name: new[name] for name in old if name in new}, {k: v for k, v in old.items() if k != "old.weight"}
        )


@pytest.mark.slow
def test_under_every_wrapper(tmp_path):
    run_checks(
        2,
        tmp_path,
        a_state_dict_override_is_honoured,
        hooks_and_extra_state_are_honoured,
        a_hook_that_computes_on_a_flattened_parameter_is_refused,
        inference_mode_is_no_obstacle,
        a_prefix_is_renamed_for_weights_and_optimizer,
        what_matches_loads_when_not_strict,
    )


@pytest.mark.parametrize(
    "wrap",
    [
        compiled,
        checkpointed,
        lambda model: compiled(checkpointed(model)),
        lambda model: nn.DataParallel(compiled(model)),
    ],
)
def test_wrapped_and_plain_models_have_the_same_names(tmp_path, wrap):
    sharded_ckpt.save(tmp_path, {"model": wrap(Net(0))})
    assert_identical(weights(tmp_path), dict(Net(0).state_dict()))
    sharded_ckpt.save(tmp_path, {"model": Net(1)})
    model = Net(2)
    wrapped = wrap(model)
    names = list(wrapped.state_dict())
    sharded_ckpt.load(tmp_path, {"model": wrapped})
    assert_identical(list(model.state_dict().values()), list(Net(1).state_dict().values()))
    assert list(wrapped.state_dict()) == names, "the wrappers are back in place"


def test_a_submodule_called_module_keeps_its_name(tmp_path):
    averaged = torch.optim.swa_utils.AveragedModel(nn.Linear(2, 2))
    sharded_ckpt.save(tmp_path, {"model": nn.DataParallel(averaged)})
    assert set(weights(tmp_path)) == {"n_averaged", "module.weight", "module.bias"}


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor([2.0, 4.0]))


class LogScale(nn.Module):
    """The next version of Scale."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.exponent = nn.Parameter(torch.zeros(2))

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        if metadata["version"] < 2:
            state[f"{prefix}exponent"] = state.pop(f"{prefix}factor").log2()
        super()._load_from_state_dict(state, prefix, metadata, *args)


def test_a_module_migrates_by_its_stored_version(tmp_path):
    sharded_ckpt.save(tmp_path, {"model": nn.Sequential(Scale())})
    for _ in range(2):  # the second time from the new version, which must not be converted again
        model = nn.Sequential(LogScale())
        report = sharded_ckpt.load(tmp_path, {"model": model})
        assert (model[0].exponent.tolist(), report.missing, report.unexpected) == ([1.0, 2.0], [], [])
        sharded_ckpt.save(tmp_path, {"model": model})


def test_ties_made_or_undone_since_the_save(tmp_path):
    untied = Net(1)
    untied.head.weight = nn.Parameter(torch.zeros_like(untied.head.weight))
    sharded_ckpt.save(tmp_path / "untied", {"model": untied})
    assert "Untie them" in error_of(sharded_ckpt.load, tmp_path / "untied", {"model": Net(0)})

    sharded_ckpt.save(tmp_path / "tied", {"model": Net(0)})
    sharded_ckpt.load(tmp_path / "tied", {"model": untied})
    assert_identical(dict(untied.state_dict()), dict(Net(0).state_dict()))
    assert untied.head.weight.data_ptr() != untied.embed.weight.data_ptr()


def test_casts_are_reported(tmp_path):
    sharded_ckpt.save(tmp_path, {"model": Net(0)})
    model = Net(1)
    model.gate.bfloat16()
    assert sharded_ckpt.load(tmp_path, {"model": model}).cast == ["model.gate.weight", "model.gate.bias"]
    assert_identical(model.gate.weight, Net(0).gate.weight.bfloat16())


def on_meta(model):
    model.gate.to("meta")


def with_subclass(model):
    from torch.testing._internal.logging_tensor import LoggingTensor

    model.scale = LoggingTensor(model.scale)  # it does not say what it is made of


def with_lazy_layer(model):
    model.gate = nn.LazyLinear(1)


@pytest.mark.parametrize(("spoil", "cause"), [(on_meta, "meta device"), (with_subclass, "LoggingTensor")])
def test_what_cannot_be_written_in_place_is_refused_up_front(tmp_path, spoil, cause):
    sharded_ckpt.save(tmp_path / "good", {"model": Net(0)})
    spoil(model := Net(1))
    assert cause in error_of(sharded_ckpt.save, tmp_path / "bad", {"model": model})
    assert not (tmp_path / "bad").exists()
    before = copy.deepcopy(model.embed.weight)
    message = error_of(sharded_ckpt.load, tmp_path / "good", {"model": model})
    assert cause in message and "Nothing was changed" in message
    assert_identical(model.embed.weight, before)


def test_a_lazy_layer_takes_its_shape_from_the_checkpoint(tmp_path):
    with_lazy_layer(model := Net(1))
    sharded_ckpt.save(tmp_path, {"model": Net(0)})
    sharded_ckpt.load(tmp_path, {"model": model})
    assert_identical(dict(model.state_dict()), dict(Net(0).state_dict()))
