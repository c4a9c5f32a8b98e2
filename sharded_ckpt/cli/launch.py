"""Joins the other processes of whichever launcher started this one."""

import os
import re
from datetime import timedelta

import torch.distributed as dist

from sharded_ckpt.errors import CheckpointError

# The rank and the world size: of torchrun, Accelerate and DeepSpeed; of Open MPI; of other MPIs; of srun.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def rank_and_size() -> tuple[int, int]:
    found = (pair for pair in _VARIABLES if all(map(os.environ.get, pair)))
    return next(((int(os.environ[rank]), int(os.environ[size])) for rank, size in found), (0, 1))


def local_rank() -> int:
    names = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
    return int(next(filter(None, map(os.environ.get, names)), 0))


def join(seconds: float) -> None:
    """Only the store is connected, so that a fault between the ranks is left for our own links to explain."""
    rank, size = rank_and_size()
    # The first host of `gpu[03-06,09],login1` is `gpu03`.
    nodes = re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ.get("SLURM_STEP_NODELIST", "")).partition(",")[0]
    if not (host := os.environ.get("MASTER_ADDR") or nodes):
        raise CheckpointError("The launcher does not say where rank 0 is. Set MASTER_ADDR to its host on every rank.")
    port = os.environ.get("MASTER_PORT", "29500")
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=port, TORCH_GLOO_LAZY_INIT="1")
    try:
        dist.init_process_group("gloo", rank=rank, world_size=size, timeout=timedelta(seconds=seconds))
    except RuntimeError as error:
        raise CheckpointError(
            f"Rank {rank} of {size} could not meet the others at {host}:{port} ({str(error).splitlines()[0]}). "
            "Start every rank, and check MASTER_ADDR, MASTER_PORT, GLOO_SOCKET_IFNAME and the firewall."
        ) from error
    finally:
        del os.environ["TORCH_GLOO_LAZY_INIT"]
