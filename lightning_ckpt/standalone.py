"""Where Lightning opens a checkpoint with no strategy: `load_from_checkpoint`, and LightningCLI's hyperparameters."""

import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from lightning_ckpt.plugin import ShardedCheckpointIO, moved, trusting, with_default_trust
from sharded_ckpt.integration.patching import shadowed, version_of
from sharded_ckpt.integration.resume import Resume
from sharded_ckpt.integration.state import unwrap, with_aliases


class _PlainlyNamed(dict[str, Any]):
    """A checkpoint of ours, on its way through `load_from_checkpoint`."""


def load(stock: Callable[..., Any], path: Any, map_location: Any = None, **kwargs: Any) -> Any:
    host = ShardedCheckpointIO()._host.alone()
    if not host.is_ours(path):
        return stock(path, map_location=map_location, **kwargs)
    host = with_default_trust(host, version_of(stock.__module__))
    resume = Resume(path, trusting(host, kwargs.get("weights_only")))
    tree = resume.for_hooks(with_aliases(resume.tree, ["state_dict", "optimizer_states"]), ["optimizer_states"])
    resume.finish()
    return _PlainlyNamed(moved(tree, map_location))


def load_state(stock: Callable[..., Any], cls: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
    """The module may compile or wrap its parts as it is built, and our names leave such wrappers out."""
    if type(checkpoint) is not _PlainlyNamed or not issubclass(cls, torch.nn.Module):
        return stock(cls, checkpoint, *args, **kwargs)
    load_state_dict = cls.load_state_dict

    @functools.wraps(load_state_dict)
    def without_wrappers(module: Any, *args: Any, **kwargs: Any) -> Any:
        with unwrap(module).plain():
            return load_state_dict(module, *args, **kwargs)

    with shadowed(cls, load_state_dict=without_wrappers):
        return stock(cls, checkpoint, *args, **kwargs)


def parse_hyperparameters(stock: Callable[[Any], None], cli: Any) -> None:
    subcommand = cli.config.get("subcommand")
    path: Any = cli.config[subcommand].get("ckpt_path") if subcommand else None
    host = ShardedCheckpointIO()._host.alone()
    if not host.is_ours(path):
        stock(cli)
        return
    resume = Resume(path, host.given, ["hyper_parameters"])
    with tempfile.TemporaryDirectory() as folder:
        # Stock reads them only from a file, so it is shown one that holds nothing else.
        cli.config[subcommand]["ckpt_path"] = os.path.join(folder, "hyper_parameters.ckpt")
        torch.save(resume.for_hooks(resume.tree, ()), cli.config[subcommand]["ckpt_path"])
        try:
            stock(cli)
        finally:
            cli.config[subcommand]["ckpt_path"] = path
