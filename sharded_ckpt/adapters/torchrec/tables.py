"""torchrec's sharded embedding collections as the plain ones, with a whole weight for each table."""

import sys
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from sharded_ckpt.adapters.libraries import is_a
from sharded_ckpt.adapters.model import Model, ParameterPart
from sharded_ckpt.adapters.tensors import shards_of
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.state.shards import FlatBoxes, StandIn

# Module and class of each collection, and its attribute that holds the tables.
_COLLECTIONS = [
    ("torchrec.distributed.embeddingbag", "ShardedEmbeddingBagCollection", "embedding_bags"),
    ("torchrec.distributed.embedding", "ShardedEmbeddingCollection", "embeddings"),
]
_KERNELS_IN_MEMORY = ("dense", "fused", "fused_uvm", "fused_uvm_caching")


def expose(root: nn.Module, modules: Iterable[nn.Module], model: Model) -> None:
    for module in modules if "torchrec" in sys.modules else ():
        _expose_tables(module, model)


def _expose_tables(module: Any, model: Model) -> None:
    attribute = next((attribute for *kind, attribute in _COLLECTIONS if is_a(module, *kind)), None)
    if attribute is None:
        return
    for table, sharding in module.module_sharding_plan.items():
        if sharding.compute_kernel not in _KERNELS_IN_MEMORY:
            raise CheckpointError(
                f"torchrec's table {table} uses the {sharding.compute_kernel} kernel, which does not keep it in "
                f"tensors. Plan it with one of {', '.join(_KERNELS_IN_MEMORY)}."
            )
    fused = module.fused_optimizer.params
    for table, tensor in (
        module._model_parallel_name_to_sharded_tensor | module._model_parallel_name_to_dtensor
    ).items():
        owner = getattr(module, attribute)[table]
        try:
            shards = shards_of(tensor)._replace(dtype=_dtype_of(module._table_name_to_config[table]))
        except CheckpointError as error:
            raise CheckpointError(f"torchrec's table {table} cannot be stored: {error}") from None
        stand_in = StandIn.for_parameter(owner.weight, shards)
        model.substitute(owner, "weight", stand_in)
        # The parameter is this rank's shards, end to end. A torch optimizer updates it if the kernel is dense.
        model.parts[id(owner.weight)] = [ParameterPart(stand_in, FlatBoxes(shards.shape, shards.boxes, shards.peers))]
        if (updated := fused.get(f"{attribute}.{table}.weight")) is not None:
            model.parts[id(updated)] = [ParameterPart(stand_in)]
    # torchrec's own hooks convert to and from ShardedTensors, and copy the shards as they do.
    for kind in ("_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"):
        hooks = OrderedDict((key, hook) for key, hook in vars(module)[kind].items() if not _is_torchrecs(hook))
        model.edits.append((vars(module), kind, hooks))
    model.after_load += [_without_ddp(lookup).purge for lookup in module._lookups]  # rows cached on the device


def _dtype_of(config: Any) -> torch.dtype:
    """A rank with no shard of a table may have been told nothing else about it."""
    from torchrec.modules.embedding_configs import data_type_to_dtype

    dtype: torch.dtype = data_type_to_dtype(config.data_type)
    return dtype


def _is_torchrecs(hook: Any) -> bool:
    return str(getattr(getattr(hook, "hook", hook), "__module__", "")).startswith("torchrec.")


def _without_ddp(lookup: Any) -> Any:
    return lookup.module if isinstance(lookup, nn.parallel.DistributedDataParallel) else lookup
