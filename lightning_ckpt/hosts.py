"""Attaches to Lightning, in both of its namespaces, as each of its modules is imported.

The patches do nothing for a Trainer or Fabric that is not switched on, and for a path that is not one of ours.
"""

import importlib.util
from types import ModuleType

from sharded_ckpt import startup

_TRAINER_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_FABRIC_PACKAGES = ("lightning.fabric", "lightning_fabric")
# Within each package: the host's module, and the module of ours that patches it.
_TRAINER_PATCHES = {
    "trainer.connectors.accelerator_connector": "switching",
    "trainer.connectors.checkpoint_connector": "trainer_patches",
    "trainer.call": "trainer_patches",
    "trainer.trainer": "trainer_patches",
    "trainer.connectors.signal_connector": "trainer_patches",
    "loops.fit_loop": "trainer_patches",
    "loops.training_epoch_loop": "trainer_patches",
    "loops.evaluation_loop": "trainer_patches",
    "callbacks.model_checkpoint": "rotation",
    "core.saving": "standalone",
    "cli": "standalone",
    "loggers.wandb": "loggers",
    "loggers.mlflow": "loggers",
    "loggers.litlogger": "loggers",
}
_FABRIC_PATCHES = {"connector": "switching", "plugins.io.checkpoint_io": "plugin"}


def watch() -> None:
    if not any(importlib.util.find_spec(name) for name in ("lightning", "pytorch_lightning", "lightning_fabric")):
        raise ImportError("lightning_ckpt needs Lightning. Install it with: pip install 'sharded-ckpt[lightning]'")
    for packages, patches in ((_FABRIC_PACKAGES, _FABRIC_PATCHES), (_TRAINER_PACKAGES, _TRAINER_PATCHES)):
        for package in packages:
            for theirs, ours in patches.items():
                startup.when_imported(f"{package}.{theirs}", f"lightning_ckpt.{ours}")


def attach(module: ModuleType) -> None:
    """The way in for `SHARDED_CKPT`. Importing this package, which has just happened, is all that it takes."""
