"""Optimizer state that is keyed by position reaches the right parameter, or the load says that it cannot tell."""

import pytest
import torch
from torch import nn

import sharded_ckpt
from tests.support import layouts, ranks
from tests.support.compare import assert_identical
from tests.support.ranks import error_of
from tests.support.training import by_name


def twins(seed=0):
    """Shapes alone cannot tell these layers apart."""
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))


def saved_after_a_step(path, make_optimizer, model=None):
    model = model or twins()
    optimizer = make_optimizer(model)
    model(torch.randn(4, 3)).square().sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    return by_name(model, optimizer)


def loaded(path, make_optimizer, model=None, **options):
    model = model or twins(1)
    optimizer = make_optimizer(model)
    sharded_ckpt.load(path, {"model": model, "optimizer": optimizer}, **options)
    return by_name(model, optimizer)


def forwards(model):
    return torch.optim.Adam(model.parameters())


def backwards(model):
    return torch.optim.Adam(list(model.parameters())[::-1])


def layers(*order):
    return lambda model: torch.optim.AdamW([{"params": model[n].parameters(), "weight_decay": n / 10} for n in order])


def by_kind(*kinds):
    return lambda model: torch.optim.Adam([{"params": [getattr(each, kind) for each in model]} for kind in kinds])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (backwards, backwards),
        (layers(2, 0, 1), layers(2, 0, 1)),
        (by_kind("weight", "bias"), by_kind("bias", "weight")),
        (lambda model: torch.optim.Adam(list(model.named_parameters())[::-1]), forwards),
        (lambda model: torch.optim.Adafactor(model.parameters()),) * 2,
        (lambda model: torch.optim.SGD(model[1].parameters(), momentum=0.9),) * 2,
    ],
)
def test_state_reaches_its_parameter(tmp_path, before, after):
    expected = saved_after_a_step(tmp_path / "a.pt", before)
    assert_identical(loaded(tmp_path / "a.pt", after), expected)


def test_frozen_parameters_may_be_listed_on_one_side_only(tmp_path):
    def frozen():
        model = twins()
        model[1].requires_grad_(False)
        return model

    def trainable(model):
        return torch.optim.Adam(each for each in model.parameters() if each.requires_grad)

    for before, after in ((forwards, trainable), (trainable, forwards)):
        expected = saved_after_a_step(tmp_path / "a.pt", before, frozen())
        assert_identical(loaded(tmp_path / "a.pt", after, frozen()), expected)


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (layers(0, 1, 2), layers(0, 2, 1), "groups 1 and 2 have equal shapes"),
        (forwards, by_kind("weight", "bias"), "its groups have [6] parameters, and the live ones [3, 3]"),
        (layers(0, 1), forwards, "its groups have [2, 2] parameters, and the live ones [6]"),
        (backwards, forwards, "where the live optimizer has 0.weight with shape [3, 3]"),
    ],
)
def test_an_unsettled_match_is_refused_before_anything_changes(tmp_path, before, after, cause):
    saved_after_a_step(tmp_path / "a.pt", before)
    model = twins(1)
    assert cause in error_of(loaded, tmp_path / "a.pt", after, model)
    assert_identical(model.state_dict(), twins(1).state_dict())


def test_layers_that_changed_places_in_the_model_are_refused(tmp_path):
    saved_after_a_step(tmp_path / "a.pt", forwards)
    reordered = nn.ModuleDict({name: nn.Linear(3, 3) for name in "021"})
    assert "have changed places in the model" in error_of(loaded, tmp_path / "a.pt", forwards, reordered)


def test_read_keeps_positions_that_it_cannot_settle(tmp_path):
    saved_after_a_step(tmp_path / "a.pt", layers(1))
    with pytest.warns(UserWarning, match="stays keyed by position"):
        assert list(sharded_ckpt.read(tmp_path / "a.pt")["optimizer"]["state"]) == [0, 1]


def test_rename_applies_once(tmp_path):
    expected = saved_after_a_step(tmp_path / "a.pt", forwards)
    found = loaded(tmp_path / "a.pt", forwards, nn.ModuleDict({"net": twins(1)}), rename={"": "net."})
    assert_identical(found, {f"net.{name}": value for name, value in expected.items()})


def test_fsdp1s_flat_order_is_not_taken_for_the_models(tmp_path):
    def load_and_save():
        model = twins(1)
        model[0] = layouts.fsdp1(model[0], units=())
        model = layouts.fsdp1(model, units=())  # flattens layers 1 and 2, and lists them first
        state = {"model": model, "optimizer": forwards(model)}
        sharded_ckpt.load(tmp_path / "a.pt", state)
        sharded_ckpt.save(tmp_path / "ours", state)

    expected = saved_after_a_step(tmp_path / "a.pt", forwards)
    ranks.run(2, load_and_save)
    for name, state in sharded_ckpt.read(tmp_path / "ours")["optimizer"]["state"].items():
        assert_identical(state["exp_avg"], expected[f"{name}:exp_avg"])
