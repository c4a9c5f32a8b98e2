"""The ranks' own values in a checkpoint that rank 0 saved alone.

Each other rank's are a small checkpoint in a subfolder, named by the stamp in the main manifest and by the rank.
"""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import torch

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.base import DataFile, Source, TreeRequest
from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.native.file_names import supplement_name
from sharded_ckpt.formats.native.source import NativeSource
from sharded_ckpt.loading.finding import Checkpoint
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.state.stored import StoredTensor, map_stored
from sharded_ckpt.state.tree import is_module, is_random_state, map_tree, node_at, walk, with_nodes
from sharded_ckpt.storage.base import Folder

# Stands in a supplement for a large tensor that proved equal to rank 0's.
SAME_AS_RANK_0 = "__same_as_rank_0__"


class Supplemented(Source):
    """The main checkpoint, overlaid with this rank's supplement. It also knows those that it may have to serve."""

    def __init__(self, team: Team, checkpoint: Checkpoint, main: NativeSource) -> None:
        assert main.manifest.stamp is not None
        self.kind, self.world_size = main.kind, main.world_size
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

    def inventory(self) -> tuple[list[StoredTensor], list[CheckpointError]]:
        return self._main.inventory()

    def open(self, folder: Folder, name: str) -> DataFile:
        subfolder, _, file = name.rpartition("/")
        return (
            self._parts[subfolder].open(folder.child(subfolder), file) if subfolder else self._main.open(folder, name)
        )

    def tree(self, view: TreeRequest) -> dict[Any, Any]:
        tree = self._main.tree(view)
        if view.world_size is None:
            return tree
        for key, value in self._own_tree(view).items():
            if view.world_size == self.world_size or is_random_state(value):
                tree[key] = _overlay(tree.get(key), value)
        return tree

    def _own_tree(self, view: TreeRequest) -> dict[Any, Any]:
        has_read = False

        def within(leaf: StoredTensor) -> StoredTensor:
            return msgspec.structs.replace(leaf, files=[f"{self._own}/{file}" for file in leaf.files], per_rank=True)

        def read_whole(stored: Sequence[StoredTensor]) -> list[torch.Tensor]:
            nonlocal has_read
            has_read = True
            return view.read_whole(list(map(within, stored)))

        own = dataclasses.replace(view, rank=0, world_size=1, read_whole=read_whole)
        tree: dict[Any, Any] = map_stored(self._parts[self._own].tree(own), within) if self._own in self._parts else {}
        if not has_read:
            read_whole([])  # reading takes every rank, also one whose supplement has nothing to read
        return tree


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
    own = map_tree(
        own, lambda path, leaf: node_at(main, path) if type(leaf) is str and leaf == SAME_AS_RANK_0 else leaf
    )
    for path, weights in walk(main, is_module):
        if isinstance(buffers := node_at(own, path), dict):  # of a module, a supplement may hold only the buffers
            weights.update(buffers)
            own = with_nodes(own, {path: weights})
    return own
