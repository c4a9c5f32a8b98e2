"""The `sharded_ckpt` key of an accelerate config file, which stock would reject as unknown."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from accelerate_ckpt.patches import LAUNCHER
from sharded_ckpt import CheckpointError
from sharded_ckpt.integration import switches
from sharded_ckpt.integration.patching import shadowed

KEY = "sharded_ckpt"


class _AsWritten:
    """Keeps the setting out of sight of `accelerate launch`, which turns a nested dict's keys into arguments."""

    def __init__(self, setting: object, options: dict[str, Any] | None) -> None:
        self.setting, self.options = setting, options


def load(stock: Callable[..., Any], config_file: Any) -> Any:
    taken: list[_AsWritten] = []
    module = sys.modules[stock.__module__]
    process = staticmethod(functools.partial(_take_key, module.BaseConfig.process_config, taken))
    with shadowed(module, open=_open_skipping_bom), shadowed(module.BaseConfig, process_config=process):
        config = stock(config_file)
    if taken:
        LAUNCHER.check()
        setattr(config, KEY, taken[-1])
    return config


def _open_skipping_bom(path: str, mode: str = "r", encoding: str | None = None) -> Any:
    """Windows editors start a file with a byte-order mark, which Python's JSON parser refuses."""
    return open(path, mode, encoding="utf-8-sig" if encoding == "utf-8" and mode == "r" else encoding)


def _take_key(stock: Callable[..., Any], taken: list[_AsWritten], config: dict[str, Any]) -> Any:
    for *above, key in _key_paths(config):
        is_ours = str(key).lower().replace("-", "_") == KEY
        if is_ours and above:
            raise CheckpointError(
                f"The accelerate config file has {key!r} inside {above[-1]!r}, which ignores it. Remove its indent."
            )
        if is_ours and key != KEY:
            raise CheckpointError(f"The accelerate config file has the key {key!r}. Did you mean {KEY!r}?")
    if KEY in config:
        setting = config.pop(KEY)
        if setting is None:
            raise CheckpointError(f"`{KEY}` in the accelerate config file has no value. Write true, false or options.")
        taken.append(_AsWritten(setting, switches.parse_setting(setting, f"`{KEY}` of the accelerate config file")))
    return stock(config)


def take_key(stock: Callable[..., Any], config: dict[str, Any]) -> Any:
    """For a tool that reads the file without `load_config_from_file`."""
    return _take_key(stock, [], config)


def _key_paths(config: Any) -> Iterator[tuple[Any, ...]]:
    for key, value in config.items() if isinstance(config, dict) else ():
        yield (key,)
        yield from ((key, *below) for below in _key_paths(value))


def put_key_back(stock: Callable[..., dict[str, Any]], config: Any) -> dict[str, Any]:
    fields = stock(config)
    return fields | {KEY: fields[KEY].setting} if KEY in fields else fields


def export(stock: Callable[..., Any], args: Any) -> Any:
    result = stock(args)
    written = vars(args).pop(KEY, None) or getattr(result[1], KEY, None)
    if written is not None:
        os.environ[switches.CONFIG_VARIABLE] = switches.for_workers(written.options)
    return result
