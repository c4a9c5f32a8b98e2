"""`verify`: what is damaged, and what there was to check."""

from collections.abc import Iterator

from sharded_ckpt.cli import screen
from sharded_ckpt.cli.screen import Line, Report
from sharded_ckpt.errors import Damaged
from sharded_ckpt.export.opened import Opened
from sharded_ckpt.formats.native import NativeSource
from sharded_ckpt.loading.verify import Verdict, examine
from sharded_ckpt.options import Options


def report(path: str, options: Options) -> Report:
    try:
        opened = Opened(path, options)
    except Damaged as error:
        verdict, kind, checked = Verdict([str(error)]), None, "nothing more, since its index cannot be read"
    else:
        with screen.progress("Verifying") as meter:
            verdict = examine(opened.checkpoint, options, meter)
        kind, checked = opened.kind, _what_was_checked(opened, verdict)
    return {
        "path": path,
        "format": kind,
        "ok": not verdict.damage and not verdict.unchecked,
        "damage": list(map(screen.in_command_terms, verdict.damage)),
        "unchecked": list(map(screen.in_command_terms, verdict.unchecked)),
        "checked": checked,
        "notes": verdict.notes,
        "files": verdict.files,
        "tensors": verdict.tensors,
        "tensors_without_checksum": verdict.without_checksum,
    }


def _what_was_checked(opened: Opened, verdict: Verdict) -> str:
    structure = f"the size of {verdict.files} file(s), and that {verdict.tensors} tensor(s) are covered"
    if isinstance(opened.source, NativeSource):
        return f"every checksum, {structure}"
    if not verdict.without_checksum:
        return f"each tensor's CRC, {structure}. Plain values outside tensors may have no checksum"
    with_crc = verdict.tensors - verdict.without_checksum
    crcs = f"the CRC of {with_crc} tensor(s), " if with_crc else ""
    return (
        f"{crcs}{structure}. This is {opened.kind}, with no checksums for {verdict.without_checksum} tensor(s), so a "
        "changed value there goes unnoticed"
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
