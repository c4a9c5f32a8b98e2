"""How we are switched on from outside a script. Imports no torch: launchers use it."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.options import as_switch, parse_options

VARIABLE = "SHARDED_CKPT"
# `accelerate launch` hands its config file's setting to the workers in this variable.
CONFIG_VARIABLE = "ACCELERATE_SHARDED_CKPT"

_PAIR = re.compile(r"\s*([^\s=,]+)\s*=\s*")


def parse_setting(setting: object, origin: str) -> dict[str, Any] | None:
    """The options in a switch, a mapping, JSON or `name=value,...`; None if it means off."""
    try:
        if (switch := as_switch(setting)) is not None:
            return {} if switch else None
        if isinstance(setting, str):
            setting = _parse_text(setting.strip())
        if not isinstance(setting, Mapping):
            raise CheckpointError(f"{setting!r} is neither true, false nor options such as async_save=true,replicas=2.")
        parse_options(setting)
    except CheckpointError as error:
        raise CheckpointError(f"In {origin}: {error}") from None
    return dict(setting)


def from_environment() -> dict[str, Any] | None:
    text = os.environ.get(VARIABLE, "").strip()
    return parse_setting(text, VARIABLE) if text else None


def from_accelerate_config() -> dict[str, Any] | None:
    """The config file's options over the environment's. If the file has the key, it decides on or off."""
    text = os.environ.get(CONFIG_VARIABLE, "").strip()
    if not text:
        return from_environment()
    options = parse_setting(bytes.fromhex(text[4:]).decode() if text.startswith("hex:") else text, CONFIG_VARIABLE)
    return None if options is None else (from_environment() or {}) | options


def for_workers(options: Mapping[str, Any] | None) -> str:
    """A value for `CONFIG_VARIABLE`. DeepSpeed's launcher drops variables with quotes, and Accelerate's with spaces."""
    if not options:
        return "false" if options is None else "true"
    return "hex:" + json.dumps(options).encode().hex()


def _parse_text(text: str) -> object:
    try:
        if text.startswith("{"):
            return json.loads(text)
        options: dict[str, object] = {}
        position = 0
        while position < len(text):
            if (pair := _PAIR.match(text, position)) is None:
                return text
            if text.startswith("{", pair.end()):
                options[pair[1]], position = json.JSONDecoder().raw_decode(text, pair.end())
            else:
                value = text[pair.end() :].partition(",")[0]
                options[pair[1]], position = value.strip(), pair.end() + len(value)
            position += len(text[position:]) - len(text[position:].lstrip(", "))
    except ValueError as error:
        raise CheckpointError(f"{text!r} holds JSON that does not parse ({error}).") from None
    return options or text
