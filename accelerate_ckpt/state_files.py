"""The files that stock's `save_state` writes."""

import io
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from accelerate_ckpt import entries
from accelerate_ckpt.entries import RANDOM, STEP
from sharded_ckpt.integration.checkpoints import MANIFEST
from sharded_ckpt.integration.state import LiveState, Model, is_sharded
from sharded_ckpt.integration.stock import (
    FSDP_MODEL,
    PICKLED_MODEL,
    SAFETENSORS_MODEL,
    StockFiles,
    accelerates_random_state,
    respelled,
    state_files,
    stock_optimizers,
    stock_spelling,
    with_stock_optimizers,
)


def stock_is_unsharded(accelerator: Any) -> bool:
    if accelerator.distributed_type.name == "FSDP":
        return "FULL_STATE_DICT" in str(accelerator.state.fsdp_plugin.state_dict_type)
    has_shards = any(is_sharded(each) for model in accelerator._models for each in model.parameters())
    return accelerator.distributed_type.name != "DEEPSPEED" and not has_shards


def uses_fsdp_files(accelerator: Any) -> bool:
    """Sharded state that was asked to be portable gets the files of one process instead."""
    return accelerator.distributed_type.name == "FSDP" and stock_is_unsharded(accelerator)


def spelling_of(accelerator: Any, root: Any, model: Model) -> Callable[[str], str]:
    """Only FSDP1 and unsharded models keep the part that `torch.compile` adds to names."""
    keeps_parts = stock_is_unsharded(accelerator) and not getattr(accelerator, "is_fsdp2", False)
    return stock_spelling(root, model) if keeps_parts else str


def files_for(accelerator: Any, live: LiveState, *, safe_serialization: bool) -> StockFiles:
    is_fsdp = uses_fsdp_files(accelerator)
    model_file = FSDP_MODEL if is_fsdp else SAFETENSORS_MODEL if safe_serialization else PICKLED_MODEL
    models = entries.keyed("model", accelerator._models)
    spellings = {key: spelling_of(accelerator, each, live.models[key,]) for key, each in models.items()}
    optimizers = stock_optimizers(live, by_name=spellings.get("model", str) if is_fsdp else None)
    samplers = {
        f"{key}.bin": each
        for key, each in entries.keyed("sampler", map(_pickled_sampler, accelerator._dataloaders)).items()
    }

    def contents(tree: dict[Any, Any]) -> dict[str, Any]:
        weights = {key: respelled(tree[key], spell) for key, spell in spellings.items() if key in tree}
        return samplers | state_files(with_stock_optimizers(tree, optimizers) | weights, model_file)

    return StockFiles(contents)


def random_file_name(rank: int) -> str:
    return f"random_states_{rank}.pkl"


def random_file(tree: Mapping[str, Any]) -> bytes:
    torch.save(
        accelerates_random_state(tree[RANDOM], tree[STEP], torch.accelerator.device_count()), data := io.BytesIO()
    )
    return data.getvalue()


def copy_for_this_node(path: str, contents: Mapping[str, Any]) -> None:
    """`save_on_each_node`, on a node's main process. If rank 0 saves to the same disk, its files stay."""
    from accelerate.utils import save

    def has_rank_0s() -> bool:
        return any(name == MANIFEST or "-claim-" in name for name in os.listdir(path))

    os.makedirs(path, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path) as folder:
        for name, content in contents.items():
            if not has_rank_0s():
                save(
                    content,
                    Path(folder, name),
                    save_on_each_node=True,
                    safe_serialization=name.endswith(".safetensors"),
                )
        for name in () if has_rank_0s() else contents:
            shutil.move(Path(folder, name), Path(path, name))


def _pickled_sampler(loader: Any) -> Any:
    """Stock stores a sampler only in this case."""
    sampler = (
        loader.get_sampler() if type(getattr(loader, "dataset", None)).__name__ == "IterableDatasetShard" else None
    )
    return sampler if type(sampler).__name__ == "SeedableRandomSampler" else None
