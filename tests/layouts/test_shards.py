"""Shards that are empty, uneven, strided or out of order, and gathered copies that would hide a load."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded_ckpt
from sharded_ckpt.planning.boxes import Box
from sharded_ckpt.planning.reads import overlaps
from sharded_ckpt.state.shards import FlatRange
from tests.layouts.cases import contents, run_checks
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.layouts import DeepSpeedRun, Run, deepspeed_config, fsdp1, mesh_2d, start, tensor_parallel
from tests.support.ranks import error_of
from tests.support.training import Net, by_name


class Tiny(nn.Module):
    """Has fewer rows, and fewer elements, than there are ranks."""

    def __init__(self, seed, scalar):
        super().__init__()
        torch.manual_seed(seed)
        self.six_rows, self.one_row = nn.Parameter(torch.randn(6, 1)), nn.Parameter(torch.randn(1, 2))
        self.single = nn.Parameter(torch.randn(() if scalar else (1,)))
        self.register_buffer("count", torch.tensor(seed))
        self.register_buffer("nothing", torch.empty(0, 3))

    def forward(self, tokens):
        return (self.six_rows @ self.one_row * self.single - tokens.float().mean()).square().mean()


def tiny(layout, seed, scalar):
    from torch.distributed.fsdp import fully_shard

    model = Tiny(seed, scalar)
    if layout == "zero3":
        run = DeepSpeedRun(model, deepspeed_config(3))
    else:
        run = Run(fully_shard(model) if layout == "fsdp2" else fsdp1(model, use_orig_params=layout == "fsdp1-orig"))
    run.data = (0, 1)
    return run


# The layout that saves, the one that resumes, and whether a parameter is a scalar, which FSDP does not allow.
TINY = [
    ("fsdp2", "fsdp1-orig", False),
    ("fsdp1", "fsdp2", False),
    ("fsdp1-orig", "fsdp1", False),
    ("zero3", "zero3", True),
]


def save_tiny(folder):
    for source, _, scalar in TINY:
        run = tiny(source, 0, scalar)
        run.train(range(2))
        sharded_ckpt.save(folder / source, run.state)


def resume_tiny(folder):
    assert dist.get_world_size() == 8
    losses = []
    for source, target, scalar in TINY:
        run = tiny(target, 1, scalar)
        assert not sharded_ckpt.load(folder / source, run.state).not_carried
        sharded_ckpt.save(folder / f"after {source}", run.state)
        losses.append(run.train(range(2, 5)))
    return losses


@pytest.mark.slow
def test_ranks_with_empty_shards(tmp_path):
    ranks.run(4, save_tiny, tmp_path, timeout=300)
    for (source, _, scalar), losses in zip(TINY, ranks.run(8, resume_tiny, tmp_path, timeout=300)[0], strict=True):
        plain = Run(Tiny(0, scalar))
        plain.train(range(2))
        torch.testing.assert_close(contents(tmp_path / source), by_name(plain.model, plain.optimizer))
        assert_identical(contents(tmp_path / f"after {source}"), contents(tmp_path / source))
        assert losses == pytest.approx(plain.train(range(2, 5)), rel=1e-5)


def by_rows(whole, world_size):
    length = -(-len(whole) // world_size)
    for rank in range(world_size):
        local = whole[rank * length : (rank + 1) * length]
        yield [(Box((rank * length,) + (0,) * (whole.ndim - 1), tuple(local.shape)), local)] if local.numel() else []


def flattened(whole, world_size):
    length = -(-whole.numel() // world_size)
    for rank in range(world_size):
        start, stop = (min(edge * length, whole.numel()) for edge in (rank, rank + 1))
        shards = FlatRange(tuple(whole.shape), start, stop, 0, ()).cut(whole.reshape(-1)[start:stop])
        yield list(zip(shards.boxes, shards.views, strict=True))


@pytest.mark.parametrize("shape", [(6, 5), (1, 700), (515, 3, 2), (0, 4)])
@pytest.mark.parametrize(("before", "after"), [(64, 512), (512, 24)])
def test_the_plan_is_exact_at_512_ranks(shape, before, after):
    whole = torch.arange(torch.Size(shape).numel()).view(shape)
    for source, target in itertools.product((by_rows, flattened), repeat=2):
        stored = [piece for pieces in source(whole, before) for piece in pieces]
        boxes, loaded = [box for box, _ in stored], torch.zeros_like(whole)
        for box, view in itertools.chain.from_iterable(target(loaded, after)):
            for piece, within_stored, within_wanted in overlaps(boxes, box):
                view[within_wanted.slices()] += stored[piece][1][within_stored.slices()]
        assert torch.equal(loaded, whole)


def fsdp2_over_tp_splits_one_dimension_unevenly(folder):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    def layers(seed):
        torch.manual_seed(seed)
        return nn.Sequential(*(nn.Linear(2, rows) for rows in range(1, 20)))

    def split(model):
        for layer in model:
            parallelize_module(layer, mesh["tensor"], ColwiseParallel())
        fully_shard(model, mesh=mesh["data"])
        assert type(model[6].weight.placements[0]).__name__ == "_StridedShard"
        return model

    mesh = mesh_2d("data", "tensor")
    saved, loaded = split(layers(0)), split(layers(1))
    sharded_ckpt.save(folder, {"model": saved})
    assert_identical(dict(sharded_ckpt.read(folder)["model"]), dict(layers(0).state_dict()))
    sharded_ckpt.load(folder, {"model": loaded})
    assert_identical(*([each.to_local() for each in model.parameters()] for model in (saved, loaded)))


def test_strided_shards(tmp_path):
    run_checks(6, tmp_path, fsdp2_over_tp_splits_one_dimension_unevenly)


class Convolution(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.conv = nn.Conv2d(3, 5, (2, 3)).to(memory_format=torch.channels_last)

    def forward(self, tokens):
        return self.conv(torch.arange(60.0).view(1, 3, 4, 5).sin() * tokens.float().mean()).square().mean()


def channels_last_weights_keep_their_meaning(folder):
    for layout in ("fsdp1-full", "fsdp1-full-orig", "fsdp1-no-shard-orig"):
        run, resumed = start(layout, make_model=Convolution), start(layout, seed=1, make_model=Convolution)
        sharded_ckpt.save(folder, run.state)
        assert_identical(contents(folder), dict(Convolution(0).state_dict()))

        source = start("ddp", make_model=Convolution)
        source.train(range(2))
        sharded_ckpt.save(folder, source.state)
        sharded_ckpt.load(folder, resumed.state)
        sharded_ckpt.save(folder, resumed.state)
        assert_identical(contents(folder), by_name(source.model, source.optimizer))
        assert resumed.evaluate() == pytest.approx(source.evaluate(), rel=1e-6)


def a_load_after_an_eval_pass_is_not_hidden(folder):
    layouts = ["fsdp1-full", "fsdp1-full-orig", "fsdp1-grad-op", "fsdp1-grad-op-orig", "fsdp1-no-shard", "fsdp1-bf16"]
    for layout in (*layouts, "fsdp2"):
        run, resumed = start(layout), start(layout, seed=1)
        run.train(range(2))
        expected = run.evaluate()
        sharded_ckpt.save(folder, run.state)
        resumed.train([0])
        assert resumed.evaluate() != expected
        sharded_ckpt.load(folder, resumed.state)
        assert resumed.evaluate() == expected, layout
        assert resumed.train(range(2, 5)) == run.train(range(2, 5)), layout


def sharded_tensors_reshard(folder):
    from torch.distributed._shard import sharded_tensor
    from torch.distributed._shard.sharding_spec import ChunkShardingSpec
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    def chunked(dim, *owners):
        return sharded_tensor.rand(ChunkShardingSpec(dim, [f"rank:{rank}/cpu" for rank in owners]), 7, 5)

    def gathered(tensor):
        whole = torch.zeros(7, 5)
        tensor.gather(0, whole if dist.get_rank() == 0 else None)
        dist.broadcast(whole, 0)
        return whole

    def holder(tensor):
        (module := nn.Module()).register_parameter("weight", nn.Parameter(tensor))
        return module

    saved = chunked(0, 2, 0, 2)  # rank 1 has no shard, and rank 2 has two
    sharded_ckpt.save(folder, {"table": saved, "model": holder(saved)})
    assert_identical(sharded_ckpt.read(folder)["table"], gathered(saved))
    state = {"table": chunked(1, 1, 0), "model": holder(chunked(0, 1))}
    sharded_ckpt.load(folder, state, read_from="rank0")
    assert_identical([gathered(state["table"]), gathered(state["model"].weight)], [gathered(saved)] * 2)
    columns = distribute_tensor(torch.zeros(7, 5), init_device_mesh("cpu", (3,)), [Shard(1)])
    sharded_ckpt.load(folder, {"table": columns})
    assert_identical(columns.full_tensor(), gathered(saved))


def what_has_no_final_values_or_place_is_refused(folder):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.tensor import DTensor, Partial, init_device_mesh

    partial = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (3,)), [Partial()])
    assert "Redistribute" in error_of(sharded_ckpt.save, folder, {"sum": partial})
    sharded_ckpt.save(folder, {"sum": torch.zeros(2)})
    assert "Nothing was changed" in error_of(sharded_ckpt.load, folder, {"sum": partial})

    for layout in ("fsdp1-full", "fsdp1-full-orig"):
        model = start(layout).model
        for inner in (model.module, model.module.gate):
            assert "Pass the wrapper" in error_of(sharded_ckpt.save, folder, {"model": inner})
        with FullyShardedDataParallel.summon_full_params(model):
            assert "summon_full_params" in error_of(sharded_ckpt.save, folder, {"model": model})


def unsupported_combinations_are_refused(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = start("ddp").model
    overlapped = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, overlap_with_ddp=True, lr=0.1)
    assert "overlap_with_ddp" in error_of(sharded_ckpt.save, folder, {"model": model, "optimizer": overlapped})

    mesh = init_device_mesh("cpu", (3, 1), mesh_dim_names=("data", "tensor"))
    model = fsdp1(tensor_parallel(Net(), mesh["tensor"]), device_mesh=mesh["data"], use_orig_params=True)
    assert "FSDP2" in error_of(sharded_ckpt.save, folder, {"model": model})


@pytest.mark.parametrize(
    "check",
    [
        channels_last_weights_keep_their_meaning,
        a_load_after_an_eval_pass_is_not_hidden,
        sharded_tensors_reshard,
        what_has_no_final_values_or_place_is_refused,
        unsupported_combinations_are_refused,
    ],
)
@pytest.mark.slow
def test_on_three_ranks(tmp_path, check):
    run_checks(3, tmp_path, check)
