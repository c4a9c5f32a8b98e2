"""Checkpoints whose checksums are right and whose content is not. SHARDED_CKPT_SOAK=1 fuzzes for longer."""

import base64
import collections
import copy
import datetime
import io
import json
import os
import pathlib
import random
import re
import resource
import time

import numpy as np
import psutil
import pytest
import torch
import xxhash

import sharded_ckpt
from sharded_ckpt.formats.native import manifest, values
from sharded_ckpt.formats.native.data_file import BLOCK_SIZE
from tests.faults.journal import snapshot
from tests.storage.states import data_file, state_at
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.ranks import error_of

ROUNDS = 30_000 if os.environ.get("SHARDED_CKPT_SOAK") == "1" else 400
PLAIN = {
    "numbers": (2**70, float("inf"), 1j, range(3), slice(1, None)),
    "containers": [{1: b"x"}, {2}, collections.deque([1], 2), collections.defaultdict(list), collections.Counter("a")],
    "others": [np.arange(3), np.float32(1), datetime.date(2020, 1, 2), pathlib.Path("a"), torch.Size([1]), torch.int8],
}
ENDLESS = {"range": [0, 10**10, 1]}
ODD = [None, True, -1, 0, 1, 2, 3, 64, 2**31, 2**63 - 1, 2**64, 0.5, "", "x", "../x", [], [0], [[]], {}, ENDLESS]
ODD += ["tensor", "tie", "blob", "list", "dict", "union", "module", "int64", "O", ["sharded"], [2**40, 2**40]]


def write_manifest(folder, content):
    body = json.dumps(content, separators=(",", ":")).encode()[:-1]
    (folder / manifest.MANIFEST).write_bytes(body + b',"checksum":"%s"}\n' % xxhash.xxh3_64_hexdigest(body).encode())


def read_manifest(folder):
    content = json.loads((folder / manifest.MANIFEST).read_bytes())
    del content["checksum"]
    return content


def entry(content, *path):
    return next(each for each in content["entries"] if each["path"] == list(path))


@pytest.fixture
def folder(tmp_path):
    sharded_ckpt.save(tmp_path / "ckpt", {"weights": torch.arange(6).view(2, 3), "step": 7})
    return tmp_path / "ckpt"


def within_little_memory(function, *args):
    """Run in a process of its own, where a large allocation fails."""

    def job():
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, -1))
        return function(*args)

    return ranks.run(1, job, init=False, timeout=3000)[0]


def _enormous_boxes(content):
    entry(content, "weights")["shape"] = content["layouts"][entry(content, "weights")["layout"]][0][1][0][2] = [
        2**20
    ] * 2


def _one_box_many_times(content):
    content["entries"] += [entry(content, "weights") | {"path": [f"copy{number}"]} for number in range(100)]


def _multiplying_tree(content):
    step = entry(content, "step")
    content["entries"] += [step | {"path": ["a"] * n, "kind": "dict", "value": ["a", "a"]} for n in range(1, 90)]
    content["entries"].append(step | {"path": ["a"] * 90})


def _step(**fields):
    return lambda content: entry(content, "step").update(fields)


MALFORMED = {
    "a file outside the folder": lambda content: content["files"][0].update(name="../outside.safetensors"),
    "a save ID that is a path": lambda content: content.update(save_id="/../../../../etc"),
    "a shape beyond its boxes": lambda content: entry(content, "weights").update(shape=[2**20, 2**20]),
    "boxes beyond their file": _enormous_boxes,
    "one box for many tensors": _one_box_many_times,
    "another dtype of that size": lambda content: entry(content, "weights").update(dtype="float64"),
    "a tree that doubles at each level": _multiplying_tree,
    "an endless list": _step(kind="list", value=10**15),
    "endless keys": _step(kind="dict", value=ENDLESS),
    "an endless tie": _step(kind="tie", value=ENDLESS),
    "a tie to itself": _step(kind="tie", value=["step"]),
    "an endless array shape": _step(value={"numpy": ["<i8", ENDLESS, ""]}),
    "an array of objects": _step(value={"numpy": ["|O", [1], "AAAAAAAAAAA="]}),
    "too long a path": _step(path=["a"] * 101),
    "too deep a value": _step(value=json.loads("[" * 200 + "]" * 200)),
}


def test_malformed_manifests_are_refused_quickly(folder):
    def job():
        sound = read_manifest(folder)
        for name, spoil in MALFORMED.items():
            content = copy.deepcopy(sound)
            spoil(content)
            write_manifest(folder, content)
            started = time.process_time()
            assert re.search("is damaged|is malformed", error_of(sharded_ckpt.read, folder)), name
            assert time.process_time() - started < 2, name
        (folder / manifest.MANIFEST).write_text('{"x":' + "[" * 10**6)
        assert "is damaged" in error_of(sharded_ckpt.read, folder)
        os.truncate(folder / manifest.MANIFEST, 2**33)
        assert "is larger than" in error_of(sharded_ckpt.read, folder)

    within_little_memory(job)


