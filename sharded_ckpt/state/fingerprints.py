"""Hashes that show whether tensors on different ranks, or at different times, have the same contents."""

import math
from collections.abc import Iterable, Sequence

import torch
import xxhash

from sharded_ckpt.memory import INTEGER_OF_SIZE, ScratchBuffer, bytes_of, host_chunks, is_raw
from sharded_ckpt.planning.boxes import row_major_strides, split, whole
from sharded_ckpt.state.subclasses import plain_parts

_OWN_FINGERPRINT_BYTES = 8
_SAMPLED_ELEMENTS = 256
_CHUNK_BYTES = 4 * 2**20
_SUMMED_ELEMENTS, _MIN_SUMMED_BYTES = 256, 2**16


def fingerprint(views: Sequence[torch.Tensor], scratch: ScratchBuffer, *, quick: bool = False) -> int:
    """Contents that fit are their own fingerprint, so rank 0 can name counters that differ.

    If `quick`, large tensors on a device are first reduced there, and do not have to be copied to the host.
    """
    if len(views) == 1 and views[0].nbytes > _OWN_FINGERPRINT_BYTES and is_raw(views[0]):
        return xxhash.xxh3_64_intdigest(bytes_of(views[0]))
    reduced = (part for view in views for part in (block_sums(view) if quick and not view.is_cpu else [view]))
    chunks = (chunk for part in reduced if part.numel() for chunk in host_chunks(part, scratch, _CHUNK_BYTES))
    if sum(view.nbytes for view in views) <= _OWN_FINGERPRINT_BYTES:
        return int.from_bytes(b"".join(map(bytes, chunks)), "little")
    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(chunk)
    return digest.intdigest()


def block_sums(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The wrapping sum of each block's bit patterns, and the elements left over. Any one changed element shows."""
    if tensor.nbytes < _MIN_SUMMED_BYTES or tensor.is_complex() or not tensor.is_contiguous():
        return [tensor]
    bits = tensor.view(-1).view(INTEGER_OF_SIZE[tensor.itemsize])
    stop = len(bits) // _SUMMED_ELEMENTS * _SUMMED_ELEMENTS
    return [bits[:stop].view(-1, _SUMMED_ELEMENTS).sum(1, dtype=bits.dtype), bits[stop:]]


@torch.inference_mode()
def count_non_finite(tensors: Iterable[torch.Tensor]) -> int:
    """A sum is the quickest pass that shows them. Only a tensor whose sum is not finite is looked at more closely."""
    floats = [each for each in tensors if each.is_floating_point() and each.itemsize > 1]
    sums = [each.sum() for each in floats]
    doubtful = (each for each, total in zip(floats, sums, strict=True) if not math.isfinite(total.item()))
    parts = (
        each[box.slices()]
        for each in doubtful
        for box in split(whole(each.shape), row_major_strides(each.shape), _CHUNK_BYTES)
    )
    return sum(each.numel() - int(each.isfinite().count_nonzero()) for each in parts)


def sample_of(tensors: Iterable[torch.Tensor]) -> bytes:
    """A hash of the first values that this rank holds of each, which is enough to show that weights have changed."""
    digest, scratch = xxhash.xxh3_128(), ScratchBuffer()
    for tensor in tensors:
        own = plain_parts(getattr(tensor, "ds_tensor", tensor).detach())[0].flatten()[:_SAMPLED_ELEMENTS]
        for chunk in host_chunks(own, scratch, _CHUNK_BYTES) if own.numel() and not own.is_meta else ():
            digest.update(chunk)
    return digest.digest()
