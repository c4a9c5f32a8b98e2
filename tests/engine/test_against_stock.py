"""A round trip through us equals one through `torch.save`, or raises. `SHARDED_CKPT_SOAK=1` tries many more states."""

import collections
import contextlib
import copy
import io
import os
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import sharded_ckpt
from sharded_ckpt import CheckpointError, CheckpointMismatchError
from sharded_ckpt.options import parse_options
from tests.support.accelerate_runs import Remembers
from tests.support.ranks import error_of

EXAMPLES = 5000 if os.environ.get("SHARDED_CKPT_SOAK") else 150
DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool, torch.complex64]
pytestmark = pytest.mark.filterwarnings("ignore")


def through_stock(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def described(value, seen):
    """Types, values, and which mutable containers are one object. `seen` collects those, and the tensors."""
    if isinstance(value, torch.Tensor):
        seen.append(value)
        return type(value), value.requires_grad, value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, np.ndarray):
        return value.dtype, value.tolist()
    if not isinstance(value, list | tuple | dict | collections.deque):
        return type(value), repr(value)
    if not isinstance(value, tuple) and any(value is each for each in seen):
        return "the same as", next(n for n, each in enumerate(seen) if value is each)
    seen.extend([] if isinstance(value, tuple) else [value])
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return type(value), [(key, described(each, seen)) for key, each in items]


def behaviour(value):
    """Its description at first, and again after each tensor in turn has been changed in place."""
    found = [described(value, seen := [])]
    for number, tensor in enumerate(each for each in seen if isinstance(each, torch.Tensor)):
        tensor.detach().fill_(number % 2)
        found.append(described(value, []))
    return found


@st.composite
def containers(draw):
    made = []  # for later places to share

    def tensor():
        shape = draw(st.lists(st.integers(0, 3), max_size=3))
        values = torch.arange(2, 2 + int(np.prod(shape))).reshape(shape).to(draw(st.sampled_from(DTYPES)))
        if values.is_floating_point() and draw(st.booleans()):
            return nn.Parameter(values, draw(st.booleans())) if draw(st.booleans()) else values.requires_grad_()
        return values

    def view():
        base = draw(st.sampled_from([each for each in made if isinstance(each, torch.Tensor)] or [tensor()])).detach()
        return draw(
            st.sampled_from([base[1:], base[::2], base.transpose(0, -1), base[:1]] if base.ndim else [base[None]])
        )

    def node(depth):
        kind = draw(st.sampled_from(["plain", "tensor", "view", "again", *["container"] * (3 if depth < 3 else 0)]))
        if kind == "plain":
            return draw(st.none() | st.integers() | st.floats() | st.text(max_size=3) | st.just(np.arange(2)))
        if kind == "again" and made:
            return draw(st.sampled_from(made))
        if kind == "container":
            items = [node(depth + 1) for _ in range(draw(st.integers(0, 3)))]
            keys = draw(st.sampled_from([["a", "b", "c"], [0, 1, 2], [(1, 2), 0.5, None]]))
            pairs = list(zip(keys, items, strict=False))
            choices = [items, tuple(items), dict(pairs), collections.OrderedDict(pairs), collections.deque(items)]
            made.append(draw(st.sampled_from([*choices, collections.defaultdict(list, pairs)])))
        else:
            made.append(view() if kind == "view" else tensor())
        return made[-1]

    return [node(1) for _ in range(3)]


@settings(max_examples=EXAMPLES)
@given(containers())
def test_an_objects_state(value):
    loaded = Remembers()
    with tempfile.TemporaryDirectory() as folder:
        sharded_ckpt.save(folder, {"object": Remembers(value)})
        sharded_ckpt.load(folder, {"object": loaded})
    assert behaviour(loaded.value) == behaviour(through_stock(value))


LAYERS = [
    lambda: nn.Linear(4, 4),
    lambda: nn.LazyLinear(4),
    lambda: nn.BatchNorm1d(4),
    lambda: nn.LayerNorm(4, bias=False),
    lambda: nn.Linear(4, 4).requires_grad_(False),
    lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    lambda: nn.Sequential(shared := nn.Linear(4, 4), nn.Tanh(), shared),
    lambda: torch.ao.quantization.FakeQuantize(),
]
OPTIMIZERS = [
    "Adam",
    "AdamW",
    "SGD",
    "RMSprop",
    "Adagrad",
    "Adadelta",
    "Adamax",
    "NAdam",
    "RAdam",
    "ASGD",
    "Rprop",
    "Adafactor",
    "LBFGS",
]


