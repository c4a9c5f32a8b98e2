"""`export`: picks the format, and has it lay out the checkpoint's contents for the writer."""

from collections.abc import Mapping, Sequence
from contextlib import closing

import torch

from sharded_ckpt.cli import screen
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.contents import Contents
from sharded_ckpt.formats.registry import FORMATS
from sharded_ckpt.loading.opened import open_in_one_process
from sharded_ckpt.options import Options
from sharded_ckpt.reporting import Progress, size_text
from sharded_ckpt.saving.export import Export

_WRITABLE = sorted(name for name, each in FORMATS.items() if each.lay_out)
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32, "float64": torch.float64}
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "fp64": "float64"}


def run(
    source: str,
    path: str,
    target: str | None,
    entries: Sequence[str],
    dtype: str | None,
    rename: Mapping[str, str],
    shard_bytes: int,
    options: Options,
    *,
    force: bool,
) -> None:
    cast = None if dtype is None else _dtype_named(dtype)
    target = target or _format_of(path)
    if target not in _WRITABLE or (lay_out := FORMATS[target].lay_out) is None:
        raise CheckpointError(f"--format takes one of {', '.join(_WRITABLE)}, not {target!r}.")
    export = Export(path, FORMATS[target], options, force=force)
    opened = open_in_one_process(source, options)
    export.refuse_to_overwrite([each / name for each in opened.checkpoint.folders for name in opened.source.files])
    with closing(Progress(f"export {source}", at_once=True)) as progress:
        size = export.write(lay_out(Contents(opened, export.name, entries, cast, rename, shard_bytes, progress)))
    screen.say([screen.Line(f"Wrote {export.path} ({target}, {size_text(size)})")])


def _format_of(destination: str) -> str:
    for name in _WRITABLE:
        if destination.lower().endswith(FORMATS[name].suffixes):
            return name
    raise CheckpointError(
        f"The name {destination} does not say which format to write. End it in .pt, .ckpt or .safetensors, or "
        f"pass --format with one of {', '.join(_WRITABLE)}."
    )


def _dtype_named(text: str) -> torch.dtype:
    name = text.lower().removeprefix("torch.")
    if (dtype := _DTYPES.get(_SHORT_NAMES.get(name, name))) is None:
        raise CheckpointError(f"--dtype takes one of {', '.join(_DTYPES)}, not {text!r}.")
    return dtype
