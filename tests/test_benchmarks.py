"""The benchmark's results fit its workloads, and its tables show those results.

The sizes are tiny, so no test here compares one timing with another. tests/storage/test_memory.py runs the memory part.
"""

import importlib.util
import json
import math
import re
from statistics import mean, median
from xml.etree import ElementTree

import pytest

from benchmarks import frozen, memory, scale, tables
from benchmarks.__main__ import main
from benchmarks.contenders import DCP, DCP_THREADED, Ours
from benchmarks.engine import BROADCAST, COLD, COLUMNS, ONCE, RANK0, SAVE, WARM
from benchmarks.places import Place
from benchmarks.states import RANKS, State, gpt2_shapes, shapes_of
from benchmarks.timing import LIMIT, OURS, SNAPSHOT, Sample, take_turns
from benchmarks.trials import Entrant
from tests.support import ranks
from tests.support.s3 import s3_port  # noqa: F401

ROUNDS = 2


class Bench:
    def __init__(self, folder, capsys):
        self.results, self.chart = folder / "results.json", folder / "speed.svg"
        self._options = ["--folder", folder, "--results", self.results, "--chart", self.chart, "--rounds", ROUNDS]
        self._capsys = capsys

    def run(self, *arguments, status=0):
        assert main([*arguments, "--smoke", *map(str, self._options)]) == status
        return self._capsys.readouterr().out

    def measure(self, part, case):
        """The case's stored result and its printed tables, which the results file alone must reproduce."""
        printed = self.run(f"{part}:{case}")
        assert self.run("report") == printed
        return json.loads(self.results.read_text())[part][case], printed


@pytest.fixture
def bench(tmp_path, capsys):
    return Bench(tmp_path, capsys)


def table(printed, title):
    """The other column headings of the table with this title, and the cells of each row by its label."""
    (block,) = [each for each in printed.strip().split("\n\n") if each.startswith(f"| {title}")]
    header, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines())
    assert all(len(line) == len(header) for line in lines)
    return header[1:], {line[0]: line[1:] for line in lines}


def assert_shows(cells, expected):
    """Each cell holds its list of numbers, rounded to the digits that it shows, and no other text."""
    for cell, values in zip(cells, expected, strict=True):
        assert re.fullmatch(r"(?:[-\d.()/% ]|to)*", cell), cell
        for text, value in zip(re.findall(r"-?[\d.]+", cell), values, strict=True):
            assert float(text) == pytest.approx(value, abs=0.501 * 10 ** -len(text.partition(".")[2])), cell


def spread(values):
    return [median(values), min(values), max(values)]


def beside(ours, theirs):
    return [spread(theirs), [median(theirs) / median(ours)]] if theirs else [[], []]


def assert_positive(values, count):
    assert len(values) == count and all(0 < each < math.inf for each in values), values


def assert_measured(row, contenders):
    assert set(row) == set(contenders)
    for figure in row.values():
        assert_positive(figure["seconds"], ROUNDS)
        assert math.isfinite(figure["peak_mib"])  # a tiny state may add nothing
        for counts in (figure["read_bytes"], figure["disk_bytes"]):
            assert len(counts) == RANKS and min(counts) >= 0


def assert_times_shown(printed, title, rows):
    measured = {name for row in rows.values() for name in row}
    _, lines = table(printed, title)
    assert list(lines) == list(rows)
    for label, row in rows.items():
        seconds = {name: figure["seconds"] for name, figure in row.items()}
        ours, limit = seconds[OURS], seconds.get(LIMIT)
        of_torch = [seconds[name] for name in (DCP, DCP_THREADED, BROADCAST) if name in seconds]
        expected = [spread(ours), *beside(ours, min(of_torch, key=median, default=None))]
        if SNAPSHOT in measured:
            expected += beside(ours, seconds.get(SNAPSHOT))
        if LIMIT in measured:
            expected += [spread(limit), [median(ours) / median(limit)]] if limit else [[], []]
        assert_shows(lines[label], expected)


def assert_peaks_shown(printed, case, rows):
    names, lines = table(printed, "Peak MiB")
    assert set(names) == {name for row in rows.values() for name in row} - {LIMIT}
    for label, row in rows.items():
        assert_shows(lines[f"`{case}`: {label}"], [[row[name]["peak_mib"]] if name in row else [] for name in names])


def float32_bytes(shapes):
    return 4 * sum(map(math.prod, shapes))


def test_the_full_workloads_have_the_sizes_that_the_manual_gives():
    large, many = (shapes_of(case, smoke=False).values() for case in ("large", "many"))
    assert (len(large), round(float32_bytes(large) / 1e9, 2)) == (444, 1.49)
    assert (len(many), round(float32_bytes(many) / 1e6)) == (9216, 75)