@settings(max_examples=EXAMPLES)
@given(st.lists(st.sampled_from(LAYERS), max_size=3), st.sampled_from(OPTIMIZERS), st.integers(0, 2), st.booleans())
def test_a_module_and_its_optimizer(layers, kind, steps, from_a_stock_file):
    def start(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 4), *(layer() for layer in layers))
        if kind in ("Adagrad", "LBFGS") or not seed:  # they look at their parameters as they are made
            model(torch.rand(3, 4))
        return {"model": model, "optimizer": getattr(torch.optim, kind)(model.parameters(), lr=0.01)}

    def train(state, count):
        def loss():
            state["optimizer"].zero_grad()
            (value := state["model"](torch.linspace(0, 1, 12).view(3, 4)).square().mean()).backward()
            return value

        for _ in range(count):
            state["optimizer"].step(loss)
        return described(copy.deepcopy(state["model"].state_dict()), [])

    train(saved := start(0), steps)
    plain, ours, stock = {key: each.state_dict() for key, each in saved.items()}, start(1), start(1)
    for key, each in through_stock(plain).items():
        stock[key].load_state_dict(each)
    with tempfile.TemporaryDirectory() as folder:
        torch.save(plain, f"{folder}/ckpt") if from_a_stock_file else sharded_ckpt.save(f"{folder}/ckpt", saved)
        sharded_ckpt.load(f"{folder}/ckpt", ours)
    assert train(ours, 2) == train(stock, 2)


@pytest.mark.parametrize(
    ("saved", "dtype", "fits"),
    [
        (torch.tensor(2.75), torch.int64, False),
        (torch.tensor(3.0), torch.int64, True),
        (torch.tensor(float("nan")), torch.int32, False),
        (torch.tensor(5_000_000_123), torch.int32, False),
        (torch.tensor(2**60 + 1), torch.float64, False),
        (torch.tensor(-1, dtype=torch.int8), torch.uint8, False),
        (torch.tensor(2), torch.bool, False),
        (torch.tensor(1 + 1j), torch.float32, False),
        (torch.tensor(1000), torch.int16, True),
        (torch.tensor(0.1), torch.bfloat16, True),
    ],
)
def test_only_a_cast_between_floating_types_may_change_a_value(tmp_path, saved, dtype, fits):
    sharded_ckpt.save(tmp_path, {"count": saved})
    state = {"count": torch.zeros((), dtype=dtype)}
    if fits:
        assert sharded_ckpt.load(tmp_path, state).cast == ["count"] and state["count"] == saved.to(dtype)
    else:
        with pytest.raises(CheckpointMismatchError, match="cannot hold"):
            sharded_ckpt.load(tmp_path, state)


def test_a_save_that_could_not_be_read_back_replaces_nothing(tmp_path):
    sharded_ckpt.save(tmp_path, {"x": 1})
    assert "over 64 dimensions" in error_of(sharded_ckpt.save, tmp_path, {"x": torch.ones([1] * 65)})
    for depth in range(96, 104):
        for leaf in (torch.ones(1), 1):
            for _ in range(depth):
                leaf = [leaf]
            with contextlib.suppress(CheckpointError):
                sharded_ckpt.save(tmp_path, {"x": leaf})
            assert list(sharded_ckpt.read(tmp_path)) == ["x"]


def test_small_tensors_in_a_container_take_less_than_in_stocks_file(tmp_path):
    state = {"replay": collections.deque(torch.ones(8) for _ in range(2000))}
    torch.save(state, tmp_path / "stock.pt")
    sharded_ckpt.save(tmp_path / "ours", state)
    assert sum(each.stat().st_size for each in (tmp_path / "ours").iterdir()) < (tmp_path / "stock.pt").stat().st_size


@pytest.mark.parametrize(
    ("option", "text", "value"),
    [
        ("memory_budget", "1G", 10**9),
        ("memory_budget", "512M", 512 * 10**6),
        ("memory_budget", "2 GiB", 2**31),
        ("timeout", "30m", 1800),
        ("timeout", "600s", 600),
        ("timeout", "1e3", 1000),
    ],
)
def test_sizes_and_times_as_people_type_them(option, text, value):
    assert getattr(parse_options({option: text}), option) == value
    assert f"Option {option} must be" in error_of(parse_options, {option: f"about {text}"})
