"""The one read schedule: a rank reads the files that it can see, and a rank that can see the others sends them.

A shared disk, rank-0 broadcast, node-local disks and replicas differ only in who can see which file.
"""

import functools
import secrets
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import torch
import xxhash

from sharded_ckpt.errors import CheckpointDamagedError, CheckpointError, explain, shared, some
from sharded_ckpt.formats.base import FileFacts
from sharded_ckpt.formats.foreign.source import ForeignSource
from sharded_ckpt.formats.native.manifest import MANIFEST
from sharded_ckpt.formats.native.source import NativeSource
from sharded_ckpt.loading import streams
from sharded_ckpt.loading.box_reader import BoxReader, Read, Request
from sharded_ckpt.loading.crcs import check_crcs
from sharded_ckpt.loading.finding import Checkpoint
from sharded_ckpt.memory import as_target, synchronize, view_of
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import whole
from sharded_ckpt.planning.reads import Overlap, choose_servers, overlaps, plan_streams
from sharded_ckpt.ranks.store_team import StoreTeam
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.state.stored import StoredTensor, Want
from sharded_ckpt.storage.base import Folder

# On a shared disk every host sees the same damaged file, and asking a thousand of them would not mend it.
_MAX_ATTEMPTS = 4
# Each server of the same ranks costs every one of them its connections.
_MAX_SERVERS = 8
_UNITS_FROM_A_DISK, _UNITS_FROM_A_BUCKET = 4, 6  # in one round of a stream
_MAX_FILES_TO_LIST = 1000

_Pending = tuple[int, Read]  # with its tensor's order in the file


class _VisibleFiles(NamedTuple):
    files: dict[str, bool]  # with whether a read of it has failed on this rank's disk
    flaws: dict[str, CheckpointError]  # files that are there but unusable


