"""`--rename`: other prefixes for the names in every module and optimizer of a tree."""

from collections.abc import Mapping
from typing import Any

from sharded_ckpt.adapters.filling import Filling
from sharded_ckpt.errors import CheckpointError, some
from sharded_ckpt.formats.foreign import names


def renamed(tree: dict[Any, Any], prefixes: Mapping[str, str]) -> dict[Any, Any]:
    if not prefixes:
        return tree
    spell = Filling(prefixes).renamed
    seen: list[str] = []

    def rename(entry: Any) -> Any:
        old = dict.fromkeys(names.keys_of(entry) if names.is_optimizer(entry) else entry)
        seen.extend(map(str, old))
        if len(set(map(spell, old))) < len(old):
            raise CheckpointError("--rename makes two names equal. Use prefixes that keep them apart.")
        return names.respelled(entry, spell)

    result: dict[Any, Any] = names.map_entries(tree, rename)
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in seen):
            raise CheckpointError(f"--rename: no name starts with {prefix!r}. The names are {some(seen, 4)}.")
    return result
