"""A safetensors file: one module's weights."""

from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.base import OutputFile
from sharded_ckpt.formats.contents import Contents
from sharded_ckpt.formats.foreign import safetensors_file
from sharded_ckpt.formats.foreign.source import ForeignSource, weights_source
from sharded_ckpt.formats.foreign.spans import Span
from sharded_ckpt.formats.safetensors_header import SAFETENSORS_DTYPES, encode_header, framed
from sharded_ckpt.formats.stock_file import BytesOf, Converted, Output, StockFile, stretches_of, write_stretches
from sharded_ckpt.formats.torch_save.archive import DtypeOf, TorchFile
from sharded_ckpt.memory import DTYPE_NAMES
from sharded_ckpt.state.stored import AnyTensor

Weights = Mapping[str, AnyTensor | Converted]


class SafetensorsFile(StockFile):
    def __init__(
        self,
        name: str,
        weights: Weights,
        mark: bytes = b"",
        dtype_of: DtypeOf = attrgetter("dtype"),
    ) -> None:
        # Wider elements first, which keeps every tensor aligned.
        ordered = sorted(weights.items(), key=lambda item: -dtype_of(item[1]).itemsize)
        for key, tensor in ordered:
            _require_storable(key, dtype_of(tensor))
        listed = ((key, dtype_of(tensor), tuple(tensor.shape)) for key, tensor in ordered)
        text, _ = encode_header(listed, **({"sharded_ckpt": mark.decode()} if mark else {}))
        # A marked file is padded further than the library pads, so that a copy which it rewrites has another size.
        self._header = framed(text, len(text) + -len(text) % 8 + 8 * bool(mark))
        self.name, self.mark_start = name, self._header.index(mark)
        self.stretches = [each for _, tensor in ordered for each in stretches_of(tensor, dtype_of(tensor))]

    def fill(self, output: Output, bytes_of: BytesOf) -> None:
        write_stretches(self.stretches, output.write(self._header), output.write, bytes_of)


def describe_file(file: Span) -> ForeignSource | None:
    is_one = safetensors_file.is_safetensors_file(file)
    return weights_source("a safetensors file", safetensors_file.parse(file).tensors) if is_one else None


def lay_out(contents: Contents) -> Iterator[OutputFile]:
    """The format has no ties, so a tied weight is written under each of its names, as `load_state_dict` wants it."""
    return contents.filled([SafetensorsFile(contents.name, contents.weights(), dtype_of=contents.dtype_of)])


def _require_storable(name: str, dtype: torch.dtype) -> None:
    if dtype not in SAFETENSORS_DTYPES or name == "__metadata__":
        what = "its name" if name == "__metadata__" else f"the dtype {DTYPE_NAMES.get(dtype, dtype)}"
        raise CheckpointError(f"{name} cannot go in a safetensors file because of {what}. Use a torch.save file.")


def file_for(
    name: str, content: Any, mark: bytes = b"", dtype_of: DtypeOf = attrgetter("dtype"), *, on_cpu: bool = False
) -> StockFile:
    """In the format that the hosts use for a file of this name."""
    if name.endswith(".safetensors"):
        return SafetensorsFile(name, content, mark, dtype_of)
    return TorchFile(name, content, mark, dtype_of, on_cpu=on_cpu)
