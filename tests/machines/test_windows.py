"""Windows, simulated: its Python lacks some names, and it can neither open a folder nor replace an open file."""

import ntpath
import types

from sharded_ckpt.storage import paths
from tests.support import ranks

SCRIPT = """
import concurrent.futures.thread, multiprocessing, os, signal, sys
import numpy, psutil, rich.console, torch, torch.distributed, typer

del os.register_at_fork, os.O_NONBLOCK, os.preadv, os.posix_fadvise, signal.SIGPIPE, signal.SIGUSR1, signal.SIGCHLD
sys.modules.update(fcntl=None, resource=None)

def unless(is_refused, call):
    def checked(*args):
        if is_refused(*args):
            raise PermissionError(13, "Access is denied", args[0])
        return call(*args)
    return checked

def is_open(*names):
    return not {each.path for each in psutil.Process().open_files()}.isdisjoint(map(os.path.abspath, names))

os.open = unless(lambda path, *_: os.path.isdir(path), os.open)
os.replace, os.unlink = unless(is_open, os.replace), unless(is_open, os.unlink)

import sharded_ckpt, sharded_ckpt.cli.doctor, sharded_ckpt.cli.export

for folder, options in {"one file": {"portable": True}, "folders": {"async_save": True}}.items():
    for stop in (3, 5):
        state = {"weights": torch.zeros(2**19), "step": 0}
        with sharded_ckpt.Checkpointer(folder, every=1, keep=1, save_on_signal=True, **options) as checkpoints:
            checkpoints.resume(state)
            for step in range(state["step"], stop):
                state["weights"] += 1
                checkpoints.step(step + 1, state)
    (name,) = os.listdir(folder)
    sharded_ckpt.save(path := f"{folder}/{name}", sharded_ckpt.read(path), portable=name.endswith(".pt"))
    print(name, sharded_ckpt.read(path)["weights"].mean().item())
"""


def test_one_process_saves_loads_overwrites_and_rotates(tmp_path):
    output = ranks.command(["python", "-c", SCRIPT], tmp_path)
    assert "step-5.pt 5.0" in output and "step-5 5.0" in output


def test_backslashes_separate_folders(monkeypatch):
    monkeypatch.setattr(paths, "os", types.SimpleNamespace(sep=ntpath.sep, fsdecode=str))
    assert paths.as_text("C:\\runs\\last.ckpt\\") == "C:/runs/last.ckpt"
