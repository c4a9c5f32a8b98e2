"""`verify`: what is damaged, and what there was to check."""

from collections.abc import Iterator
from contextlib import closing

from sharded_ckpt.cli import screen
from sharded_ckpt.cli.screen import Line, Report
from sharded_ckpt.errors import CheckpointDamagedError, CheckpointUnfinishedError
from sharded_ckpt.formats.native.source import NativeSource
from sharded_ckpt.loading.opened import OpenCheckpoint, open_in_one_process
from sharded_ckpt.loading.verify import VerifyReport, verify_files
from sharded_ckpt.options import Options
from sharded_ckpt.reporting import Progress


def report(path: str, options: Options) -> Report:
    try:
        opened = open_in_one_process(path, options)
    except (CheckpointDamagedError, CheckpointUnfinishedError) as error:
        found, kind, checked = VerifyReport([str(error)]), None, "nothing more, since its index cannot be read"
    else:
        with closing(Progress(f"verify {path}", at_once=True)) as progress:
            found = verify_files(opened.checkpoint, options, progress)
        kind, checked = opened.source.kind, _what_was_checked(opened, found)
    return {
        "path": path,
        "format": kind,
        "ok": not found.damage and not found.unchecked,
        "damage": list(map(screen.in_command_terms, found.damage)),
        "unchecked": list(map(screen.in_command_terms, found.unchecked)),
        "checked": checked,
        "notes": found.notes,
        "files": found.files,
        "tensors": found.tensors,
        "tensors_without_checksum": found.without_checksum,
    }


def _what_was_checked(opened: OpenCheckpoint, found: VerifyReport) -> str:
    structure = f"the size of {found.files} file(s), and that {found.tensors} tensor(s) are covered"
    if isinstance(opened.source, NativeSource):
        return f"every checksum, {structure}"
    if not found.without_checksum:
        return f"each tensor's CRC, {structure}. Plain values outside tensors may have no checksum"
    with_crc = found.tensors - found.without_checksum
    crcs = f"the CRC of {with_crc} tensor(s), " if with_crc else ""
    return (
        f"{crcs}{structure}. This is {opened.source.kind}, with no checksums for {found.without_checksum} tensor(s), "
        "so a changed value there goes unnoticed"
    )


def render(report: Report) -> Iterator[Line]:
    if report["ok"]:
        yield Line(f"{report['path']}: no damage found", "bold green")
    for key, verdict in (("damage", "problem(s)"), ("unchecked", "part(s) could not be read, and may be sound")):
        if report[key]:
            yield Line(f"{report['path']}: {len(report[key])} {verdict}", "bold red")
            yield from (Line(f"- {each}") for each in report[key])
    yield Line(f"{'Otherwise checked' if report['unchecked'] else 'Checked'} {report['checked']}.")
    yield from (Line(each, "yellow") for each in report["notes"])
