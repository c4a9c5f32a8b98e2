"""Which of a catalogue's checkpoints a run resumes from."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from sharded_ckpt.errors import CheckpointDamagedError, shared, some
from sharded_ckpt.formats.native.folder import Status
from sharded_ckpt.options import Options
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.reporting import warn
from sharded_ckpt.runs.catalogue import Listed, examine, scan_levels, without_parts

_NO_STEP = -1  # sorts below every step


def latest_of_any_tool(team: Team, path: str, options: Options) -> Listed | None:
    """A deeper level counts only if the ones above it have no checkpoint."""
    skipped: list[Listed] = []
    for level in scan_levels(team, path, options):
        for candidate in _candidates(team, level, options):
            if candidate.is_whole:
                if "/" in candidate.name and team.rank == 0:
                    warn(f"{path} holds no checkpoint of its own. The newest in a folder below it is {candidate.path}.")
                return first_whole(team, [candidate], skipped)
            skipped.append(candidate)
        if any(each.state is Status.DAMAGED for each in skipped):
            break
    return first_whole(team, [], skipped)


def first_whole(team: Team, candidates: Iterable[Listed], skipped: Sequence[Listed] = ()) -> Listed | None:
    """None only if nothing was ever committed: a run must not start again because its checkpoints are broken."""
    found = None
    for candidate in candidates:
        if candidate.is_whole:
            found = candidate
            break
        skipped = [*skipped, candidate]
    listed = some((f"{each.path} ({each.flaw or 'incomplete'})" for each in skipped), 4)
    if found is None and _shows_a_commit(skipped):
        fix = "Bring back any disk that is missing, or delete them to start from scratch."
        raise shared(CheckpointDamagedError(f"no checkpoint there is complete: {listed}. {fix}"))
    if skipped and team.rank == 0:
        if found is None:
            warn(f"There is no checkpoint to resume from, so the run starts afresh. Skipped: {listed}.")
        else:
            warn(f"The latest complete checkpoint is {found.path}. Skipped: {listed}.")
    return found


def _shows_a_commit(skipped: Sequence[Listed]) -> bool:
    """A rank adds supplements to a second save only once rank 0 has had its chance to commit the first."""
    return (
        any(each.state is Status.DAMAGED for each in skipped) or sum(each.has_only_supplements for each in skipped) > 1
    )


def _candidates(team: Team, level: list[Listed], options: Options) -> Iterator[Listed]:
    """Examined, best first. Nothing says that another tool's file belongs to this run, so it has to prove more."""
    foreign = [each for each in level if each.state is Status.FOREIGN]
    ours = None
    for listed in (each for each in level if each.state is not Status.FOREIGN):
        candidate = examine(team, listed, options) if listed.state is Status.COMMITTED else listed
        if candidate.is_whole:
            ours = candidate
            break
        yield candidate
    if ours is not None:
        foreign = [each for each in foreign if each.saved_at > ours.saved_at or (each.number or 0) > (ours.number or 0)]
    examined = [
        each
        for each in without_parts([examine(team, each, options) for each in foreign])
        if each.state is not Status.NONE
    ]
    steps = {each.name: _step_of(each) for each in examined}
    own_step = _step_of(ours) if ours is not None and examined else _NO_STEP
    for other in sorted(examined, key=lambda each: (steps[each.name], each.saved_at), reverse=True):
        if ours is None and steps[other.name] == _NO_STEP:
            yield dataclasses.replace(other, state=Status.NONE, flaw="neither it nor its name gives a step")
        elif ours is None or (steps[other.name] > own_step and not other.is_whole):
            yield other
        elif steps[other.name] > own_step:
            doubt = _doubt_about(other, ours) if own_step != _NO_STEP else f"{ours.name} gives no step to compare with"
            yield dataclasses.replace(other, state=Status.NONE, flaw=doubt) if doubt else other
    if ours is not None:
        yield ours


def _step_of(listed: Listed) -> int:
    step = listed.opened.step() if listed.opened is not None and listed.is_whole else None
    return step.number if step is not None else _NO_STEP if listed.number is None else listed.number


def _doubt_about(other: Listed, ours: Listed) -> str:
    """Why another tool's checkpoint of a higher step may not be the continuation of ours."""
    assert other.opened is not None and ours.opened is not None
    if other.saved_at <= ours.saved_at:
        return f"its step is higher, but it is older than {ours.name}"
    lacking = [str(key) for key in ours.opened.source.entries() if key not in other.opened.source.entries()]
    return f"its step is higher, but it has no {some(lacking, 4)}" if lacking else ""
