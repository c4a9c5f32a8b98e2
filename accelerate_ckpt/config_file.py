"""The `sharded_ckpt` key of an accelerate config file, which stock would reject as unknown."""

import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from sharded_ckpt import startup
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.hosting import switches
from sharded_ckpt.hosting.patching import shadowed, wrap

KEY = "sharded_ckpt"


class _AsWritten:
    """Keeps the setting out of sight of `accelerate launch`, which turns a nested dict's keys into arguments."""

    def __init__(self, setting: object, options: dict[str, Any] | None) -> None:
        self.setting, self.options = setting, options


_taken: list[_AsWritten] = []


def attach(module: ModuleType) -> None:
    if module.__name__.endswith(".launch"):
        wrap(module, "_validate_launch_command", _export)
        return
    wrap(module.BaseConfig, "process_config", _take_key)
    wrap(module.BaseConfig, "to_dict", _put_key_back)
    wrap(module, "load_config_from_file", _load)
    startup.when_imported("accelerate.commands.launch", __name__)


def _load(stock: Callable[..., Any], config_file: Any) -> Any:
    _taken.clear()
    with shadowed(sys.modules[stock.__module__], open=_open_skipping_bom):
        config = stock(config_file)
    if _taken:
        setattr(config, KEY, _taken.pop())
    return config


def _open_skipping_bom(path: str, mode: str = "r", encoding: str | None = None) -> Any:
    """Windows editors start a file with a byte-order mark, which Python's JSON parser refuses."""
    return open(path, mode, encoding="utf-8-sig" if encoding == "utf-8" and mode == "r" else encoding)


def _take_key(stock: Callable[..., Any], config: dict[str, Any]) -> Any:
    for key in config:
        if key != KEY and str(key).lower().replace("-", "_") == KEY:
            raise CheckpointError(f"The accelerate config file has the key {key!r}. Did you mean {KEY!r}?")
    if KEY in config:
        setting = config.pop(KEY)
        if setting is None:
            raise CheckpointError(f"`{KEY}` in the accelerate config file has no value. Write true, false or options.")
        _taken.append(_AsWritten(setting, switches.parse_setting(setting, f"`{KEY}` of the accelerate config file")))
    return stock(config)


def _put_key_back(stock: Callable[..., dict[str, Any]], config: Any) -> dict[str, Any]:
    fields = stock(config)
    return fields | {KEY: fields[KEY].setting} if KEY in fields else fields


def _export(stock: Callable[..., Any], args: Any) -> Any:
    result = stock(args)
    written = vars(args).pop(KEY, None) or getattr(result[1], KEY, None)
    if written is not None:
        os.environ[switches.CONFIG_VARIABLE] = switches.for_workers(written.options)
    return result
