"""Another tool's files cannot run code, reach outside their folder or allocate without bound."""

import io
import json
import os
import pickle
import random
import re
import resource
import shutil
import time
import warnings
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

import sharded_ckpt
from tests.foreign.runs import start
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.ranks import error_of, the_same

SOAK = os.environ.get("SHARDED_CKPT_SOAK") == "1"


class Settings:
    def __init__(self):
        self.weight = nn.Parameter(torch.arange(3.0))
        self.children = [{"parent": self}]


class Reduces:
    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction


def test_an_unknown_class_fails_only_its_entry_until_it_is_trusted(tmp_path):
    path = tmp_path / "a.pt"
    torch.save({"x": torch.ones(2), "settings": Settings()}, path)

    def load(**options):
        state = {"settings": None}
        sharded_ckpt.load(path, state, **options)
        found = state["settings"]
        assert found.children[0]["parent"] is found and type(found.weight) is nn.Parameter
        return found.weight.tolist()

    message = the_same(ranks.run(2, error_of, load))
    assert "settings holds a pickled tests.foreign.test_untrusted.Settings" in message
    assert "weights_only=False" in message
    sharded_ckpt.load(path, {"x": torch.empty(2)})
    sharded_ckpt.verify(path)
    assert ranks.run(2, load, weights_only=False, read_from="rank0") == [[0, 1, 2]] * 2
    with torch.serialization.safe_globals([Settings]):
        assert load() == [0, 1, 2]


def test_pickled_code_does_not_run(tmp_path):
    payload = Reduces(os.mkdir, (str(tmp_path / "ran"),))
    torch.save({"x": payload}, tmp_path / "file.pt")
    for name in ("value", "metadata"):
        dcp.save({"x": payload}, checkpoint_id=tmp_path / name, no_dist=True)
    (tmp_path / "metadata/.metadata").write_bytes(pickle.dumps(payload))
    for name in ("file.pt", "value", "metadata"):
        message = error_of(sharded_ckpt.read, tmp_path / name)
        assert "posix.mkdir" in message and "weights_only=False" in message
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("outside", ["../secret", "/secret", "a/../../secret"])
def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path, outside):
    save_file({"w": torch.ones(1)}, tmp_path / "secret")
    entry = {"type": "Tensor", "location": outside, "serializer": "buffer_protocol", "dtype": "torch.uint8"}
    indexes = {
        "model.safetensors.index.json": json.dumps({"weight_map": {"w": outside}}).encode(),
        ".snapshot_metadata": json.dumps({"world_size": 1, "manifest": {"0/w": entry}}).encode(),
        "latest": outside.encode(),
    }
    dcp.save({"w": torch.ones(1)}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    metadata = pickle.loads((tmp_path / "dcp/.metadata").read_bytes())
    for info in metadata.storage_data.values():
        info.relative_path = outside
    indexes[".metadata"] = pickle.dumps(metadata)
    for number, (name, data) in enumerate(indexes.items()):
        (tmp_path / str(number)).mkdir()
        (tmp_path / str(number) / name).write_bytes(data)
        assert "not within its folder" in error_of(sharded_ckpt.read, tmp_path / str(number))


def _doubled(kind, levels):
    value = kind()
    for _ in range(levels):
        value = kind([value, value])
    return value


def _cycle():
    value = []
    value.append(value)
    return value


_NESTED_KEY = b"\x80\x02})" + b"\x85" * 200_000 + b"Ns."
_HUGE_LENGTH = b"\x80\x04\x8e" + (2**40).to_bytes(8, "little") + b"."
BOMBS = {
    "expanded": lambda: torch.zeros(1).expand(2**20, 2**20),
    "bytearray": lambda: Reduces(bytearray, (2**40,)),
    "tensor": lambda: Reduces(torch.Tensor, (2**40,)),
    "array": lambda: Reduces(np.ndarray, ((2**40,),)),
    "array state": lambda: Reduces(*np.ones(1).__reduce__()[:2], (1, (2**40,), np.dtype("u1"), False, b"")),
    "object array": lambda: np.array([None]),
    "repeated lists": lambda: _doubled(list, 60),
    "repeated tuples": lambda: Reduces(set, ([_doubled(tuple, 60)],)),
    "copies": lambda: (lambda data: [Reduces(bytearray, (data,)) for _ in range(5000)])(bytes(2**20)),
    "cycle": _cycle,
    "nested key": lambda: _NESTED_KEY,
    "length": lambda: _HUGE_LENGTH,
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_file_cannot_take_much_memory_or_time(tmp_path, name):
    value = BOMBS[name]()
    if isinstance(value, bytes):
        with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
            archive.writestr("a/data.pkl", value)
    else:
        torch.save({"x": value, "step": 1}, tmp_path / "a.pt")
    started = time.process_time()
    assert "MemoryError" not in error_of(sharded_ckpt.read, tmp_path / "a.pt")
    assert time.process_time() - started < 5


def _write_samples(root):
    """One small folder for each format."""
    state = {"model": {"a.w": torch.randn(3, 4).t(), "b": torch.arange(3)}, "rest": [np.ones(2), {1: b"x"}, {2}]}
    weights = {"a.w": torch.randn(3, 4), "b": torch.arange(3)}
    for name in ("zip", "old", "single", "indexed"):
        (root / name).mkdir()
    torch.save(state, root / "zip/model.pt")
    torch.save(state, root / "old/model.pt", _use_new_zipfile_serialization=False)
    save_file(weights, root / "single/model.safetensors")
    save_file(weights, root / "indexed/one.safetensors")
    index = {"weight_map": dict.fromkeys(weights, "one.safetensors")}
    (root / "indexed/model.safetensors.index.json").write_text(json.dumps(index))
    dcp.save(state, checkpoint_id=root / "dcp")
    dcp.save(weights, storage_writer=dcp.HuggingFaceStorageWriter(str(root / "shards"), save_distributed=True))
    for stage in (2, 3):
        run = start(f"zero{stage}-fp32", 1)
        run.train(range(1))
        run.model.save_checkpoint(root / f"zero{stage}")


def _mutated(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 8])):
        at, how = generator.randrange(len(data) or 1), generator.randrange(8)
        if how < 2 and (digit := re.compile(rb"\d").search(bytes(data), at)):  # keeps JSON well-formed
            data[digit.start()] = generator.choice(b"0123456789")
        elif how < 5:
            data[at : at + 1] = bytes([generator.choice([0, 1, 0x39, 0x7F, 0xFF, generator.randrange(256)])])
        elif how == 5:
            data[at : at + 4] = b"\xff\xff\xff\x7f"
        elif how == 6:
            data[at:at] = data[generator.randrange(len(data) or 1) :][:12]
        else:
            del data[at : at + generator.choice([1, 16, len(data)])]
    return bytes(data)