def test_contenders_rotate_and_the_warm_up_gives_only_the_peak():
    calls = []

    def turn(name):
        def sample(warm_up):
            calls.append((name, warm_up))
            return Sample(len(calls), 10 * len(calls), [len(calls)], [0])

        return sample

    row = take_turns({name: turn(name) for name in "ab"}, rounds=2)
    assert calls == [("a", True), ("b", True), ("b", False), ("a", False), ("a", False), ("b", False)]
    assert row["a"] == {"seconds": [4, 5], "peak_mib": 10, "read_bytes": [5], "disk_bytes": [0]}


def test_a_table_compares_medians_with_the_fastest_setting_of_dcp():
    seconds = {OURS: [9, 2, 1], DCP: [8, 8, 1], DCP_THREADED: [5, 4, 20], LIMIT: [0.5]}
    printed = tables.against_peers("Case", {"Save": {name: {"seconds": each} for name, each in seconds.items()}})
    assert table(printed, "Case") == (
        ["Ours, s", "DCP, s", "Times faster", "Limit, s", "Times the limit"],
        {"Save": ["2.00 (1.00 to 9.00)", "5.00 (4.00 to 20.00)", "2.50", "0.500 (0.500 to 0.500)", "4.00"]},
    )


def test_the_memory_table_gives_each_ranks_rise():
    printed = memory.report({"ours": {"small": {"save": [3.6, 1.2]}, "big": {"save": [7.0, 9.9]}}})
    assert table(printed, "MiB beyond") == (["small", "big"], {"save": ["4 / 1", "7 / 10"]})


def test_a_case_that_fails_leaves_no_figures_from_an_earlier_run(bench, monkeypatch):
    def measure(case, settings):
        raise AssertionError("restored wrong values")

    monkeypatch.setattr(frozen, "measure", measure)
    bench.results.write_text(json.dumps({"frozen": {"adapters": {}}}))
    assert bench.run("frozen", status=1) == ""
    assert json.loads(bench.results.read_text()) == {"frozen": {}}


@pytest.mark.slow
def test_a_load_counts_only_if_it_restores_the_newest_save(tmp_path):
    def job():
        state, entrant = State({"weight": (4, 4)}, dim=0), Entrant(Ours(), Place(tmp_path / "run"))
        entrant.contender.save(earlier := str(tmp_path / "earlier"), state)
        with entrant.saving(state) as save:
            save()
        with entrant.loading(state) as load:
            load()
        with pytest.raises(AssertionError, match="wrong values"), entrant.loading(state):
            entrant.contender.load(earlier, state)
        with pytest.raises(AssertionError, match="wrong values"), entrant.loading(state):
            pass  # a load that does nothing

    ranks.run(1, job)


@pytest.mark.slow
def test_the_engine(bench):
    result, printed = bench.measure("engine", "large")
    rows, shapes = result["rows"], shapes_of("large", smoke=True)
    everyone = {OURS, DCP, LIMIT} | ({SNAPSHOT} if importlib.util.find_spec("torchsnapshot") else set())
    contenders = dict.fromkeys((WARM, COLD), everyone)
    contenders |= {
        SAVE: everyone | {DCP_THREADED},
        COLUMNS: everyone - {LIMIT},
        ONCE: everyone - {LIMIT},
        RANK0: {OURS, BROADCAST, LIMIT},
    }
    assert set(rows) == set(contenders) and result["tensors"] == len(shapes)
    for name, row in rows.items():
        assert_measured(row, contenders[name])
    assert_times_shown(printed, "`large`", rows)
    assert_peaks_shown(printed, "large", rows)

    size, (_, lines) = float32_bytes(shapes.values()), table(printed, "Bytes read")
    assert set(lines) == set(result["needed_bytes"]) == {WARM, COLUMNS, ONCE, RANK0, COLD}
    for name, needed in result["needed_bytes"].items():
        assert_positive(needed, RANKS)
        assert sum(needed) == size <= sum(rows[name][OURS]["read_bytes"])
        read = rows[name][OURS]["disk_bytes" if name == COLD else "read_bytes"]
        if sum(read) < size:  # a file system with no device
            assert lines[name] == ["not all counted"]
        else:
            assert_shows(lines[name], [[read[0] / needed[0], read[1] / needed[1], sum(read) / size]])
    assert rows[RANK0][OURS]["read_bytes"][1] < result["needed_bytes"][RANK0][1]

    if importlib.util.find_spec("matplotlib"):
        bench.run("chart")
        drawn = {
            f"{(each := median(rows[name][OURS]['seconds'])):.{2 + (each < 0.1)}f} s" for name in (SAVE, WARM, COLUMNS)
        }
        assert {SAVE, *drawn} <= set(ElementTree.parse(bench.chart).getroot().itertext())


