"""`doctor`: tries a cluster's network, storage and devices in the ways that a save and a load use them."""

import functools
import os
import secrets
import shutil
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import NamedTuple, TypeVar

import torch

from sharded_ckpt import api
from sharded_ckpt.cli import launch, screen
from sharded_ckpt.cli.screen import Line, Report
from sharded_ckpt.errors import CheckpointError, explain, name_ranks, some
from sharded_ckpt.formats.native.file_names import new_save_id
from sharded_ckpt.formats.native.folder import delete_below
from sharded_ckpt.memory import synchronize
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import Box
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.reporting import size_text
from sharded_ckpt.runs.probes import nearest_existing, pass_round_the_ring, require_writable
from sharded_ckpt.saving.commit import Commit
from sharded_ckpt.saving.saver import saver
from sharded_ckpt.saving.stage import Stage
from sharded_ckpt.state.shards import Shards, StandIn
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import as_text, open_folder

T = TypeVar("T")
OK, WARNING, FAILED = "ok", "warning", "failed"
_STEP_SECONDS, _ALL_SECONDS, _CLEANING_SECONDS = 12.0, 50.0, 4.0
_TRIAL_BYTES, _TRIAL_SECONDS, _CHUNK_BYTES = 64 * 2**20, 2.0, 2**20
_LITTLE_SPACE = 10**9
_NO_DELETING = "No deleting, so rotation fails. Allow it, or keep all checkpoints."
_DEVICE_FIX = "Check the driver, the free memory and CUDA_VISIBLE_DEVICES there, as with nvidia-smi."
Finding = tuple[str, str]  # a status, and a sentence


