"""Every layout as a real training run on CPU, and the few changes that the libraries need to run there."""

import functools
import gc
import os

import torch
import torch.distributed as dist
from torch import nn

from tests.support.training import Block, Net, adamw, batch, mean_over_ranks, rank_and_size, schedule, shard
from tests.support.versions import older_than

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def average_fsdp2_gradients_on_gloo():
    """torch 2.8's gloo silently sums when FSDP2 asks it to average."""
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives

    stock = collectives._get_gradient_divide_factors
    collectives._get_gradient_divide_factors = lambda *args: stock(*args[:5], force_sum_reduction_for_comms=True)


if older_than("torch", "2.9"):
    average_fsdp2_gradients_on_gloo()


def deepspeed_on_cpu():
    """Import DeepSpeed so that it needs no compiler and allows fp16."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    get_accelerator().is_fp16_supported = lambda: True
    gc.freeze()  # DeepSpeed collects garbage a dozen times as it builds an engine
    return deepspeed


def deepspeed_config(stage, precision="fp32", **zero):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        # The default buckets are gigabytes.
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000, **zero},
    }
    if precision == "fp16":
        config["fp16"] = {"enabled": True, "initial_scale_power": 8}
    elif precision == "bf16":
        config["bf16"] = {"enabled": True}
    return config


def deepspeed_engine(model, optimizer, config, scheduler=None):
    deepspeed = deepspeed_on_cpu()
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)
    assert isinstance(engine, deepspeed.DeepSpeedEngine)
    assert engine.zero_optimization_stage() == config["zero_optimization"]["stage"]
    return engine


def fsdp1(model, strategy="FULL_SHARD", units=(Block,), **kwargs):
    """FSDP1 runs on CPU once it is told the device. Each module of a type in `units` is wrapped too."""
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    if strategy in ("HYBRID_SHARD", "_HYBRID_SHARD_ZERO2"):
        kwargs["device_mesh"] = mesh_2d("replicate", "shard")
    wrapped = FullyShardedDataParallel(
        model,
        sharding_strategy=ShardingStrategy[strategy],
        auto_wrap_policy=ModuleWrapPolicy(units) if units else None,
        device_id=torch.device("cpu"),
        **kwargs,
    )
    assert wrapped.sharding_strategy.name == strategy or dist.get_world_size() == 1
    return wrapped


def mesh_2d(outer, inner):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=(outer, inner))


def tensor_parallel(model, mesh):
    from torch.distributed.tensor import DTensor, Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    for block in model.blocks:
        # Activations stay DTensors between the two, since an uneven split cannot be inferred from a local shape.
        plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel(output_layouts=Replicate())}
        parallelize_module(block, mesh, plan)
        assert isinstance(block.up.weight, DTensor)
    return model


def checkpointed(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    for index, block in enumerate(model.blocks):
        model.blocks[index] = checkpoint_wrapper(block)
    return model


def compiled(model):
    return torch.compile(model, backend="eager")


class Run:
    """A model under some layout with its optimizer and scheduler. `data` is its (rank, size) in the batch."""

    def __init__(self, model, optimizer=None, data=None, make_optimizer=adamw):
        self.model = model
        self.optimizer = optimizer or make_optimizer(model.parameters())
        self.scheduler = schedule(self.optimizer)
        self.data = data or rank_and_size()

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def train(self, steps):
        return [mean_over_ranks(self._step(batch(step, *self.data))) for step in steps]

    def evaluate(self):
        with torch.no_grad():
            return mean_over_ranks(self.model(batch(99, *self.data)))

    def _step(self, inputs):
        loss = self.model(inputs)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        return loss


class DeepSpeedRun(Run):
    def __init__(self, model, config, make_optimizer=adamw):
        super().__init__(model, make_optimizer=make_optimizer)
        self.client = self.optimizer
        self.model = deepspeed_engine(model, self.client, config, self.scheduler)
        self.optimizer = self.model.optimizer

    def _step(self, inputs):
        loss = self.model(inputs)
        self.model.backward(loss)
        self.model.step()
        return loss


def _zero(stage, precision="fp32", wrapper=None, extra=None, prepare=lambda model: model, **zero):
    def build(model, **kwargs):
        run = DeepSpeedRun(prepare(model), deepspeed_config(stage, precision, **zero) | (extra or {}), **kwargs)
        by_stage = ["FP16_UnfusedOptimizer" if precision != "fp32" else type(run.client).__name__]
        by_stage += ["DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3"]
        assert type(run.optimizer).__name__ == (wrapper or by_stage[stage])
        assert next(model.parameters()).dtype == DTYPES[precision]
        return run

    return build


def _wrapped(*steps):
    return lambda model, **kwargs: Run(functools.reduce(lambda each, step: step(each), steps, model), **kwargs)


def _fsdp1(strategy, use_orig_params, **kwargs):
    return functools.partial(fsdp1, strategy=strategy, use_orig_params=use_orig_params, **kwargs)


def _fsdp1_bf16(model):
    from torch.distributed.fsdp import MixedPrecision

    return fsdp1(model, mixed_precision=MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32))


def _tp(model, **kwargs):
    from torch.distributed.device_mesh import init_device_mesh

    return Run(tensor_parallel(model, init_device_mesh("cpu", (dist.get_world_size(),))), data=(0, 1), **kwargs)


def _fsdp2_over_tp(model, **kwargs):
    mesh = mesh_2d("data", "tensor")
    shard(tensor_parallel(model, mesh["tensor"]), mesh=mesh["data"])
    assert type(model.blocks[0].up.weight.placements[0]).__name__ == "_StridedShard"
    return Run(model, data=(mesh["data"].get_local_rank(), mesh["data"].size()), **kwargs)


def _zero_redundancy(model, make_optimizer=adamw):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    plain = make_optimizer(model.parameters())
    groups = [dict(group) for group in plain.param_groups]
    return Run(ddp(model), ZeroRedundancyOptimizer(groups, type(plain)))


def _compile_blocks(model):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = compiled(block)
    return model


ddp = nn.parallel.DistributedDataParallel
_CPU = {"device": "cpu"}

LAYOUTS = {
    "plain": _wrapped(),
    "ddp": _wrapped(ddp),
    "zero-redundancy": _zero_redundancy,
    "fsdp1-full": _wrapped(_fsdp1("FULL_SHARD", False)),
    "fsdp1-full-orig": _wrapped(_fsdp1("FULL_SHARD", True)),
    "fsdp1-grad-op": _wrapped(_fsdp1("SHARD_GRAD_OP", False, units=())),
    "fsdp1-grad-op-orig": _wrapped(_fsdp1("SHARD_GRAD_OP", True)),
    "fsdp1-hybrid": _wrapped(_fsdp1("HYBRID_SHARD", False)),
    "fsdp1-hybrid-orig": _wrapped(_fsdp1("HYBRID_SHARD", True)),
    "fsdp1-no-shard": _wrapped(_fsdp1("NO_SHARD", False)),
    "fsdp1-no-shard-orig": _wrapped(_fsdp1("NO_SHARD", True)),
    "fsdp1-bf16": _wrapped(_fsdp1_bf16),
    "fsdp2": _wrapped(shard),
    "hsdp": _wrapped(lambda model: shard(model, mesh=mesh_2d("replicate", "shard"))),
    "tp": _tp,
    "fsdp2-tp": _fsdp2_over_tp,
    **{f"zero{stage}-{precision}": _zero(stage, precision) for stage in range(4) for precision in DTYPES},
    # At stage 0 DeepSpeed divides gradients by a scale that it never applied, so only 1 trains like the rest.
    "zero0-fp16": _zero(0, "fp16", extra={"fp16": {"enabled": True, "loss_scale": 1}}),
    "zero0-bf16": _zero(0, "bf16", "BF16_Optimizer" if older_than("deepspeed", "0.18") else None),
    "zero1-fp32-grads-bf16": _zero(1, "bf16", "BF16_Optimizer", {"data_types": {"grad_accum_dtype": "fp32"}}),
    "zero2-round-robin": _zero(2, round_robin_gradients=True),
    "zero2-offload": _zero(2, offload_optimizer=_CPU),
    "zero3-offload": _zero(3, offload_optimizer=_CPU, offload_param=_CPU),
    "zero3-subgroups": _zero(3, sub_group_size=40, stage3_param_persistence_threshold=0),
    "zero3-ac": _zero(3, prepare=checkpointed),
    "compile-ddp-ac": _wrapped(checkpointed, ddp, compiled),
    "fsdp2-ac-compile": _wrapped(_compile_blocks, checkpointed, shard),
    "fsdp2-compile-ac": _wrapped(checkpointed, _compile_blocks, shard),
    "compile-fsdp1-ac": _wrapped(checkpointed, _fsdp1("FULL_SHARD", True), compiled),
}
if older_than("deepspeed", "0.18"):
    del LAYOUTS["zero3-ac"]  # its hooks fail on torch's checkpoint wrapper in the first step


def start(layout, seed=0, make_model=Net, **kwargs):
    return LAYOUTS[layout](make_model(seed), **kwargs)


def torchrec_on_cpu(model, plan, output_dtensor=False):
    """A DistributedModelParallel of `model`, whose `tables` collection is sharded by a {table: placement} plan."""
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.embedding import EmbeddingCollectionSharder
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.sharding_plan import construct_module_sharding_plan
    from torchrec.distributed.types import ShardingEnv, ShardingPlan

    is_pooled = type(model.tables).__name__ == "EmbeddingBagCollection"

    class Sharder(EmbeddingBagCollectionSharder if is_pooled else EmbeddingCollectionSharder):
        def sharding_types(self, compute_device_type):
            return super().sharding_types("cuda")  # row-wise works on CPU, but is not offered there

    size = dist.get_world_size()
    placed = construct_module_sharding_plan(
        model.tables, plan, sharder=Sharder(), local_size=size, world_size=size, device_type="cpu"
    )
    env = None
    if output_dtensor:
        env = ShardingEnv(size, dist.get_rank(), dist.group.WORLD, output_dtensor=True)
    return DistributedModelParallel(
        model, env, torch.device("cpu"), plan=ShardingPlan({"tables": placed}), sharders=[Sharder()]
    )
