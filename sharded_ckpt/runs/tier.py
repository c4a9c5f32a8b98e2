"""A run's fast tier: its checkpoints on the nodes' own disks, and their way to the durable folder."""

import os
import re
import secrets
import threading
from collections.abc import Callable
from contextlib import closing, suppress

import xxhash

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.base import FileStream, OutputFile, small_file
from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.native.file_names import new_save_id
from sharded_ckpt.formats.native.folder import delete_below
from sharded_ckpt.options import Given, Options
from sharded_ckpt.ranks.assembly import form_team, together
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.reporting import log
from sharded_ckpt.saving.commit import Commit
from sharded_ckpt.saving.saver import saver
from sharded_ckpt.saving.worker import Job, Worker
from sharded_ckpt.saving.write import write_file
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import open_folder

RUN_ID = "sharded_ckpt.run"


def open_tier(team: Team, options: Options, durable: str) -> tuple[str, int]:
    """The run's local folder, and how many disks it is on.

    Its name has an ID that is kept in the durable folder, so a run that starts over at the same path has a new one.
    """
    folder = open_folder(team.from_rank(0, durable), options.storage_options)
    with suppress(OSError):  # perhaps only rank 0 saves there
        folder.make()
    team.barrier()
    looks = team.first_on_disk(folder.identity())
    own = (folder.read(RUN_ID, 64) or b"").decode(errors="replace").strip() if looks else ""
    run = team.decide(own, lambda each: next(filter(re.compile("[0-9a-f]{16}").fullmatch, each), secrets.token_hex(8)))
    if own != run and (looks or team.rank == 0):  # on every disk, since rank 0's may be the one that is lost
        with suppress(*[OSError] * bool(team.rank)):
            folder.make()
            folder.delete(RUN_ID)
            write_file(folder, small_file(RUN_ID, f"{run}\n".encode()), 0, team.advance)
    place = folder.path if folder.is_remote else os.path.realpath(folder.path)
    runs = team.from_rank(0, f"{options.local_dir}/sharded-ckpt-{xxhash.xxh3_64_hexdigest(os.fsencode(place))}")
    claim = Commit(team, local := open_folder(f"{runs}/{run}", {}), new_save_id())
    claim.claim()
    claim.abandon(())
    for name in local.parent().folders() if claim.leads_disk else ():
        if name != run and re.fullmatch("[0-9a-f]{16}", name):  # an earlier run at this path, which nothing can resume
            delete_below(earlier := local.parent().child(name), list(earlier.files_below()))
            earlier.remove_if_empty()
    return f"{runs}/{run}", len(set(claim.disks))


class Drain:
    """Copies local checkpoints to the durable folder, on a thread and in a lane of its own so that saves can go on."""

    def __init__(self, given: Given) -> None:
        self._given, self._worker = given, Worker()
        self._jobs: list[Job[None]] = []
        with suppress(RuntimeError):  # during shutdown
            threading._register_atexit(self._wait_at_shutdown)  # type: ignore[attr-defined]

    def start(self, local: str, durable: str, then: Callable[[Team, Options], None]) -> None:
        """Every rank calls this, once the local one has committed. It may be deleted from then on."""
        source = open_folder(local, {})
        data = manifest.read_bytes(source) or b""
        record, team = manifest.decode(data, local), form_team(f"copy {local} to {durable}", self._given, "-drain")
        own = [each for each in record.files if each.rank == team.rank]
        source.hold(each.name for each in own)

        def drain(job: Job[None]) -> None:
            try:
                with together(team, self._given) as options:
                    team.progress.on_terminal = False
                    target = open_folder(team.from_rank(0, durable), options.storage_options)
                    _copy(Commit(team, target, record.save_id), team, options, source, own, data)
                    then(team, options)
            finally:
                source.release()
            if team.rank == 0:
                log.info("Copied %s to %s", local, durable)

        self._jobs.append(self._worker.start(Job(drain)))

    def wait(self) -> None:
        saver.settle()
        while self._jobs:
            self._jobs[0].ended.wait()
            if (error := self._jobs.pop(0).error) is not None:
                raise error

    def _wait_at_shutdown(self) -> None:
        saver.wait_until_idle()
        if self._jobs:
            try:
                self.wait()
            except CheckpointError as error:
                log.error("%s", error)


def _copy(commit: Commit, team: Team, options: Options, source: Folder, own: list[manifest.File], data: bytes) -> None:
    def copy(file: manifest.File) -> None:
        def fill(stream: FileStream) -> None:
            buffer = memoryview(bytearray(options.chunk_bytes))
            with closing(source.open(file.name)) as reader:
                for start in range(0, file.size, len(buffer)):
                    reader.read_into(chunk := buffer[: file.size - start], start)
                    stream.write(chunk)

        with team.working():
            write_file(commit.folder, OutputFile(file.name, fill, file.size), options.memory_budget, team.advance)

    try:
        commit.claim()
        if commit.leads_disk:
            commit.folder.sync_name()
        team.expect(sum(each.size for each in own))
        team.run([lambda: list(map(copy, own))])
        commit.may_be_published = team.rank != 0 and not any(commit.disks)
        team.barrier()
        commit.publish_manifest(data, (), keep_supplements=False)
    except BaseException:
        commit.abandon(each.name for each in own)
        raise
