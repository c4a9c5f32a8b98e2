"""`ls`: the checkpoints in a folder, in the order in which they were saved."""

import re
from collections.abc import Iterator
from typing import Any

from sharded_ckpt import folders
from sharded_ckpt.cli import screen
from sharded_ckpt.cli.screen import Line, Report
from sharded_ckpt.errors import CheckpointError, Damaged, explain, some
from sharded_ckpt.export.opened import Opened
from sharded_ckpt.export.side_by_side import node_folders
from sharded_ckpt.export.steps import step_of
from sharded_ckpt.formats.native import NativeSource
from sharded_ckpt.loading.supplements import is_supplement
from sharded_ckpt.notices import size_text, warn
from sharded_ckpt.options import Options
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import as_text, open_folder

_SUFFIXES = (".ckpt", ".pt", ".pth", ".safetensors")
# Other tools record no order, so theirs come first, by step. A save that never finished is probably the newest.
_FOREIGN, _OURS, _UNFINISHED = range(3)

_Found = tuple[tuple[int, int], Report]


def report(path: str, options: Options) -> Report:
    path = as_text(path)
    folder = open_folder(path, options.storage_options)
    if folder.kind() == "missing":
        raise CheckpointError(f"{path} does not exist. Check the path, and that its storage is mounted.")
    is_one = folders.describe("", folder) is not None
    names = [name for name in folder.folders() if not is_supplement(name) and not name.startswith(".")]
    if not is_one:
        files = {name for name in folder.files() if name.endswith(_SUFFIXES)}
        own = _files_of(path, options) if files else set()
        is_one = bool(files & own)  # such as Accelerate's model.safetensors, which is no checkpoint by itself
        names += files - own
    found = [each for name in names if (each := _look(name, f"{path}/{name}", folder.child(name), options))]
    # Copies of one whole checkpoint, such as `best` and `last`, look like nodes too.
    if not all(row["complete"] for _, row in found) and node_folders(folder):
        found = []
    if (is_one or not found) and (itself := _look(".", path, folder, options)):
        found.append(itself)
    if not found and folder.kind() == "file":
        raise CheckpointError(f"{path} is a file, and no checkpoint. Pass the folder that holds the checkpoints.")
    found.sort(key=lambda each: (each[0], _in_natural_order(each[1]["name"])))
    return {"folder": path, "checkpoints": [row for _, row in found]}


def _files_of(path: str, options: Options) -> set[str]:
    """The files of another tool's checkpoint, if the folder is one. A lone model.pt is a file like any other."""
    try:
        opened = Opened(path, options)
    except CheckpointError:
        return set()
    return set(opened.source.files) if len(opened.source.files) > 1 else set()


def _look(name: str, path: str, place: Folder, options: Options) -> _Found | None:
    row: Report = {"name": name, "path": path, "format": None, "step": None, "step_from": None, "world_size": None}
    try:
        try:
            opened = Opened(path, options)
        except CheckpointError as error:
            ours = folders.describe("", place)
            if ours is None and not isinstance(error, Damaged) and not name.endswith(".ckpt"):
                return None
            order = (_UNFINISHED, 0) if ours is None or ours[0] == folders.UNKNOWN_ORDER else (_OURS, ours[0])
            problem = screen.in_command_terms(str(error))
            return order, row | {"bytes": _size_on_disk(place, name), "complete": False, "problem": problem}
        lacking, step = opened.lacking(opened.source.files), step_of(opened)
    except PermissionError as error:
        warn(f"Skipping {path}. {explain(error)}")
        return None
    row |= {"format": opened.kind, "world_size": opened.source.world_size, "bytes": opened.size}
    row |= {"step": step.number, "step_from": step.found_in} if step else {}
    problems = [f"{path} lacks {some(lacking, 2)}."] if lacking else []
    if not isinstance(opened.source, NativeSource):
        problems += [str(each) for each in opened.source.inventory()[1] if isinstance(each, Damaged)]
    row |= {"complete": not problems, "problem": screen.in_command_terms(" ".join(problems)) or None}
    if isinstance(opened.source, NativeSource):
        return (_OURS, opened.source.manifest.order), row
    return (_FOREIGN, step.number if step else -1), row


def _size_on_disk(place: Folder, name: str) -> int:
    if place.kind() == "file":
        return place.parent().size(name) or 0
    return sum(place.size(each) or 0 for each in place.files())


def _in_natural_order(name: str) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def render(report: Report) -> Iterator[Line]:
    if not (listed := report["checkpoints"]):
        yield Line(f"{report['folder']}: no checkpoints here. Deeper folders are not searched.")
        return
    rows = (
        (
            each["name"],
            "-" if each["step"] is None else str(each["step"]),
            size_text(each["bytes"]),
            str(each["world_size"] or "-"),
            "complete" if each["complete"] else "incomplete",
            each["format"] or "-",
        )
        for each in listed
    )
    yield from screen.table(("name", "step", "size", "ranks", "state", "format"), rows, ("step", "size", "ranks"))
    yield from (Line(each["problem"], "yellow") for each in listed if each["problem"])
