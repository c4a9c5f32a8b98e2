"""`inspect`: what a checkpoint's index says. It builds no object, so it needs no trust, and reads no data."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from sharded_ckpt.cli import screen
from sharded_ckpt.cli.screen import Line, Report
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.foreign import names
from sharded_ckpt.formats.foreign.pickles import Call, Global
from sharded_ckpt.formats.foreign.source import Embedded, ForeignSource, UnreadableEntry
from sharded_ckpt.formats.native import values
from sharded_ckpt.formats.native.manifest import Entry
from sharded_ckpt.formats.native.source import NativeSource
from sharded_ckpt.loading.opened import open_in_one_process
from sharded_ckpt.memory import DTYPE_NAMES
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import KeyPath, dotted
from sharded_ckpt.reporting import size_text
from sharded_ckpt.state.stored import StoredTensor, size_of
from sharded_ckpt.state.tree import PerRank, contains, is_branch, map_leaves, walk


class _Leaf(NamedTuple):
    path: KeyPath
    value: StoredTensor | str  # a plain value is described in words
    per_rank: bool


def report(path: str, options: Options) -> Report:
    opened = open_in_one_process(path, options)
    source = opened.source
    if isinstance(source, NativeSource):
        leaves = _our_leaves(source)
    else:
        assert isinstance(source, ForeignSource)
        leaves = _foreign_leaves(names.map_entries(source.contents, names.plainly_named))
    entries: dict[Any, Report] = {
        key: {"name": str(key), "tensors": 0, "bytes": 0, "value": None, "per_rank": False} for key in source.entries()
    }
    tensors = []
    first_name: dict[StoredTensor, str] = {}
    for steps, value, per_rank in leaves:
        if (entry := entries.get(steps[0])) is None:
            continue
        entry["per_rank"] |= per_rank
        if isinstance(value, StoredTensor):
            tensors.append(_described(dotted(steps), value, first_name.get(value), per_rank=per_rank))
            entry["tensors"] += 1
            entry["bytes"] += 0 if value in first_name else size_of(value)
            first_name.setdefault(value, dotted(steps))
        elif len(steps) == 1:
            entry["value"] = value
    return {
        "path": opened.path,
        "format": source.kind,
        "world_size": source.world_size,
        "step": source.step,
        "producer": source.producer,
        "bytes": opened.size,
        "files": [{"name": name, "bytes": facts.size} for name, facts in source.files.items()],
        "entries": list(entries.values()),
        "tensors": tensors,
    }


def _described(name: str, tensor: StoredTensor, tied_to: str | None, *, per_rank: bool) -> Report:
    cut = [dim for dim, length in enumerate(tensor.shape) if any(box.size[dim] != length for box in tensor.boxes)]
    return {
        "name": name,
        "shape": list(tensor.shape),
        "dtype": DTYPE_NAMES[tensor.dtype],
        "bytes": size_of(tensor),
        "pieces": len(tensor.boxes),
        "files": len(set(tensor.files)),
        "split_dims": cut,
        "tied_to": tied_to,
        "per_rank": per_rank,
    }


def _our_leaves(source: NativeSource) -> Iterator[_Leaf]:
    record = source.manifest
    numbers: defaultdict[KeyPath, list[int]] = defaultdict(list)
    for number, entry in enumerate(record.entries):
        numbers[entry.path].append(number)
    tensors = {
        path: source.tensor(found[0], 0) for path, found in numbers.items() if record.entries[found[0]].kind == "tensor"
    }
    for path, found in numbers.items():
        entry = record.entries[found[0]]
        per_rank = len(found) > 1 or len(record.layouts[entry.layout]) > 1
        if entry.kind == "tensor":
            yield _Leaf(path, tensors[path], per_rank)
        elif entry.kind == "tie":
            target = tuple(values.decode(entry.value, weights_only=True))
            yield _Leaf(path, tensors.get(target, "(tied to nothing)"), per_rank)
        elif entry.kind in ("value", "blob"):
            yield _Leaf(path, _our_value(entry) if len(path) == 1 else "", per_rank)


def _our_value(entry: Entry) -> str:
    if entry.kind == "blob":
        return f"({size_text(entry.shape[0] if entry.shape else 0)}, not read)"
    try:
        return screen.brief(values.decode(entry.value, weights_only=True))
    except CheckpointError:
        return "(pickled)"


def _foreign_leaves(contents: Mapping[Any, Any]) -> Iterator[_Leaf]:
    for key, entry in contents.items():
        differing = dict(walk(entry, lambda node: isinstance(node, PerRank) and len(node.values) > 1, (key,)))
        entry = map_leaves(entry, lambda leaf: leaf.values[min(leaf.values)] if isinstance(leaf, PerRank) else leaf)
        if not contains(entry, lambda node: not isinstance(node, dict | list | tuple | int | float | str | None)):
            yield _Leaf((key,), screen.brief(entry), bool(differing))
            continue
        for path, leaf in walk(entry, lambda node: not is_branch(node), (key,)):
            per_rank = any(path[:length] in differing for length in range(1, len(path) + 1))
            yield _Leaf(path, leaf if isinstance(leaf, StoredTensor) else _foreign_value(leaf), per_rank)


def _foreign_value(value: Any) -> str:
    if isinstance(value, UnreadableEntry):
        return f"(cannot be read: {screen.in_command_terms(value.reason)})"
    if isinstance(value, Embedded):
        return f"({size_text(size_of(value.data))}, not read)"
    if isinstance(value, Call | Global):
        return f"(pickled {(value.name if isinstance(value, Call) else value) or 'object'})"
    return screen.brief(value)


def render(report: Report) -> Iterator[Line]:
    ranks = f"world size {report['world_size']}" if report["world_size"] else "world size not recorded"
    yield Line(report["path"], "bold")
    yield Line(f"{report['format']}, {ranks}, {size_text(report['bytes'])} in {len(report['files'])} file(s)")
    if report["producer"]:
        yield Line(f"Saved by {report['producer']}" + ("" if report["step"] is None else f" at step {report['step']}"))
    yield Line("")
    yield from screen.table(("entry", "tensors", "size", "value"), map(_entry_row, report["entries"]), _NUMBERS)
    if report["tensors"]:
        yield Line("")
        rows = map(_tensor_row, report["tensors"])
        yield from screen.table(("tensor", "shape", "dtype", "size", "layout"), rows, _NUMBERS)
        dtypes = Counter(each["dtype"] for each in report["tensors"])
        yield Line(f"{dtypes.total()} tensor(s): {', '.join(f'{count} {name}' for name, count in dtypes.items())}")


_NUMBERS = ("tensors", "size")


def _entry_row(entry: Report) -> tuple[str, ...]:
    value = entry["value"] or ""
    if entry["per_rank"]:
        value += " (rank 0's; the ranks differ)" if value else "(differs between ranks)"
    counts = (str(entry["tensors"]), size_text(entry["bytes"])) if entry["tensors"] else ("", "")
    return entry["name"], *counts, value


def _tensor_row(tensor: Report) -> tuple[str, ...]:
    if tensor["tied_to"] is not None:
        layout = f"tied to {tensor['tied_to']}"
    elif tensor["pieces"] > 1:
        dims = ", ".join(map(str, tensor["split_dims"]))
        layout = f"{tensor['pieces']} pieces along dim {dims}, in {tensor['files']} file(s)"
    else:
        layout = "whole"
    layout += ", one for each rank" if tensor["per_rank"] else ""
    return tensor["name"], str(tensor["shape"]), tensor["dtype"], size_text(tensor["bytes"]), layout
