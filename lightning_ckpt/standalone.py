"""Where Lightning opens a checkpoint with no strategy: `load_from_checkpoint`, and LightningCLI's hyperparameters."""

import os
import sys
import tempfile
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from lightning_ckpt.plugin import ShardedCheckpointIO, trusting, with_default_trust
from sharded_ckpt.adapters.lazy import LazyTensor
from sharded_ckpt.formats.stored import map_leaves
from sharded_ckpt.hosting.patching import wrap
from sharded_ckpt.hosting.resume import Resume
from sharded_ckpt.loading.aliases import with_aliases


def attach(module: ModuleType) -> None:
    if hasattr(module, "LightningCLI"):
        wrap(module.LightningCLI, "_parse_ckpt_path", _parse_hyperparameters)
    else:
        wrap(module, "pl_load", _load)


def _load(stock: Callable[..., Any], path: Any, map_location: Any = None, **kwargs: Any) -> Any:
    host = ShardedCheckpointIO()._host
    if not host.is_ours(path):
        return stock(path, map_location=map_location, **kwargs)
    host = with_default_trust(host, sys.modules[stock.__module__.partition(".")[0]].__version__)
    resume = Resume(path, trusting(host, kwargs.get("weights_only")), alone=True)
    tree = resume.for_hooks(with_aliases(resume.tree, ["state_dict", "optimizer_states"]), ["optimizer_states"])
    resume.finish()
    return moved(tree, map_location)


def _parse_hyperparameters(stock: Callable[[Any], None], cli: Any) -> None:
    subcommand = cli.config.get("subcommand")
    path: Any = cli.config[subcommand].get("ckpt_path") if subcommand else None
    host = ShardedCheckpointIO()._host
    if not host.is_ours(path):
        stock(cli)
        return
    resume = Resume(path, host.given, ["hyper_parameters"], alone=True)
    with tempfile.TemporaryDirectory() as folder:
        # Stock reads them only from a file, so it is shown one that holds nothing else.
        cli.config[subcommand]["ckpt_path"] = os.path.join(folder, "hyper_parameters.ckpt")
        torch.save(resume.for_hooks(resume.tree, ()), cli.config[subcommand]["ckpt_path"])
        try:
            stock(cli)
        finally:
            cli.config[subcommand]["ckpt_path"] = path


def moved(tree: Any, map_location: Any) -> Any:
    """Apply a `map_location` of `torch.load`. A checkpoint records no devices, so every tensor starts on the CPU."""
    if callable(map_location):
        storage = map_location(torch.UntypedStorage(0), "cpu")
        map_location = None if storage is None else storage.device
    elif isinstance(map_location, dict):
        map_location = map_location.get("cpu")
    if map_location is None:
        return tree
    return map_leaves(tree, lambda leaf: leaf.to(map_location) if _is_loaded(leaf) else leaf)


def _is_loaded(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and not isinstance(leaf, LazyTensor)
