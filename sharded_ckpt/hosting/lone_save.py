"""A save with no rendezvous, for replicated state whose script may save on rank 0 alone.

Rank 0 writes and commits everything. Each other rank that calls adds its own values as a supplement, under a stamp
that every rank works out for itself and that is equal only for the same save.
"""

import pickle
import secrets
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
import xxhash

from sharded_ckpt.adapters.state import live_leaves
from sharded_ckpt.adapters.tensors import is_dense
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.folders import drop_supplements
from sharded_ckpt.formats import manifest
from sharded_ckpt.formats.datafile import host_chunks
from sharded_ckpt.hosting.host import Host
from sharded_ckpt.loading.supplements import SAME_AS_RANK_0, is_supplement, supplement_name
from sharded_ckpt.memory import Scratch
from sharded_ckpt.planning.writes import Path
from sharded_ckpt.ranks.channel import channel_of
from sharded_ckpt.saving import background
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import open_folder

# Own values above this size, such as a moving average of the weights, are worth comparing with rank 0's.
_COMPARE_ABOVE_BYTES = 16 * 2**20
_COMPARE_PATIENCE_SECONDS = 30.0


class LoneSaver:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._saves: Counter[tuple[bytes, str]] = Counter()

    def save(
        self, path: str, tree: Mapping[Any, Any], own: Mapping[Any, Any], progress: Iterator[torch.Tensor]
    ) -> None:
        """`own` is the part of the tree that may differ between ranks. `progress` are tensors that training changes."""
        background.settle()
        rank, stamp = dist.get_rank(), self._stamp(path, progress)
        folder = open_folder(path, self._host.options.storage_options)
        replaced = _stamp_of(folder)
        own = self._without_rank_0s(own, stamp, rank)
        if rank == 0:
            saving = self._host.prepare(path, lambda: (tree, {}), alone=True)
            saving.on_behalf_of = stamp, dist.get_world_size()
        else:
            saving = self._host.prepare(f"{path}/{supplement_name(stamp, rank)}", lambda: (own, {}), alone=True)
            saving.logged = False
        self._host.write(saving)
        background.after_commit(lambda: _prune(folder, rank, stamp, replaced))

    def _stamp(self, path: str, progress: Iterator[torch.Tensor]) -> str:
        sample = b"".join(bytes(chunk) for tensor in progress for chunk in _chunks(tensor.detach().flatten()[:256]))
        point = xxhash.xxh3_128_digest(sample), path
        # Saves are counted only while training stands still, so ranks that skipped some fall back into step.
        self._saves = Counter({key: count for key, count in self._saves.items() if key[0] == point[0]})
        self._saves[point] += 1
        job = self._call(lambda store: store.compare_set("job", "", secrets.token_hex(8)))
        return xxhash.xxh3_64_hexdigest(job + point[0] + self._saves[point].to_bytes(8, "little"))

    def _without_rank_0s(self, own: Mapping[Any, Any], stamp: str, rank: int) -> Mapping[Any, Any]:
        """Leave out large tensors that rank 0 has too. Without word from it they are all written."""
        tensors = {path: leaf for path, leaf in live_leaves(dict(own), ()) if is_dense(leaf) and leaf.numel()}
        if sum(tensor.nbytes for tensor in tensors.values()) <= _COMPARE_ABOVE_BYTES:
            return own
        digests = {path: (tensor.dtype, tensor.shape, _digest(tensor)) for path, tensor in tensors.items()}
        if rank == 0:
            self._call(lambda store: store.set("own values", pickle.dumps((stamp, digests))))
            return own
        deadline = time.monotonic() + min(self._host.options.timeout, _COMPARE_PATIENCE_SECONDS)
        while time.monotonic() < deadline:
            posted = self._call(lambda store: store.check(["own values"]) and store.get("own values"))
            if posted and (theirs := pickle.loads(posted))[0] == stamp:
                equal = {path for path in digests if theirs[1].get(path) == digests[path]}
                return {key: _replacing(value, (key,), equal) for key, value in own.items()}
            time.sleep(0.02)
        return own

    def _call(self, request: Any) -> Any:
        assert dist.group.WORLD is not None
        return channel_of(dist.group.WORLD).call(request, self._host.options.timeout)


def _prune(folder: Folder, rank: int, stamp: str, replaced: str | None) -> None:
    """A supplement goes only once the save that it belongs to has been replaced."""
    if rank == 0:
        drop_supplements(folder, lambda old, _: old == replaced != stamp)
        return
    # Rank 0 may not have committed yet, and on another disk there is no telling: the two before this one stay.
    mine = [name for name in filter(is_supplement, folder.folders()) if name.endswith(f"-rank-{rank}")]
    newest = sorted(mine, key=lambda name: manifest.peek(folder.child(name)) or (-1, ""))[-3:]
    keep = {replaced, _stamp_of(folder), *(name.split("-")[1] for name in newest)}
    drop_supplements(folder, lambda old, owner: owner == rank and old not in keep)


def _stamp_of(folder: Folder) -> str | None:
    with suppress(OSError, CheckpointError):
        if (data := manifest.read_bytes(folder)) is not None:
            return manifest.decode(data, folder.path).stamp
    return None


def _replacing(value: Any, path: Path, equal: set[Path]) -> Any:
    if path in equal:
        return SAME_AS_RANK_0
    if type(value) in (list, tuple):
        return type(value)(_replacing(child, (*path, key), equal) for key, child in enumerate(value))
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _replacing(child, (*path, key), equal)) for key, child in value.items())
    return value


def _chunks(tensor: torch.Tensor) -> Iterator[memoryview]:
    if tensor.numel():
        yield from host_chunks(tensor.detach(), Scratch(), 4 * 2**20)


def _digest(tensor: torch.Tensor) -> bytes:
    digest = xxhash.xxh3_128()
    for chunk in _chunks(tensor):
        digest.update(chunk)
    return digest.digest()
