"""What the pages quote and list is what the code has."""

import ast
import dataclasses
import fnmatch
import functools
import re

import pytest
import typer

import sharded_ckpt
from sharded_ckpt.cli.main import app
from sharded_ckpt.loading.load import LoadReport
from sharded_ckpt.options import Options, parse_options
from tests.manual.pages import PAGES, code_in, prose, rows
from tests.support.ranks import ROOT


@functools.cache
def texts_in_the_source():
    """Every string but the docstrings, with `…` for each field of an f-string."""
    texts = []
    for path in ROOT.glob("*_ckpt/**/*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                texts.append("".join(each.value if isinstance(each, ast.Constant) else "…" for each in node.values))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                texts.append(node.value)
    return texts


def is_in_the_source(phrase):
    pattern = re.compile(".*".join(re.escape(part.strip()) for part in phrase.split("…")))
    return any(map(pattern.search, texts_in_the_source()))


def test_the_quoted_messages_are_in_the_source():
    table = rows("docs/errors.md", "Message") + rows("docs/errors.md", "A failed load")
    assert all(code_in(row[0]) for row in table) and not is_in_the_source("is damaged: … beyond repair")
    assert [phrase for row in table for phrase in code_in(row[0]) if not is_in_the_source(phrase)] == []


def test_the_messages_that_the_command_rewords_are_in_the_source():
    from sharded_ckpt.cli.screen import _COMMAND_TERMS

    for phrase in _COMMAND_TERMS:
        assert any(phrase.replace("0", "…") in text and text != phrase for text in texts_in_the_source()), phrase


def test_the_engines_calls_options_and_report_are_all_listed():
    page = "docs/engine.md"
    calls = {code_in(row[0])[0].partition("(")[0] for row in rows(page, "Call")}
    assert calls == {name for name in sharded_ckpt.__all__ if not name.endswith("Error")}
    fields = {name for row in rows(page, "Field") for name in code_in(row[0])}
    assert fields == {each.name for each in dataclasses.fields(LoadReport)}
    defaults = {code_in(name)[0]: code_in(default) for name, default, _ in rows(page, "Option")}
    assert set(defaults) == {each.name for each in dataclasses.fields(Options)}
    assert parse_options({name: ast.literal_eval(code[0]) for name, code in defaults.items() if code}) == Options()


def test_the_commands_flags_are_all_listed():
    commands = typer.main.get_command(app).commands.values()
    flags = {flag for command in commands for each in command.params for flag in each.opts if flag.startswith("--")}
    assert set(re.findall(r"`(--[a-z-]+)", PAGES["docs/cli.md"])) == flags


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = ((ROOT / page).parent / file).resolve() if file else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target.relative_to(ROOT).as_posix()), link


def test_the_readme_links_every_page():
    assert [page for page in PAGES if page != "README.md" and f"]({page})" not in PAGES["README.md"]] == []


def test_the_tests_that_the_guarantees_cite_exist():
    source = "".join(path.read_text() for path in ROOT.glob("tests/faults/*.py"))
    functions = re.findall(r"^def (test_\w+)", source, re.M)
    cited = [each for each in code_in(prose("docs/guarantees.md")) if each.startswith(("test_", "tests/"))]
    assert cited
    for name in cited:
        assert (ROOT / name).exists() or (ROOT / "tests/faults" / name).exists() or fnmatch.filter(functions, name), (
            name
        )
