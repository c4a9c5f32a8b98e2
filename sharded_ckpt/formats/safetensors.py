"""A safetensors file: one module's weights."""

import functools
from collections.abc import Iterator, Mapping

import torch

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.base import FileStream, OutputFile
from sharded_ckpt.formats.contents import Contents
from sharded_ckpt.formats.foreign import safetensors_file
from sharded_ckpt.formats.foreign.source import ForeignSource, weights_source
from sharded_ckpt.formats.foreign.spans import Span
from sharded_ckpt.formats.safetensors_header import SAFETENSORS_DTYPES, encode_header, framed
from sharded_ckpt.memory import DTYPE_NAMES, bytes_of
from sharded_ckpt.planning.boxes import Shape
from sharded_ckpt.state.stored import AnyTensor

Weights = Mapping[str, AnyTensor]


def describe_file(file: Span) -> ForeignSource | None:
    is_one = safetensors_file.is_safetensors_file(file)
    return weights_source("a safetensors file", safetensors_file.parse(file).tensors) if is_one else None


def lay_out(contents: Contents) -> Iterator[OutputFile]:
    """The format has no ties, so a tied weight is written under each of its names, as `load_state_dict` wants it."""
    return lay_out_shards({contents.name: contents.weights()}, contents)


def lay_out_shards(files: Mapping[str, Weights], contents: Contents) -> Iterator[OutputFile]:
    # Wider elements first, which keeps every tensor aligned.
    ordered = [sorted(each.items(), key=lambda item: -contents.dtype_of(item[1]).itemsize) for each in files.values()]
    headers = [encode_header(_listed(name, tensor, contents) for name, tensor in weights) for weights in ordered]
    pieces = contents.pieces([tensor for weights in ordered for _, tensor in weights])

    def fill(text: bytes, size: int, stream: FileStream) -> None:
        end = stream.write(framed(text, len(text) + -len(text) % 8)) + size
        while stream.position < end:
            stream.write(bytes_of(next(pieces).data))

    for name, header in zip(files, headers, strict=True):
        yield OutputFile(name, functools.partial(fill, *header))
    next(pieces, None)  # lets it report what the casts changed


def _listed(name: str, tensor: AnyTensor, contents: Contents) -> tuple[str, torch.dtype, Shape]:
    if (dtype := contents.dtype_of(tensor)) not in SAFETENSORS_DTYPES or name == "__metadata__":
        what = "its name" if name == "__metadata__" else f"the dtype {DTYPE_NAMES.get(dtype, dtype)}"
        raise CheckpointError(f"{name} cannot go in a safetensors file because of {what}. Export it as .pt.")
    return name, dtype, tuple(tensor.shape)
