"""Weights that are tensor subclasses: torchao's, QLoRA's, and classes that we have never seen."""

import pytest
import torch
import torch.distributed as dist

import sharded_ckpt
from tests.any_tensor.runs import Wide, decoded, without_a_compiler
from tests.cli.running import cli
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.layouts import Run, ddp
from tests.support.training import batch, shard


def fp8(seed):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    model = Wide(seed)
    convert_to_float8_training(model.blocks, config=config)
    assert type(shard(model).blocks[0].weight.to_local()).__name__ == "WeightWithDynamicFloat8CastTensor"
    return model


def test_fp8_all_gather_weights_are_stored_as_their_values(tmp_path):
    def job(resuming):
        run = Run(fp8(seed=resuming))
        if resuming:
            sharded_ckpt.load(tmp_path / "run", run.state)
            sharded_ckpt.save(tmp_path / "again", run.state)
        else:
            run.train(range(3))
            sharded_ckpt.save_async(tmp_path / "run", run.state).wait()
        return run.train(range(3, 6))

    later = ranks.run(2, job, 0)[0]
    assert ranks.run(3, job, 1)[0] == pytest.approx(later, rel=2e-2)  # each rank scales its own batch
    saved, held = (sharded_ckpt.read(tmp_path / name) for name in ("run", "again"))
    assert type(saved["model"]["blocks.0.weight"]) is torch.Tensor
    assert_identical([held["model"], held["optimizer"]["state"]], [saved["model"], saved["optimizer"]["state"]])


def int8(seed, for_training):
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(
        (model := Wide(seed)).blocks, int8_weight_only_quantized_training() if for_training else Int8WeightOnlyConfig()
    )
    assert hasattr(model.blocks[0].weight, "__tensor_flatten__")
    return model


@pytest.mark.parametrize("portable", [False, True])
def test_int8_weights_round_trip_with_no_pickle(tmp_path, portable):
    model, resumed, plain = int8(0, False), int8(1, False), Wide(1)
    sharded_ckpt.save(path := tmp_path / "run.pt", {"model": model}, portable=portable)
    assert not sharded_ckpt.load(path, {"model": resumed}).not_carried
    assert resumed(batch(0)) == model(batch(0))
    sharded_ckpt.load(path, {"model": plain})
    assert_identical(plain.blocks[0].weight.detach(), model.blocks[0].weight.dequantize())
    cli("export", path, tmp_path / "weights.safetensors")
    assert_identical(
        sharded_ckpt.read(tmp_path / "weights.safetensors")["model"]["blocks.0.weight"], decoded(plain.blocks[0].weight)
    )


def test_int8_weights_reshard_by_rows(tmp_path):
    def job(resuming):
        without_a_compiler()
        model = shard(int8(resuming, True))
        if resuming:
            assert not sharded_ckpt.load(tmp_path, {"model": model}).not_carried
        else:
            sharded_ckpt.save(tmp_path, {"model": model})
        local = model.blocks[0].weight.to_local()
        return local.int_data, local.scale

    saved, held = ([torch.cat(each) for each in zip(*ranks.run(n, job, n - 2), strict=True)] for n in (2, 3))
    assert_identical(held, saved)


def qlora(seed):
    import bitsandbytes
    import peft

    model = Wide(seed)
    for number, dense in enumerate(model.blocks):
        layer = bitsandbytes.nn.Linear4bit(
            dense.in_features, dense.out_features, compute_dtype=torch.float32, quant_type="nf4"
        )
        model.blocks[number] = layer.to("cpu")
        assert layer.weight.dtype == torch.uint8
    model.is_loaded_in_4bit = True
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0", "1"]))
    trained = [each for each in model.parameters() if each.requires_grad]
    return Run(ddp(model), bitsandbytes.optim.AdamW8bit(trained, lr=0.01, min_8bit_size=256))


def test_qlora_resumes_with_the_saved_scales(tmp_path):
    def job(resuming):
        run = qlora(seed=resuming)
        if resuming:
            sharded_ckpt.load(tmp_path, run.state, read_from="rank0")
        else:
            run.train(range(3))
            sharded_ckpt.save(tmp_path, run.state)
        return {name: each.clone() for name, each in run.model.state_dict().items()}, run.train(range(3, 6))

    (saved, expected), (held, losses) = ranks.run(2, job, 0)[0], ranks.run(3, job, 1)[2]
    assert_identical(held, saved)
    assert losses == pytest.approx(expected, rel=1e-4)


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        assert function is torch.ops.aten.detach.default, function
        return args[0].again()


class Sum(Wrapper):
    """A class that says only what it is made of."""

    def __new__(cls, high, low):
        made = torch.Tensor._make_wrapper_subclass(cls, high.shape, dtype=torch.float32)
        made.high, made.low = high, low
        return made

    def again(self):
        return Sum(self.high, self.low)

    def __tensor_flatten__(self):
        return ["high", "low"], None

    @staticmethod
    def __tensor_unflatten__(parts, attributes, size, stride):
        return Sum(**parts)


def test_any_class_that_flattens_round_trips(tmp_path):
    saved, live = (Sum(torch.randn(4, 3).bfloat16(), torch.randn(4, 3).half()) for _ in range(2))
    sharded_ckpt.save(tmp_path, {"value": saved, "in a list": [saved]})
    sharded_ckpt.load(tmp_path, state := {"value": live, "in a list": None})
    for each in (live, state["in a list"][0], sharded_ckpt.read(tmp_path)["value"]):
        assert type(each) is Sum
        assert_identical([each.high, each.low], [saved.high, saved.low])
    assert "loads only into that class" in ranks.error_of(sharded_ckpt.load, tmp_path, {"value": torch.zeros(4, 3)})


class Rows(Wrapper):
    """Every other row, as DCP's protocol states them."""

    def __new__(cls, rows):
        made = torch.Tensor._make_wrapper_subclass(cls, (6, 2), dtype=torch.float32)
        made.rows = rows
        return made

    def again(self):
        return Rows(self.rows)

    def __create_chunk_list__(self):
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(torch.Size((row, 0)), torch.Size((1, 2))) for row in self.rows]

    def __get_tensor_shard__(self, index):
        return self.rows[index.offset[0]]


def test_a_tensor_that_states_its_boxes_reshards(tmp_path):
    whole = torch.arange(12.0).view(6, 2)

    def job(call, source):
        own = Rows({row: source[row : row + 1].clone() for row in range(dist.get_rank(), 6, dist.get_world_size())})
        call(tmp_path, {"table": own})
        assert_identical(own.rows, {row: whole[row : row + 1] for row in own.rows})

    ranks.run(2, job, sharded_ckpt.save, whole)
    ranks.run(3, job, sharded_ckpt.load, whole * 0)
    assert_identical(sharded_ckpt.read(tmp_path)["table"], whole)


def test_a_class_that_cannot_encode_is_refused_before_anything_changes(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    sharded_ckpt.save(tmp_path, {"model": torch.nn.Sequential(torch.nn.Linear(32, 32))})
    quantize_(model := torch.nn.Sequential(torch.nn.Linear(32, 32)), Int8WeightOnlyConfig())
    message = ranks.error_of(sharded_ckpt.load, tmp_path, {"model": model})
    assert "quantise it afterwards" in message and "Nothing was changed" in message
