"""What the ranks can see between them. Each file is parsed by one rank that has it, and all get the result.

Every rank runs the same format code on the same answers, so all arrive at the same source or the same error, whether
the files are on a shared disk, on rank 0's alone, or spread over nodes.
"""

import posixpath
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import NamedTuple, TypeVar

from sharded_ckpt.errors import CheckpointDamagedError, CheckpointError, explain, some
from sharded_ckpt.formats.base import FileFacts
from sharded_ckpt.formats.foreign.spans import DamagedFileError, Span, UnreadableError, damaged, parsing
from sharded_ckpt.planning.reads import choose_servers
from sharded_ckpt.ranks.team import AbortedError, Team
from sharded_ckpt.storage.base import Folder

T = TypeVar("T")


class Listing(NamedTuple):
    files: list[str]
    folders: list[str]


def _as_one(errors: Sequence[UnreadableError]) -> UnreadableError:
    kind = DamagedFileError if any(isinstance(each, DamagedFileError) for each in errors) else UnreadableError
    return kind(" ".join(map(str, errors)))


class FileFinder:
    """Names are relative to the checkpoint's folder. Every rank calls each method."""

    def __init__(self, team: Team, path: str, folder: Folder | None, *, weights_only: bool) -> None:
        self.team = team
        self.weights_only = weights_only
        self.files: dict[str, FileFacts] = {}  # those that the checkpoint is made of
        self._path = path
        self._readers: dict[str, int] = {}
        self._listings: dict[str, Listing] = {}
        self._folder = folder if team.first_on_disk(folder.identity() if folder else None) else None

    def where(self, name: str = "") -> str:
        return posixpath.join(self._path, name).rstrip("/") or "."

    def listing(self, prefix: str = "") -> Listing:
        """All that any disk has in a folder, whose name is empty or ends with a slash."""
        if "::" in prefix:  # fsspec would take the rest for another URL
            raise damaged(self.where(), f"it names the folder {prefix!r}")
        if prefix not in self._listings:
            folder = self._folder and (self._folder.child(prefix.rstrip("/")) if prefix else self._folder)
            with self.team.working():
                mine = Listing(folder.files(), folder.folders()) if folder else Listing([], [])
            self._listings[prefix] = self.team.decide(
                mine, lambda each: Listing(*(sorted(set().union(*names)) for names in zip(*each, strict=True)))
            )
        return self._listings[prefix]

    def find(self, names: Iterable[str], *, shards: bool = False) -> list[str]:
        """Look for files on every disk, and return those that none has.

        Where copies differ, the lowest rank's is used. `shards` must agree, since mixing saves would go unnoticed.
        """
        sought = [name for name in dict.fromkeys(names) if name not in self._readers]
        if not sought:
            return []
        seen = self._each(sought if self._folder else [], self._look)
        choice = self.team.decide(seen, lambda reports: self._choose(sought, reports, shards))
        if isinstance(choice, UnreadableError):
            raise choice
        self.files.update(choice[0])
        self._readers.update(choice[1])
        return [name for name in sought if name not in self._readers]

    def require(self, names: Iterable[str], *, shards: bool = False) -> None:
        if missing := self.find(names, shards=shards):
            raise self.lacking(missing)

    def lacking(self, names: Sequence[str]) -> UnreadableError:
        return DamagedFileError(
            f"no rank can see {len(names)} of the files of {self.where()}: {some(names)}. Bring back the disk that "
            "has them, copy them to any rank's folder, or use an earlier checkpoint."
        )

    def read(self, name: str, parse: Callable[[Span], T]) -> T:
        return self.read_all([name], parse)[0]

    def read_all(self, names: Sequence[str], parse: Callable[[Span], T], *, shards: bool = False) -> list[T]:
        self.require(names, shards=shards)

        def read(folder: Folder, name: str) -> T:
            with closing(folder.open(name)) as reader, parsing(self.where(name)):
                return parse(Span(reader, name, self.where(name), self.files[name].size or 0))

        mine = self._each([name for name in names if self._readers[name] == self.team.rank], read)
        results = self.team.decide(mine, lambda reports: {name: got for each in reports for name, got in each.items()})
        parsed = [results[name] for name in names]
        if failures := [each for each in parsed if isinstance(each, UnreadableError)]:
            raise _as_one(failures[:4])
        return [each for each in parsed if not isinstance(each, UnreadableError)]

    def _look(self, folder: Folder, name: str) -> FileFacts | None:
        if (size := folder.size(name)) is None:
            return None
        with closing(folder.open(name)) as reader:
            return FileFacts(size, fingerprint=Span(reader, name, self.where(name), size).fingerprint())

    def _choose(
        self, names: list[str], reports: list[dict[str, FileFacts | UnreadableError | None]], shards: bool
    ) -> tuple[dict[str, FileFacts], dict[str, int]] | UnreadableError:
        disks = [(rank, report) for rank, report in enumerate(reports) if report]
        facts, holders = {}, {}
        for name in names:
            copies = {rank: seen for rank, report in disks if isinstance(seen := report[name], FileFacts)}
            if not copies:
                if failure := next(
                    (seen for _, report in disks if isinstance(seen := report[name], UnreadableError)), None
                ):
                    return failure
                continue
            first = min(copies)
            facts[name] = copies[first]
            holders[name] = [rank for rank, seen in copies.items() if seen == facts[name]]
            if shards and len(holders[name]) < len(copies):
                return UnreadableError(
                    f"rank {first} and rank {min(copies.keys() - holders[name])} see different files at "
                    f"{self.where(name)}, so one is damaged or left from another save. Remove that one."
                )
        return facts, choose_servers(holders)

    def _each(self, names: Sequence[str], work: Callable[[Folder, str], T]) -> dict[str, T | UnreadableError]:
        """Failures are results too, so that every rank raises the same."""
        results: dict[str, T | UnreadableError] = {}
        waiting, lock, folder = list(reversed(names)), threading.Lock(), self._folder

        def next_name() -> str | None:
            with lock:
                return waiting.pop() if waiting else None

        def drain() -> None:
            assert folder is not None
            with self.team.working():
                for name in iter(next_name, None):
                    try:
                        results[name] = work(folder, name)
                    except AbortedError:
                        raise
                    except (OSError, CheckpointError) as error:
                        is_damage = isinstance(error, CheckpointDamagedError)
                        results[name] = (DamagedFileError if is_damage else UnreadableError)(explain(error))
                    self.team.advance()

        if names and folder is not None:
            self.team.run([drain] * min(len(names), folder.parallel_reads))
        return results
