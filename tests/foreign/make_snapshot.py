"""Writes snapshots.tar.gz with the real torchsnapshot 0.1.0, which is too old to be a dependency of the suite.

pip install --no-deps --target /tmp/snapshot torchsnapshot==0.1.0 'importlib_metadata<8' zipp aiofiles nest_asyncio
PYTHONPATH=/tmp/snapshot python -m tests.foreign.make_snapshot
"""

import os
import tarfile
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from tests.foreign.runs import SAVED_STEP, start
from tests.support import ranks

ARCHIVE = Path(__file__).with_name("snapshots.tar.gz")
TABLE = torch.arange(35.0).view(7, 5)


def sharded_table(dim, holders):
    from torch.distributed._shard import _shard_tensor
    from torch.distributed._shard.sharding_spec import ChunkShardingSpec

    return _shard_tensor(TABLE.clone(), ChunkShardingSpec(dim, [f"rank:{rank}/cpu" for rank in holders]))


def _take(root):
    from torchsnapshot import Snapshot, StateDict

    run, rank = start("ddp", 2), dist.get_rank()
    run.train(range(SAVED_STEP))
    tables = StateDict({"rows": sharded_table(0, [0, 1]), "a/b%": sharded_table(1, [0, 1])})
    own = StateDict(position=10 + rank, expert=torch.full((2,), float(rank)), pair=(rank, torch.ones(1)))
    odd = StateDict(values=[1.5, b"\xff", True, "x", None, {3: torch.ones(2, dtype=torch.complex64)}])
    state = {**run.state, "tables": tables, "own": own, "odd": odd}
    os.environ["TORCHSNAPSHOT_DISABLE_BATCHING"] = "1"
    Snapshot.take(str(root / "files"), state)
    del os.environ["TORCHSNAPSHOT_DISABLE_BATCHING"]
    os.environ["TORCHSNAPSHOT_MAX_CHUNK_SIZE_BYTES_OVERRIDE"] = "128"
    Snapshot.take(str(root / "batched"), state, replicated=["model/**", "optimizer/**", "scheduler/**"])


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE, "w:gz") as archive:
        ranks.run(2, _take, Path(scratch))
        archive.add(scratch, ".", filter=_anonymous)
