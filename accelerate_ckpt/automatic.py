"""Switches on every Accelerator of a script that was launched with the config key or `SHARDED_CKPT`."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from accelerate_ckpt import enable
from sharded_ckpt.hosting import switches
from sharded_ckpt.hosting.patching import wrap


def attach(module: ModuleType) -> None:
    wrap(module.Accelerator, "__init__", _init)


def _init(stock: Callable[..., None], accelerator: Any, *args: Any, **kwargs: Any) -> None:
    switched_on = switches.from_accelerate_config() is not None
    stock(accelerator, *args, **kwargs)
    if switched_on:
        enable(accelerator)
