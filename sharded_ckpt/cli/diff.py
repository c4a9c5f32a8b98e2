"""`diff`: two checkpoints compared by name, a piece at a time."""

import math
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sharded_ckpt.adapters.load_plan import is_saved_tensor
from sharded_ckpt.cli import screen
from sharded_ckpt.cli.screen import Line, Report
from sharded_ckpt.formats.foreign import names
from sharded_ckpt.formats.torch_save.optimizers import by_position
from sharded_ckpt.loading.aliases import with_aliases
from sharded_ckpt.loading.opened import OpenCheckpoint, open_in_one_process
from sharded_ckpt.memory import DTYPE_NAMES
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import KeyPath
from sharded_ckpt.reporting import Progress
from sharded_ckpt.state.stored import AnyTensor
from sharded_ckpt.state.tree import is_branch, is_optimizer, node_at, walk, with_nodes

_Name = tuple[str, ...]  # as text, since DCP turns a dict's numeric keys into text


@dataclass
class _Gap:
    """How far apart two tensors of one shape are."""

    elements: int = 0
    largest: float = 0.0

    def add(self, a: torch.Tensor, b: torch.Tensor) -> None:
        """Of one dtype, values differ if their bits do. A NaN opposite a number makes the largest difference NaN."""
        if a.dtype == b.dtype:
            if torch.equal(_bits(a), _bits(b)):
                return
            differ = _bits(a) != _bits(b)
            self.elements += int((differ.view(-1, 2).any(1) if a.itemsize == 16 else differ).count_nonzero())
        if a.dtype == b.dtype == torch.int64:  # float64 cannot tell large integers apart
            high, low = torch.maximum(a, b), torch.minimum(a, b)
            self.largest = max(self.largest, float((high - low).numpy().view(np.uint64).max()))
            return
        narrow = all(each.is_floating_point() and each.itemsize <= 4 for each in (a, b))
        wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float32 if narrow else torch.float64
        x, y = a.to(wide), b.to(wide)
        gaps = (x - y).abs()
        if not math.isfinite(largest := float(gaps.max())):
            largest = float(gaps.masked_fill_((x == y) | (x.isnan() & y.isnan()), 0).max())
        if a.dtype != b.dtype:
            self.elements += int(gaps.count_nonzero())
        self.largest = largest if math.isnan(largest) else max(self.largest, largest)


def _bits(flat: torch.Tensor) -> torch.Tensor:
    return flat.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(flat.itemsize, torch.int64))


def report(path_a: str, path_b: str, entries: Sequence[str], rename: Mapping[str, str], options: Options) -> Report:
    first, second = open_in_one_process(path_a, options), open_in_one_process(path_b, options)
    tree_a, tree_b = (each.with_quantised_whole(each.select(entries), decoded=True) for each in (first, second))
    tree_a = names.with_prefixes_renamed(tree_a, rename)
    tree_b = with_aliases(tree_b, tree_a) if _is_lightnings(tree_a) != _is_lightnings(tree_b) else tree_b
    a, b = _leaves(_keyed_like(tree_b, tree_a)), _leaves(_keyed_like(tree_a, tree_b))
    common = [name for name in a if name in b]
    paired = [
        name
        for name in common
        if is_saved_tensor(a[name]) and is_saved_tensor(b[name]) and _shape(a[name]) == _shape(b[name])
    ]
    gaps = dict(zip(paired, _gaps(first, [a[n] for n in paired], second, [b[n] for n in paired]), strict=True))
    differences = [found for name in common if (found := _difference(name, a[name], b[name], gaps.get(name)))]
    only_a, only_b = ([".".join(name) for name in own if name not in other] for own, other in ((a, b), (b, a)))
    measured = [each for each in differences if each.get("elements")]
    # Between two saves of a run, an optimizer's step counter would always win.
    measured = [each for each in measured if each["of"] > 1] or measured
    largest = max(measured, key=lambda each: (math.isnan(each["max_abs_diff"]), each["max_abs_diff"]), default=None)
    return {
        "a": first.path,
        "b": second.path,
        "identical": not (differences or only_a or only_b),
        "compared": len(common),
        "only_in_a": only_a,
        "only_in_b": only_b,
        "differences": differences,
        "notes": [*first.per_rank_notes(tree_a), *second.per_rank_notes(tree_b)],
        "largest": largest and {"name": largest["name"], "max_abs_diff": largest["max_abs_diff"]},
    }


