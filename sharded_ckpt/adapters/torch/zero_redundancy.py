"""ZeroRedundancyOptimizer, where each parameter's state is whole on one rank. Nothing is consolidated."""

from typing import Any

import torch

from sharded_ckpt.adapters.optimizer_access import OptimizerAccess, OptimizerContents, hyperparameters
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.state.shards import peers_of


class ZeroRedundancyAccess(OptimizerAccess):
    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        if optimizer._overlap_with_ddp:
            raise CheckpointError(
                "ZeroRedundancyOptimizer with overlap_with_ddp=True is not supported: it has no state to load into "
                "until DDP has run. Turn overlap_with_ddp off."
            )
        self.shared_among = peers_of(optimizer.process_group)
        self._local = OptimizerAccess(optimizer.optim)
        self._owned = [id(tensor) for group in self._local.tensors() for tensor in group]
        self._is_owned = set(self._owned)

    def keeps_state_for(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._is_owned

    def contents(self) -> OptimizerContents:
        local = self._local.contents()
        state_of = dict(zip(self._owned, local.states, strict=True))
        # Schedulers set the outer groups, which reach the local ones only at the next step.
        groups = [hyperparameters(group) for group in self.optimizer.param_groups]
        return OptimizerContents(groups, [state_of.get(key, {}) for key in self._all()], local.extra)

    def install(self, contents: OptimizerContents) -> None:
        state_of = dict(zip(self._all(), contents.states, strict=True))
        self._local.install(contents._replace(states=[state_of[key] for key in self._owned]))
        for outer, local in zip(self.optimizer.param_groups, self._local.optimizer.param_groups, strict=True):
            outer.update(hyperparameters(local))

    def _all(self) -> list[int]:
        return [id(tensor) for group in self.tensors() for tensor in group]
