"""What the command line chose."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    folder: Path  # empty, on the disk to measure
    rounds: int
    smoke: bool
    peers: bool
    heavy_rounds: int = 3  # of the saves that write gigabytes each
