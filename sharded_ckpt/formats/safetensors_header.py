"""The JSON header of a safetensors file. The library handles only whole tensors in memory, and we stream boxes."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import msgspec
import torch

from sharded_ckpt.planning.boxes import Shape

MAX_HEADER_BYTES = 100_000_000  # the library's own limit

SAFETENSORS_DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}


class HeaderEntry(msgspec.Struct, gc=False):
    dtype: str
    shape: Shape
    data_offsets: tuple[int, int]


@functools.lru_cache(4096)
def listed_as(dtype: torch.dtype, shape: Shape) -> tuple[str, Shape, int]:
    """A box's dtype and shape in the header, and its size. A dtype that safetensors lacks is listed as its bytes."""
    name = SAFETENSORS_DTYPES.get(dtype)
    return name or "U8", shape if name else (*shape, dtype.itemsize), math.prod(shape) * dtype.itemsize


def encode_header(tensors: Iterable[tuple[str, torch.dtype, Shape]], **metadata: str) -> tuple[bytes, int]:
    """The JSON for tensors that lie end to end, and their bytes in all."""
    listing: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name, dtype, shape in tensors:
        code, listed_shape, size = listed_as(dtype, shape)
        start, end = end, end + size
        listing[name] = HeaderEntry(code, listed_shape, (start, end))
    return msgspec.json.encode(listing), end


def framed(text: bytes, length: int) -> bytes:
    return length.to_bytes(8, "little") + text.ljust(length)


def decode_header(text: bytes | memoryview) -> tuple[dict[str, HeaderEntry], dict[str, str]]:
    """The tensors and the metadata. Raises ValueError."""
    listing = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    metadata = msgspec.json.decode(listing.pop("__metadata__", b"null"), type=dict[str, Any] | None)
    decode = msgspec.json.Decoder(HeaderEntry).decode
    return {name: decode(listed) for name, listed in listing.items()}, metadata or {}
