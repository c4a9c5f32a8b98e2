"""A save with no rendezvous, for replicated state whose script may save on rank 0 alone.

Rank 0 writes and commits everything. Each other rank that calls adds its own values as a supplement, under a stamp
that every rank works out for itself and that is equal only for the same save.
"""

import dataclasses
import pickle
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
import xxhash

from sharded_ckpt.adapters.tensors import is_dense
from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.native.file_names import supplement_name, supplements_in
from sharded_ckpt.formats.native.folder import delete_supplements
from sharded_ckpt.loading.supplements import SAME_AS_RANK_0
from sharded_ckpt.memory import ScratchBuffer, host_chunks
from sharded_ckpt.options import alone, parse_options
from sharded_ckpt.planning.boxes import KeyPath
from sharded_ckpt.ranks.channel import channel_of
from sharded_ckpt.saving.request import SaveRequest
from sharded_ckpt.saving.saver import saver
from sharded_ckpt.state.fingerprints import sample_of
from sharded_ckpt.state.subclasses import plain_parts
from sharded_ckpt.state.tree import UnclaimedState, map_tree, walk
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import as_text, open_folder

# Own values above this size, such as a moving average of the weights, are worth comparing with rank 0's.
_COMPARE_ABOVE_BYTES = 16 * 2**20
_COMPARE_PATIENCE_SECONDS = 30.0


class LoneSaver:
    def __init__(self) -> None:
        self._saves: Counter[tuple[bytes, str]] = Counter()

    def save(
        self,
        request: SaveRequest,
        own: Mapping[Any, Any],
        optimizers: Mapping[str, Any],
        trained: Iterator[torch.Tensor],
    ) -> None:
        """`own` is the part of the tree that may differ between ranks, and so may the state of the `optimizers`.

        `trained` are tensors that training changes.
        """
        saver.settle()
        path, options, rank = as_text(request.path), parse_options(request.given), dist.get_rank()
        stamp = self._stamp(path, trained, options.timeout)
        folder = open_folder(path, options.storage_options)
        replaced = _stamp_of(folder)
        for key, optimizer in optimizers.items():
            state = {name: dict(each) for name, each in optimizer["state"].items() if type(each) is not UnclaimedState}
            own = {**own, key: {"state": state}}
        own = _without_rank_0s(own, stamp, rank, options.timeout)
        changes: dict[str, Any] = {"on_behalf_of": (stamp, dist.get_world_size(), list(optimizers))}
        if rank != 0:
            changes = {
                "path": f"{path}/{supplement_name(stamp, rank)}",
                "capture": lambda: (own, {}),
                "is_supplement": True,
                "stock_files": None,
            }
        saver.submit(dataclasses.replace(request, given=alone(request.given), **changes))
        saver.after_commit(lambda: _prune(folder, rank, stamp, replaced))

    def _stamp(self, path: str, trained: Iterator[torch.Tensor], timeout: float) -> str:
        point = sample_of(trained), path
        # Saves are counted only while training stands still, so ranks that skipped some fall back into step.
        self._saves = Counter({key: count for key, count in self._saves.items() if key[0] == point[0]})
        self._saves[point] += 1
        job = _ask_store(lambda store: store.compare_set("job", "", secrets.token_hex(8)), timeout)
        return xxhash.xxh3_64_hexdigest(job + point[0] + self._saves[point].to_bytes(8, "little"))


def _without_rank_0s(own: Mapping[Any, Any], stamp: str, rank: int, timeout: float) -> Mapping[Any, Any]:
    """Leave out large tensors that rank 0 has too. Without word from it they are all written."""
    tensors = {path: leaf for path, leaf in walk(dict(own), is_dense) if leaf.numel()}
    if sum(tensor.nbytes for tensor in tensors.values()) <= _COMPARE_ABOVE_BYTES:
        return own
    digests = {path: (tensor.dtype, tensor.shape, _digest(tensor)) for path, tensor in tensors.items()}
    if rank == 0:
        _ask_store(lambda store: store.set("own values", pickle.dumps((stamp, digests))), timeout)
        return own
    deadline = time.monotonic() + min(timeout, _COMPARE_PATIENCE_SECONDS)
    while time.monotonic() < deadline:
        posted = _ask_store(lambda store: store.check(["own values"]) and store.get("own values"), timeout)
        if posted and (theirs := pickle.loads(posted))[0] == stamp:
            equal = {path for path in digests if theirs[1].get(path) == digests[path]}
            return _marked_as_rank_0s(own, equal)
        time.sleep(0.02)
    return own


def _marked_as_rank_0s(own: Mapping[Any, Any], paths: set[KeyPath]) -> Mapping[Any, Any]:
    return dict(map_tree(dict(own), lambda path, leaf: SAME_AS_RANK_0 if path in paths else leaf, copies={}))


def _ask_store(request: Callable[[Any], Any], timeout: float) -> Any:
    assert dist.group.WORLD is not None
    return channel_of(dist.group.WORLD).call(request, timeout)


def _prune(folder: Folder, rank: int, stamp: str, replaced: str | None) -> None:
    """A supplement goes only once the save that it belongs to has been replaced."""
    if rank == 0:
        delete_supplements(folder, lambda each: each.stamp == replaced != stamp)
        return
    # A rank on another disk cannot see which save rank 0 has committed, so it also keeps its three newest.
    mine = [each for each in supplements_in(folder) if each.rank == rank]
    newest = sorted(mine, key=lambda each: manifest.peek(folder.child(each.name)) or (-1, ""))[-3:]
    keep = {replaced, _stamp_of(folder), *(each.stamp for each in newest)}
    delete_supplements(folder, lambda each: each.rank == rank and each.stamp not in keep)


def _stamp_of(folder: Folder) -> str | None:
    with suppress(manifest.NewerFormatError):
        return getattr(manifest.read_if_sound(folder), "stamp", None)
    return None


def _chunks(tensor: torch.Tensor) -> Iterator[memoryview]:
    for part in plain_parts(tensor.detach()):
        if part.numel():
            yield from host_chunks(part, ScratchBuffer(), 4 * 2**20)


def _digest(tensor: torch.Tensor) -> bytes:
    digest = xxhash.xxh3_128()
    for chunk in _chunks(tensor):
        digest.update(chunk)
    return digest.digest()
