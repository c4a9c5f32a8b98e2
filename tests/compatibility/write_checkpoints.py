"""Writes checkpoints with this environment's libraries, for test_other_versions.py to resume in another."""

import sys
from pathlib import Path

import torch

from tests.compatibility.make_fixtures import write_all
from tests.layouts.test_matrix import save_each
from tests.support import ranks
from tests.with_accelerate import test_trainer

LAYOUTS = ["fsdp1-full", "zero2-fp32", "zero3-fp32"]


def write(root):
    (root / "torch.txt").write_text(torch.__version__)
    write_all(root / "fixtures")
    ranks.run(2, save_each, root, LAYOUTS, 2)
    ranks.run(2, test_trainer.train, root / "trainer", stop_at=3)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
