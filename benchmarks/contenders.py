"""Each tool's fastest way to save and load a `State`, and the bare calls that no tool can beat."""

import functools
import importlib.util
import itertools
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed._shard import sharded_tensor
from torch.distributed._state_dict_utils import _broadcast_state_dict
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.tensor import DTensor
from zlib_ng import zlib_ng

import sharded_ckpt
from benchmarks.places import sync
from benchmarks.states import State
from benchmarks.timing import SNAPSHOT

Wait = Callable[[], object]
DCP, DCP_THREADED = "DCP", "DCP, 2 threads"


class Contender(Protocol):
    def save(self, path: str, state: State) -> None: ...
    def load(self, path: str, state: State) -> None: ...


class Ours:
    def __init__(self, **options: Any) -> None:
        self.options = options

    def save(self, path: str, state: State) -> None:
        sharded_ckpt.save(path, {"model": state.tensors}, **self.options)

    def load(self, path: str, state: State) -> None:
        sharded_ckpt.load(path, {"model": state.tensors}, **self.options)


class Dcp:
    def __init__(self, threads: int, storage_options: dict[str, Any] | None = None) -> None:
        writer, reader = (
            (FsspecWriter, FsspecReader) if storage_options else (dcp.FileSystemWriter, dcp.FileSystemReader)
        )
        self.writer = functools.partial(writer, thread_count=threads, **storage_options or {})
        self.reader = functools.partial(reader, **storage_options or {})
        # A kept DefaultStager reuses its buffers. `cache_staged_state_dict` pins them, which needs a GPU.
        self.stager = DefaultStager(StagingOptions(False, False, False, False))
        self.background_group = dist.new_group(backend="gloo")

    def _saving(self, path: str) -> dict[str, Any]:
        planner = dcp.DefaultSavePlanner(
            flatten_state_dict=False, flatten_sharded_tensors=False, enable_plan_caching=True
        )
        return {"storage_writer": self.writer(path), "planner": planner}

    def save(self, path: str, state: State) -> None:
        dcp.save(state.tensors, **self._saving(path))

    def start_save(self, path: str, state: State) -> Wait:
        background = {"async_stager": self.stager, "process_group": self.background_group}
        return dcp.async_save(state.tensors, **self._saving(path), **background).result

    def load(self, path: str, state: State) -> None:
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        dcp.load(state.tensors, storage_reader=self.reader(path), planner=planner)


class Torchsnapshot:
    """It cannot take DTensors. Local shards are its fastest input, and only ShardedTensors reshard."""

    def __init__(self, resharding: bool = False) -> None:
        import torchsnapshot

        self.library = torchsnapshot
        self.tensors = functools.cache(_as_sharded_tensors) if resharding else lambda state: state.local

    def _entries(self, state: State) -> dict[str, Any]:
        return {"model": self.library.StateDict(self.tensors(state))}

    def save(self, path: str, state: State) -> None:
        self.library.Snapshot.take(path, self._entries(state))
        if "://" not in path:
            sync(path)

    def load(self, path: str, state: State) -> None:
        self.library.Snapshot(path).restore(self._entries(state))


def _as_sharded_tensors(state: State) -> dict[str, sharded_tensor.ShardedTensor]:
    def convert(tensor: DTensor) -> sharded_tensor.ShardedTensor:
        (own,) = tensor.__create_chunk_list__()
        where = (list(own.offsets), dist.get_rank())
        shard = sharded_tensor.Shard.from_tensor_and_offsets(tensor.to_local(), *where)
        return sharded_tensor.init_from_local_shards([shard], *tensor.shape)

    return {name: convert(tensor) for name, tensor in state.tensors.items()}


class Bare:
    """Only the bytes of one state: no names, no agreement between ranks and no commit."""

    def __init__(self, state: State) -> None:
        self.sources = list(state.local.values())
        self.buffers = [each.numpy().reshape(-1).view("u1") for each in self.sources]

    def save(self, path: str, state: State) -> None:
        os.makedirs(path, exist_ok=True)
        with open(f"{path}/{dist.get_rank()}", "wb", buffering=0) as file:
            for start in range(0, len(self.buffers), _VECTOR):
                os.writev(file.fileno(), self.buffers[start : start + _VECTOR])
            os.fsync(file.fileno())

    def load(self, path: str, state: State) -> None:
        with open(f"{path}/{dist.get_rank()}", "rb", buffering=0) as file:
            for each in self.buffers:
                file.readinto(each)
                xxhash.xxh3_64_digest(each)


_VECTOR = os.sysconf("SC_IOV_MAX")


def peers(storage_options: dict[str, Any] | None = None) -> dict[str, Contender]:
    found: dict[str, Contender] = {DCP: Dcp(1, storage_options), DCP_THREADED: Dcp(2, storage_options)}
    return found | ({SNAPSHOT: Torchsnapshot()} if importlib.util.find_spec("torchsnapshot") else {})


def load_with_torch_broadcast(path: str, state: State) -> None:
    """The core of `set_model_state_dict(broadcast_from_rank0=True)`, without its second copy into the module."""
    whole = torch.load(path, mmap=True)["model"] if dist.get_rank() == 0 else {}
    _broadcast_state_dict(whole, dict(state.tensors), torch.device("cpu"))


def bare_broadcast(path: str, own: torch.Tensor, relayed: Sequence[torch.Tensor]) -> None:
    """On two ranks, each with `own` bytes. Rank 0 reads both shares, takes their CRC, and sends rank 1 its own."""
    chunks, sending = own.split(len(relayed[0])), deque[Any]()
    if dist.get_rank() == 1:
        sending.extend(dist.irecv(each, 0) for each in chunks)
    else:
        with open(path, "rb", buffering=0) as file:
            for chunk, buffer in zip(chunks, itertools.cycle(relayed)):
                for each in (chunk, message := buffer[: len(chunk)]):
                    file.readinto(each.numpy())
                    zlib_ng.crc32(each.numpy())
                sending.append(dist.isend(message, 1))
                if len(sending) == len(relayed):
                    sending.popleft().wait()
    for each in sending:
        each.wait()
