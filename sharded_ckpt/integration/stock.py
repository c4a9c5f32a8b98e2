"""What an integration needs to write its host's own files, and to show its hooks a state as the host would."""

from sharded_ckpt.adapters.tracing import TracedTensor, traced
from sharded_ckpt.formats.accelerate.writer import (
    FSDP_MODEL,
    PICKLED_MODEL,
    SAFETENSORS_MODEL,
    accelerates_random_state,
    state_files,
    without_ties,
)
from sharded_ckpt.formats.conversions import Conversion, converted_back
from sharded_ckpt.formats.foreign.names import map_entries, plainly_named, respelled, with_names, without_wrappers
from sharded_ckpt.formats.torch_save.optimizers import by_position, with_trainers_two_groups
from sharded_ckpt.loading.positional import positions_of
from sharded_ckpt.saving.request import StockFiles
from sharded_ckpt.saving.stock_view import StockOptimizer, stock_optimizers, stock_spelling, with_stock_optimizers
from sharded_ckpt.state.tree import parameter_keys

__all__ = [
    "FSDP_MODEL",
    "PICKLED_MODEL",
    "SAFETENSORS_MODEL",
    "Conversion",
    "StockFiles",
    "StockOptimizer",
    "TracedTensor",
    "accelerates_random_state",
    "by_position",
    "converted_back",
    "map_entries",
    "parameter_keys",
    "plainly_named",
    "positions_of",
    "respelled",
    "state_files",
    "stock_optimizers",
    "stock_spelling",
    "traced",
    "with_names",
    "with_stock_optimizers",
    "with_trainers_two_groups",
    "without_ties",
    "without_wrappers",
]
