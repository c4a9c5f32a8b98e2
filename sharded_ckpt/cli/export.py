"""`export`: picks the target's writer, and gives it the contents and a safe place to write."""

import re
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module

import torch

from sharded_ckpt.cli import screen
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.export.contents import Contents
from sharded_ckpt.export.destination import Destination, Output
from sharded_ckpt.export.opened import Opened
from sharded_ckpt.notices import size_text
from sharded_ckpt.options import Options

# Each module has `write`, and `LAYOUT` if it writes a folder. DCP's is slow to import, so only one is.
_MODULES = {
    "pt": "torch_file",
    "ckpt": "lightning_file",
    "safetensors": "safetensors_file",
    "hf": "hugging_face",
    "dcp": "dcp",
}
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32, "float64": torch.float64}
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "fp64": "float64"}


def run(
    source: str,
    path: str,
    target: str,
    entries: Sequence[str],
    dtype: str | None,
    rename: Mapping[str, str],
    shard_bytes: int,
    options: Options,
    *,
    force: bool,
) -> None:
    cast = None if dtype is None else _dtype_named(dtype)
    module = import_module(f"sharded_ckpt.export.{_MODULES[target]}")
    write: Callable[[Contents, Output], None] = module.write
    layout: re.Pattern[str] | None = getattr(module, "LAYOUT", None)
    destination = Destination(path, options, layout, force=force)
    opened = Opened(source, options)
    destination.refuse_to_overwrite([each / name for each in opened.checkpoint.folders for name in opened.source.files])
    with screen.progress("Exporting") as meter, destination.writing() as output:
        write(Contents(opened, entries, cast, rename, shard_bytes, meter), output)
    screen.say([screen.Line(f"Wrote {destination.path} ({target}, {size_text(sum(output.sizes.values()))})")])


def _dtype_named(text: str) -> torch.dtype:
    name = text.lower().removeprefix("torch.")
    if (dtype := _DTYPES.get(_SHORT_NAMES.get(name, name))) is None:
        raise CheckpointError(f"--dtype takes one of {', '.join(_DTYPES)}, not {text!r}.")
    return dtype