class Doctor:
    def __init__(self, path: str, options: Options) -> None:
        self.checks: list[Report] = []
        self.running = "start"
        self.rank, self._size = launch.rank_and_size()
        self._path, self._given = as_text(path), {"storage_options": options.storage_options, "timeout": _STEP_SECONDS}
        self._target = open_folder(self._path, options.storage_options)
        self._scratch: Folder | None = None
        self._leads_disk, self._may_delete = False, True

    def run(self) -> None:
        if not self._check("meeting", self._meet):
            return
        self._check("network", self._network)
        self._check("devices", self._devices)
        if self._check("writing", self._writing) and self._check("disks", self._disks):
            self._check("features", self._features)
            self._check("free space", self._free_space)
            self._check("speed", self._speed)
            self._check("save and load", self._round_trip)
        if self._scratch is not None:
            self._check("clean-up", self._clean_up)

    def _check(self, name: str, check: Callable[[], Finding]) -> bool:
        self.running = name
        try:
            status, detail = check()
        except Exception as error:
            status, detail = FAILED, explain(error)
        self.checks.append({"name": name, "status": status, "detail": detail})
        return status != FAILED

    def _on_all(self, action: str, work: Callable[[Team], T]) -> list[T]:
        """Each rank's result."""
        return saver.run(action, self._given, lambda team, _: team.decide(work(team), list))

    def _on_each_disk(self, action: str, work: Callable[[Team, Folder], T]) -> list[T]:
        def run(team: Team) -> list[T]:
            scratch = self._scratch
            assert scratch is not None
            return team.run([lambda: work(team, scratch)]) if self._leads_disk else []

        return [each for found in self._on_all(action, run) for each in found]

    def _meet(self) -> Finding:
        if self._size > 1:
            launch.join(2 * _STEP_SECONDS)
        self._hosts = self._on_all("meet", lambda team: socket.gethostname())
        return OK, f"{self._size} rank(s) on {len(set(self._hosts))} host(s): {some(dict.fromkeys(self._hosts))}."

    def _network(self) -> Finding:
        if self._size == 1:
            return OK, "One rank needs none."
        size = _TRIAL_BYTES // 16
        seconds = max(self._on_all("connect the ranks", lambda team: pass_round_the_ring(team, size)))
        return OK, f"Each rank reaches the next. The slowest link carried {_rate(size, seconds)}."

    def _devices(self) -> Finding:
        patient = self._given | {"timeout": 2 * _STEP_SECONDS}  # starting CUDA on many GPUs at once is slow
        copies = saver.run("copy from the device", patient, lambda team, _: team.decide(_copy_to_device(), list))
        if not (found := list(filter(None, copies))):
            return OK, "No accelerator is visible, so no copy was tried."
        if blind := [rank for rank, each in enumerate(copies) if each is None]:
            hosts = some(dict.fromkeys(self._hosts[rank] for rank in blind))
            return FAILED, f"No accelerator on {hosts} ({name_ranks(blind)}), though others have one. {_DEVICE_FIX}"
        slowest = _rate(_TRIAL_BYTES, max(each.seconds for each in found))
        detail = f"{len(found)} rank(s) copied to {found[0].kind} and back. The slowest download ran at {slowest}."
        if unpinned := [rank for rank, each in enumerate(found) if each.is_unpinned]:
            return WARNING, f"{detail} Pinning failed on {name_ranks(unpinned)}. Free host memory, or raise ulimit -l."
        return OK, detail

    def _writing(self) -> Finding:
        saver.run(
            f"write in {self._path}", self._given, functools.partial(require_writable, path=self._path, all_write=True)
        )
        return OK, f"Every rank may write in {self._path}."

    def _disks(self) -> Finding:
        def claim(team: Team) -> int:
            name, save_id = team.from_rank(0, (f".sharded-ckpt-doctor-{secrets.token_hex(4)}", new_save_id()))
            # In the nearest folder that exists, so that no other is left behind.
            self._scratch = nearest_existing(self._target).child(name)
            (commit := Commit(team, self._scratch, save_id)).claim()
            self._leads_disk = commit.leads_disk
            return commit.disks[team.rank]

        ranks_of: defaultdict[int, list[int]] = defaultdict(list)
        for rank, disk in enumerate(self._on_all(f"look at {self._path}", claim)):
            ranks_of[disk].append(rank)
        if len(ranks_of) == 1:
            return OK, "All ranks share one disk."
        listed = some(f"{name_ranks(ranks)} on {self._hosts[disk]}" for disk, ranks in ranks_of.items())
        return WARNING, f"{len(ranks_of)} separate disks: {listed}. Pass replicas=2 to survive the loss of one."

    def _features(self) -> Finding:
        lacking = {each for found in self._on_each_disk("try the storage", _lacking_features) for each in found}
        self._may_delete = _NO_DELETING not in lacking
        if lacking:
            return WARNING, " ".join(sorted(lacking))
        return OK, "Replacing and deleting work." if self._target.is_remote else "Renames, links and deletions work."

    def _free_space(self) -> Finding:
        if self._target.is_remote:
            return OK, "A URL does not say."
        free = min(self._on_each_disk("measure the free space", lambda _, folder: shutil.disk_usage(folder.path).free))
        if free >= _LITTLE_SPACE:
            return OK, f"{size_text(free)} on the fullest disk."
        return WARNING, f"Only {size_text(free)}. Make room for one checkpoint more than you keep."

    def _speed(self) -> Finding:
        if not self._may_delete:
            return OK, "Not timed, since the large file could not be deleted."

        def measure(team: Team, folder: Folder) -> tuple[float, float]:
            chunk, size, started = memoryview(bytearray(secrets.token_bytes(_CHUNK_BYTES))), 0, time.monotonic()
            with team.working(), folder.create("speed", _TRIAL_BYTES) as file:
                while size < _TRIAL_BYTES and time.monotonic() - started < _TRIAL_SECONDS:
                    file.write(chunk)
                    team.advance(len(chunk))
                    size += len(chunk)
            written = time.monotonic()
            with team.working(), closing(folder.open("speed")) as reader:
                reader.read_into(memoryview(bytearray(size)), 0)
            return size / (written - started), size / (time.monotonic() - written)

        write, read = map(min, zip(*self._on_each_disk("time the storage", measure), strict=True))
        return OK, f"One rank writes and syncs {_rate(write, 1)}, and reads {_rate(read, 1)}, perhaps from its cache."

    def _round_trip(self) -> Finding:
        assert self._scratch is not None
        length, path = 8 * self._size, self._scratch / "checkpoint"
        values = torch.arange(length, device="cpu")
        rows = (values[self.rank * 8 :][:8, None] * length + values).contiguous()
        columns = torch.zeros(length, 8, dtype=rows.dtype, device="cpu")

        def sharded(own: torch.Tensor, offset: tuple[int, int]) -> dict[str, StandIn]:
            box, peers = Box(offset, tuple(own.shape)), tuple(range(self._size))
            return {"weights": StandIn(Shards((length, length), own.dtype, (box,), (own,), peers))}

        api.save_async(path, sharded(rows, (self.rank * 8, 0)), **self._given).wait()
        api.load(path, sharded(columns, (0, self.rank * 8)), **self._given)
        expected = values[:, None] * length + values[self.rank * 8 :][:8]
        if not all(self._on_all("compare", lambda team: torch.equal(columns, expected))):
            return FAILED, "The values that were loaded are not those that were saved. Please report this as a bug."
        return OK, "A tensor was saved by rows and loaded by columns."

    def _clean_up(self) -> Finding:
        with suppress(CheckpointError):
            self._on_all("finish", lambda team: None)
        if not self._may_delete:
            return WARNING, self.what_is_left()
        self.remove_scratch()
        return OK, "Nothing is left behind."

    def what_is_left(self) -> str:
        return "" if self._scratch is None else f"Delete what is left in {self._scratch.path}."

    def remove_scratch(self) -> None:
        if self._scratch is not None and (self._leads_disk or self.rank == 0):
            delete_below(self._scratch, list(self._scratch.files_below()))
            self._scratch.remove_if_empty()


