"""Keeps a loader's workers alive through a scheduler's signal, since the last step before the save needs their batches.

SLURM and torchrun signal every process of a job. A worker still ends when its parent tells it to, or has gone.
"""

import functools
import importlib
import importlib.util
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

# Where each library's loader looks up the function that its workers run.
_MODULES = ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.stateful_dataloader")
_LOOP = "_worker_loop"
_stock_loops: dict[str, Callable[..., None]] = {}  # empty in a worker that was not forked from its rank


@functools.cache
def shield_loader_workers() -> None:
    """Those that start from now on."""
    for name in _MODULES if hasattr(signal, "sigwaitinfo") else ():  # not on macOS or Windows
        if importlib.util.find_spec(name.partition(".")[0]):
            _stock_loops[name] = getattr(module := importlib.import_module(name), _LOOP)
            setattr(module, _LOOP, functools.partial(_run_shielded, name))


def _run_shielded(module: str, *args: Any, **kwargs: Any) -> None:
    numbers, parent = {signal.SIGTERM, signal.SIGUSR1}, multiprocessing.parent_process()

    def wait_for_the_parent() -> None:
        while (sent := signal.sigwaitinfo(numbers)).si_signo != signal.SIGTERM or (
            parent and sent.si_pid != parent.pid
        ):
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # a Python handler is not told who sent a signal
    threading.Thread(target=wait_for_the_parent, name="ckpt-shield", daemon=True).start()
    (_stock_loops.get(module) or getattr(importlib.import_module(module), _LOOP))(*args, **kwargs)
