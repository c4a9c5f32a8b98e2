"""A load does what the module's or optimizer's own `load_state_dict` would. Stock's result is the oracle."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import sharded_ckpt
from tests.storage.states import nodes
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.ranks import error_of
from tests.support.training import gathered


def stack(seed, kind=nn.Sequential):
    torch.manual_seed(seed)
    return kind(nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4))


def with_hook(edit):
    def build():
        model = stack(1)
        model.register_load_state_dict_pre_hook(lambda module, weights, *_: edit(module, weights))
        return model

    return build


def swap(module, weights, *_):
    weights["0.weight"], weights["1.weight"] = weights["1.weight"], weights["0.weight"]


def keep_own(module, weights):
    weights["1.bias"] = module[1].bias.detach().clone()


def transform(module, weights):
    weights["0.weight"] = weights["0.weight"].t() * 2
    weights["0.bias"].add_(1)


def keep_a_reference(module, weights):
    module.kept = weights["0.weight"]


class Lenient(nn.Sequential):
    def load_state_dict(self, state_dict, strict=True):
        return super().load_state_dict(
            {name: each for name, each in state_dict.items() if name[0] != "0"}, strict=False
        )


class ReadsStrict(nn.Sequential):
    def load_state_dict(self, state_dict, strict=True):
        self.kept = torch.full((1,), 2.0 if strict else 3.0)
        return super().load_state_dict(state_dict, strict)


class UsesWhatItLoaded(nn.Sequential):
    def load_state_dict(self, *args, **kwargs):
        result = super().load_state_dict(*args, **kwargs)
        self.kept = self[0].weight.detach() + 1
        return result


class Assigns(nn.Sequential):
    def load_state_dict(self, state_dict, strict=True):
        return super().load_state_dict(state_dict, strict, assign=True)


MODELS = {each.__name__: with_hook(each) for each in (swap, keep_own, transform, keep_a_reference)} | {
    kind.__name__: lambda kind=kind: stack(1, kind) for kind in (Lenient, ReadsStrict, UsesWhatItLoaded, Assigns)
}


def contents(model):
    values = model.state_dict() | {"kept": getattr(model, "kept", torch.zeros(1))}
    return {name: gathered(each).detach().clone() for name, each in values.items()}


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_hooks_and_overrides_give_what_they_give_on_stock(tmp_path, layout):
    sharded_ckpt.save(tmp_path / "a/ckpt", {"model": stack(0)})

    def job():
        for name, build in MODELS.items():
            if (name, layout) == ("Assigns", "fsdp2"):
                continue  # it would replace the shards by whole tensors, as on stock
            stock, model = build(), build()
            stock.load_state_dict(stack(0).state_dict())
            wrapped = DistributedDataParallel(model) if layout == "ddp" else fully_shard(model)
            sharded_ckpt.load("ckpt", {"model": wrapped})
            assert_identical(contents(model), contents(stock), name)

    ranks.run(2, job, cwds=nodes(tmp_path, *"ab"))


def test_a_hook_runs_once_and_may_need_values_on_one_rank_only(tmp_path):
    sharded_ckpt.save(tmp_path / "a/ckpt", {"model": stack(0)})

    def job():
        seen = []
        model = with_hook(lambda _, weights: seen.append(dist.get_rank() and weights["0.bias"].tolist()))()
        sharded_ckpt.load("ckpt", {"model": model})
        assert_identical(contents(model), contents(stack(0)))
        return seen

    assert ranks.run(2, job, cwds=nodes(tmp_path, *"ab")) == [[0], [stack(0)[0].bias.tolist()]]


def test_names_that_a_hook_does_not_mend_are_still_an_error(tmp_path):
    sharded_ckpt.save(tmp_path, {"model": stack(0)})
    model = with_hook(lambda _, weights: weights.update(other=weights.pop("0.bias") + 1))()
    message = error_of(sharded_ckpt.load, tmp_path, {"model": model})
    assert (
        "Missing from the checkpoint: model.0.bias" in message
        and "Unexpected in the checkpoint: model.other" in message
    )
    assert_identical(contents(model), contents(stack(1)))
    assert sharded_ckpt.load(tmp_path, {"model": model}, strict=False).missing == ["model.0.bias"]


@pytest.mark.parametrize(("strict", "seen"), [(True, 2), (False, 3)])
def test_an_override_sees_whether_the_load_is_strict(tmp_path, strict, seen):
    sharded_ckpt.save(tmp_path, {"model": stack(0)})
    sharded_ckpt.load(tmp_path, {"model": (model := stack(1, ReadsStrict))}, strict=strict)
    assert model.kept.item() == seen


def test_a_module_with_a_hook_is_not_held_twice(tmp_path):
    def job():
        def resident(field):
            return 1024 * int(Path("/proc/self/status").read_text().split(field)[1].split()[0])

        model = nn.Sequential(*(nn.Linear(1024, 2048) for _ in range(16)))
        sharded_ckpt.save(tmp_path, {"model": model})
        model.register_load_state_dict_pre_hook(swap)
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS:")
        sharded_ckpt.load(tmp_path, {"model": model})
        return resident("VmHWM:") - before

    assert ranks.run(1, job)[0] < 32 * 2**20  # of 128 MiB


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.state, self.count = inner, inner.param_groups, {}, 0

    def step(self):
        self.count += 1
        self.inner.step()

    def state_dict(self):
        return {"count": self.count, "base_optimizer": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.count = state["count"]
        self.inner.load_state_dict(state["base_optimizer"])


@pytest.mark.parametrize("wrap", [lambda each: each, Lookahead], ids=["lazy", "lazy, with a state_dict of its own"])
def test_a_lazy_module_resumes_with_its_optimizer(tmp_path, wrap):
    def start():
        model = nn.LazyLinear(3)
        return {"model": model, "optimizer": wrap(torch.optim.Adam(model.parameters()))}

    def step(state):
        state["model"].zero_grad()
        state["model"](torch.ones(5)).square().sum().backward()
        state["optimizer"].step()
        return copy.deepcopy({key: each.state_dict() for key, each in state.items()})

    step(saved := start())
    sharded_ckpt.save(tmp_path, saved)
    sharded_ckpt.load(tmp_path, resumed := start())
    assert_identical(step(resumed), step(saved))


def test_fsdp1_saves_and_loads_a_weight_whose_data_was_replaced(tmp_path):
    def job():
        model = FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"), use_orig_params=True)
        model(torch.ones(4)).sum().backward()
        for value in (7.0, 9.0):
            for parameter in model.parameters():
                parameter.data = torch.full_like(parameter, value)
            (sharded_ckpt.save if value == 7 else sharded_ckpt.load)(tmp_path, {"model": model})
        return model(torch.ones(4)).tolist()

    assert ranks.run(2, job) == [[35.0] * 4] * 2