class _Copy(NamedTuple):
    kind: str
    seconds: float
    is_unpinned: bool


def _copy_to_device() -> _Copy | None:
    if (kind := torch.accelerator.current_accelerator(check_available=True)) is None:
        return None
    device = torch.device(kind.type, launch.local_rank() % torch.accelerator.device_count())
    values = torch.arange(_TRIAL_BYTES // 4, dtype=torch.int32, device="cpu")
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        synchronize([source := values.to(device)])
        (room,), started = (stage := Stage()).room_for([source]), time.monotonic()
        stage.copy([(room, source)], device_is_idle=True)
        seconds = time.monotonic() - started
    except RuntimeError as error:
        raise CheckpointError(f"{device} cannot be used ({str(error).splitlines()[0]}). {_DEVICE_FIX}") from error
    if not torch.equal(room, values):
        raise CheckpointError(f"Values changed on their way to {device} and back. {_DEVICE_FIX}")
    return _Copy(device.type, seconds, source.is_cuda and not room.is_pinned())


def _lacking_features(team: Team, folder: Folder) -> list[str]:
    folder.touch("first")
    trials: dict[str, Callable[[], object]] = {}
    if not folder.is_remote:
        folder.touch("second")
        trials = {
            "No symbolic links, so save_last='link' copies.": lambda: os.symlink("first", folder / "symbolic"),
            "No hard links, so hard_links=True saves nothing.": lambda: os.link(folder / "first", folder / "hard"),
            "No rename, so a portable file is written twice. For a mounted bucket, pass its URL instead.": lambda: (
                os.replace(folder / "second", folder / "first")
            ),
        }
    trials[_NO_DELETING] = lambda: folder.delete("first")
    lacking = []
    for consequence, trial in trials.items():
        try:
            trial()
        except OSError:
            lacking.append(consequence)
    return lacking


def _rate(size: float, seconds: float) -> str:
    return f"{size_text(int(size / max(seconds, 1e-9)))}/s"


def report(path: str, options: Options) -> tuple[Report, bool]:
    """Also returns whether a check is still stuck, as on a dead mount, where the process could not end by itself."""
    doctor = Doctor(path, options)
    (thread := threading.Thread(target=doctor.run, daemon=True)).start()
    try:
        thread.join(_ALL_SECONDS)
    except BaseException:
        doctor.remove_scratch()
        raise
    checks = list(doctor.checks)
    if is_stuck := thread.is_alive():
        name, cleaned = doctor.running, threading.Event()

        def clean() -> None:
            with suppress(OSError, CheckpointError):
                doctor.remove_scratch()
                cleaned.set()

        threading.Thread(target=clean, daemon=True).start()
        fix = _DEVICE_FIX if name == "devices" else "Check that the storage is mounted and that every rank is running."
        left = "" if cleaned.wait(_CLEANING_SECONDS) else doctor.what_is_left()
        detail = f"No answer within {_ALL_SECONDS:g} s. {fix} {left}".rstrip()
        checks.append({"name": name, "status": FAILED, "detail": detail})
    is_ok = all(each["status"] != FAILED for each in checks)
    return {"path": as_text(path), "rank": doctor.rank, "ok": is_ok, "checks": checks}, is_stuck


def render(report: Report) -> Iterator[Line]:
    rows = screen.table(
        ("check", "result", ""), ((each["name"], each["status"], each["detail"]) for each in report["checks"])
    )
    styles = ["bold", *({OK: "", WARNING: "yellow", FAILED: "red"}[each["status"]] for each in report["checks"])]
    yield from (Line(row.text, style) for row, style in zip(rows, styles, strict=True))