class Schedule:
    """Every rank makes one, with whatever it wants. Making it checks that all is there; `run` writes to the targets."""

    def __init__(self, team: Team, checkpoint: Checkpoint, options: Options, wants: Sequence[Want]) -> None:
        self._team = team
        self._checkpoint = checkpoint
        self._options = options
        self._targets = [want.target for want in wants]
        self._pending = plan_reads(checkpoint.path, wants)
        self._folder_of: dict[str, Folder] = {}
        self._sizes: dict[str, Mapping[str, int]] = {}
        self._looked_for: set[str] = set()
        self._flaws: dict[str, CheckpointError] = {}
        self._doubted: set[str] = set()
        self._assign()
        if isinstance(checkpoint.source, ForeignSource):
            # A server checks what it streams.
            reads = (read for name, each in self._pending.items() if not self._is_streamed(name) for _, read in each)
            check_crcs(team, checkpoint, reads, self._folder_of, options.chunk_bytes)

    def run(self) -> None:
        synchronize(self._targets)
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            failures = self._attempt()
            verdict = self._team.decide(
                [(name, self._folder_of[name].identity(), failure) for name, failure in failures.items()],
                lambda reports: [(rank, *failure) for rank, each in enumerate(reports) for failure in each],
            )
            if not verdict:
                synchronize(self._targets)
                return
            reader_of = {name: self._servers[name] for name in self._pending if self._is_streamed(name)}
            unfinished = {name for rank, name, *_ in verdict if rank == reader_of.get(name, self._team.rank)}
            self._note(verdict)
            if attempt == _MAX_ATTEMPTS:
                raise shared(self._flaws[verdict[0][1]])
            self._pending = {name: reads for name, reads in self._pending.items() if name in unfinished}
            self._assign()

    def _note(self, failures: list[tuple[int, str, str, CheckpointError]]) -> None:
        own_disk = functools.cache(lambda folder: folder.identity())
        for rank, name, disk, error in failures:
            self._flaws.setdefault(name, type(error)(f"{error} (Read by rank {rank}.)"))
            if name in self._folder_of and (rank == self._team.rank or own_disk(self._folder_of[name]) == disk):
                self._doubted.add(name)
                if isinstance(error, CheckpointDamagedError) or rank == self._team.rank:
                    del self._folder_of[name]

    def _assign(self) -> None:
        """Find a server for each wanted file that some rank cannot see, or that is to be read once for several."""
        self._look_for(self._pending)
        is_once = self._options.read_from == "once"
        own = {name: name in self._folder_of for name in self._pending if is_once or name not in self._folder_of}
        sought = self._team.decide(own, _sought)
        self._servers: dict[str, int] = {}
        if sought:
            self._look_for(self._listed([name for name in sought if not is_once or not sought[name]]))
            flaws = {name: self._flaws[name] for name in sought if name in self._flaws}
            offer = _VisibleFiles({name: name in self._doubted for name in sought if name in self._folder_of}, flaws)
            self._servers = self._team.decide(offer, functools.partial(self._choose, list(sought)))

    def _is_streamed(self, name: str) -> bool:
        """Whether this rank gets a file's boxes from its server's stream, even if it is the server."""
        return name in self._servers and (name not in self._folder_of or self._options.read_from != "auto")

    def _listed(self, names: list[str]) -> list[str]:
        """Narrow a long search with one listing. Rank 0 still opens each, in case the listing is stale."""
        if self._team.rank == 0 or len(names) < 16 or any("/" in name for name in names):
            return names
        present = {name for folder in self._checkpoint.folders for name in folder.files()}
        return [name for name in names if name in present]

    def _look_for(self, names: Iterable[str]) -> None:
        for name in names:
            facts = self._checkpoint.source.files.get(name)  # another rank's supplement may be unknown here
            for folder in () if name in self._looked_for or facts is None else self._checkpoint.folders:
                expected = facts and facts.size
                try:
                    size = self._sizes_in(folder).get(name) or folder.size(name)
                except OSError as error:
                    self._flaws.setdefault(name, CheckpointError(explain(error)))
                    continue
                if size is not None and expected in (None, size):
                    self._folder_of[name] = folder
                    break
                if size is not None:
                    self._flaws[name] = CheckpointDamagedError(
                        f"{folder / name} has {size} bytes, not {expected}: it is truncated or was replaced. "
                        "Restore it from a copy, or use an earlier checkpoint."
                    )
            self._looked_for.add(name)
            self._team.advance()

    def _sizes_in(self, folder: Folder) -> Mapping[str, int]:
        if folder.path not in self._sizes:
            # The folder of a single file may hold a great many others.
            source = self._checkpoint.source
            is_worth_it = (
                isinstance(source, NativeSource) and not source.is_one_file and len(source.files) < _MAX_FILES_TO_LIST
            )
            self._sizes[folder.path] = folder.sizes() if is_worth_it else {}
        return self._sizes[folder.path]

    def _choose(self, sought: list[str], offers: list[_VisibleFiles]) -> dict[str, int]:
        holders: defaultdict[str, list[int]] = defaultdict(list)
        for rank, offer in enumerate(offers):
            for name in offer.files:
                holders[name].append(rank)
        lost = [name for name in sought if name not in holders]
        if not lost:
            trusted = {
                name: [rank for rank in ranks if not offers[rank].files[name]] for name, ranks in holders.items()
            }
            return choose_servers({name: (trusted[name] or holders[name])[:_MAX_SERVERS] for name in holders})
        flaws = {name: flaw for offer in reversed(offers) for name, flaw in offer.flaws.items()}
        causes = [flaws[name] for name in lost if name in flaws][:3]
        if absent := [name for name in lost if name not in flaws]:
            causes.append(_missing_files(self._checkpoint, absent))
        is_damage = any(isinstance(each, CheckpointDamagedError) for each in causes)
        raise shared((CheckpointDamagedError if is_damage else CheckpointError)(" ".join(map(str, causes))))

    def _attempt(self) -> dict[str, CheckpointError]:
        """Returns the files that this rank failed to read."""
        team, options = self._team, self._options
        local_reader, server_reader = (
            BoxReader(team, self._checkpoint.source, self._folder_of, options) for _ in range(2)
        )
        local = {
            name: [read for _, read in each] for name, each in self._pending.items() if not self._is_streamed(name)
        }
        team.expect(sum(target.nbytes for reads in self._pending.values() for _, (_, target) in reads))
        tasks = local_reader.tasks(local)
        if self._servers:
            assert isinstance(team, StoreTeam)
            # gloo cannot use a store prefix twice.
            name, unit_bytes = team.decide(
                options.chunk_bytes, lambda each: (f"streams-{secrets.token_hex(4)}", min(each))
            )
            wanted = {
                file: streams.WantedParts(each, unit_bytes) for file, each in self._pending.items() if file not in local
            }
            digests = {
                file: xxhash.xxh3_128_digest(msgspec.msgpack.encode(list(each.places), enc_hook=str))
                for file, each in wanted.items()
            }
            mine = team.scatter(digests, functools.partial(plan_streams, servers=self._servers))
            round_bytes = unit_bytes * (_UNITS_FROM_A_BUCKET if server_reader.is_remote else _UNITS_FROM_A_DISK)
            tasks.append(functools.partial(streams.run, team, mine, name, wanted, server_reader, round_bytes))
        team.run(tasks)
        return server_reader.failures | local_reader.failures


