"""Peak resident memory beyond a rank's own state, while it saves or loads. Linux only.

    python -m benchmarks.memory [--gibibytes 2] [--ranks 2] [--budget-mib 256] [--folder PATH_OR_URL]

Each figure comes from new processes. They build and fill their state, reset the kernel's high-water mark, make one
call, and report how far the mark rose. The exit status is 1 if any rose by more than the budget and 100 MiB.
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import fsspec
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from benchmarks.process import reset_peak_mib, status_mib
from benchmarks.settings import Settings
from benchmarks.tables import markdown
from sharded_ckpt import load, remove, save

CASES = ("ours",)
GIBIBYTES, RANKS, BUDGET_MIB = 2, 2, 256
MiB = 2**20
COLUMNS = 4096
Shapes = list[tuple[int, int]]


def block(number: int, rows: range, columns: range) -> torch.Tensor:
    """Part of the tensor with this number. Each element tells where it belongs."""
    down = torch.arange(rows.start, rows.stop, dtype=torch.int32) * COLUMNS + number
    return down[:, None] + torch.arange(columns.start, columns.stop, dtype=torch.int32)


def own_block(number: int, shape: tuple[int, int], dim: int) -> torch.Tensor:
    spans, length = [range(size) for size in shape], -(-shape[dim] // dist.get_world_size())
    spans[dim] = spans[dim][dist.get_rank() * length :][:length]
    return block(number, *spans)


def rise_mib(call: Callable[..., Any], path: str, shapes: Shapes, dim: int, options: dict[str, Any]) -> float:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    blocks = [own_block(number, shape, dim) for number, shape in enumerate(shapes)]
    weights = {
        f"layer{number}": DTensor.from_local(
            own.fill_(-1) if call is load else own, mesh, [Shard(dim)], shape=torch.Size(shape), stride=(COLUMNS, 1)
        )
        for number, (own, shape) in enumerate(zip(blocks, shapes, strict=True))
    }
    resident = reset_peak_mib()
    call(path, {"model": weights}, **options)
    rise = status_mib("VmHWM") - resident
    assert all(torch.equal(own, own_block(number, shapes[number], dim)) for number, own in enumerate(blocks))
    return rise


def write_with_torch(path: str, shapes: Shapes) -> None:
    weights = {f"layer{number}": block(number, *map(range, shape)) for number, shape in enumerate(shapes)}
    with fsspec.open(path, "wb") as file:
        torch.save({"model": weights}, file)


def delete(folder: str) -> None:
    remove(f"{folder}/ours")
    filesystem, path = fsspec.url_to_fs(f"{folder}/torch.pt")
    filesystem.rm_file(path)


def on_ranks(count: int, function: Callable[..., Any], *args: Any) -> list[Any]:
    results = multiprocessing.get_context("fork").SimpleQueue()

    def main(rank: int, rendezvous: str) -> None:
        torch.set_num_threads(1)
        dist.init_process_group("gloo", init_method=f"file://{rendezvous}/store", rank=rank, world_size=count)
        results.put((rank, function(*args)))
        dist.barrier()

    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(main, (scratch,), nprocs=count, start_method="fork")
    return [result for _, result in sorted(results.get() for _ in range(count))]


def figures(folder: str, shapes: Shapes, ranks: int, budget_mib: int) -> dict[str, list[float]]:
    options = {"memory_budget": budget_mib * MiB}
    found = {"ours: save": on_ranks(ranks, rise_mib, save, f"{folder}/ours", shapes, 0, options)}
    portable = options | {"portable": True}
    found["ours: portable save"] = on_ranks(ranks, rise_mib, save, f"{folder}/portable.pt", shapes, 0, portable)
    on_ranks(1, remove, f"{folder}/portable.pt")
    on_ranks(1, write_with_torch, f"{folder}/torch.pt", shapes)
    for label, path in (("ours", f"{folder}/ours"), ("torch.save", f"{folder}/torch.pt")):
        for way, dim, read_from in (
            ("load", 0, "auto"),
            ("load as columns", 1, "auto"),
            ("load via rank 0", 0, "rank0"),
        ):
            found[f"{label}: {way}"] = on_ranks(
                ranks, rise_mib, load, path, shapes, dim, options | {"read_from": read_from}
            )
    on_ranks(1, delete, folder)
    return found


def all_figures(folder: str, gibibytes: float, ranks: int = RANKS, budget_mib: int = BUDGET_MIB) -> dict[str, Any]:
    count = max(1, round(gibibytes * 64))  # of 16 MiB each
    cases = {
        f"{max(1, count // 10)} x 16 MiB": [(1024, COLUMNS)] * max(1, count // 10),
        f"{count} x 16 MiB": [(1024, COLUMNS)] * count,
        f"1 x {16 * count} MiB": [(1024 * count, COLUMNS)],
    }
    return {name: figures(folder, shapes, ranks, budget_mib) for name, shapes in cases.items()}


def measure(case: str, settings: Settings) -> dict[str, Any]:
    return all_figures(str(settings.folder), 0 if settings.smoke else GIBIBYTES)


def report(results: dict[str, Any]) -> str:
    columns = results["ours"]
    lines = [
        [row, *(" / ".join(f"{rise:.0f}" for rise in each[row]) for each in columns.values())]
        for row in next(iter(columns.values()))
    ]
    return markdown(["MiB beyond the state, by rank", *columns], lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gibibytes", type=float, default=GIBIBYTES)
    parser.add_argument("--ranks", type=int, default=RANKS)
    parser.add_argument("--budget-mib", type=int, default=BUDGET_MIB)
    parser.add_argument("--folder", help="an empty folder or a URL to write in; by default a temporary one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        columns = all_figures(arguments.folder or scratch, arguments.gibibytes, arguments.ranks, arguments.budget_mib)
    print(report({"ours": columns}))
    return int(max(max(rises) for each in columns.values() for rises in each.values()) > arguments.budget_mib + 100)


if __name__ == "__main__":
    sys.exit(main())
