"""Experts and pipeline stages resume on other numbers of ranks, and follow a run that was never interrupted."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded_ckpt
from tests.layouts.cases import contents
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.layouts import DeepSpeedRun, deepspeed_config, deepspeed_engine, deepspeed_on_cpu
from tests.support.training import BATCH, adamw, mean_over_ranks
from tests.support.versions import older_than


def resume_in_turn(folder, start, *layouts):
    """The first layout saves, and each of the others must hold the same and go on alike. Returns the names."""

    def job(number, *layout):
        state, train = start(number, *layout)
        if number:
            assert not sharded_ckpt.load(folder / "0", state, read_from="rank0" if number == 2 else "auto").not_carried
        else:
            train(range(3))
        sharded_ckpt.save_async(folder / str(number), state).wait()
        return train(range(3, 6))

    expected, *others = [ranks.run(size, job, number, *rest)[-1] for number, (size, *rest) in enumerate(layouts)]
    for number, losses in enumerate(others, 1):
        assert_identical(contents(folder / str(number)), contents(folder / "0"))
        assert losses == pytest.approx(expected, rel=1e-4), layouts[number]
    return contents(folder / "0")


class Mixture(nn.Module):
    def __init__(self, seed, expert_parallel):
        from deepspeed.moe.layer import MoE

        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, 6)
        self.moe = MoE(6, nn.Linear(6, 6), 4, expert_parallel, k=1, capacity_factor=4, use_rts=False)

    def forward(self, tokens):
        return (self.moe(self.embed(tokens))[0] - 1).square().mean()


def experts(seed, expert_parallel, stage):
    torch.compile = lambda function=None, **options: function
    deepspeed_on_cpu()
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as by_experts

    def make_optimizer(parameters):
        return adamw(by_experts({"params": list(parameters), "name": "all"}))

    run = DeepSpeedRun(Mixture(seed, expert_parallel), deepspeed_config(stage), make_optimizer)
    assert run.model.has_moe_layers
    return run.state, run.train


@pytest.mark.slow
@pytest.mark.skipif(older_than("deepspeed", "0.18"), reason="its MoE needs a GPU")
def test_deepspeed_experts_are_stored_under_their_global_numbers(tmp_path):
    stored = resume_in_turn(tmp_path, experts, (2, 2, 2), (4, 4, 1), (4, 2, 0), (1, 1, 2))
    weights = [stored[f"moe.deepspeed_moe.experts.deepspeed_experts.{number}.weight:exp_avg"] for number in range(4)]
    assert len({each.sum().item() for each in weights}) == 4


def data(step):
    inputs = torch.randn(BATCH, 4, generator=torch.Generator().manual_seed(step))
    return inputs, inputs.flip(1)


def deepspeed_stages(seed, count, stage):
    deepspeed_on_cpu().init_distributed("gloo")
    from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec

    tied = TiedLayerSpec("ends", nn.Linear, 4, 4, bias=False)
    layers = [tied, *(LayerSpec(nn.Linear, 4, 4) for _ in range(2)), tied]
    model = PipelineModule(
        layers, count, loss_fn=nn.MSELoss(), partition_method="uniform", seed_layers=True, base_seed=seed
    )
    engine = deepspeed_engine(
        model, adamw(model.parameters()), deepspeed_config(stage) | {"gradient_accumulation_steps": 2}
    )
    assert type(engine).__name__ == "PipelineEngine"
    own = slice(engine.grid.get_data_parallel_rank(), None, engine.grid.get_data_parallel_world_size())

    def train(steps):
        halves = (zip(*(each[own].chunk(2) for each in data(step)), strict=True) for step in steps)
        return [float(engine.train_batch(each)) for each in halves]

    return {"model": engine, "optimizer": engine.optimizer}, train


@pytest.mark.slow
@pytest.mark.skipif(older_than("deepspeed", "0.18"), reason="its pipelines need a GPU")
def test_deepspeed_stages_resume_as_another_number(tmp_path):
    stored = resume_in_turn(tmp_path, deepspeed_stages, (2, 2, 0), (4, 4, 0), (4, 2, 1), (1, 1, 0))
    assert {"tied_modules.ends.weight", "1.weight", "2.bias:exp_avg"} <= stored.keys()


class Layers(nn.Module):
    def __init__(self, seed, numbers):
        super().__init__()
        torch.manual_seed(seed)
        every = [nn.Linear(4, 4) for _ in range(4)]
        self.layers = nn.ModuleDict({str(number): every[number] for number in numbers})

    def forward(self, x):
        for layer in self.layers.values():
            x = torch.tanh(layer(x))
        return x


def torch_stages(seed, count):
    from torch.distributed import pipelining

    own, length = range(dist.get_rank(), count, dist.get_world_size()), 4 // count
    parts = {number: Layers(seed, range(number * length, (number + 1) * length)) for number in own}
    stages = [pipelining.PipelineStage(part, number, count, torch.device("cpu")) for number, part in parts.items()]
    model = stages if len(stages) > 1 else stages[0]
    schedule = (pipelining.ScheduleLoopedBFS if len(stages) > 1 else pipelining.ScheduleGPipe)(model, 4, nn.MSELoss())
    optimizer = adamw(each for part in parts.values() for each in part.parameters())

    def train_on(step):
        (inputs, target), losses = data(step), []
        schedule.step(*[inputs] * (0 in own), **({"target": target, "losses": losses} if count - 1 in own else {}))
        optimizer.step()
        optimizer.zero_grad()
        return mean_over_ranks(sum(losses, torch.zeros(()))) * dist.get_world_size()

    return {"model": model, "optimizer": optimizer}, lambda steps: list(map(train_on, steps))


def test_torch_stages_resume_as_another_number(tmp_path):
    stored = resume_in_turn(tmp_path, torch_stages, (2, 2), (4, 4), (2, 4))
    whole = Layers(9, range(4))
    sharded_ckpt.load(tmp_path / "0", {"model": whole, "optimizer": adamw(whole.parameters())})
    assert_identical(dict(whole.state_dict()), {name: each for name, each in stored.items() if ":" not in name})
