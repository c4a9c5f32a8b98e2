"""Stateful objects, optimizer wrappers and per-rank tensors that a load must not get subtly wrong."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import sharded_ckpt
from tests.support import ranks
from tests.support.compare import assert_identical


class Buffer:
    """Has no state until it is given some, and clears its own tensor before it copies."""

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        if torch.is_tensor(getattr(self, "rows", None)):
            self.rows.zero_().add_(state["rows"])
        else:
            self.rows = state["rows"]


def holding(rows):
    buffer = Buffer()
    buffer.rows = rows
    return buffer


def test_an_object_is_given_its_state_and_not_its_own_tensors(tmp_path):
    sharded_ckpt.save(tmp_path, {"large": holding(torch.ones(50_000)), "plain": holding(3)})
    state = {"large": holding(torch.zeros(50_000)), "plain": Buffer()}
    sharded_ckpt.load(tmp_path, state)
    assert (state["large"].rows.sum(), state["plain"].rows) == (50_000, 3)


def test_a_tensor_that_is_empty_on_one_rank_does_not_hide_the_others(tmp_path):
    def own():
        return {"grows": torch.arange(3 * dist.get_rank()), "shrinks": torch.arange(3 - 3 * dist.get_rank())}

    def round_trip():
        sharded_ckpt.save(tmp_path, own())
        state = dict.fromkeys(own())
        sharded_ckpt.load(tmp_path, state)
        assert_identical(state, own())

    ranks.run(2, round_trip)


def test_an_expert_that_had_no_gradient_gets_no_other_ranks_state(tmp_path):
    def start():
        torch.manual_seed(dist.get_rank())
        model = nn.Linear(2, 1)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def round_trip():
        saved, loaded = start(), start()
        if dist.get_rank() == 0:
            saved["model"](torch.ones(2)).backward()
        saved["optimizer"].step()
        sharded_ckpt.save(tmp_path, saved)
        sharded_ckpt.load(tmp_path, loaded)
        assert_identical(loaded["optimizer"].state_dict(), saved["optimizer"].state_dict())
        return len(loaded["optimizer"].state)

    assert ranks.run(2, round_trip) == [2, 0]


class Outer(torch.optim.Optimizer):
    """Shares its groups with the optimizer that does the work, as SAM and Lookahead do."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.1})
        self.inner = torch.optim.SGD(self.param_groups, lr=0.1)
        self.param_groups = self.inner.param_groups

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.param_groups = self.param_groups


def test_a_wrapped_optimizer_still_follows_the_schedule(tmp_path):
    model = nn.Linear(2, 2)
    saved, loaded = (Outer([{"params": model.parameters()}, {"params": []}]) for _ in range(2))
    saved.param_groups[1]["lr"] = 0.3
    sharded_ckpt.save(tmp_path, {"model": model, "optimizer": saved})
    sharded_ckpt.load(tmp_path, {"model": model, "optimizer": loaded})
    loaded.param_groups[0]["lr"] = 0.2
    assert [group["lr"] for group in loaded.inner.param_groups] == [0.2, 0.3]


@pytest.mark.parametrize("spans_both", [False, True])
def test_fp32_moments_of_bf16_weights_stay_exact_beside_another_module(tmp_path, spans_both):
    def start():
        model, other = nn.Linear(2, 2).bfloat16(), nn.Linear(2, 2)
        optimizer = torch.optim.SGD([*model.parameters(), *(other.parameters() if spans_both else ())], momentum=0.9)
        return {"model": model, "other": other, "optimizer": optimizer}

    saved, loaded = start(), start()
    saved["optimizer"].state[saved["model"].weight]["momentum_buffer"] = torch.rand(2, 2)
    sharded_ckpt.save(tmp_path, saved)
    assert sharded_ckpt.load(tmp_path, loaded).cast == []
    assert_identical(loaded["optimizer"].state_dict()["state"], saved["optimizer"].state_dict()["state"])


def test_a_refused_load_leaves_extra_state_alone(tmp_path):
    class Configured(nn.Linear):
        def __init__(self, width):
            super().__init__(2, width)
            self.config = {"width": width}

        def get_extra_state(self):
            return self.config

        def set_extra_state(self, state):
            self.config.update(state)

    sharded_ckpt.save(tmp_path, {"model": Configured(3)})
    model = Configured(5)
    assert "Nothing was changed" in ranks.error_of(sharded_ckpt.load, tmp_path, {"model": model})
    assert model.config == {"width": 5}


def test_rename_leaves_the_keys_that_lead_to_a_module(tmp_path):
    saved, loaded = nn.Linear(2, 2), nn.Linear(2, 2)
    sharded_ckpt.save(tmp_path, {"gan": {"generator": saved}})
    sharded_ckpt.load(tmp_path, {"gan": {"generator": nn.ModuleDict({"net": loaded})}}, rename={"": "net."})
    assert_identical(loaded.weight.data, saved.weight.data)


def test_a_frozen_parameter_that_each_ddp_rank_updates_is_kept_for_each(tmp_path):
    def round_trip():
        model = nn.Linear(2, 1)
        model.codes = nn.Parameter(torch.zeros(2), requires_grad=False)
        state = {"model": nn.parallel.DistributedDataParallel(model)}
        model.codes.fill_(dist.get_rank() + 1)
        sharded_ckpt.save(tmp_path, state)
        model.codes.zero_()
        sharded_ckpt.load(tmp_path, state)
        return model.codes.tolist()

    assert ranks.run(2, round_trip) == [[1, 1], [2, 2]]


class Holder:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def state_dict(self):
        return {"inner": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state["inner"])


def test_a_sharded_optimizer_behind_another_object_loads_only_once_it_has_state(tmp_path):
    def build(steps):
        model = fully_shard(nn.Linear(4, 4))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(steps):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
        return {"model": model, "holder": Holder(optimizer)}

    def moments(state):
        return [each["exp_avg"].to_local() for each in state["holder"].optimizer.state.values()]

    def job():
        sharded_ckpt.save(tmp_path, saved := build(3))
        sharded_ckpt.load(tmp_path, started := build(1))
        assert_identical(moments(started), moments(saved))
        return ranks.error_of(sharded_ckpt.load, tmp_path, build(0))

    message = ranks.the_same(ranks.run(2, job))
    assert "Put the optimizer itself in the state" in message and "Nothing was changed" in message
