"""Start an operation: check its arguments, and form the team that carries it out."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from sharded_ckpt.errors import CheckpointError, name_ranks
from sharded_ckpt.notices import warn
from sharded_ckpt.options import Options, parse_options
from sharded_ckpt.ranks import in_flight
from sharded_ckpt.ranks.store_team import StoreTeam
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.storage.paths import PathLike, as_text


def assemble(action: str, given: Mapping[str, Any], *, alone: bool = False) -> tuple[Team, Options]:
    """Begin an operation, once any background save has ended.

    That save's error and a bad option both go through the team, since perhaps only one rank has them.
    """
    # The exception is the group: without it there is no telling who the others are.
    group = parse_options({"process_group": given.get("process_group")}).process_group
    timeout = Options.timeout
    with suppress(CheckpointError):
        timeout = parse_options({"timeout": given.get("timeout")}).timeout
    earlier = in_flight.collect()
    distributed = dist.is_available() and dist.is_initialized()
    group = group or (dist.group.WORLD if distributed else None)
    if alone or group is None or group.size() == 1:
        team = Team(action, (dist.get_rank() if distributed else 0,), timeout)
    else:
        team = StoreTeam(action, group, timeout)
    with team.guarded():
        team.begin()
        if earlier is not None:
            raise CheckpointError(f"an earlier background save failed. {earlier}") from earlier
        return team, parse_options(given)


@contextmanager
def together(action: str, given: Mapping[str, Any], *, alone: bool = False) -> Iterator[tuple[Team, Options]]:
    """Run a block on every rank. It succeeds on all of them, or raises the same error on all of them."""
    team, options = assemble(action, given, alone=alone)
    with team.guarded():
        yield team, options
        team.finish()


def agree_on_path(team: Team, path: PathLike) -> str:
    """Rank 0's path, as it was typed."""

    def first(paths: list[str]) -> str:
        if others := {rank: each for rank, each in enumerate(paths) if each != paths[0]}:
            warn(
                f"{name_ranks(others)} passed another path than rank 0, such as {next(iter(others.values()))}. "
                f"Using rank 0's: {paths[0]}"
            )
        return paths[0]

    return team.decide(as_text(path), first)
