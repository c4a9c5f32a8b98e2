"""The ranks' own values in a checkpoint that rank 0 saved alone.

Each other rank's are a small checkpoint in a subfolder, named by the stamp in the main manifest and by the rank.
"""

import dataclasses
import functools
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import torch

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats import manifest
from sharded_ckpt.formats.native import NativeSource
from sharded_ckpt.formats.stored import DataFile, ReadWhole, Source, StoredTensor, View, map_leaves
from sharded_ckpt.loading.finding import Checkpoint
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.storage.base import Folder

# Stands in a supplement for a large tensor that proved equal to rank 0's.
SAME_AS_RANK_0 = "__same_as_rank_0__"

_NAME = re.compile(r"sharded-[0-9a-f]{16}-rank-[0-9]+")


def supplement_name(stamp: str, rank: int) -> str:
    return f"sharded-{stamp}-rank-{rank}"


def is_supplement(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


class Supplemented(Source):
    """The main checkpoint, overlaid with this rank's supplement. It also knows those that it may have to serve."""

    def __init__(self, team: Team, checkpoint: Checkpoint, main: NativeSource) -> None:
        assert main.manifest.stamp is not None
        self.world_size = main.world_size
        self._main = main
        self._own = supplement_name(main.manifest.stamp, team.rank) if 0 < team.rank < main.world_size else None
        self._parts = _read_manifests(checkpoint.folders, [self._own] if self._own else [])
        unseen = team.decide(self._own if not self._parts else None, lambda names: [name for name in names if name])
        if unseen:
            listed = {name for folder in checkpoint.folders for name in folder.folders()}
            mine = team.scatter([name for name in unseen if name in listed], _first_to_offer)
            found = _read_manifests(checkpoint.folders, mine)
            self._parts |= team.decide(
                found, lambda each: {name: part for parts in each for name, part in parts.items()}
            )
        self.ranks_without = [int(name.rpartition("-")[2]) for name in unseen if name not in self._parts]
        self.files = dict(main.files) | {
            f"{name}/{file}": facts for name, part in self._parts.items() for file, facts in part.files.items()
        }

    def entries(self) -> list[Any]:
        return self._main.entries()

    def open(self, folder: Folder, name: str) -> DataFile:
        subfolder, _, file = name.rpartition("/")
        return (
            self._parts[subfolder].open(folder.child(subfolder), file) if subfolder else self._main.open(folder, name)
        )

    def tree(self, view: View) -> dict[Any, Any]:
        tree = self._main.tree(view)
        if view.world_size is None:
            return tree
        for key, value in self._own_tree(view).items():
            is_random = isinstance(value, dict) and manifest.RANDOM_STREAMS in value
            if view.world_size == self.world_size or is_random:
                tree[key] = _overlay(tree.get(key), value)
        return tree

    def _own_tree(self, view: View) -> dict[Any, Any]:
        @functools.cache
        def within(leaf: StoredTensor) -> StoredTensor:
            return msgspec.structs.replace(leaf, files=[f"{self._own}/{file}" for file in leaf.files], per_rank=True)

        def moved(leaf: Any) -> Any:
            return within(leaf) if isinstance(leaf, StoredTensor) else leaf

        once = _Once(view.read_whole, within)
        own = dataclasses.replace(view, rank=0, world_size=1, read_whole=once)
        tree: dict[Any, Any] = map_leaves(self._parts[self._own].tree(own), moved) if self._own in self._parts else {}
        if not once.called:
            once([])
        return tree


class _Once:
    """Reading values takes every rank, also one whose supplement has none to read."""

    def __init__(self, read_whole: ReadWhole, convert: Callable[[StoredTensor], StoredTensor]) -> None:
        self.called = False
        self._read_whole, self._convert = read_whole, convert

    def __call__(self, stored: Sequence[StoredTensor]) -> list[torch.Tensor]:
        self.called = True
        return self._read_whole([self._convert(each) for each in stored])


def _read_manifests(folders: Sequence[Folder], names: Sequence[str]) -> dict[str, NativeSource]:
    """Those that are there and sound. The rest are reported as what could not carry over."""
    parts = {}
    for name in names:
        for child in (folder.child(name) for folder in folders):
            with suppress(OSError, CheckpointError):
                if name not in parts and (data := manifest.read_bytes(child)) is not None:
                    parts[name] = NativeSource(data, child / manifest.MANIFEST)
    return parts


def _first_to_offer(offers: list[list[str]]) -> list[list[str]]:
    first = {name: rank for rank, names in reversed(list(enumerate(offers))) for name in names}
    return [[name for name in names if first[name] == rank] for rank, names in enumerate(offers)]


def _overlay(main: Any, own: Any) -> Any:
    if isinstance(own, str) and own == SAME_AS_RANK_0:
        return main
    if type(own) in (list, tuple):
        theirs = dict(enumerate(main)) if type(main) in (list, tuple) else {}
        return type(own)(_overlay(theirs.get(index), child) for index, child in enumerate(own))
    if type(own) not in (dict, OrderedDict) or not isinstance(main, dict):
        return own
    children = {key: _overlay(main.get(key), child) for key, child in own.items()}
    merged = main if hasattr(main, "_metadata") else own  # of a module, a supplement holds only the buffers
    merged.update(children)
    return merged
