"""`.pt`: the tree as `read` gives it, in one torch.save file."""

import io
from collections.abc import Iterator
from typing import Any

import torch

from sharded_ckpt.errors import some
from sharded_ckpt.formats.base import OutputFile
from sharded_ckpt.formats.contents import Contents
from sharded_ckpt.formats.torch_save.archive import TorchFile
from sharded_ckpt.reporting import warn
from sharded_ckpt.state.stored import is_tensor
from sharded_ckpt.state.tree import map_leaves


def lay_out(contents: Contents) -> Iterator[OutputFile]:
    tree = contents.tree()
    # One entry is written bare, so that it can go straight to `load_state_dict`.
    return torch_file_of(next(iter(tree.values())) if len(contents.entries) == 1 else tree, contents)


def torch_file_of(tree: Any, contents: Contents) -> Iterator[OutputFile]:
    _warn_of_pickles(tree)
    tree = map_leaves(tree, lambda leaf: leaf.to(contents.dtype_of(leaf)) if isinstance(leaf, torch.Tensor) else leaf)
    return contents.filled([TorchFile(contents.name, tree, dtype_of=contents.dtype_of)])


def _warn_of_pickles(tree: Any) -> None:
    values = io.BytesIO()
    torch.save(map_leaves(tree, lambda leaf: None if is_tensor(leaf) else leaf), values)
    values.seek(0)
    if classes := torch.serialization.get_unsafe_globals_in_checkpoint(values):
        warn(f"Loading this export takes weights_only=False, because it holds {some(sorted(classes), 4)}.")
