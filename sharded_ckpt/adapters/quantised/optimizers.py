"""Optimizers that keep quantised state: torchao's, whose state is tensor subclasses, and bitsandbytes'.

Whether a rank's state is quantised depends on the size of its own shard, so under a sharded layout all of it is stored
as pieces, even where a piece is an ordinary tensor.
"""

from collections import defaultdict
from typing import Any

import torch

from sharded_ckpt.adapters.libraries import is_a
from sharded_ckpt.adapters.optimizer_access import State
from sharded_ckpt.adapters.quantised.pieces import (
    CODES,
    SCALE,
    TABLE,
    Encoding,
    Local,
    Portion,
    local_from,
    stored_node,
)
from sharded_ckpt.planning.boxes import whole
from sharded_ckpt.state.stored import is_tensor

_BITSANDBYTES = "bitsandbytes.optim.optimizer", "Optimizer8bit"
_NESTED = "__bnb_optimizer_quant_state__"  # where its `state_dict` keeps the tensors
_BLOCKS = Encoding("bitsandbytes", 256, is_blockwise=True)
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def is_bitsandbytes(optimizer: Any) -> bool:
    return is_a(optimizer, *_BITSANDBYTES)


def quantises(optimizer: Any) -> bool:
    if is_bitsandbytes(optimizer):
        return bool(optimizer.args.optim_bits == 8)
    return hasattr(optimizer, "_new_buffer") and is_a(optimizer, "torchao.optim.adam", "_AdamBase")


def unnested(state: State) -> State:
    return {**{key: value for key, value in state.items() if key != _NESTED}, **state.get(_NESTED, {})}


def split_off_moments(state: State) -> tuple[dict[str, Local], State]:
    """A quantising optimizer's state for one tensor: what has a value for each element, and the rest."""
    rest = unnested(state)
    moments = {key: local_from(rest.pop(key)) for key in _MOMENTS if key in rest}
    for key, parts in _take_blocks(rest).items():
        moments[key] = Local(_BLOCKS, parts, tuple(parts[CODES].shape)) if SCALE in parts else local_from(parts[CODES])
    return moments, rest


def with_blocks_as_pieces(saved: State) -> State:
    """bitsandbytes' state of an unsharded parameter is stored as it comes, and this is what a sharded one's is."""
    rest = unnested(saved)
    for key, parts in _take_blocks(rest).items():
        if SCALE not in parts:
            rest[key] = parts[CODES]
            continue
        box = whole(shape := tuple(parts[CODES].shape))
        rest[key] = stored_node(shape, torch.float32, Local(_BLOCKS, parts, shape), Portion(box, 0, box.volume))
    return rest


def new_state(optimizer: Any, group: State, tensor: torch.Tensor, keys: set[Any]) -> State:
    """The moments as the optimizer's first step would make them."""
    if not is_bitsandbytes(optimizer):
        return {key: optimizer._new_buffer(tensor, key == "exp_avg") for key in _MOMENTS if key in keys}
    twin = object.__new__(type(optimizer))  # so that the optimizer itself is unchanged until the load is checked
    vars(twin).update(vars(optimizer), state=defaultdict(dict), param_groups=[{**group, "params": [tensor]}])
    twin.init_state(twin.param_groups[0], tensor, 0, 0)
    return {key: value for key, value in twin.state[tensor].items() if key != "step"}


def _take_blocks(state: State) -> dict[str, dict[str, Any]]:
    names = {CODES: "state", SCALE: "absmax", TABLE: "qmap"}
    return {
        f"state{number}": {
            part: state.pop(f"{name}{number}") for part, name in names.items() if f"{name}{number}" in state
        }
        for number in (1, 2)
        if is_tensor(state.get(f"state{number}"))
    }
