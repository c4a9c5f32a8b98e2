"""The package as a user installs it. The rest of the suite runs from an editable install."""

import json

import pytest

import sharded_ckpt
from tests.cli.running import as_json
from tests.install.environment import CLEAN, Environment
from tests.support import ranks
from tests.support.training import uninterrupted_losses

PACKAGES = ("sharded_ckpt", "lightning_ckpt", "accelerate_ckpt")


@pytest.fixture
def environment(request, tmp_path):
    if request.param == "git" and not (ranks.ROOT / ".git").exists():
        pytest.skip("this is not a git clone")
    made = Environment(tmp_path, request.param)
    yield made
    made.delete()


def check_result(environment, size, steps):
    result = environment.work / "result.json"
    assert json.loads(result.read_text()) == [
        str(environment.packages / "sharded_ckpt/__init__.py"),
        size,
        pytest.approx(uninterrupted_losses(steps.stop)[steps.start :], rel=1e-5),
    ]
    result.unlink()


def check_without_extras(environment):
    environment.install()
    assert all((environment.packages / name / "py.typed").is_file() for name in PACKAGES)
    output = environment.run("python", "engine.py")
    check_result(environment, 1, range(3, 7))
    assert "pip install 'sharded-ckpt[lightning]'" in output
    assert "pip install 'sharded-ckpt[accelerate]'" in output
    assert "blocks.0.up.weight" in environment.run("sharded-ckpt", "inspect", "engine.ckpt")


def check_the_main_job(environment):
    environment.install("lightning", "accelerate")
    for size, steps in ((2, range(3)), (3 if CLEAN else 1, range(3, 7))):
        environment.run("python", "with_lightning.py", size, steps.start, steps.stop)
        check_result(environment, size, steps)

        # MULTI_CPU would start one process.
        kind = "MULTI_GPU" if size > 1 else "'NO'"
        (environment.work / "config.yaml").write_text(
            f"distributed_type: {kind}\nnum_processes: {size}\nmain_process_port: {ranks.free_port()}\n"
            "sharded_ckpt: true\n"
        )
        launcher = ["accelerate"] if CLEAN else ["python", "-m", "accelerate.commands.accelerate_cli"]
        environment.run(
            *launcher, "launch", "--config_file", "config.yaml", "with_accelerate.py", steps.start, steps.stop
        )
        check_result(environment, size, steps)
    for name in ("lightning.ckpt", "accelerate.ckpt"):
        assert as_json("inspect", environment.work / name)["producer"] is not None
        sharded_ckpt.verify(environment.work / name)


def check_uninstalling(environment):
    show_hook = "import sys; print([name for name in sys.modules if '_ckpt' in name])"
    assert "sharded_ckpt.startup" in environment.run("python", "-c", show_hook)
    environment.uninstall()
    assert environment.run("python", "-c", show_hook) == "[]\n"
    assert not list(environment.packages.glob("*ckpt*"))


@pytest.mark.timeout(3600 if CLEAN else 600)
@pytest.mark.parametrize(
    ("environment", "with_extras"),
    [pytest.param("wheel", True, marks=pytest.mark.long), ("git", CLEAN)],
    indirect=["environment"],
)
@pytest.mark.slow
def test_installs_runs_and_uninstalls(environment, with_extras):
    check_without_extras(environment)
    if with_extras:
        check_the_main_job(environment)
    check_uninstalling(environment)
