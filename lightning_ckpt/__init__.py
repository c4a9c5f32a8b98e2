"""Sharded, reshardable checkpoints for Lightning's Trainer and Fabric: `plugins=[ShardedCheckpointIO()]`."""

from lightning_ckpt import patches
from lightning_ckpt.fabric_strategy import step
from lightning_ckpt.plugin import ShardedCheckpointIO

__all__ = ["ShardedCheckpointIO", "step"]

patches.watch()
