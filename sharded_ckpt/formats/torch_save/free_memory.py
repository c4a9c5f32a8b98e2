"""How much more memory this process can take before it is refused or killed."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# For cgroups v2 and v1: where they are mounted, the limit's file, and the statistic of memory that cannot be dropped.
_CGROUPS = {"": ("", "memory.max", "anon"), "memory": ("memory", "memory.limit_in_bytes", "total_rss")}


def free_memory() -> int | None:
    """The tightest of the machine's, the container's and the process's limits. None where the system does not say."""
    system, process = _numbers(Path("/proc/meminfo")), _numbers(Path("/proc/self/status"))
    limits = list(_left_in_cgroups())
    if "MemAvailable" in system:
        limits.append(1024 * (system["MemAvailable"] + system.get("SwapFree", 0)))
    for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(limit - 1024 * process.get(used, 0))
    return max(0, min(limits)) if limits else None


def _left_in_cgroups() -> Iterator[int]:
    for _, controller, group in (line.split(":", 2) for line in _lines(Path("/proc/self/cgroup"))):
        if controller not in _CGROUPS:
            continue
        mount, limit, used = _CGROUPS[controller]
        own = Path(group.lstrip("/"))
        for folder in (Path("/sys/fs/cgroup", mount, each) for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # no such file, or "max"
                yield int((folder / limit).read_text()) - _numbers(folder / "memory.stat").get(used, 0)


def _numbers(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _lines(path))
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _lines(path: Path) -> list[str]:
    with suppress(OSError):
        return path.read_text(errors="replace").splitlines()
    return []
