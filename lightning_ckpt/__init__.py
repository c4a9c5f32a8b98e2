"""Sharded, reshardable checkpoints for Lightning's Trainer and Fabric: `plugins=[ShardedCheckpointIO()]`."""

from lightning_ckpt import hosts
from lightning_ckpt.plugin import ShardedCheckpointIO

__all__ = ["ShardedCheckpointIO"]

hosts.watch()
