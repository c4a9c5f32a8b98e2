"""`.pt`: the tree as `read` gives it, in one torch.save file. It has to fit in memory."""

import io
from collections.abc import Iterator
from typing import Any

import torch

from sharded_ckpt.errors import CheckpointError, some
from sharded_ckpt.formats.base import OutputFile
from sharded_ckpt.formats.contents import Contents
from sharded_ckpt.formats.torch_save.free_memory import free_memory
from sharded_ckpt.reporting import size_text, warn
from sharded_ckpt.state.stored import is_tensor, stored_tensors
from sharded_ckpt.state.tree import map_leaves


def lay_out(contents: Contents) -> Iterator[OutputFile]:
    tree = contents.tree()
    # One entry is written bare, so that it can go straight to `load_state_dict`.
    yield torch_file_of(next(iter(tree.values())) if len(contents.entries) == 1 else tree, contents)


def torch_file_of(tree: Any, contents: Contents) -> OutputFile:
    size = sum(map(contents.size_of, stored_tensors(tree)))
    needed, free = size + min(size, contents.origin.options.memory_budget // 2), free_memory()
    if free is not None and needed > free:
        raise CheckpointError(
            f"This export needs {size_text(needed)} of memory, and {size_text(free)} is free. Export less with --entry "
            "or --dtype, or choose safetensors, hf or dcp, which are written a piece at a time."
        )
    _warn_of_pickles(tree)
    return OutputFile(contents.name, lambda stream: stream.torch_save(contents.in_memory(tree)))


def _warn_of_pickles(tree: Any) -> None:
    values = io.BytesIO()
    torch.save(map_leaves(tree, lambda leaf: None if is_tensor(leaf) else leaf), values)
    values.seek(0)
    if classes := torch.serialization.get_unsafe_globals_in_checkpoint(values):
        warn(f"Loading this export takes weights_only=False, because it holds {some(sorted(classes), 4)}.")
