"""Runs a function on N real gloo ranks.

Ranks are forked from a server that has imported the heavy libraries once, so starting them takes a fraction of a
second and no state leaks between tests.
"""

import contextlib
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "AWS_EC2_METADATA_DISABLED": "true",
    "TOKENIZERS_PARALLELISM": "false",
    "DS_ACCELERATOR": "cpu",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # or an older torch starts a pool of compilers in each process
}
os.environ.update(ENVIRONMENT)
# TCPStore looks up the name of each address that connects. Ranks must not ask a name server, or wait for one.
NO_DNS = {"RES_OPTIONS": "attempts:0"}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])
# The fork server finds its preloaded module through this, whatever the working directory.
ROOT = Path(__file__).parents[2]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


class Died:
    """The result of a rank that ended without one."""

    def __init__(self, exitcode):
        self.exitcode = exitcode

    def __repr__(self):
        return f"Died({self.exitcode})"


def free_port():
    """Below the ports that the kernel hands out, and apart from other test workers', so that it stays free."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    while True:
        port = 10000 + 16 * secrets.randbelow(1200) + worker % 16
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def run(world_size, function, *args, timeout=120, init=True, cwds=None, env=None, may_die=(), **kwargs):
    """Call `function(*args, **kwargs)` on each rank, and return the results in rank order.

    `init=False` leaves the process group to the function. `cwds` gives each rank a working directory, which makes a
    relative path a separate disk. Ranks in `may_die` are not waited for, and give `Died` if they have no result.
    """
    payload = cloudpickle.dumps((function, args, kwargs))
    shared = {"MASTER_PORT": str(free_port()), "WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size)}
    with tempfile.TemporaryDirectory() as scratch:
        logs = [Path(scratch, f"rank-{rank}.log") for rank in range(world_size)]
        pipes, processes = [], []
        for rank in range(world_size):
            receiver, sender = _context.Pipe(duplex=False)
            variables = {**shared, **NO_DNS, "RANK": str(rank), "LOCAL_RANK": str(rank), **(env or {})}
            cwd = cwds[rank] if cwds else scratch
            process = _context.Process(target=_rank_main, args=(payload, variables, init, str(cwd), logs[rank], sender))
            process.start()
            sender.close()
            pipes.append(receiver)
            processes.append(process)
        try:
            outcomes = _collect(pipes, processes, timeout, may_die)
        finally:
            for process in processes:
                process.kill()
                process.join()
        failed = [rank for rank, (ok, _) in outcomes.items() if not ok and rank not in may_die]
        if failed:
            raise AssertionError(
                "\n".join(
                    f"===== rank {rank} =====\n{outcomes[rank][1] if rank in failed else 'returned'}\n"
                    f"{logs[rank].read_text(errors='replace')[-4000:] if logs[rank].exists() else ''}"
                    for rank in range(world_size)
                )
            )
        return [
            outcomes[rank][1] if outcomes[rank][0] else Died(processes[rank].exitcode) for rank in range(world_size)
        ]


def _collect(pipes, processes, timeout, may_die):
    outcomes = {}
    deadline = time.monotonic() + timeout
    while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in outcomes]:
        if all(pipes.index(pipe) in may_die for pipe in waiting) and len(may_die) < len(pipes):
            deadline = min(deadline, time.monotonic() + 0.5)
        ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
        if not ready:
            for pipe in waiting:
                rank = pipes.index(pipe)
                outcomes[rank] = (False, "still running at the time limit, or after another rank failed")
                with contextlib.suppress(ProcessLookupError):
                    os.kill(processes[rank].pid, signal.SIGUSR1)  # dumps its stacks into its log
            time.sleep(0.2)
        for pipe in ready:
            rank = pipes.index(pipe)
            try:
                outcomes[rank] = cloudpickle.loads(pipe.recv_bytes())
            except EOFError:
                processes[rank].join(5)
                outcomes[rank] = (False, f"died with exit code {processes[rank].exitcode}")
            if not outcomes[rank][0] and rank not in may_die:
                deadline = min(deadline, time.monotonic() + 3)  # the others may be waiting for it
    return outcomes


def _rank_main(payload, variables, init, cwd, log, pipe):
    with open(log, "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    for name, value in variables.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    os.makedirs(cwd, exist_ok=True)
    os.chdir(cwd)
    torch.set_num_threads(1)
    try:
        if init:
            dist.init_process_group("gloo", timeout=timedelta(seconds=60))
        function, args, kwargs = cloudpickle.loads(payload)
        outcome = cloudpickle.dumps((True, function(*args, **kwargs)))
    except BaseException:
        outcome = cloudpickle.dumps((False, traceback.format_exc()))
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send_bytes(outcome)
    time.sleep(3600)  # rank 0 hosts the store, so every rank stays until the test ends them all


def error_of(function, *args, **kwargs):
    """The message of the CheckpointError that a call must raise."""
    from sharded_ckpt import CheckpointError

    try:
        function(*args, **kwargs)
    except CheckpointError as error:
        return str(error)
    raise AssertionError(f"{function} did not raise")


def the_same(results):
    """The one result that every rank gave."""
    assert all(result == results[0] for result in results), results
    return results[0]


@contextlib.contextmanager
def our_warnings():
    """Collects the messages of the warnings that this project raises in the block."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(each.message) for each in caught if "_ckpt" in Path(each.filename).parent.as_posix()]


def command(arguments, cwd, *, status=0, timeout=400, **variables):
    """Run a program of this environment, such as `python` or `accelerate`, and return its stdout, then its stderr."""
    program, *rest = map(str, arguments)
    environment = {**os.environ, **NO_DNS, "MASTER_PORT": str(free_port()), **variables}
    # In a session of its own, so that a launcher's workers can be ended with it.
    with subprocess.Popen(
        [Path(sys.executable).parent / program, *rest],
        cwd=cwd,
        env={name: value for name, value in environment.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,  # apart, so that a log line cannot land inside a printed one
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = "".join(process.communicate(timeout=timeout))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == status, f"{output[:3000]}\n...\n{output[-6000:]}"
    return output
