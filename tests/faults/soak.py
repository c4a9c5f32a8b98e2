"""Sends SIGKILL to one rank of a saving job, or to all, at random moments, and checks what each kill leaves.

    python -m tests.faults.soak [--kills 1000] [--seed 0]

Each job first checks the disks that the last one was killed on, and then saves until it is killed in turn.
"""

import argparse
import contextlib
import itertools
import os
import random
import signal
import tempfile
import threading
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

import sharded_ckpt
from tests.storage.states import debris, loaded_step, nodes, save, state_at
from tests.support import ranks

ROWS = 2000


class Setup(NamedTuple):
    disks: str
    rotate: bool = False
    replicas: int = 1
    background: bool = False


SETUPS = {
    "overwrite": Setup("aa"),
    "rotation": Setup("aa", rotate=True),
    "background": Setup("aa", background=True),
    "node-local overwrite": Setup("ab"),
    "node-local rotation": Setup("ab", rotate=True),
    "replicas": Setup("ab", replicas=2),
}


def _returned(root):
    """The last step whose save returned on any rank."""
    return max(map(int, (root / "returned").read_text().split()), default=0)


def _check(root, setup):
    """Returns the step that survived, and what kind of moment the kill had come at."""
    untidy = any(len(os.listdir(folder)) not in (0, _files_per_disk(setup)) for folder in Path("run").iterdir())
    promised = _returned(root)
    path = sharded_ckpt.latest("run")
    step = loaded_step(path, ROWS)
    assert step in (promised, promised + 1), f"step {step} was found after step {promised} had been saved"
    assert path == _path_of(step, setup), f"{path} holds step {step}"
    return step, "committed but not returned" if step > promised else "mid-save" if untidy else "between saves"


def _files_per_disk(setup):
    return 1 + setup.disks.count("a") * setup.replicas


def _path_of(step, setup):
    return f"run/step-{step}" if setup.rotate else "run/last"


def _save(root, setup, step):
    if setup.background:
        sharded_ckpt.save_async(_path_of(step, setup), state_at(step, ROWS)).wait()
    else:
        save(_path_of(step, setup), step, ROWS, replicas=setup.replicas)
    with open(root / "returned", "a") as file:
        file.write(f"{step}\n")
    for old in (step - 2, step - 1) if setup.rotate else ():
        sharded_ckpt.remove(_path_of(old, setup))


def _life(root, setup, first):
    try:
        step, moment = (0, "") if first else _check(root, setup)
        started = time.monotonic()
        _save(root, setup, step + 1)
        seconds = time.monotonic() - started
        path = _path_of(step + 1, setup)
        # Files only: a removal that is killed just before its last step leaves an empty folder.
        left = debris(path) + [file for file in Path("run").glob("*/*") if file.parent != Path(path)]
        assert not left, f"the next save has left {left}"
        dist.barrier()
    except Exception:
        (root / f"failure-{dist.get_rank()}").write_text(traceback.format_exc())
        return
    with open(root / "ready", "a") as file:
        file.write(f"{dist.get_rank()},{os.getpid()},{seconds},{moment}\n")
    while len((root / "ready").read_text().splitlines()) < len(setup.disks):
        time.sleep(0.001)
    with contextlib.suppress(sharded_ckpt.CheckpointError):  # a survivor may notice the kill, and tidy up
        for later in itertools.count(step + 2):
            _save(root, setup, later)
    time.sleep(3600)


def _kill_one_job(root, setup, chance, first):
    """Returns what the job found of the kill before."""
    size = len(setup.disks)
    (root / "ready").write_text("")
    options = {"cwds": nodes(root, *setup.disks), "may_die": range(size)}
    job = threading.Thread(target=ranks.run, args=(size, _life, root, setup, first), kwargs=options)
    job.start()
    while len(lines := sorted((root / "ready").read_text().splitlines())) < size:
        job.join(0.002)
        assert job.is_alive(), "\n".join(file.read_text() for file in root.glob("failure-*")) or "the job hung"
    pids = [int(line.split(",")[1]) for line in lines]
    time.sleep(chance.uniform(0, float(lines[0].split(",")[2])))
    if chance.random() < 0.5:
        os.kill(pids.pop(chance.randrange(size)), signal.SIGKILL)
        time.sleep(chance.uniform(0, 0.05))  # the rest carry on, until their launcher ends them
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    job.join()
    return lines[0].split(",")[3]


def soak(root, kills, seed, report=lambda moments: None):
    """Counts the kills by the kind of moment that they came at. Raises if anything is lost."""
    chance, moments = random.Random(seed), Counter()
    for number, (name, setup) in enumerate(SETUPS.items()):
        (root / name).mkdir()
        (root / name / "returned").touch()
        _kill_one_job(root / name, setup, chance, first=True)
        for _ in range(number, kills, len(SETUPS)):
            moments[_kill_one_job(root / name, setup, chance, first=False)] += 1
        report(f"{name}: nothing lost; {moments.total()} kills so far")
    return moments


if __name__ == "__main__":
    from tests.faults import soak as importable  # so that ranks are sent its functions by name

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        counts = importable.soak(Path(scratch), arguments.kills, arguments.seed, lambda line: print(line, flush=True))
    print(f"{counts.total()} kills in {time.monotonic() - began:.0f} s, nothing lost: {dict(counts)}")
