"""Plain values and tensors come back equal, with their types."""

import argparse
import collections
import dataclasses
import datetime
import pathlib
import tempfile

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st
from safetensors.torch import load_file

import sharded_ckpt
from tests.support import ranks
from tests.support.compare import assert_identical

any_text = st.text(st.characters(exclude_categories=()))
keys = st.one_of(any_text, st.integers(), st.none(), st.binary(), st.tuples(st.integers(), st.text()))
numpy_types = numpy_st.integer_dtypes() | numpy_st.floating_dtypes() | numpy_st.boolean_dtypes()
leaves = st.one_of(
    keys,
    st.booleans(),
    st.floats(),
    st.complex_numbers(allow_nan=False),
    st.frozensets(keys, max_size=3),
    numpy_st.arrays(numpy_types, numpy_st.array_shapes(min_dims=0, min_side=0, max_side=3)),
    numpy_types.flatmap(numpy_st.from_dtype),
    st.lists(st.integers(-9, 9), max_size=3).map(torch.tensor),
)
trees = st.recursive(
    leaves,
    lambda children: st.one_of(
        st.lists(children, max_size=4),
        st.lists(children, max_size=4).map(tuple),
        st.dictionaries(keys, children, max_size=4),
        st.dictionaries(keys, children, max_size=4).map(collections.OrderedDict),
    ),
    max_leaves=12,
)


@settings(max_examples=300)
@given(trees)
def test_random_trees_come_back_equal_and_with_their_types(tree):
    with tempfile.TemporaryDirectory() as folder:
        sharded_ckpt.save(folder, {"tree": tree})
        state = {"tree": None}
        sharded_ckpt.load(folder, state)
        assert_identical(state["tree"], tree)
        assert_identical(sharded_ckpt.read(folder), {"tree": tree})


def test_common_library_values_need_no_pickle(tmp_path):
    state = {
        "empty": [{}, (), [], set(), "", b""],
        "numbers": [float("inf"), -0.0, 2**200, 1e-320, True],
        "collections": [
            collections.Counter({3: 1}),
            collections.deque([1], maxlen=4),
            collections.defaultdict(list, a=[1]),
            range(1, 9, 2),
        ],
        "torch": [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3])],
        "others": [
            pathlib.Path("a/b"),
            argparse.Namespace(lr=0.1),
            datetime.timedelta(days=1),
            datetime.datetime(2020, 1, 2),
            bytearray(b"x"),
        ],
        "long": list(range(5000)),
        7: "an integer key",
    }
    sharded_ckpt.save(tmp_path, state)
    assert b"pickle" not in b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert_identical(sharded_ckpt.read(tmp_path), state)


@dataclasses.dataclass
class Settings:
    rate: float


def test_a_pickled_leaf_is_decoded_only_when_asked_for_and_trusted(tmp_path):
    with pytest.warns(UserWarning, match=r"will need weights_only=False.*config \(.*Settings\)"):
        sharded_ckpt.save(tmp_path, {"config": {"inner": Settings(0.1)}, "step": 3})
    state = {"step": None}
    sharded_ckpt.load(tmp_path, state)
    assert state == {"step": 3}
    with pytest.raises(sharded_ckpt.CheckpointError, match=r"config cannot be restored.*Settings.*weights_only=False"):
        sharded_ckpt.read(tmp_path)
    assert sharded_ckpt.read(tmp_path, weights_only=False)["config"] == {"inner": Settings(0.1)}
    with torch.serialization.safe_globals([Settings]):
        assert sharded_ckpt.read(tmp_path)["config"] == {"inner": Settings(0.1)}


