"""Imports point one way."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import sharded_ckpt

ROOT = Path(__file__).parent.parent
# Each may import only those before it.
LAYERS = [
    *("errors", "reporting", "options", "startup", "planning", "memory", "state", "storage", "ranks", "formats"),
    *("adapters", "loading", "saving", "runs", "api", "integration", "checkpointer", "cli", "__main__", "__init__"),
]
SOURCES = [
    file for package in ("sharded_ckpt", "lightning_ckpt", "accelerate_ckpt") for file in (ROOT / package).rglob("*.py")
]
HOSTS = {"lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "transformers"}


def imports_in(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_the_engine_imports_only_its_lower_layers_and_no_host():
    for file in (ROOT / "sharded_ckpt").rglob("*.py"):
        own = LAYERS.index(file.relative_to(ROOT).with_suffix("").parts[1])
        for package, *inner in imports_in(file):
            assert package not in {*HOSTS, "lightning_ckpt", "accelerate_ckpt"}, file
            assert package != "sharded_ckpt" or LAYERS.index(inner[0]) <= own, (file, inner)


def test_the_integrations_do_not_import_each_other():
    for package, other in (("lightning_ckpt", "accelerate_ckpt"), ("accelerate_ckpt", "lightning_ckpt")):
        assert other not in {name[0] for file in (ROOT / package).rglob("*.py") for name in imports_in(file)}


def test_the_integrations_use_only_the_public_names_and_the_integration_package():
    for file in (each for each in SOURCES if ROOT / "sharded_ckpt" not in each.parents):
        for package, *inner in imports_in(file):
            assert package != "sharded_ckpt" or not inner or inner[0] in ("integration", *sharded_ckpt.__all__), file


def test_no_modules_import_each_other_in_a_circle():
    names = {file: ".".join(file.relative_to(ROOT).with_suffix("").parts) for file in SOURCES}
    graph = {
        name: {".".join(each[:length]) for each in imports_in(file) for length in (-1, None)} & set(names.values())
        for file, name in names.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_no_two_classes_share_a_name():
    trees = [ast.parse(file.read_text()) for file in SOURCES]
    counts = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []
