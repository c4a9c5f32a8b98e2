"""Runs several checks on one set of ranks, since importing DeepSpeed costs each rank more than most checks do."""

import torch.distributed as dist

import sharded_ckpt
from tests.support import ranks
from tests.support.training import stored_by_name


def run_checks(world_size, folder, *checks):
    """Each check is called on every rank with a folder of its own, and its name is in any traceback."""
    ranks.run(world_size, _each, world_size, folder, checks, timeout=400)


def _each(world_size, folder, checks):
    assert dist.get_world_size() == world_size
    for check in checks:
        check(folder / check.__name__)


def contents(path):
    tree = sharded_ckpt.read(path)
    return stored_by_name(tree["model"], tree["optimizer"])
