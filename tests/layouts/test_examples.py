"""Each recipe's second command continues exactly where its first one saved."""

import contextlib
import io
import re
import runpy
import sys

import pytest

import sharded_ckpt
from tests.support import ranks
from tests.support.layouts import deepspeed_on_cpu


def losses_printed_by(script, command, path):
    if command == "zero3":
        deepspeed_on_cpu()
    sys.argv = [script, command, str(path)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ranks.ROOT / "examples" / script), run_name="__main__")
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)", output.getvalue())}


@pytest.mark.parametrize(
    ("script", "first", "second"),
    [("zero3_to_fsdp2.py", "zero3", "fsdp2"), ("torchrec_tables.py", "columns", "tables")],
)
def test_two_ranks_continue_on_three(tmp_path, script, first, second):
    options = {"init": False, "timeout": 300, "env": {"CUDA_VISIBLE_DEVICES": ""}}
    whole_run = ranks.run(2, losses_printed_by, script, first, tmp_path, **options)[0]
    assert sharded_ckpt.read(tmp_path)["step"] == 10
    resumed = ranks.run(3, losses_printed_by, script, second, tmp_path, **options)[0]
    assert resumed == pytest.approx({step: whole_run[step] for step in range(10, 15)}, rel=1e-4)