def test_a_manifest_cannot_have_other_files_deleted(folder):
    victims = [folder.parent / "outside.txt", folder / "notes.txt"]
    for act in (lambda: sharded_ckpt.remove(folder), lambda: sharded_ckpt.save(folder, {"step": 8})):
        sharded_ckpt.save(folder, {"weights": torch.ones(1)})
        content = read_manifest(folder)
        content["files"] = [content["files"][0] | {"name": name} for name in ("../outside.txt", "notes.txt")]
        write_manifest(folder, content)
        for victim in victims:
            victim.write_text("mine")
        act()
        assert [victim.read_text() for victim in victims] == ["mine"] * 2


def test_a_manifest_cannot_run_code(folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "made"),)

    torch.save(MakesAFolder(), pickled := io.BytesIO())
    content = read_manifest(folder)
    entry(content, "step")["value"] = {"pickle": base64.b64encode(pickled.getvalue()).decode()}
    write_manifest(folder, content)
    start = snapshot(folder)
    assert "weights_only=False" in error_of(sharded_ckpt.read, folder)
    assert snapshot(folder) == start


def test_a_manifest_too_large_to_load_is_not_saved(folder, monkeypatch):
    monkeypatch.setattr(manifest, "MAX_MANIFEST_BYTES", 2000)
    assert "could not be loaded" in error_of(sharded_ckpt.save, folder, dict.fromkeys(range(100), 0))
    assert sharded_ckpt.read(folder)["step"] == 7


def _places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


def mutated(content, chance):
    content = copy.deepcopy(content)
    for _ in range(chance.choice((1, 1, 2, 3))):
        places = list(_places(content))
        if not places:
            break
        (node, key), (other, other_key), way = chance.choice(places), chance.choice(places), chance.randrange(5)
        if way == 0:
            del node[key]
        elif way == 1:
            node[key] = copy.deepcopy(other[other_key])
        elif way == 2 and type(node[key]) is int:
            node[key] += chance.choice((-1, 1))
        elif way == 2 and isinstance(node, list):
            node.append(copy.deepcopy(node[key]))
        else:
            node[key] = copy.deepcopy(chance.choice(ODD))
    return content


def outcome_of(call, *args):
    """Every exception leaves a call as a CheckpointError, so also demand that it was one from the start."""
    try:
        return call(*args)
    except sharded_ckpt.CheckpointError as error:
        assert re.search(r"damaged|malformed|newer|no dtype|no rank can|is missing|bytes, not|a gap", str(error)), error
        return None


def test_fuzzed_manifests(tmp_path):
    def save_two_ranks():
        state = state_at(1)
        nested = {"tied": [state["replicated"]], (1, 2): (torch.ones(2, dtype=torch.bfloat16), torch.ones(0))}
        sharded_ckpt.save(tmp_path, state | {"nested": nested, "model": torch.nn.Linear(2, 2), "plain": PLAIN})

    def fuzz():
        sound, expected, chance, loads = read_manifest(tmp_path), sharded_ckpt.read(tmp_path), random.Random(0), 0
        for _ in range(ROUNDS):
            write_manifest(tmp_path, content := mutated(sound, chance))
            outcome_of(sharded_ckpt.verify, tmp_path)
            if (tree := outcome_of(sharded_ckpt.read, tmp_path)) is not None:
                loads += 1
                if isinstance(tree.get("sharded"), torch.Tensor) and entry(content, "sharded")["kind"] == "tensor":
                    assert_identical(tree["sharded"], expected["sharded"])
        return loads

    ranks.run(2, save_two_ranks)
    assert ROUNDS / 50 < within_little_memory(fuzz) < ROUNDS / 2


def test_fuzzed_data_file_headers(folder):
    def fuzz():
        file, content, chance = data_file(folder, 0), read_manifest(folder), random.Random(0)
        sound = file.read_bytes()
        end = 8 + int.from_bytes(sound[:8], "little")
        refusals = 0
        for _ in range(ROUNDS):
            header = json.dumps(mutated(json.loads(sound[8:end]), chance)).encode()
            length = len(header) if chance.random() < 0.9 else chance.choice((0, 1, len(header) - 1, 2**40, 2**64 - 1))
            body = length.to_bytes(8, "little") + header + sound[end:-8]
            assert len(body) < BLOCK_SIZE
            file.write_bytes(body + (table := xxhash.xxh3_64_digest(body)))
            content["files"][0].update(size=len(body) + len(table), checksum=xxhash.xxh3_64_hexdigest(table))
            write_manifest(folder, content)
            if (tree := outcome_of(sharded_ckpt.read, folder)) is None:
                refusals += 1
            else:
                assert_identical(tree["weights"], torch.arange(6).view(2, 3))
        return refusals

    assert ROUNDS / 10 < within_little_memory(fuzz) < ROUNDS


def test_fuzzed_values():
    def fuzz():
        sound, chance = json.loads(values.Encoder().encode(PLAIN)), random.Random(0)
        samples = (json.dumps(mutated(sound, chance)).encode() for _ in range(5 * ROUNDS))
        return sum(outcome_of(lambda data: values.decode(data, weights_only=True), each) is None for each in samples)

    assert ROUNDS < within_little_memory(fuzz) < 5 * ROUNDS