def _keyed_like(other: Any, tree: Any) -> Any:
    """Stock keys an optimizer's state by position, and we key it by name."""
    facing = {
        path: by_position(each) for path, each in walk(tree, is_optimizer) if names.is_positional(node_at(other, path))
    }
    return with_nodes(tree, facing) if facing else tree


def _is_lightnings(tree: Mapping[Any, Any]) -> bool:
    return "state_dict" in tree and "model" not in tree


def _shape(tensor: AnyTensor) -> list[int]:
    return list(tensor.shape)


def _leaves(tree: Any) -> dict[_Name, Any]:
    def name_of(path: KeyPath) -> _Name:
        clashes = (
            not isinstance(key, str) and node_at(tree, (*path[:n], str(key))) is not None for n, key in enumerate(path)
        )
        return tuple(f"#{key}" if clash else str(key) for key, clash in zip(path, clashes, strict=True))

    return {name_of(path): leaf for path, leaf in walk(tree, lambda node: not is_branch(node))}


def _gaps(first: OpenCheckpoint, a: Sequence[AnyTensor], second: OpenCheckpoint, b: Sequence[AnyTensor]) -> list[_Gap]:
    gaps = [_Gap() for _ in a]
    step = first.options.chunk_bytes // 16  # comparing takes several copies, in up to double precision
    with closing(Progress(f"compare {first.path}", at_once=True)) as progress:
        for one, other in zip(first.pieces(a, progress), second.pieces(b), strict=True):
            for x, y in zip(one.data.view(-1).split(step), other.data.view(-1).split(step), strict=True):
                gaps[one.number].add(x, y)
    return gaps


def _difference(name: _Name, a: Any, b: Any, gap: _Gap | None) -> Report | None:
    found = {"name": ".".join(name), "a": _summary(a), "b": _summary(b)}
    if gap is not None:
        if not gap.elements and a.dtype == b.dtype:
            return None
        kind = "values" if a.dtype == b.dtype else "dtype"
        return found | {"kind": kind, "elements": gap.elements, "of": math.prod(a.shape), "max_abs_diff": gap.largest}
    if is_saved_tensor(a) or is_saved_tensor(b):
        return found | {"kind": "shape" if is_saved_tensor(a) and is_saved_tensor(b) else "type"}
    return None if _equal(a, b) else found | {"kind": "value"}


def _summary(value: Any) -> str:
    return f"{DTYPE_NAMES[value.dtype]}{_shape(value)}" if is_saved_tensor(value) else screen.brief(value)


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        if type(a) is not type(b) or (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        return _equal(a.tolist(), b.tolist()) if a.dtype.hasobject else bool(a.tobytes() == b.tobytes())
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):  # sparse, or within an object
        return a.dtype == b.dtype and torch.equal(a.to_dense(), b.to_dense())
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if type(a) is type(b) and getattr(a, "__dict__", None) and not callable(a):
        return _equal(vars(a), vars(b))
    same = a == b
    # The second test is for NaN, and for objects that compare by identity.
    return (isinstance(same, bool | np.bool_) and bool(same)) or pickle.dumps(a) == pickle.dumps(b)


def render(report: Report) -> Iterator[Line]:
    yield from (Line(each, "yellow") for each in report["notes"])
    if report["identical"]:
        yield Line(f"No differences in {report['compared']} tensors and values.", "bold green")
        return
    yield Line(f"A: {report['a']}")
    yield Line(f"B: {report['b']}")
    rows = [(name, "only in A", "") for name in report["only_in_a"]]
    rows += [(name, "only in B", "") for name in report["only_in_b"]]
    rows += [(each["name"], each["kind"], _detail(each)) for each in report["differences"]]
    yield from screen.table(("name", "difference", "detail"), rows)
    summary = f"{len(report['differences'])} of the {report['compared']} in both differ"
    summary += f"; {len(report['only_in_a'])} only in A, {len(report['only_in_b'])} only in B."
    if largest := report["largest"]:
        summary += f" The largest difference is {largest['max_abs_diff']:.6g}, in {largest['name']}."
    yield Line(summary, "bold")


def _detail(difference: Report) -> str:
    parts = [] if difference["kind"] == "values" else [f"{difference['a']} against {difference['b']}"]
    if difference.get("elements"):
        parts.append(
            f"{difference['elements']} of {difference['of']} elements, by up to {difference['max_abs_diff']:.6g}"
        )
    return "; ".join(parts)
