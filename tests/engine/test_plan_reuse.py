"""A repeated save reuses its plan, and any change of layout gets a new one."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import sharded_ckpt
from sharded_ckpt.planning.writes import Planner
from tests.storage.states import move_to, nodes
from tests.support import ranks
from tests.support.compare import assert_identical


def split(tensor, placement):
    return distribute_tensor(tensor, init_device_mesh("cpu", (2,)), [placement], src_data_rank=None)


def state_at(step):
    return {
        "weight": split(torch.arange(24.0).view(6, 4) + step, Shard(0)),
        "buffer": torch.full((5,), step),
        "twin": torch.full((5,), step),
        "history": [step] * (400 + step),
        "step": step,
    }


def count_plans():
    """From here on, the plans that this rank makes for a state's tensors."""
    made, original = [], Planner._plan

    def counting(planner, *args):
        plan = original(planner, *args)
        made.extend(1 for node in plan.nodes if node.path == ("weight",))
        return plan

    Planner._plan = counting
    return made


def check_round_trip(path, state):
    sharded_ckpt.save(path, state)
    whole = {key: value.full_tensor() if hasattr(value, "full_tensor") else value for key, value in state.items()}
    loaded = dict.fromkeys(state)
    sharded_ckpt.load(path, loaded)
    assert_identical(loaded, whole)
    assert (loaded["twin"] is loaded["buffer"]) == (state["twin"] is state["buffer"])


def test_new_values_reuse_the_plan(tmp_path):
    def job():
        made = count_plans()
        for step in range(4):
            check_round_trip(tmp_path / str(step), state_at(step))
            sharded_ckpt.save_async(tmp_path / "weights", {"other": state_at(step)["weight"]}).wait()
        return dist.get_world_size(), len(made)

    assert ranks.run(2, job) == [(2, 1), (2, 0)]


CHANGES = {
    "placement": lambda state: {"weight": split(state["weight"].full_tensor(), Shard(1))},
    "replication": lambda state: {"weight": split(state["weight"].full_tensor(), Replicate())},
    "shape": lambda state: {"weight": split(torch.ones(7, 4), Shard(0))},
    "dtype": lambda state: {"weight": state["weight"].to(torch.int32)},
    "a new entry": lambda state: {"more": torch.ones(2)},
    "an entry on one rank": lambda state: {"more": torch.ones(2)} if dist.get_rank() else {},
    "a tie": lambda state: {"twin": state["buffer"]},
    "a value becomes a tensor": lambda state: {"step": torch.tensor(1)},
    "replicas drift apart": lambda state: {"buffer": state["buffer"] + dist.get_rank()},
}


def test_a_change_of_layout_is_noticed(tmp_path):
    def job():
        made = count_plans()
        for name, change in CHANGES.items():
            check_round_trip(tmp_path / "before", state_at(0))
            state, count = state_at(1), len(made)
            check_round_trip(tmp_path / "after", state | change(state))
            assert (len(made) > count) == (dist.get_rank() == 0), name

    ranks.run(2, job)


@pytest.mark.filterwarnings("ignore")
def test_replicas_go_back_to_rank_0_when_the_disks_change(tmp_path):
    def job():
        state = {name: torch.full((100,), number) for number, name in enumerate("abcd")}
        sharded_ckpt.save(tmp_path / "shared", state)
        move_to(nodes(tmp_path, "a", "b"))
        sharded_ckpt.save("local", state)

    ranks.run(2, job)
    assert len(list((tmp_path / "shared").glob("*.safetensors"))) == 2
    assert list((tmp_path / "b/local").glob("*.safetensors")) == []
    assert sharded_ckpt.read(tmp_path / "a/local")["d"].tolist() == [3] * 100
