"""The commands at the top of each recipe do what it says."""

import re
import subprocess

import pytest
from safetensors.torch import load_file

import sharded_ckpt
from tests.recipes.launching import EXAMPLES, commands_of, launch
from tests.support import ranks
from tests.support.compare import assert_identical


def later(losses, first):
    return pytest.approx({step: loss for step, loss in losses.items() if step >= first}, rel=1e-4)


def assert_resumes(script, wrapper, folder):
    """The second command goes on from the first as a run on two ranks does that never stopped."""
    first, second = commands_of(script)[:2]
    stopped, resumed = launch(first, folder), launch(second, folder)
    whole = launch(re.sub(r" --(epochs|steps) \d+", "", first), folder / "uninterrupted").losses
    assert (stopped.layout, resumed.layout) == (f"{wrapper} on 2 ranks", f"{wrapper} on 3 ranks")
    assert (list(stopped.losses), list(whole)) == ([1, 2, 3, 4], [1, 2, 3, 4, 5, 6, 7, 8])
    assert resumed.losses == later(whole, 5)


@pytest.mark.slow
def test_lightning_with_fsdp(tmp_path):
    assert_resumes("lightning_fsdp.py", "FullyShardedDataParallel", tmp_path)
    assert sharded_ckpt.read(tmp_path / "runs/lightning/last.ckpt")["global_step"] == 8


@pytest.mark.slow
def test_accelerate_with_deepspeed(tmp_path):
    assert_resumes("accelerate_deepspeed.py", "DeepSpeedEngine", tmp_path)
    (kept,) = (tmp_path / "runs/accelerate/checkpoints").iterdir()
    assert kept.name == "checkpoint_3" and (kept / "sharded_ckpt.json").is_file()


@pytest.mark.slow
def test_transformers_trainer(tmp_path):
    assert_resumes("transformers_trainer.py", "DistributedDataParallel", tmp_path)
    assert (tmp_path / "runs/trainer/checkpoint-8/sharded_ckpt.json").is_file()
    launch(commands_of("transformers_trainer.py")[2], tmp_path)
    stored = sharded_ckpt.read(tmp_path / "runs/trainer/checkpoint-8")["model"]
    del stored["lm_head.weight"]
    assert_identical(load_file(tmp_path / "runs/my-model/model-00001-of-00001.safetensors"), dict(stored))


@pytest.mark.parametrize(("script", "path"), [("zero3_to_fsdp2.py", "step-10"), ("torchrec_tables.py", "tables")])
@pytest.mark.slow
def test_a_bare_loop_on_two_ranks_continues_on_three(tmp_path, script, path):
    whole, resumed = (launch(command, tmp_path).losses for command in commands_of(script))
    assert sharded_ckpt.read(tmp_path / "runs" / path)["step"] == 10
    assert len(resumed) == 5 and resumed == later(whole, 10)


@pytest.mark.slow
def test_the_slurm_script_gives_srun_a_command_that_trains(tmp_path):
    """There is no SLURM here. A shell function prints the command instead, and it is run as a job of one node."""
    allocation = {"SLURM_JOB_NAME": "job", "SLURM_JOB_NUM_NODES": "1", "SLURM_NTASKS_PER_NODE": "2"}
    shell = 'srun() { echo "SHARDED_CKPT=$(printenv SHARDED_CKPT) $*"; }; source "$0"'
    variables = allocation | {"USER": "me", "LOCAL_DISK": str(tmp_path), "PATH": "/usr/bin:/bin"}
    command = subprocess.check_output(["bash", "-c", shell, EXAMPLES / "slurm_node_local.sbatch"], env=variables)
    assert command.startswith(b"SHARDED_CKPT=replicas=2 ")
    assert launch(command.decode(), tmp_path).layout == "FullyShardedDataParallel on 2 ranks"
    assert sharded_ckpt.read(tmp_path / "me/job/last.ckpt")["global_step"] == 8


@pytest.mark.slow
def test_every_example_is_listed_and_tested():
    tests = "".join(path.read_text() for path in (ranks.ROOT / "tests").rglob("test_*.py"))
    listing = (EXAMPLES / "README.md").read_text()
    names = {path.name for path in EXAMPLES.iterdir() if path.suffix in (".py", ".sbatch")}
    assert [name for name in names if f"]({name})" not in listing] == []
    assert [name for name in names - {"without_gpus.py"} if f'{name}"' not in tests] == []
