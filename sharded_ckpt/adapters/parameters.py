"""Names for the tensors that an optimizer updates, taken from the modules that are saved or loaded with it."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from sharded_ckpt.adapters.model import Model, ParameterPart
from sharded_ckpt.planning.boxes import KeyPath, dotted
from sharded_ckpt.state.shards import Flat


class NamedParameter(NamedTuple):
    names: list[str]  # several if it is tied; state is stored under the first
    parameter: torch.Tensor
    flat: Flat | None


class ParameterNames:
    def __init__(self, models: Mapping[KeyPath, Model], loose: Mapping[KeyPath, torch.Tensor]) -> None:
        self._parts = {key: parts for model in models.values() for key, parts in model.parts.items()}
        self._loose = {id(tensor): dotted(path) for path, tensor in loose.items()}
        self._names: dict[KeyPath, dict[int, list[str]]] = {}
        for path, model in models.items():
            names: defaultdict[int, list[str]] = defaultdict(list)
            with model.plain() as module:
                for name, parameter in module.named_parameters(remove_duplicate=False):
                    names[id(parameter)].append(name)
            self._names[path] = names

    @property
    def has_modules(self) -> bool:
        return bool(self._names)

    def has(self, name: str) -> bool:
        return name in self._every_name

    @functools.cached_property
    def _every_name(self) -> set[str]:
        return {name for names in self._names.values() for each in names.values() for name in each}

    def of(self, tensors: Sequence[torch.Tensor]) -> list[list[NamedParameter]]:
        """The parameters within each of one optimizer's tensors.

        Names start with their module's key only if the optimizer spans several modules. A parameter that is nowhere
        in the state is known by its position among such parameters.
        """
        parts = [self._parts.get(id(tensor)) or [ParameterPart(tensor)] for tensor in tensors]
        ids = {id(part.parameter) for each in parts for part in each}
        owned = {path: ids & names.keys() for path, names in self._names.items()}
        in_modules = set().union(*owned.values())
        sole = next((path for path, found in owned.items() if found == in_modules), None)
        unnamed: dict[int, str] = {}

        def names_of(key: int) -> list[str]:
            if key not in in_modules:
                return [self._loose.get(key) or unnamed.setdefault(key, f"#{len(unnamed)}")]
            if sole is not None:
                return self._names[sole][key]
            return [dotted((*path, name)) for path, names in self._names.items() for name in names.get(key, ())]

        return [[NamedParameter(names_of(id(part.parameter)), *part) for part in each] for each in parts]