def _with_mutated_pickle(data, generator):
    """With a right checksum, so that the change reaches the parser and what follows it."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            new.writestr(name, _mutated(old.read(name), generator) if name.endswith(".pkl") else old.read(name))
    return result.getvalue()


def _fuzz(folder, rounds):
    warnings.simplefilter("ignore")
    files = [each for each in sorted(folder.rglob("*")) if each.is_file() and each.suffix != ".py"]
    files = [each for each in files if each.name == ".snapshot_metadata"] or files
    original, generator = sharded_ckpt.read(folder), random.Random(folder.name)
    before, refused = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 0
    for number in range(rounds):
        file = generator.choice(files)
        data = file.read_bytes()
        resealed = file.suffix == ".pt" and data.startswith(b"PK") and generator.random() < 0.6
        file.write_bytes((_with_mutated_pickle if resealed else _mutated)(data, generator))
        try:
            tree = sharded_ckpt.read(folder)
            if not resealed and (folder.name == "zip" or file.suffix == ".distcp"):
                assert_identical(tree, original, f"round {number}")
            sharded_ckpt.verify(folder)
        except sharded_ckpt.CheckpointError as error:
            # Anything becomes a CheckpointError on its way out, so ask that a parser meant this one.
            assert not re.match(r"\w+Error: ", str(error).partition(": ")[2]), (number, error)
            refused += 1
        file.write_bytes(data)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 400 * 1024
    return refused


@pytest.mark.slow
def test_fuzzed_files_load_or_are_refused(tmp_path, snapshots):
    ranks.run(1, _write_samples, tmp_path)
    shutil.copytree(snapshots / "batched", tmp_path / "snapshot")
    folders = sorted(tmp_path.iterdir())
    assert len(folders) == 9
    for folder in folders:
        rounds = (40 if folder.name.startswith(("zero", "snapshot")) else 120) * (20 if SOAK else 1)
        (refused,) = ranks.run(1, _fuzz, folder, rounds, init=False, timeout=500)
        assert 0 < refused < rounds, folder.name
