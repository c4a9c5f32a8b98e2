"""The header of a safetensors file."""

import math
from typing import NamedTuple

from sharded_ckpt.formats.foreign.addresses import tensor_at
from sharded_ckpt.formats.foreign.spans import Span, UnreadableError, counts, damaged, parsing
from sharded_ckpt.formats.safetensors_header import MAX_HEADER_BYTES, SAFETENSORS_DTYPES, decode_header
from sharded_ckpt.memory import DTYPES
from sharded_ckpt.state.stored import StoredTensor

_NEWER = {
    "F4": "float4_e2m1fn_x2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
_DTYPES = {name: dtype for dtype, name in SAFETENSORS_DTYPES.items()} | {
    name: DTYPES[ours] for name, ours in _NEWER.items() if ours in DTYPES
}


class Header(NamedTuple):
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]


def is_safetensors_file(file: Span) -> bool:
    return file.size > 9 and file.read(4, 5) == b"\0\0\0\0{"


def parse(file: Span) -> Header:
    length = int.from_bytes(file.read(0, 8), "little")
    if length > MAX_HEADER_BYTES:
        raise damaged(file.where, "it does not begin as a safetensors file does")
    with parsing(file.where):
        listing, metadata = decode_header(file.read(8, length))
        tensors, ranges = {}, []
        for name, listed in listing.items():
            if listed.dtype not in _DTYPES:
                raise UnreadableError(f"{file.where} holds {name} as {listed.dtype}, which we cannot read. Convert it.")
            dtype, shape = _DTYPES[listed.dtype], counts(listed.shape)
            if listed.dtype == "F4":  # the header counts values, and torch counts pairs of them
                shape = (*shape[:-1], shape[-1] // 2)
            start, stop = counts(listed.data_offsets)
            if stop - start != math.prod(shape) * dtype.itemsize:
                raise damaged(file.where, f"the bytes of {name} do not fit its shape")
            tensors[name] = tensor_at(file.name, dtype, shape, 8 + length + start)
            ranges.append((start, stop))
    ranges.sort()
    if [0, *(stop for _, stop in ranges)] != [*(start for start, _ in ranges), file.size - 8 - length]:
        raise damaged(file.where, "it is truncated, or its tensors overlap or leave a gap")
    return Header(tensors, metadata)
