"""Runs a recipe's command on forked ranks, with the variables that its launcher would set.

A real launcher spends most of a minute importing. tests/test_launchers.py and tests/test_demo.py use the real ones.
"""

import ast
import contextlib
import io
import os
import re
import runpy
import shlex
import sys
from typing import NamedTuple

from tests.cli.running import cli
from tests.support import ranks

EXAMPLES = ranks.ROOT / "examples"


class Job(NamedTuple):
    output: str  # rank 0's

    @property
    def layout(self):
        return re.search(r"^\w+ on \d+ ranks$", self.output, re.M)[0]

    @property
    def losses(self):
        return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)", self.output)}


def commands_of(script):
    """The indented lines of its docstring."""
    text = ast.get_docstring(ast.parse((EXAMPLES / script).read_text())).replace("\\\n", "")
    return [" ".join(line.split()) for line in text.splitlines() if line.startswith("    ")]


def launch(command, cwd):
    words = [str(ranks.ROOT / word) if word.startswith("examples/") else word for word in shlex.split(command)]
    variables = {"CUDA_VISIBLE_DEVICES": ""}
    while re.match(r"[A-Z_]+=", words[0]):
        variables.update([words.pop(0).split("=", 1)])
    if words[0] == "sharded-ckpt":
        with contextlib.chdir(cwd):
            return Job(cli(*words[1:]).output)
    flag = {"python": "--devices", "torchrun": "--nproc-per-node", "accelerate": "--num_processes"}[words[0]]
    size = int(words[words.index(flag) + 1])
    return Job(ranks.run(size, _as_a_rank, words, init=False, timeout=300, env=variables, cwds=[cwd] * size)[0])


def _as_a_rank(words):
    import accelerate.accelerator
    from accelerate.commands import launch as launcher

    from accelerate_ckpt import patches

    if words[0] == "accelerate":
        # It reads the config file, and stops short of starting the processes.
        launcher.deepspeed_launcher = lambda args: os.environ.update(launcher.prepare_deepspeed_cmd_env(args)[1])
        launcher.launch_command(launcher.launch_command_parser().parse_args(words[2:]))
    patches.attach(accelerate.accelerator)  # as the start-up hook would, had the fork server not imported it already
    sys.argv = words[next(index for index, word in enumerate(words) if word.endswith(".py")) :]
    sys.path.insert(0, str(EXAMPLES))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(sys.argv[0], run_name="__main__")
    return output.getvalue()
