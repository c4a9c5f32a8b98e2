"""Gives a state's tree again with no call of `state_dict`, while its modules and optimizers hold the same tensors.

That is sure only of those that leave `state_dict` to torch, so any with a hook or an override is captured as usual.
"""

import copy
import itertools
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from sharded_ckpt.adapters import owned_state
from sharded_ckpt.adapters.live_state import LiveState
from sharded_ckpt.adapters.optimizer_access import OptimizerAccess, hyperparameters
from sharded_ckpt.adapters.registry import access_to
from sharded_ckpt.adapters.tensors import identity, is_dense, is_sharded
from sharded_ckpt.adapters.torch.dtensor import is_dtensor, is_sharding_hook
from sharded_ckpt.memory import synchronize
from sharded_ckpt.planning.boxes import KeyPath
from sharded_ckpt.state.shards import Peers
from sharded_ckpt.state.tree import RankUnion, as_module, is_module, walk

MAX_CLONED_BYTES = 16 * 2**20
_MODULE_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")
_OF_A_MODULE = attrgetter("_modules", "_parameters", "_buffers", "_state_dict_hooks", "_state_dict_pre_hooks")
_HOOKS_OF_AN_OPTIMIZER = attrgetter("_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks")
_SHAPE, _LOCAL = attrgetter("shape"), attrgetter("_local_tensor")
_chain = itertools.chain.from_iterable

_Replicas = Mapping[Hashable, Peers]


class Recapture:
    def __init__(self, state: Mapping[Any, Any], tree: Mapping[Any, Any], replicas: _Replicas) -> None:
        """Just after `tree` was captured. Call `is_possible` first."""
        self._nodes = {key: tree[key] for key in _kept_keys(state)}
        self._replicas = replicas
        self._owners = {key: weakref.ref(state[key]) for key in self._nodes}
        roots = [each for each in state.values() if isinstance(each, nn.Module)]
        self._submodules = [each for root in roots for each in (weakref.proxy(root), *list(root.modules())[1:])]
        self._names, self._objects = self._contents(state)
        tensors = [each for each in self._objects if isinstance(each, torch.Tensor)]
        self._dtensors, self._plain = (
            list(filter(is_dtensor, tensors)),
            [each for each in tensors if not is_dtensor(each)],
        )
        self._memory = self._where_they_lie()

    @staticmethod
    def is_possible(state: Mapping[Any, Any], tree: Mapping[Any, Any]) -> bool:
        return all(
            _is_plain_module(state[key], tree[key])
            if isinstance(state[key], nn.Module)
            else _is_plain_optimizer(state[key], tree[key])
            for key in _kept_keys(state)
        )

    def again(self, state: Mapping[Any, Any], copied: Collection[KeyPath]) -> tuple[dict[Any, Any], _Replicas] | None:
        """A tree that no later change reaches, except in the weights and optimizer state that are not `copied`."""
        if _kept_keys(state) != list(self._nodes) or any(state[key] is not own() for key, own in self._owners.items()):
            return None
        names, objects = self._contents(state)
        is_same = names == self._names and list(map(id, objects)) == list(map(id, self._objects))
        if not is_same or self._where_they_lie() != self._memory:
            return None
        others = {key: each for key, each in state.items() if key not in self._nodes}
        live = LiveState(others)
        if live.models or any(map(access_to, live.objects.values())):
            return None
        tree, replicas = live.capture(), dict(self._replicas)
        loose = [each for _, each in walk(tree, is_dense)]
        if any(map(is_sharded, loose)) or sum(each.nbytes for each in loose) > MAX_CLONED_BYTES:
            return None
        tree = copy.deepcopy(tree)
        clones: dict[Hashable, torch.Tensor] = {}
        for key, node in self._nodes.items():
            if is_module(node):
                tree[key] = as_module(node.copy())
                vars(tree[key])["_metadata"] = vars(node)["_metadata"]
            else:
                pairs = zip(state[key].param_groups, node["param_groups"], strict=True)
                groups = [{**copy.deepcopy(hyperparameters(now)), "params": then["params"]} for now, then in pairs]
                tree[key] = RankUnion(state=node["state"], param_groups=groups)
        for key, name in copied:
            if (origin := identity(tensor := tree[key][name])) not in clones:
                clones[origin] = tensor.clone()
                replicas |= {identity(clones[origin]): replicas[origin]} if origin in replicas else {}
            tree[key][name] = clones[origin]
        synchronize([*loose, *clones.values()])
        return {key: tree[key] for key in state}, replicas

    def covers(self, path: KeyPath) -> bool:
        return path[0] in self._nodes

    def when_gone(self, action: Callable[[], object]) -> None:
        """This holds their tensors, and must not outlive a module or an optimizer."""
        self._watchers = [weakref.ref(each(), lambda _: action()) for each in self._owners.values()]

    def _contents(self, state: Mapping[Any, Any]) -> tuple[list[Any], list[Any]]:
        """The keys and the values of every dict that a `state_dict` goes by."""
        dicts, members = list(_chain(map(_OF_A_MODULE, self._submodules))), []
        for optimizer in (state[key] for key in self._nodes if isinstance(state[key], Optimizer)):
            dicts += [*_HOOKS_OF_AN_OPTIMIZER(optimizer), *optimizer.state.values()]
            members += [*_chain((*group["params"], None) for group in optimizer.param_groups), *optimizer.state]
        left_out = _chain(map(attrgetter("_non_persistent_buffers_set"), self._submodules))
        return [*_chain(dicts), *map(len, dicts), *left_out], [*_chain(each.values() for each in dicts), *members]

    def _where_they_lie(self) -> tuple[list[int], list[torch.Size]]:
        """Assigning to `.data` changes these, and not the tensor."""
        tensors = [*self._plain, *map(_LOCAL, self._dtensors)]
        return list(map(torch.Tensor.data_ptr, tensors)), list(map(_SHAPE, tensors))


def _kept_keys(state: Mapping[Any, Any]) -> list[Any]:
    return [key for key, each in state.items() if isinstance(each, nn.Module | Optimizer)]


def _is_plain(tensor: Any) -> bool:
    local = tensor._local_tensor if is_dtensor(tensor) else tensor
    return type(local) in (torch.Tensor, nn.Parameter) and is_dense(local)


def _is_plain_module(root: nn.Module, node: Mapping[str, Any]) -> bool:
    for module in root.modules():
        if module._state_dict_hooks or not all(map(is_sharding_hook, module._state_dict_pre_hooks.values())):
            return False
        if any(
            name in vars(module) or getattr(type(module), name) is not getattr(nn.Module, name)
            for name in _MODULE_METHODS
        ):
            return False
    return all(map(_is_plain, (*node.values(), *root.parameters(), *root.buffers())))


def _is_plain_optimizer(optimizer: Any, node: Mapping[str, Any]) -> bool:
    return (
        type(access_to(optimizer)) is OptimizerAccess
        and type(optimizer).state_dict is Optimizer.state_dict
        and "state_dict" not in vars(optimizer)
        and not any(
            getattr(optimizer, name, True)
            for name in ("_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks")
        )
        and not owned_state.was_handed_out(optimizer)
        and node.keys() == {"state", "param_groups"}
        and all(
            _is_plain(each)
            for states in (node["state"], optimizer.state)
            for state in states.values()
            for each in state.values()
        )
    )