DTYPES = [
    *("float64", "float32", "float16", "bfloat16", "complex128", "complex64", "complex32", "bool"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8"),
]


def awkward_tensors(seed):
    """Random bits, NaNs among them, in every dtype and in every kind of memory layout."""
    generator, found = torch.Generator().manual_seed(seed), {}
    for name in DTYPES:
        dtype = getattr(torch, name)

        def make(*shape, dtype=dtype):
            data = torch.randint(
                2 if dtype is torch.bool else 256, (*shape, dtype.itemsize), generator=generator, dtype=torch.uint8
            )
            return data.view(dtype).squeeze(-1)

        found[name] = {
            "scalar": make(),
            "empty": torch.empty(3, 0, 2, dtype=dtype),
            "matrix": make(5, 3),
            "transposed": make(4, 3).t(),
            "strided": make(6, 8)[1::2, ::3],
            "channels last": make(2, 3, 2, 4).permute(0, 3, 1, 2),
        }
    found["conjugate"] = torch.randn(3, dtype=torch.complex64, generator=generator).conj()
    return found


@pytest.mark.parametrize("options", [{}, {"read_from": "rank0", "memory_budget": 1}])
def test_every_dtype_and_memory_layout_comes_back_bit_for_bit(tmp_path, options):
    def round_trip():
        sharded_ckpt.save(tmp_path, awkward_tensors(0))
        state = awkward_tensors(1)
        strided = state["float32"]["strided"]
        sharded_ckpt.load(tmp_path, state, **options)
        assert state["float32"]["strided"] is strided
        assert_identical(state, awkward_tensors(0))

    ranks.run(2, round_trip)
    assert_identical(sharded_ckpt.read(tmp_path), awkward_tensors(0))
    opened = {name: tensor for path in tmp_path.glob("*.safetensors") for name, tensor in load_file(path).items()}
    assert_identical(opened["bfloat16/transposed@0,0"], awkward_tensors(0)["bfloat16"]["transposed"])


def test_tensors_larger_than_a_block_reshard_from_rows_to_columns(tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    def sharded(tensor, dim):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        return distribute_tensor(tensor, mesh, [Shard(dim)], src_data_rank=None)

    def full():
        return torch.arange(1501 * 1003, dtype=torch.float32).view(1501, 1003)

    def load(**options):
        state = {"w": sharded(torch.zeros_like(full()), 1)}
        report = sharded_ckpt.load(tmp_path, state, **options)
        assert torch.equal(state["w"].to_local(), sharded(full(), 1).to_local())
        return report.bytes

    ranks.run(2, lambda: sharded_ckpt.save(tmp_path, {"w": sharded(full(), 0)}))
    assert ranks.run(3, lambda: [load(), load(read_from="rank0", memory_budget="1MiB")]) == [[full().nbytes] * 2] * 3


def test_each_rank_gets_its_own_values_back_and_rank_0s_at_another_world_size(tmp_path):
    def own():
        rank = dist.get_rank()
        return {
            "position": {"offset": rank, "buffer": [torch.ones(rank + 1)] * (rank + 1)},
            "same": torch.arange(4),
            "mine": torch.full((2,), rank),
        }

    def save():
        generator = torch.Generator().manual_seed(dist.get_rank())
        sharded_ckpt.save(tmp_path, own() | {"generator": generator})
        return own(), torch.rand(1, generator=generator).item()

    def load():
        generator = torch.Generator()
        state = {
            "position": None,
            "same": torch.zeros(4, dtype=torch.int64),
            "mine": torch.full((2,), -1),
            "generator": generator,
        }
        with ranks.our_warnings() as said:
            report = sharded_ckpt.load(tmp_path, state)
        return ({key: state[key] for key in own()}, torch.rand(1, generator=generator).item()), said, report.not_carried

    saved = ranks.run(2, save)
    assert_identical(ranks.run(2, load), [(each, [], []) for each in saved])
    grown = ranks.run(4, load)
    assert_identical([state for (state, _), _, _ in grown], [saved[0][0]] * 4)
    draws = [draw for (_, draw), _, _ in grown]
    assert draws[:2] == [draw for _, draw in saved]
    assert len(set(draws)) == 4
    assert [len(said) for _, said, _ in grown] == [1, 0, 0, 0]
    assert all("position" in notes[0] and "mine" in notes[0] and "same" not in notes[0] for _, _, notes in grown)
    assert sum(name.startswith("same@") for path in tmp_path.glob("*.safetensors") for name in load_file(path)) == 1


def test_a_dict_that_is_empty_on_rank_0_keeps_the_other_ranks_shards(tmp_path):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    def save():
        mesh, rank = DeviceMesh("cpu", [1, 2]), dist.get_rank()
        tables = {"last": DTensor.from_local(torch.full((1,), rank), mesh, [Shard(0)])} if rank else {}
        sharded_ckpt.save(tmp_path, {"tables": tables})

    ranks.run(3, save)
    assert_identical(sharded_ckpt.read(tmp_path), {"tables": {"last": torch.tensor([1, 2])}})
