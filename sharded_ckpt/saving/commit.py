"""The steps that keep a path wholly old or wholly new, even when two jobs save to it at once.

A save starts by creating a claim, and commits by renaming that claim to be the manifest. To clear away other saves'
files it lists them, commits, deletes their claims, and then checks that it is still the checkpoint on every disk: after
that, none of them can become it. S3 cannot rename, so there a save commits only if nobody has since it began.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.native.file_names import PREFIX, SaveFile, claim_name, part_name, save_files
from sharded_ckpt.formats.native.folder import delete_claims, delete_files, delete_supplements
from sharded_ckpt.formats.native.stock_files import waiting_parts
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.reporting import log
from sharded_ckpt.storage.base import Folder

IN_DOUBT = " The path holds what it held before, or the whole new checkpoint."


class RivalSaveError(CheckpointError):
    """Another job came between, so this save has not been committed on this disk and never can be."""


class Commit:
    """One rank's part in publishing the files of one save or export, or in deleting them if it fails."""

    def __init__(self, team: Team, folder: Folder, save_id: str, prefix: str = PREFIX) -> None:
        self.folder, self.save_id = folder, save_id
        self.disks: list[int] = []  # each rank's disk, named by its lowest rank
        self.may_be_published = False  # a manifest may come to name this rank's files, which must then stay
        self._team, self._prefix = team, prefix
        self._claim = claim_name(save_id, team.rank, prefix)
        self._made_folder = False

    @property
    def leads_disk(self) -> bool:
        return self._team.rank == 0 or self._team.rank in self.disks

    def claim(self) -> None:
        """Ranks share a disk if they see each other's claims. Those names are new, so no cached miss can hide them."""
        team, folder = self._team, self.folder
        if (kind := folder.kind()) == "file":
            raise CheckpointError(
                f"{folder.path} is a file, and a checkpoint is a folder. Move it, or choose another path."
            )
        self._made_folder = kind == "missing"
        folder.make()
        if team.rank == 0:
            self._create_claim()
        self._made_folder = team.decide(self._made_folder, any)  # and rank 0's claim now exists
        with_rank_0 = team.rank == 0 or folder.size(claim_name(self.save_id, 0, self._prefix)) is not None
        if not with_rank_0:
            self._create_claim()
        if team.decide(with_rank_0, all):  # otherwise every other disk's claims now exist
            self.disks = [0] * team.size
            return
        leader = 0 if with_rank_0 else min([team.rank, *(each.claimant for each in self._files() if each.claimant)])
        self.disks = team.decide(leader, _settled)

    def publish_manifest(self, data: bytes, stock_names: Sequence[str], *, keep_supplements: bool) -> None:
        """Put the manifest on every disk, and then delete what it replaces. Only a disk's leader needs `data`."""
        team, several_disks = self._team, any(self.disks)
        others = []
        if self.leads_disk:
            with self._claim_needed():
                self.folder.reserve(self._claim, data)
            others = self._files(own=False)
        if several_disks:
            team.barrier()  # every copy is synced, and every disk had room for the manifest
        team.advance()
        self.may_be_published, team.caveat = True, IN_DOUBT
        if several_disks:
            team.barrier()  # no rank will delete its files now, whatever goes wrong
        if self.leads_disk:
            try:
                with self._claim_needed():
                    self.folder.publish(self._claim, manifest.MANIFEST, data)
            except RivalSaveError:
                self.may_be_published, team.caveat = several_disks, ""
                raise
        if several_disks:
            team.barrier()  # every disk has the new manifest, so the old save is no longer needed
        # A save that still had its claim may yet commit there, so its files are left for the next save to delete.
        spared = {each.save_id for each in others if each.claimant is not None and self.folder.publishes_late}
        obsolete = [each for each in others if each.claimant is None and each.save_id not in spared]
        self._clear_away(obsolete, keep_supplements=keep_supplements)
        if self.leads_disk and stock_names:
            self._name_stock_files(stock_names)

    def shut_out_rivals(self) -> None:
        """Where no manifest says which files are current, the later of two writers deletes the other's at once."""
        delete_claims(self.folder, self._prefix, own=self.save_id, keep_own=True)
        delete_files(self.folder, self._files(own=False))

    def publish_files(self, renames: Mapping[str, str], replaced: Iterable[str]) -> None:
        """Delete the files that are `replaced`, and rename ours, each in the order given."""
        with self._claim_needed():
            if self.folder.size(self._claim) is None:
                raise FileNotFoundError
            for name in replaced:
                self.folder.delete(name)
            for part, name in renames.items():
                self.folder.child(name).parent().make()
                self.folder.rename(part, name)
        self.folder.discard(self._claim)
        self.folder.sync()

    def abandon(self, written: Iterable[str]) -> None:
        """Delete what a failed save left. What cannot be deleted now goes at the next save."""
        if self.may_be_published:
            return
        with suppress(Exception):
            for name in written:
                self.folder.delete(name)
            delete_files(self.folder, self._files() if self.leads_disk else ())
            self.folder.delete(self._claim)
        if self._made_folder:
            self.folder.remove_if_empty()

    def _create_claim(self) -> None:
        self.folder.watch(manifest.MANIFEST)
        self.folder.touch(self._claim)

    def _files(self, *, own: bool = True) -> list[SaveFile]:
        return [each for each in save_files(self.folder.files(), self._prefix) if (each.save_id == self.save_id) == own]

    def _clear_away(self, obsolete: list[SaveFile], *, keep_supplements: bool) -> None:
        is_current = not self.leads_disk
        with self._only_a_warning():
            if self.leads_disk:
                delete_claims(self.folder, own=self.save_id)
                is_current = (head := manifest.peek(self.folder)) is not None and head[1] == self.save_id
        if any(self.disks):
            # Another job may have won on some disks, and need those files.
            is_current = self._team.decide(is_current, all)
        with self._only_a_warning():
            if is_current and self.leads_disk:
                delete_files(self.folder, obsolete, self._team.advance)
                delete_supplements(self.folder, lambda each: not keep_supplements)

    def _name_stock_files(self, names: Sequence[str]) -> None:
        """Our reader finds them under either name. For stock, the old ones all go first, so that none are mixed."""
        present = waiting_parts(self.folder, self.save_id)  # none, if another job has committed since
        parts = {
            part: name for number, name in enumerate(names) if (part := part_name(self.save_id, number)) in present
        }
        for name in reversed(parts.values()):
            self.folder.discard(name)
        self.folder.sync()
        for part, name in parts.items():
            (parent := self.folder.child(name).parent()).make()
            with suppress(FileNotFoundError):
                self.folder.rename(part, name)
            if "/" in name:
                parent.sync()
        self.folder.sync()

    @contextmanager
    def _claim_needed(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise RivalSaveError(
                f"another job saved to {self.folder.path}, or removed it, while this save was writing. "
                "Give each job a path of its own."
            ) from None

    @contextmanager
    def _only_a_warning(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            log.warning("Saved %s, but could not delete the files that it replaced: %s", self.folder.path, error)


def _settled(leaders: list[int]) -> list[int]:
    """A stale listing can make a rank follow one that follows another."""
    for rank, leader in enumerate(leaders):
        leaders[rank] = leaders[leader]
    return leaders
