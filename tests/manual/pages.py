"""The manual's pages, and the code in them."""

import re

from tests.support.ranks import ROOT

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for pattern in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*.md", "examples/README.md")
    for path in sorted(ROOT.glob(pattern))
}
_FENCE = re.compile(r"^ *```(.*)\n((?s:.*?))^ *```$", re.M)


def languages(page):
    return {language for language, _ in _FENCE.findall(PAGES[page])}


def snippets(page, language):
    return [code for found, code in _FENCE.findall(PAGES[page]) if found == language]


def prose(page):
    return _FENCE.sub("", PAGES[page])


def rows(page, header):
    """The rows of each table whose header starts with this text. A row is a list of cells."""
    tables = re.findall(rf"^\| {re.escape(header)}.*\n\|-.*\n((?:\|.*\n)+)", PAGES[page], re.M)
    assert tables, f"{page} has no table headed {header}"
    return [[cell.strip() for cell in line.split("|")[1:-1]] for table in tables for line in table.splitlines()]


def code_in(text):
    return re.findall(r"`([^`]+)`", text)
