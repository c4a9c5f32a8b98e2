"""What only a real process shows: its imports, its terminal and its memory."""

import contextlib
import importlib
import importlib.metadata
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import sharded_ckpt
from sharded_ckpt.cli.main import app
from sharded_ckpt.formats.base import small_file
from sharded_ckpt.formats.registry import FORMATS
from sharded_ckpt.options import Options
from sharded_ckpt.saving.export import Export
from tests.cli.running import cli
from tests.support import ranks

MIB = 2**20
SIZE, BUDGET = 192 * MIB, 16 * MIB


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """One tensor, twelve times the budget."""
    root, weight = tmp_path_factory.mktemp("large"), torch.rand(SIZE // 4 // 4096, 4096)
    sharded_ckpt.save(root / "a", {"model": {"weight": weight}})
    torch.save({"model": {"weight": weight.add_(1)}}, root / "b.pt")
    return root


def status_of(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


@pytest.mark.parametrize("arguments", [["--help"], ["export", "--help"]])
def test_help_does_not_import_torch(tmp_path, arguments):
    output = ranks.command(["python", "-X", "importtime", "-m", "sharded_ckpt", *arguments], tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines() if line.startswith("import time:")}
    assert "Usage: sharded-ckpt" in output and "typer" in imported and not {"torch", "numpy"} & imported


def test_the_version():
    assert cli("--version").stdout == f"sharded-ckpt {importlib.metadata.version('sharded-ckpt')}\n"


def test_a_closed_pipe_is_not_taken_for_damage(large):
    def verify():
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1)
        with pytest.raises(SystemExit) as ended:
            app(["verify", str(large / "a")])
        return ended.value.code

    assert ranks.run(1, verify, init=False) == [128 + signal.SIGPIPE]


def test_progress_is_shown_only_on_a_terminal(large):
    assert not cli("verify", large / "a").stderr
    ours, theirs = pty.openpty()
    arguments = [sys.executable, "-m", "sharded_ckpt", "verify", large / "a", "--json"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as run:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:  # its end is an error
            while chunk := terminal.read(4096):
                shown += chunk
        assert run.stdout.read().startswith(b"{") and run.wait() == 0
    assert b"Checkpoint verify" in shown and b"201.3/201.3 MB" in shown


def test_a_terminated_export_leaves_nothing(large, tmp_path):
    arguments = [sys.executable, "-m", "sharded_ckpt", "export", large / "a", tmp_path / "a.safetensors"]
    with subprocess.Popen([*arguments, "--memory-budget", "64KiB"], stderr=subprocess.PIPE) as run:
        while run.poll() is None and not list(tmp_path.glob(".*-part-0")):
            time.sleep(0.01)
        run.terminate()
        assert (run.stderr.read(), run.wait()) == (b"", 128 + signal.SIGTERM)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("exists", [False, True])
def test_an_export_clears_what_a_killed_one_left_and_shuts_out_a_live_one(tmp_path, exists):
    sharded_ckpt.save(tmp_path / "source", {"model": {"weight": torch.ones(2)}})
    (tmp_path / "out/hf" if exists else tmp_path / "out").mkdir(parents=True)
    arguments = ("export", tmp_path / "source", tmp_path / "out/hf", "--format", "hf")

    def export_and_then(action):
        def files():
            yield small_file("model.safetensors", b"half")
            action()

        Export(str(tmp_path / "out/hf"), FORMATS["hf"], Options(), force=True).write(files())

    killed = ranks.run(1, export_and_then, lambda: os.kill(os.getpid(), signal.SIGKILL), init=False, may_die=[0])
    assert killed[0].exitcode == -signal.SIGKILL and list(tmp_path.rglob(".*-part-0"))
    assert not list(tmp_path.glob("out/hf/[!.]*"))
    cli(*arguments)
    assert not list(tmp_path.rglob(".*"))
    whole = {path.name: path.read_bytes() for path in (tmp_path / "out/hf").iterdir()}
    assert "another job saved" in ranks.error_of(export_and_then, lambda: cli(*arguments, "--force"))
    assert {path.name: path.read_bytes() for path in (tmp_path / "out/hf").iterdir()} == whole


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_near_the_budget(large, tmp_path):
    commands = {
        "verify": (["verify", large / "a"], 0),
        "diff": (["diff", large / "a", large / "b.pt"], 1),
        "safetensors": (["export", large / "a", tmp_path / "a.safetensors"], 0),
        "hf": (["export", large / "b.pt", tmp_path / "hf", "--format", "hf", "--dtype", "bf16"], 0),
        "dcp": (["export", large / "a", tmp_path / "dcp", "--format", "dcp"], 0),
        "pt": (["export", large / "a", tmp_path / "a.pt"], 0),
        "large budget": (["export", large / "a", tmp_path / "b.pt"], 0, 4 * SIZE),
    }

    def growth(arguments, status, budget=BUDGET):
        for name in (
            "cli.diff",
            "cli.export",
        ):
            importlib.import_module(f"sharded_ckpt.{name}")
        importlib.import_module("torch.distributed.checkpoint")
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, mapped = status_of("VmRSS"), status_of("RssFile")
        cli(*arguments, "--memory-budget", budget, status=status)
        return status_of("VmHWM") - before - (status_of("RssFile") - mapped)  # torch's code is paged in on first use

    grown = {name: ranks.run(1, growth, *each, init=False)[0] for name, each in commands.items()}
    print({name: f"{size / MIB:.1f} MiB" for name, size in grown.items()})
    assert grown.pop("large budget") > SIZE * 0.2  # which shows that the measure works
    assert max(grown.values()) < 2 * BUDGET, grown
