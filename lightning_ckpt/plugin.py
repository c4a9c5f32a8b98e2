"""The plugin that switches a Trainer or Fabric on, and carries its options."""

import os
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import sharded_ckpt
from sharded_ckpt.adapters.state import live_leaves
from sharded_ckpt.adapters.tensors import is_sharded
from sharded_ckpt.hosting import switches
from sharded_ckpt.hosting.host import Host
from sharded_ckpt.hosting.versions import release
from sharded_ckpt.options import parse_options
from sharded_ckpt.saving import background
from sharded_ckpt.storage.paths import PathLike

if TYPE_CHECKING:
    from lightning.fabric.plugins import CheckpointIO
else:
    # Each namespace accepts only its own base class, so the plugin is registered with both instead.
    CheckpointIO = object


class ShardedCheckpointIO(CheckpointIO):
    """Routes a Trainer's or Fabric's checkpoints through `sharded_ckpt`, under any stock strategy.

    Options that are not given come from `SHARDED_CKPT`, and then from the defaults in docs/engine.md.
    """

    def __init__(
        self,
        *,
        async_save: bool | None = None,
        read_from: str | None = None,
        replicas: int | None = None,
        hard_links: bool | None = None,
        memory_budget: int | str | None = None,
        timeout: float | None = None,
        strict: bool | None = None,
        rename: dict[str, str] | None = None,
        weights_only: bool | None = None,
        process_group: Any = None,
        storage_options: dict[str, Any] | None = None,
        **unknown: Any,
    ) -> None:
        # The options are spelt out so that LightningCLI can take them from a YAML file.
        given = {name: value for name, value in locals().items() if name not in ("self", "unknown")}
        parse_options(unknown)
        self._host = Host(switches.from_environment() or {}).with_options(**given)

    # Strategies go to the engine directly. These serve `ddp_spawn`, which calls them in one process, and users.

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        host = self._host.with_options(storage_options=storage_options, async_save=False)
        alone = not any(is_sharded(leaf) for _, leaf in live_leaves(checkpoint, ()))
        host.save_over_anything(path, checkpoint, {}, alone=alone)

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        from lightning_ckpt.standalone import moved

        tree: dict[str, Any] = moved(sharded_ckpt.read(path, **trusting(self._host, weights_only)), map_location)
        return tree

    def remove_checkpoint(self, path: PathLike) -> None:
        self._host.remove(path, alone=True)

    def teardown(self) -> None:
        background.settle()


def with_default_trust(host: Host, lightning_version: str) -> Host:
    """Before 2.6 Lightning unpickles anything, and has no argument to say otherwise. Our own option still can."""
    trusts = release(lightning_version) < (2, 6) and "weights_only" not in host.given
    return host.with_options(weights_only=False) if trusts else host


def trusting(host: Host, weights_only: bool | None) -> Mapping[str, Any]:
    """The options for a load. Lightning's own `weights_only` decides, and then torch's variable, as on stock."""
    forced_off = os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true")
    if weights_only is None and forced_off and "weights_only" not in host.given:
        weights_only = False
    return host.with_options(weights_only=weights_only).given


def attach(module: ModuleType) -> None:
    module.CheckpointIO.register(ShardedCheckpointIO)
