"""Where Lightning opens a checkpoint with no strategy: `load_from_checkpoint`, and LightningCLI's hyperparameters."""

import inspect
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from lightning_ckpt.plugin import ShardedCheckpointIO, is_on_the_web, moved, trusting, with_default_trust
from sharded_ckpt.integration.checkpoints import saver
from sharded_ckpt.integration.patching import shadowed, version_of
from sharded_ckpt.integration.resume import Resume
from sharded_ckpt.integration.state import unwrap, with_aliases
from sharded_ckpt.integration.stock import respelled, without_wrappers
from sharded_ckpt.integration.whole_files import verified_file


class _PlainlyNamed(dict[str, Any]):
    """A checkpoint of ours, on its way through `load_from_checkpoint`."""


def load(stock: Callable[..., Any], path: Any, map_location: Any = None, **kwargs: Any) -> Any:
    if not isinstance(path, str | os.PathLike) or is_on_the_web(path):
        return stock(path, map_location=map_location, **kwargs)
    host = with_default_trust(ShardedCheckpointIO()._host.alone(), version_of(stock.__module__))
    saver.settle()
    if not host.is_ours(path):
        with verified_file(host.folder(path)) as file:
            checkpoint = stock(file or path, map_location=map_location, **kwargs)
        return checkpoint if file is None else _PlainlyNamed(checkpoint)
    resume = Resume(path, trusting(host, kwargs.get("weights_only")), as_saved=False)
    tree = resume.for_hooks(with_aliases(resume.tree, ["state_dict", "optimizer_states"]), ["optimizer_states"])
    resume.finish()
    return _PlainlyNamed({key: moved(each, map_location, resume.devices.get(key, "cpu")) for key, each in tree.items()})


def load_state(stock: Callable[..., Any], cls: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
    """The module may compile or wrap its parts as it is built, and our names leave such wrappers out."""
    if type(checkpoint) is not _PlainlyNamed or not issubclass(cls, torch.nn.Module):
        return stock(cls, checkpoint, *args, **kwargs)
    method = inspect.getattr_static(cls, "load_state_dict")

    def load_plainly(module: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        load_state_dict = method.__get__(module, cls) if hasattr(method, "__get__") else method
        with unwrap(module).plain():
            return load_state_dict(respelled(state_dict, without_wrappers), *args, **kwargs)

    with shadowed(cls, load_state_dict=load_plainly):
        return stock(cls, checkpoint, *args, **kwargs)


def parse_hyperparameters(stock: Callable[[Any], None], cli: Any) -> None:
    subcommand = cli.config.get("subcommand")
    path: Any = cli.config[subcommand].get("ckpt_path") if subcommand else None
    host = ShardedCheckpointIO()._host.alone()
    if not host.is_ours(path):
        stock(cli)
        return
    resume = Resume(path, host.given, ["hyper_parameters"], as_saved=False)
    with tempfile.TemporaryDirectory() as folder:
        # Stock reads them only from a file, so it is shown one that holds nothing else.
        cli.config[subcommand]["ckpt_path"] = os.path.join(folder, "hyper_parameters.ckpt")
        torch.save(resume.for_hooks(resume.tree, ()), cli.config[subcommand]["ckpt_path"])
        try:
            stock(cli)
        finally:
            cli.config[subcommand]["ckpt_path"] = path
