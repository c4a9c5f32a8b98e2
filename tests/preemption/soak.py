"""Interrupts every host's loop with signals, kills and lost disks, and checks each restart.

python -m tests.preemption.soak [--interruptions 200] [--seed 0]
"""

import argparse
import json
import os
import random
import signal
import tempfile
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch.distributed as dist

from sharded_ckpt.saving.file_save import FileSave
from sharded_ckpt.saving.folder_save import FolderSave
from tests.preemption.loops import LOOPS, Job
from tests.storage.states import nodes
from tests.support import ranks

STEPS, LIVES_IN_A_RUN = 250, 5


def note(journal, *event):
    if dist.get_rank() == 0:
        with open(journal, "a") as file:
            print(json.dumps(event), file=file)


def life(host, folder, options, journal, fault, victim, delay):
    """The fault comes a moment after the first step has begun."""

    def noting(stock):
        def write_and_commit(save):
            stock(save)
            if not save._request.is_supplement:
                note(journal, "committed", save._step, save.path.startswith("fast"))

        return write_and_commit

    class Losses(dict):
        def __setitem__(self, step, loss):
            note(journal, "loss", step, loss)
            if not self:
                if dist.get_rank() == victim:
                    threading.Timer(delay, os.kill, (os.getpid(), getattr(signal, fault))).start()
                if fault != "SIGTERM":  # as a launcher ends the others
                    threading.Timer(delay + 0.4, os._exit, (1,)).start()
            super().__setitem__(step, loss)

    for kind in (FileSave, FolderSave):
        kind.write_and_commit = noting(kind.write_and_commit)
    try:
        LOOPS[host](Job(folder, every=7, steps=STEPS, options=options, losses=Losses()))
    except SystemExit as ending:
        return ending.code


def soak(root, interruptions, seed=0):
    draw, counts, expected = random.Random(seed), Counter(), {}
    for number in range(interruptions):
        if number % LIVES_IN_A_RUN == 0:
            host, run = list(LOOPS)[(number // LIVES_IN_A_RUN + seed) % len(LOOPS)], Path(root, str(number))
            disks, committed, may_lose_a_disk = [0, 1], 0, False
            options = {"auto_resume": True, "save_on_signal": True, "local_dir": "fast", "local_every": 2}
            options["overlap"] = draw.random() < 0.5
            if host not in expected:
                whole = Job(Path(root, host), every=STEPS + 1, steps=STEPS, options={"auto_resume": True})
                expected[host] = ranks.run(2, LOOPS[host], whole)[0]
        if may_lose_a_disk and draw.random() < 0.5:
            disks = (
                draw.sample(disks, len(disks) - 1)
                + [10 * number, 10 * number + 1][: draw.choice((2, 3)) + 1 - len(disks)]
            )
            counts["lost disks"] += 1
        fault, journal = draw.choice(("SIGTERM", "SIGUSR1", "SIGKILL", "SIGKILL")), Path(root, f"{number}.journal")
        arguments = host, run / "durable", options, journal, fault, draw.randrange(len(disks)), draw.uniform(0, 0.6)
        may_die = () if fault == "SIGTERM" else range(len(disks))
        results = ranks.run(len(disks), life, *arguments, cwds=nodes(run, *disks), may_die=may_die, timeout=60)
        assert journal.exists(), f"{arguments} did not start"
        events = list(map(json.loads, journal.read_text().splitlines()))
        losses = {step: value for kind, step, value in events if kind == "loss"}
        assert min(losses) > committed, (arguments, "lost a committed step")
        assert losses == pytest.approx({step: expected[host][step] for step in losses}, rel=2e-3), arguments
        commits = [(step, is_local) for kind, step, is_local in events if kind == "committed"]
        committed, may_lose_a_disk = max([committed, *(step for step, _ in commits)]), any(each for _, each in commits)
        assert fault != "SIGTERM" or (results == [143] * len(disks) and committed == max(losses)), (arguments, results)
        counts[fault] += 1
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interruptions", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    from tests.preemption import soak as importable  # ranks find functions by their module's name

    with tempfile.TemporaryDirectory() as folder:
        print(dict(importable.soak(folder, given.interruptions, given.seed)))
