"""The `sharded_ckpt` key of an accelerate config file, and the start-up hook behind it."""

import json
import os
import sys

import pytest
import yaml
from accelerate.commands import launch
from accelerate.commands.config.update import update_config
from accelerate.commands.env import env_command, env_command_parser

import sharded_ckpt
from sharded_ckpt.integration import switches
from tests.support import ranks
from tests.support.training import uninterrupted_losses

BASE = "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\nnum_processes: 2\n"

SCRIPT = """
import json, sys
from tests.support.accelerate_runs import Run

layout, folder, first, last = sys.argv[1:]
run = Run(layout, seed=int(first))
if int(first):
    run.accelerator.load_state(folder)
losses = run.train(range(int(first), int(last)))
run.accelerator.save_state(folder)
if run.accelerator.is_main_process:
    json.dump([run.accelerator.num_processes, losses], open("losses.json", "w"))
"""


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in (switches.VARIABLE, switches.CONFIG_VARIABLE):
        monkeypatch.setenv(name, "")


def options_for_workers(path):
    launch._validate_launch_command(launch.launch_command_parser().parse_args(["--config_file", str(path), "train.py"]))
    return switches.from_accelerate_config()


@pytest.mark.slow
def test_the_flag_switches_on_a_script_that_never_imports_us(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    assert "_ckpt" not in SCRIPT + (ranks.ROOT / "tests/support/accelerate_runs.py").read_text()

    def run(setting, processes, *arguments):
        (tmp_path / "config.yaml").write_text(BASE + setting)
        options = [
            "--config_file",
            "config.yaml",
            "--num_processes",
            processes,
            "--main_process_port",
            ranks.free_port(),
        ]
        return ranks.command(
            ["accelerate", "launch", *options, "train.py", *arguments], tmp_path, ACCELERATE_USE_CPU="true"
        )

    assert run("sharded_ckpt: true\n", 2, "ddp", "ckpt", 0, 3).count("Saved ckpt") == 1
    output = run("sharded_ckpt:\n  async_save: yes\n  read_from: rank0\n", 3, "fsdp2", "ckpt", 3, 7)
    assert "world size 2 -> 3" in output
    assert json.loads((tmp_path / "losses.json").read_text()) == [
        3,
        pytest.approx(uninterrupted_losses(7)[3:], rel=1e-5),
    ]
    assert len(list((tmp_path / "ckpt").iterdir())) == 4, "the manifest and a file from each rank, and nothing older"
    sharded_ckpt.verify(tmp_path / "ckpt")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", None),
        *((f"sharded_ckpt: {word}", {}) for word in ("true", "True", "yes", '"true"', "'True'", "on", "1", "{}")),
        *((f"sharded_ckpt: {word}", None) for word in ("false", "no", '"false"', "0")),
        ("sharded_ckpt:\n  async_save: true\n  rename: {'a b.': ''}", {"async_save": True, "rename": {"a b.": ""}}),
        ("sharded_ckpt: replicas=2, timeout=5", {"replicas": "2", "timeout": "5"}),
    ],
)
@pytest.mark.parametrize("form", ["plain", "bom", "crlf", "json", "json-bom"])
def test_the_key_is_read_as_people_write_it(tmp_path, line, expected, form):
    text = f"{BASE}{line}\n"
    path = tmp_path / ("config.json" if "json" in form else "config.yaml")
    text = json.dumps(yaml.safe_load(text)) if "json" in form else text
    path.write_bytes(
        (("\ufeff" if "bom" in form else "") + text.replace("\n", "\r\n" if form == "crlf" else "\n")).encode()
    )
    assert options_for_workers(path) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sharded_ckpt: {async_saev: true}", "Did you mean 'async_save'"),
        ("sharded_ckpt: {replicas: 0}", "replicas must be a whole number"),
        ("sharded_ckpt: maybe", "neither true, false nor options"),
        ("sharded_ckpt: [async_save]", "neither true, false nor options"),
        ("sharded_ckpt:", "has no value"),
        ("sharded-ckpt: true", "Did you mean 'sharded_ckpt'"),
    ],
)
def test_a_mistake_stops_the_launch(tmp_path, line, message):
    (tmp_path / "config.yaml").write_text(f"{BASE}{line}\n")
    with pytest.raises(sharded_ckpt.CheckpointError, match=message):
        options_for_workers(tmp_path / "config.yaml")


def test_the_config_file_wins_over_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDED_CKPT", 'replicas=3,rename={"a,b": "c"},timeout=7')
    for line, expected in (
        ("", {"replicas": "3", "rename": {"a,b": "c"}, "timeout": "7"}),
        ("sharded_ckpt: {replicas: 2}", {"replicas": 2, "rename": {"a,b": "c"}, "timeout": "7"}),
        ("sharded_ckpt: false", None),
    ):
        (tmp_path / "config.yaml").write_text(f"{BASE}{line}\n")
        assert options_for_workers(tmp_path / "config.yaml") == expected


@pytest.mark.parametrize("setting", [True, False, {"async_save": True}])
@pytest.mark.parametrize("name", ["config.yaml", "config.json"])
def test_config_update_and_env_keep_the_key(tmp_path, monkeypatch, name, setting):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)  # an older `env` looks for itself
    path = tmp_path / name
    path.write_text(json.dumps(yaml.safe_load(BASE) | {"sharded_ckpt": setting}))
    arguments = env_command_parser().parse_args(["--config_file", str(path)])
    update_config(arguments)
    updated = yaml.safe_load(path.read_text())
    assert "use_cpu" in updated
    assert updated["sharded_ckpt"] == setting
    assert env_command(arguments)["`Accelerate` configs"]["sharded_ckpt"] == setting


def test_start_up_imports_nothing_but_the_hook(tmp_path):
    def modules(*flags):
        output = ranks.command(["python", *flags, "-c", "import sys; print(*sys.modules)"], tmp_path, SHARDED_CKPT="1")
        return set(output.split())

    started = modules()
    assert {name for name in started if "_ckpt" in name} == {"sharded_ckpt", "sharded_ckpt.startup"}
    assert started.isdisjoint({"torch", "typing", "re", "accelerate"})


@pytest.mark.parametrize("block", ["fsdp_config", "deepspeed_config"])
def test_an_indented_key_is_an_error(tmp_path, block):
    def job():
        from accelerate.commands.config import config_args

        return ranks.error_of(config_args.load_config_from_file, str(tmp_path / "config.yaml"))

    (tmp_path / "config.yaml").write_text(f"distributed_type: 'NO'\n{block}:\n  sharded_ckpt: true\n")
    assert f"'sharded_ckpt' inside '{block}'" in ranks.run(1, job, init=False)[0]
