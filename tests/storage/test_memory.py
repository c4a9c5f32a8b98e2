import subprocess
import sys

import pytest

from tests.support.ranks import ROOT


@pytest.mark.long
def test_memory_stays_within_the_budget_when_one_tensor_is_far_larger():
    command = [sys.executable, ROOT / "benchmarks" / "memory.py", "--gibibytes", "0.25", "--budget-mib", "16"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0 and "torch.save: load via rank 0" in result.stdout, result.stdout + result.stderr
