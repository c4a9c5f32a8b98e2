"""`.pt`: the tree as `read` gives it, in one torch.save file. It has to fit in memory."""

import io
from typing import Any

import torch

from sharded_ckpt.errors import CheckpointError, some
from sharded_ckpt.export.contents import Contents
from sharded_ckpt.export.destination import Output
from sharded_ckpt.export.free_memory import free_memory
from sharded_ckpt.formats.foreign import names
from sharded_ckpt.formats.stored import map_leaves, stored_tensors
from sharded_ckpt.notices import size_text, warn


def write(contents: Contents, output: Output) -> None:
    tree = contents.tree()
    # One entry is written bare, so that it can go straight to `load_state_dict`.
    write_tree(next(iter(tree.values())) if len(contents.entries) == 1 else tree, contents, output)


def write_tree(tree: Any, contents: Contents, output: Output) -> None:
    size = sum(map(contents.size_of, stored_tensors(tree)))
    needed, free = size + min(size, contents.opened.options.memory_budget // 2), free_memory()
    if free is not None and needed > free:
        raise CheckpointError(
            f"This export needs {size_text(needed)} of memory, and {size_text(free)} is free. Export less with --entry "
            "or --dtype, or choose safetensors, hf or dcp, which are written a piece at a time."
        )
    _warn_of_pickles(tree)
    tree = contents.in_memory(tree)
    with output.create() as file:
        file.torch_save(tree)


def _warn_of_pickles(tree: Any) -> None:
    values = io.BytesIO()
    torch.save(map_leaves(tree, lambda leaf: None if names.is_tensor(leaf) else leaf), values)
    values.seek(0)
    if classes := torch.serialization.get_unsafe_globals_in_checkpoint(values):
        warn(f"Loading this export takes weights_only=False, because it holds {some(sorted(classes), 4)}.")
