"""Imports point one way."""

import ast
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Each may import only those before it.
LAYERS = [
    *("errors", "notices", "options", "progress", "kernel_hints", "startup", "planning", "memory", "storage", "ranks"),
    *("formats", "adapters", "loading", "folders", "saving", "api", "hosting", "export", "cli", "__main__", "__init__"),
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
