"""What Linux counts for this process."""

import re
from pathlib import Path


def status_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


def reset_peak_mib() -> float:
    """Lowers the kernel's high-water mark to what is resident now, and returns that."""
    Path("/proc/self/clear_refs").write_text("5")
    return status_mib("VmRSS")


def io_counters() -> dict[str, int]:
    return {name: int(count) for name, count in map(str.split, Path("/proc/self/io").read_text().splitlines())}
