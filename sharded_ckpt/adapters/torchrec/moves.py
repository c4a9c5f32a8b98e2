"""A table that becomes replicated, or stops being, moves between the fused optimizer and the dense one."""

from collections.abc import Mapping
from typing import Any

from sharded_ckpt.adapters.load_plan import LoadPlan
from sharded_ckpt.adapters.optimizer import updated_names
from sharded_ckpt.adapters.optimizer_access import OptimizerAccess
from sharded_ckpt.adapters.parameters import ParameterNames
from sharded_ckpt.adapters.torchrec.optimizer import KeyedAccess
from sharded_ckpt.planning.boxes import KeyPath
from sharded_ckpt.state.tree import is_optimizer, parameter_keys


def follow_tables(
    accesses: Mapping[KeyPath, OptimizerAccess], entries: dict[KeyPath, Any], names: ParameterNames, plan: LoadPlan
) -> dict[KeyPath, Any]:
    """The stored optimizers, with each table's state in the entry of the optimizer that now updates it."""
    if not any(isinstance(each, KeyedAccess) for each in accesses.values()):
        return entries
    if not all(map(is_optimizer, entries.values())):
        return entries
    owned = {path: updated_names(access, names) for path, access in accesses.items()}
    states = {path: dict(entry["state"]) for path, entry in entries.items()}
    for source, entry in entries.items():
        for name in dict.fromkeys([*entry["state"], *parameter_keys(entry)]):
            owners = [path for path in entries if plan.renamed(name) in owned[path]]
            if owners and source not in owners:
                states[owners[0]].setdefault(name, states[source].pop(name, {}))
    return {path: {**entry, "state": states[path]} for path, entry in entries.items()}