@pytest.mark.slow
@pytest.mark.usefixtures("s3_port")  # skips where there is no server
def test_s3(bench):
    result, printed = bench.measure("s3", "many")
    rows = result["rows"]
    assert list(rows) == ["Save", "Load", "Load as replicas", "Load as replicas, `once`"]
    for name, row in rows.items():
        assert_measured(row, {OURS} if "replicas" in name else {OURS, DCP})
    assert_times_shown(printed, "S3", {f"`many`: {name}": row for name, row in rows.items()})
    assert_peaks_shown(printed, "many", rows)


@pytest.mark.slow
def test_a_host_beside_stock(bench):
    result, printed = bench.measure("hosts", "lightning-ddp")
    rows = result["rows"]
    assert list(rows) == ["save", "resume"]
    for row in rows.values():
        assert_measured(row, {OURS, "stock"})
    (save, synced), (resume, stock) = ([row[name]["seconds"] for name in (OURS, "stock")] for row in rows.values())
    assert_positive(unsynced := result["unsynced_seconds"], ROUNDS)
    assert all(part <= whole for part, whole in zip(unsynced, synced, strict=True))
    _, lines = table(printed, "distilgpt2")
    assert_shows(lines["`lightning-ddp`: save"], [spread(save), *beside(save, unsynced), *beside(save, synced)])
    assert_shows(lines["`lightning-ddp`: resume"], [spread(resume), *beside(resume, stock), [], []])
    assert_peaks_shown(printed, "lightning-ddp", rows)


@pytest.mark.slow
def test_training_during_a_background_save(bench):
    result, printed = bench.measure("overlap", "fsdp2")
    assert len(result["rounds"]) == ROUNDS
    expected = []
    for each in result["rounds"]:
        steps, pause = each["overlapped"], each["pause"]
        assert_positive([*each["alone"], each["blocking"], pause, *steps], 4 + len(steps))
        alone, during = mean(each["alone"]), mean(steps)
        lost = pause + sum(steps) - len(steps) * alone
        expected.append([alone, during, during / alone, len(steps), pause, lost, each["blocking"]])
    cells = [cell for (cell,) in table(printed, "distilgpt2")[1].values()]
    assert_shows(cells, [spread(figure) for figure in zip(*expected, strict=True)])


@pytest.mark.slow
def test_frozen_weights(bench):
    result, printed = bench.measure("frozen", "adapters")
    base, (_, lines) = float32_bytes(gpt2_shapes(smoke=True)), table(printed, "99% frozen")
    first, second, third = ([each["bytes"] for each in result[f"{name} save"]] for name in ("First", "Second", "Third"))
    assert base < min(first) and max(first) < 2 * base
    assert base / 100 < min(second + third) and max(second + third) < 2 * base  # so small a state is not linked
    shares = {"First save": [], "Second save": [100 * median(second) / median(first)]}
    for name, share in (shares | {"Third save": [100 * median(third) / median(first)]}).items():
        assert_positive(seconds := [each["seconds"] for each in result[name]], ROUNDS)
        assert_shows(lines[name], [spread(seconds), [median(each["bytes"] for each in result[name]) / 1e6], share])


def test_simulated_ranks(bench):
    result, printed = bench.measure("scale", "simulated")
    _, lines = table(printed, "Simulated ranks")
    assert list(result) == list(lines) == ["8", "16"] and printed.rstrip().endswith("|")
    for size, each in result.items():
        assert len(each["runs"]) == ROUNDS
        shapes = scale.SHAPES * (scale.TENSORS // len(scale.SHAPES))
        wanted = sum(math.ceil(rows / (int(size) * 3 // 4)) * columns for rows, columns in shapes)
        for run in (scale.Costs(*run) for run in each["runs"]):
            assert_positive([*run, each["peak_bytes"]], len(run) + 1)
            assert run.elements_planned == run.elements_wanted == wanted
            assert run.manifest_bytes < run.repeat_store_bytes < run.store_bytes
        costs = list(map(median, zip(*each["runs"], strict=True)))
        megabytes = [figure / 1e6 for figure in (*costs[3:6], each["peak_bytes"])]
        assert_shows(lines[size], [[figure] for figure in (*costs[:3], *megabytes)])


@pytest.mark.slow
def test_the_stall(bench):
    result, printed = bench.measure("stall", "large")
    row, lines = result["row"], table(printed, "Training stands still")[1]
    assert {OURS, DCP} < set(row) == set(lines)
    for name, figure in row.items():
        assert_shows(lines[name], beside(row[OURS]["seconds"], figure["seconds"]))


@pytest.mark.long
def test_interruptions(bench):
    result, printed = bench.measure("preemption", "lightning-ddp")
    assert result[OURS]["steps"] > result["stock"]["steps"] == 0
    assert table(printed, "Interrupted")[1][OURS][0] == str(result[OURS]["steps"])
