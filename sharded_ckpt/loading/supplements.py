"""The ranks' own values in a checkpoint that rank 0 saved alone.

Each other rank's are a small checkpoint in a subfolder, named by the stamp in the main manifest and by the rank.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import msgspec
import torch

from sharded_ckpt.errors import CheckpointError, explain, public_class, shared
from sharded_ckpt.formats.base import DataFile, Source, TreeRequest
from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.native.file_names import supplement_name
from sharded_ckpt.formats.native.folder import Status, evidence_in, state_of
from sharded_ckpt.formats.native.source import NativeSource
from sharded_ckpt.loading.finding import Checkpoint, absence_error
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.state.stored import StoredTensor, map_stored
from sharded_ckpt.state.tree import is_module, is_random_state, map_tree, node_at, walk, with_nodes
from sharded_ckpt.storage.base import Folder

# Stands in a supplement for a large tensor that proved equal to rank 0's.
SAME_AS_RANK_0 = "__same_as_rank_0__"


class Supplemented(Source):
    """The main checkpoint, overlaid with this rank's supplement. It also knows those that it may have to serve."""

    def __init__(self, team: Team, checkpoint: Checkpoint, main: NativeSource, rank: int) -> None:
        assert main.manifest.stamp is not None
        self.kind, self.world_size = main.kind, main.world_size
        self._main = main
        self._names = [supplement_name(main.manifest.stamp, rank) for rank in range(1, main.world_size)]
        self._own = self._names[rank - 1] if 0 < rank < main.world_size else None
        # At another size, a parameter's new owner may need the state that any rank had.
        self._needs_all = bool(main.manifest.by_name) and team.size != main.world_size
        found = _read_manifests(checkpoint.folders, [self._own] if self._own else [])
        self._parts = {name: part for name, part in found.items() if isinstance(part, NativeSource)}
        unseen = team.decide(self._own if not self._parts else None, lambda names: [name for name in names if name])
        if sought := self._names if self._needs_all else unseen:
            listed = {name for folder in checkpoint.folders for name in folder.folders()}
            mine = team.scatter([name for name in sought if name in listed and name not in found], _first_to_offer)
            found = {name: each for name, each in found.items() if name in sought} | _read_manifests(
                checkpoint.folders, mine
            )
            self._parts |= team.decide(found, _sound_copies)
        self.ranks_without = [int(name.rpartition("-")[2]) for name in sought if name not in self._parts]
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
        own, by_name = self._tree_of(self._own, view), [key for key in self._main.manifest.by_name if key in tree]
        others = [own] if own else []
        if self._needs_all and by_name:
            others = [self._tree_of(name, dataclasses.replace(view, entries=by_name)) for name in self._names]
        for key in by_name:
            states = [each[key]["state"] for each in others if key in each]
            tree[key]["state"] = _merged_by_name(tree[key]["state"], states)
        for key, value in own.items():
            if key not in by_name and (view.world_size == self.world_size or is_random_state(value)):
                tree[key] = _overlay(tree.get(key), value)
        return tree

    def _tree_of(self, name: str | None, view: TreeRequest) -> dict[Any, Any]:
        has_read = False

        def within(leaf: StoredTensor) -> StoredTensor:
            return msgspec.structs.replace(leaf, files=[f"{name}/{file}" for file in leaf.files], per_rank=True)

        def read_whole(stored: Sequence[StoredTensor]) -> list[torch.Tensor]:
            nonlocal has_read
            has_read = True
            return view.read_whole(list(map(within, stored)))

        own = dataclasses.replace(view, rank=0, world_size=1, read_whole=read_whole)
        tree: dict[Any, Any] = map_stored(self._parts[name].tree(own), within) if name in self._parts else {}
        if not has_read:
            read_whole([])  # reading takes every rank, also one whose supplement has nothing to read
        return tree


def _read_manifests(folders: Sequence[Folder], names: Sequence[str]) -> dict[str, NativeSource | CheckpointError]:
    """Those that were committed, or why they cannot be read. A rank that never finished its part has no entry."""
    parts: dict[str, NativeSource | CheckpointError] = {}
    for name, folder in itertools.product(names, folders):
        try:
            child = folder.child(name)
            if not isinstance(parts.get(name), NativeSource) and (data := manifest.read_bytes(child)) is not None:
                parts[name] = NativeSource(data, child / manifest.MANIFEST)
            elif name not in parts and state_of([evidence_in(child)]) is Status.DAMAGED:
                parts[name] = absence_error(child.path, Status.DAMAGED, "folder")
        except (OSError, CheckpointError) as error:
            parts.setdefault(name, public_class(error)(explain(error)))
    return parts


def _sound_copies(reports: list[dict[str, NativeSource | CheckpointError]]) -> dict[str, NativeSource]:
    sound = {name: part for each in reports for name, part in each.items() if isinstance(part, NativeSource)}
    for each in reports:
        for name, error in each.items():
            if name not in sound and isinstance(error, CheckpointError):
                raise shared(error)
    return sound


def _merged_by_name(main: dict[Any, Any], supplements: list[dict[Any, Any]]) -> dict[Any, Any]:
    """A supplement has a parameter's state only if its rank keeps it up to date, so it wins over rank 0's."""
    merged = dict(main)
    for supplement in reversed(supplements):
        merged |= {name: _overlay(main.get(name), state) for name, state in supplement.items()}
    for name, state in merged.items():
        if not all(name in each for each in (main, *supplements)):
            merged[name] = map_stored(state, lambda each: msgspec.structs.replace(each, owner_only=True))
    return merged


def _first_to_offer(offers: list[list[str]]) -> list[list[str]]:
    first = {name: rank for rank, names in reversed(list(enumerate(offers))) for name in names}
    return [[name for name in names if first[name] == rank] for rank, names in enumerate(offers)]


def _overlay(main: Any, own: Any) -> Any:
    own = map_tree(
        own, lambda path, leaf: node_at(main, path) if type(leaf) is str and leaf == SAME_AS_RANK_0 else leaf, copies={}
    )
    for path, weights in walk(main, is_module):
        if isinstance(buffers := node_at(own, path), dict):  # of a module, a supplement may hold only the buffers
            weights.update(buffers)
            own = with_nodes(own, {path: weights})
    return own