def read_whole(
    team: Team, checkpoint: Checkpoint, options: Options, stored: Sequence[StoredTensor]
) -> list[torch.Tensor]:
    """New CPU tensors. Every rank calls this, each for what it wants."""
    tensors = [torch.empty(each.shape, dtype=each.dtype, device="cpu") for each in stored]
    wants = [Want(each, whole(each.shape), new) for each, new in zip(stored, tensors, strict=True) if new.numel()]
    Schedule(team, checkpoint, options, wants).run()
    return tensors


def _missing_files(checkpoint: Checkpoint, names: Sequence[str]) -> CheckpointError:
    origins = {name: checkpoint.source.files.get(name, FileFacts()).origin for name in names}
    listed = some(f"{name} (written by {origin})" if origin else name for name, origin in origins.items())
    more = "On node-local disks, save with replicas=2."
    if isinstance(checkpoint.source, NativeSource) and checkpoint.source.manifest.portable:
        more = f"If they were deleted on purpose, delete {MANIFEST} too, and the rest is read as the host's own."
    return CheckpointDamagedError(
        f"no rank can see {len(names)} of the files of {checkpoint.path}: {listed}. Bring back the disk that has them, "
        f"copy them to any rank's folder, or use an earlier checkpoint. {more}"
    )


def _sought(reports: list[dict[str, bool]]) -> dict[str, bool]:
    """From whether each rank sees a file that it wants: the files to be streamed, with whether all such ranks do."""
    counts = Counter(name for each in reports for name in each)
    unseen = {name for each in reports for name, is_seen in each.items() if not is_seen}
    return {name: name not in unseen for name in sorted(counts) if name in unseen or counts[name] > 1}


def plan_reads(path: str, wants: Sequence[Want]) -> dict[str, list[_Pending]]:
    """The reads that fill the wants, by file."""
    planned: dict[Hashable, list[Overlap] | None] = {}
    pending: defaultdict[str, list[_Pending]] = defaultdict(list)
    for stored, box, tensor, _ in wants:
        key = (id(stored.boxes), box)
        if (found := planned.get(key) or planned.setdefault(key, overlaps(stored.boxes, box))) is None:
            raise CheckpointDamagedError(
                f"the stored pieces of {stored.name} overlap or leave a gap, so {path} is damaged or was saved by only "
                "some ranks. Use another checkpoint."
            )
        target = as_target(tensor, box.size, stored.dtype)
        for piece, source, within in found:
            request = Request(stored.files[piece], stored.address(piece), stored.dtype, stored.boxes[piece], source)
            pending[request.file].append((stored.order, (request, view_of(target, within))))
    return pending
