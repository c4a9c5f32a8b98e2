"""Times sharded-ckpt beside its peers and beside the hardware's limit. Linux only.

Each part replaces its own figures in the results file. `report` prints that file and `chart` draws it, with no timing.
A run with --smoke or --no-peers keeps its figures and chart apart from the real ones.
"""

import argparse
import importlib
import json
import sys
import tempfile
import time
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.settings import Settings

HERE = Path(__file__).parent
# Each is a module with CASES, measure(case, settings) and report({case: what measure gave}).
PARTS = ("engine", "stall", "s3", "hosts", "overlap", "frozen", "scale", "traffic", "preemption", "memory")
USUAL_PARTS = ("engine", "stall", "scale", "traffic", "preemption")  # the others write tens of gigabytes each


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART[:CASE]", help=f"of {', '.join(PARTS)}, report and chart")
    parser.add_argument(
        "--rounds", type=int, help="counted rounds, after one warm-up (default: 7, or 3 of large saves)"
    )
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, whose timings mean nothing")
    parser.add_argument("--no-peers", action="store_true", help="only ours and the limit")
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: the temporary folder)")
    parser.add_argument("--results", type=Path, help="default: benchmarks/results.json")
    parser.add_argument("--chart", type=Path, help="default: docs/speed.svg")
    arguments = parser.parse_args(argv)
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    arguments.parts = arguments.parts or [*USUAL_PARTS, "chart"]
    for name, _, case in (each.partition(":") for each in arguments.parts):
        if name not in (*PARTS, "report", "chart"):
            parser.error(f"no part is called {name}")
        if case and name in PARTS and case not in part_called(name).CASES:
            parser.error(f"the cases of {name} are {', '.join(part_called(name).CASES)}")
    is_trial = arguments.smoke or arguments.no_peers
    arguments.results = arguments.results or HERE / ("results-trial.json" if is_trial else "results.json")
    arguments.chart = arguments.chart or (HERE / "results-trial.svg" if is_trial else HERE.parent / "docs/speed.svg")
    return arguments


def part_called(name: str) -> ModuleType:
    return importlib.import_module(f"benchmarks.{name}")


def show(name: str, figures: dict[str, Any]) -> None:
    if figures:
        print(f"\n## {name}\n\n{part_called(name).report(figures)}", flush=True)


def run(name: str, cases: list[str], arguments: argparse.Namespace, results: dict[str, Any]) -> bool:
    """Whether every case ran. One that fails does not cost the rest of a long run."""
    measured = {}
    for case in cases:
        started = time.monotonic()
        try:
            with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
                rounds, peers = arguments.rounds, not arguments.no_peers
                settings = Settings(Path(folder).resolve(), rounds or 7, arguments.smoke, peers, rounds or 3)
                measured[case] = results.setdefault(name, {})[case] = part_called(name).measure(case, settings)
        except Exception:
            traceback.print_exc()
            results.get(name, {}).pop(case, None)
        arguments.results.write_text(json.dumps(results, indent=1))
        print(f"{name}:{case} took {time.monotonic() - started:.0f} s", file=sys.stderr)
    show(name, measured)
    return len(measured) == len(cases)


def main(argv: list[str] | None = None) -> int:
    arguments, failed = parse(argv), []
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    for name, _, case in (each.partition(":") for each in arguments.parts):
        if name == "report":
            for each in PARTS:
                show(each, results.get(each, {}))
        elif name == "chart":
            if results.get("engine"):
                part_called("chart").draw(results["engine"], results.get("stall", {}), arguments.chart)
            else:
                print(f"{arguments.results} has no engine figures to draw", file=sys.stderr)
                failed.append(name)
        elif not run(name, [case] if case else list(part_called(name).CASES), arguments, results):
            failed.append(name)
    if failed:
        print(f"These parts failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
