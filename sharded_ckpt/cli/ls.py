"""`ls`: the checkpoints in a folder, in the order in which they were saved."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from sharded_ckpt.cli import screen
from sharded_ckpt.cli.screen import Line, Report
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.native.folder import Status
from sharded_ckpt.loading.finding import absence_error
from sharded_ckpt.loading.opened import open_in_one_process
from sharded_ckpt.loading.side_by_side import node_folders
from sharded_ckpt.options import Options
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.reporting import size_text
from sharded_ckpt.runs.catalogue import ITSELF, MAX_LEVELS, Listed, examine, scan_levels, with_findings, without_parts
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import as_text, open_folder


def report(path: str, options: Options) -> Report:
    path = as_text(path)
    team, folder = Team(f"search {path}", (0,), options.timeout), open_folder(path, options.storage_options)
    team.progress.close()
    if folder.kind() == "missing":
        raise absence_error(path, Status.NONE, None)
    found = {each.name: examine(team, each, options) for level in scan_levels(team, path, options) for each in level}
    _join_node_folders(found, path, options)
    listed = [each for each in without_parts(found.values()) if each.state is not Status.NONE]
    if not listed and folder.kind() == "file":
        raise CheckpointError(f"{path} is a file, and no checkpoint. Pass the folder that holds the checkpoints.")
    rows = sorted(((each, _row(each, options)) for each in listed), key=lambda pair: _in_save_order(*pair))
    return {"folder": path, "checkpoints": [row for _, row in rows]}


def _join_node_folders(found: dict[str, Listed], path: str, options: Options) -> None:
    """The folders of one node-local save, copied side by side, are one checkpoint and not several damaged ones."""
    above = {str(each) for name in found if not found[name].is_whole for each in PurePosixPath(name).parents[:2]}
    for name in sorted(ITSELF if each == "." else each for each in above):
        place = posixpath.join(path, name).rstrip("/")
        if node_folders(open_folder(place, options.storage_options)):
            for part in [each for each in found if not name or each.startswith(f"{name}/")]:
                del found[part]
            opened = open_in_one_process(place, options)
            found[name] = with_findings(Listed(name, place, Status.COMMITTED, opened.saved_at), opened)


def _row(listed: Listed, options: Options) -> Report:
    opened = listed.opened
    source, step = opened and opened.source, opened and opened.step()
    return {
        "name": listed.name or ".",
        "path": listed.path,
        "state": listed.state.value,
        "format": source and source.kind,
        "producer": source and source.producer,
        "step": step and step.number,
        "step_from": step and step.found_in,
        "world_size": source and source.world_size,
        "bytes": opened.size if opened else _size_on_disk(open_folder(listed.path, options.storage_options)),
        "complete": listed.is_whole,
        "problem": screen.in_command_terms(listed.problem) or None,
    }


def _size_on_disk(place: Folder) -> int:
    if place.kind() == "file":
        return place.parent().size(posixpath.basename(place.path)) or 0
    return sum(place.size(each) or 0 for each in place.files())


def _in_save_order(listed: Listed, row: Report) -> tuple[Any, ...]:
    """Other tools record no order, so theirs come first, by step. A save that never finished is probably the newest."""
    name = [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", listed.name))]
    if listed.opened is None:
        return 2, 0, name
    return (1, listed.opened.saved_at, name) if listed.opened.saved_at else (0, row["step"] or -1, name)


def render(report: Report) -> Iterator[Line]:
    if not (listed := report["checkpoints"]):
        yield Line(f"{report['folder']}: no checkpoints here. Folders more than {MAX_LEVELS} deep are not searched.")
        return
    rows = (
        (
            each["name"],
            "-" if each["step"] is None else str(each["step"]),
            size_text(each["bytes"]),
            str(each["world_size"] or "-"),
            each["state"],
            each["format"] or "-",
        )
        for each in listed
    )
    yield from screen.table(("name", "step", "size", "ranks", "state", "format"), rows, ("step", "size", "ranks"))
    yield from (Line(each["problem"], "yellow") for each in listed if each["problem"])
