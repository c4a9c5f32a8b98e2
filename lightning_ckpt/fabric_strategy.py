"""The checkpoint methods of a Fabric strategy."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_ckpt.plugin import trusting
from lightning_ckpt.shared_strategy import Checkpointing, is_too_large_to_copy
from sharded_ckpt.integration.checkpoints import PathLike
from sharded_ckpt.integration.resume import Resume
from sharded_ckpt.integration.state import LiveState, is_live, walk, with_aliases


class FabricCheckpointing(Checkpointing):
    def save_checkpoint(
        self,
        path: PathLike,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: Mapping[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        live = LiveState(state)
        tree = live.capture()
        for key, keep in (filter or {}).items():
            if isinstance(tree[key], dict):
                entry = tree[key] = copy.copy(tree[key])
                for name in [name for name, value in entry.items() if not keep(name, value)]:
                    del entry[name]
        self._host.with_options(storage_options=storage_options).save_over_stock(path, tree, live.replicas)

    def load_checkpoint(
        self, path: PathLike, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Fills `state`, and returns the other entries. Modules and optimizers among those are read when used."""
        if isinstance(state, Optimizer):
            # `load_raw` of an optimizer's own `state_dict`, which has no names to go by.
            state.load_state_dict(self.checkpoint_io.load_checkpoint(path, weights_only=weights_only))
            return {}
        raw = isinstance(state, nn.Module)
        state = {"model": state} if raw else state or {}
        resume = Resume(path, trusting(self._host, weights_only), list(state) if raw else None)
        tree = with_aliases(resume.tree, state) if state else resume.tree
        # As on stock, an entry of plain tensors is replaced and not filled, so a placeholder may have any shape.
        filled = {key: None if key in tree and _is_plain(entry) else entry for key, entry in state.items()}
        resume.restore(LiveState(filled), tree, strict=strict)
        state.update(filled)
        rest = {} if raw else {key: entry for key, entry in tree.items() if key not in state}
        rest = resume.for_hooks(rest, [key for key, entry in rest.items() if state and is_too_large_to_copy(entry)])
        resume.finish()
        return rest


def _is_plain(entry: Any) -> bool:
    return all(type(leaf) is torch.Tensor for _, leaf in walk(entry, is_live))
