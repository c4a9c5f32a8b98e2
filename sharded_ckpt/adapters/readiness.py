"""Refuses what cannot be saved when training is set up, and not at the first save, hours later."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from sharded_ckpt.adapters.live_state import LiveState
from sharded_ckpt.adapters.quantised.pieces import portion_of
from sharded_ckpt.adapters.registry import access_to
from sharded_ckpt.adapters.tensors import is_dense, shards_of
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.state.subclasses import is_quantised


def require_supported(models: Iterable[nn.Module], optimizers: Iterable[Any]) -> None:
    """Every rank finds the same, so this needs no collective. No hook of the script's runs."""
    what = "the model"
    try:
        live = LiveState(dict(enumerate(models)))
        for model in live.models.values():
            with model.plain() as module:
                trained = [(name, each) for name, each in module.named_parameters() if each.requires_grad]
            # A frozen weight may be left out of a save, and one with no memory may get it later.
            for what, each in trained:  # noqa: B007
                if is_dense(each) and not each.is_meta and not torch.nn.parameter.is_lazy(each):
                    portion_of(each) if is_quantised(each) else shards_of(each)
        what = "the optimizer"
        for access in filter(None, map(access_to, optimizers)):
            live.through_wrapper(access).require_supported()
    except CheckpointError as error:
        raise CheckpointError(f"sharded-ckpt is switched on, but could not save {what}: {error}") from None
