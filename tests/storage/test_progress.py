"""What the user sees of a long save or load."""

import contextlib
import io
import logging
import os
import re
import sys
import time

import pytest
import torch.distributed as dist

from sharded_ckpt import reporting
from sharded_ckpt.storage import local
from tests.storage.states import before, loaded_step, save
from tests.support import ranks

ROWS = 40_000  # 10.2 MB


def slow_save_and_load(path, read_from="auto"):
    """Returns this rank's log."""
    reporting.QUIET_SECONDS = reporting.LOG_EVERY_SECONDS = 0.1
    before(local.FileWriter, "write", lambda *_: time.sleep(0.15))
    before(local.FileReader, "read_into", lambda *_: time.sleep(0.05))
    logger = logging.getLogger("sharded_ckpt")
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [logging.StreamHandler(log := io.StringIO())], False
    save(path, 1, ROWS)
    loaded_step(path, ROWS, read_from=read_from, memory_budget="4MiB")
    return log.getvalue()


@pytest.mark.parametrize(("size", "read_from"), [(1, "auto"), (2, "rank0")])
def test_rank_0_logs_the_progress_of_all_ranks(tmp_path, size, read_from):
    log, *others = ranks.run(size, slow_save_and_load, tmp_path, read_from)
    for verb in ("save", "load"):
        shares = [int(each) for each in re.findall(rf"Working to {verb} {tmp_path}: (\d+)%, .* of 10.2 MB", log)]
        assert len(set(shares)) > 1 and shares == sorted(shares), log
    assert not any(others) and "\r" not in log


def test_a_terminal_gets_one_line_that_is_redrawn_and_then_cleared(tmp_path):
    def job():
        screen, terminal = os.openpty()
        with open(terminal, "w") as stream, contextlib.redirect_stderr(stream):
            log = slow_save_and_load(tmp_path)
            print("end", file=sys.stderr, flush=True)
            shown = b""
            while not shown.endswith(b"end\r\n"):
                shown += os.read(screen, 2**16)
        dist.barrier()
        return shown.decode().removesuffix("end\r\n"), log

    (shown, log), (elsewhere, _) = ranks.run(2, job, env={"TERM": "xterm"})
    assert re.search(r"Checkpoint save .*/10.2 MB", shown) and "Checkpoint load" in shown
    assert shown.endswith("\x1b[2K") and shown.count("\n") == shown.count("\x1b[1A")  # each line is taken back
    assert "Working" not in log and not elsewhere


def test_a_quick_save_shows_no_progress(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(reporting, "QUIET_SECONDS", 60)  # on a busy machine nothing is quick
    monkeypatch.setattr(logging.getLogger("sharded_ckpt"), "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, "sharded_ckpt"):
        save(tmp_path, 1)
    assert {message.split()[0] for message in caplog.messages} == {"Saved"}
