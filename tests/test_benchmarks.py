"""The benchmark runs, at a size whose timings mean nothing. tests/storage/test_memory.py runs its memory part."""

import importlib.util
from xml.etree import ElementTree

import pytest

from benchmarks.__main__ import main
from benchmarks.states import State
from tests.support import ranks
from tests.support.s3 import s3_port  # noqa: F401


@pytest.fixture
def bench(tmp_path, capsys):
    def run(*arguments):
        places = ["--folder", tmp_path, "--results", tmp_path / "results.json", "--chart", tmp_path / "speed.svg"]
        assert main([*arguments, "--smoke", "--rounds", "1", *map(str, places)]) == 0
        return capsys.readouterr().out

    return run


def test_the_engine_is_reported_again_and_drawn_from_the_results_file(bench, tmp_path):
    printed = bench("engine:large")
    assert "| Durable save |" in printed and "DCP, s" in printed
    assert bench("report") == printed
    if importlib.util.find_spec("matplotlib"):
        bench("chart")
        assert "Durable save" in ElementTree.parse(tmp_path / "speed.svg").getroot().itertext()


@pytest.mark.parametrize("part", ["hosts:lightning-ddp", "overlap", "frozen", "scale"])
def test_a_part_prints_its_table(bench, part):
    assert "|---|" in bench(part)


@pytest.mark.usefixtures("s3_port")  # skips where there is no server
def test_s3(bench):
    assert "`many`: Load" in bench("s3:many")


def _stale_values():
    state = State({"weight": (4, 4)}, dim=0)
    state.change()
    with pytest.raises(AssertionError, match="wrong values"):
        state.check(state.version + 1, "a load")


def test_values_of_an_earlier_save_fail_the_check():
    ranks.run(1, _stale_values)
