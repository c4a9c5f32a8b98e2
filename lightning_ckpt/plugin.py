"""The plugin that switches a Trainer or Fabric on, and carries its options."""

import os
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

import fsspec
import torch

import sharded_ckpt
from sharded_ckpt.integration import switches
from sharded_ckpt.integration.checkpoints import HostCheckpoints, HostFiles, PathLike, saver
from sharded_ckpt.integration.state import LazyTensor, contains, is_sharded, map_leaves
from sharded_ckpt.integration.stock import StockFiles, map_entries, plainly_named
from sharded_ckpt.integration.versions import release
from sharded_ckpt.integration.whole_files import verified_file

if TYPE_CHECKING:
    from lightning.fabric.plugins import CheckpointIO
else:
    # Each namespace accepts only its own base class, so the plugin is registered with both instead.
    CheckpointIO = object


# What the stock FSDP, ModelParallel and DeepSpeed strategies put in a checkpoint's folder.
_STOCK_FILES = HostFiles(
    mark=r"meta\.pt|latest", state=r"meta\.pt|\.metadata|__\d+_\d+\.distcp", sharded_folders="checkpoint"
)


class ShardedCheckpointIO(CheckpointIO):
    """Routes a Trainer's or Fabric's checkpoints through `sharded_ckpt`, under any stock strategy.

    Options that are not given come from `SHARDED_CKPT`, and then from the defaults in docs/engine.md.
    """

    def __init__(
        self,
        *,
        async_save: bool | None = None,
        overlap: bool | None = None,
        portable: bool | None = None,
        read_from: str | None = None,
        replicas: int | None = None,
        hard_links: bool | None = None,
        memory_budget: int | str | None = None,
        timeout: float | str | None = None,
        strict: bool | None = None,
        rename: dict[str, str] | None = None,
        weights_only: bool | None = None,
        resume_data: bool | None = None,
        keep_batch_size: bool | None = None,
        auto_resume: bool | None = None,
        save_on_signal: bool | None = None,
        local_dir: str | None = None,
        local_every: int | str | None = None,
        process_group: Any = None,
        storage_options: dict[str, Any] | None = None,
        **unknown: Any,
    ) -> None:
        # The options are spelt out so that LightningCLI can take them from a YAML file.
        given = {name: value for name, value in locals().items() if name not in ("self", "unknown")}
        self._host = HostCheckpoints(
            (switches.from_environment() or {}) | unknown, "Lightning", _STOCK_FILES
        ).with_options(**given)

    # Strategies go to the engine directly. These serve `ddp_spawn`, which calls them in one process, and users.

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        host = self._host.with_options(storage_options=storage_options, async_save=False)
        is_whole = not contains(checkpoint, is_sharded)
        file = (
            StockFiles.one_file(lambda tree: checkpoint if is_whole else tree)
            if host.options.is_portable(is_whole)
            else None
        )
        host.alone(is_whole).save_over_stock(path, map_entries(checkpoint, plainly_named), {}, stock_files=file)

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        given = trusting(self._host, weights_only)
        is_safe = self._host.with_options(**given).options.weights_only
        if is_on_the_web(path):  # downloaded whole and kept, as on stock, since a web server may not give parts
            return torch.hub.load_state_dict_from_url(
                str(path), map_location=map_location or "cpu", weights_only=is_safe
            )
        place = self._host.folder(path)
        saver.settle()
        if place.kind() != "file" or place.name.endswith(".safetensors"):
            return cast(dict[str, Any], moved(sharded_ckpt.read(path, **given), map_location))
        with verified_file(place) as ours, fsspec.open(place.path, **self._host.options.storage_options) as stock:
            return cast(dict[str, Any], torch.load(ours or stock, map_location or "cpu", weights_only=is_safe))

    def remove_checkpoint(self, path: PathLike) -> None:
        self._host.alone().remove(path)

    def teardown(self) -> None:
        saver.settle()


def is_on_the_web(path: object) -> bool:
    return str(path).startswith(("http://", "https://"))


def with_default_trust(host: HostCheckpoints, lightning_version: str) -> HostCheckpoints:
    """Before 2.6 Lightning unpickles anything, and has no argument to say otherwise. Our own option still can."""
    trusts = release(lightning_version) < (2, 6) and "weights_only" not in host.given
    return host.with_options(weights_only=False) if trusts else host


def trusting(host: HostCheckpoints, weights_only: bool | None) -> Mapping[str, Any]:
    """The options for a load. Lightning's own `weights_only` decides, and then torch's variable, as on stock."""
    forced_off = os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true")
    if weights_only is None and forced_off and "weights_only" not in host.given:
        weights_only = False
    return host.with_options(weights_only=weights_only).given


def moved(tree: Any, map_location: Any, saved_on: str = "cpu") -> Any:
    """Apply a `map_location` of `torch.load` to CPU tensors."""
    if callable(map_location):
        storage = map_location(torch.UntypedStorage(0), saved_on)
        map_location = None if storage is None else storage.device
    elif isinstance(map_location, dict):
        map_location = map_location.get(saved_on)
    device = torch.device(saved_on if map_location is None else map_location)
    return map_leaves(tree, lambda leaf: leaf.to(device) if _is_loaded(leaf) else leaf)


def _is_loaded(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and not isinstance(leaf, LazyTensor)


def attach(module: ModuleType) -> None:
    module.CheckpointIO.register(ShardedCheckpointIO)
