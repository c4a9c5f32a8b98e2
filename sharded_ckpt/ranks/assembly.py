"""Start an operation: check its arguments, and form the team that carries it out."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from sharded_ckpt.errors import CheckpointError, name_ranks, public_class
from sharded_ckpt.options import THIS_RANK_ONLY, Given, Options, parse_options
from sharded_ckpt.ranks.store_team import StoreTeam
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.reporting import warn
from sharded_ckpt.storage.paths import PathLike, as_text


def group_of(given: Given) -> dist.ProcessGroup | None:
    """The ranks that take part; None if this rank is alone."""
    group = parse_options({"process_group": given.get("process_group")}).process_group
    group = group or (dist.group.WORLD if dist.is_available() and dist.is_initialized() else None)
    return None if group in (None, THIS_RANK_ONLY) or group.size() == 1 else group


def global_rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def form_team(action: str, given: Given, lane: str = "") -> Team:
    timeout = Options.timeout
    with suppress(CheckpointError):  # `begin` reports it
        timeout = parse_options({"timeout": given.get("timeout")}).timeout
    if (group := group_of(given)) is None:
        return Team(action, (global_rank(),), timeout)
    return StoreTeam(action, group, timeout, lane)


def begin(team: Team, given: Given, earlier: CheckpointError | None) -> Options:
    """Perhaps only one rank has a bad option or an `earlier` save's error, so both are raised through the team."""
    with team.guarded():
        team.begin()
        if earlier is not None:
            raise public_class(earlier)(f"an earlier background save failed. {earlier}") from earlier
        return parse_options(given)


@contextmanager
def together(team: Team, given: Given, earlier: CheckpointError | None = None) -> Iterator[Options]:
    """Run a block on every rank. It succeeds on all of them, or raises the same error on all of them."""
    options = begin(team, given, earlier)
    with team.guarded():
        yield options
        team.finish()


def path_of_rank_0(paths: list[str]) -> str:
    if others := {rank: each for rank, each in enumerate(paths) if each != paths[0]}:
        warn(
            f"{name_ranks(others)} passed another path than rank 0, such as {next(iter(others.values()))}. "
            f"Using rank 0's: {paths[0]}"
        )
    return paths[0]


def agree_on_path(team: Team, path: PathLike) -> str:
    return team.decide(as_text(path), path_of_rank_0)


def may_look(team: Team, options: Options) -> bool:
    return team.rank == 0 or options.read_from != "rank0"
