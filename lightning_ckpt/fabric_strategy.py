"""The checkpoint methods of a Fabric strategy."""

import copy
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_ckpt.plugin import ShardedCheckpointIO, is_on_the_web
from lightning_ckpt.shared_strategy import Checkpointing, is_too_large_to_copy
from sharded_ckpt import Checkpointer, CheckpointError
from sharded_ckpt.integration.checkpoints import PathLike, Status, as_text, warn
from sharded_ckpt.integration.state import LiveState, contains, is_live, is_sharded, walk, with_aliases
from sharded_ckpt.integration.stock import StockFiles, plainly_named, respelled, stock_optimizers, with_stock_optimizers

_NAME_OF_A_CHECKPOINT = r".*\.(ckpt|pth?)|(step|iter|epoch|checkpoint|ckpt)[-_=]?[0-9]+"
_THE_LINE = "lightning_ckpt.step(fabric, folder, step, state)"


class FabricCheckpointing(Checkpointing):
    _checkpointer: Checkpointer | None = None
    _run_folder = ""

    def _checkpointer_for(self, folder: PathLike) -> Checkpointer:
        if self._checkpointer is None:
            self._checkpointer, self._run_folder = Checkpointer(folder, **self._host.given), as_text(folder)
        elif os.path.abspath(as_text(folder)) != os.path.abspath(self._run_folder):
            raise CheckpointError(
                f"{self._run_folder} was taken as the run's folder, so a restart would not find what is saved in "
                f"{as_text(folder)}. Give fabric.load and lightning_ckpt.step one folder, or load a checkpoint "
                "that exists."
            )
        return self._checkpointer

    def setup_module_and_optimizers(self, *args: Any, **kwargs: Any) -> Any:
        module, optimizers, *_ = prepared = super().setup_module_and_optimizers(*args, **kwargs)  # type: ignore[misc]
        self._require_supported(module, optimizers)
        streams = self._shards_the_model and self._is_portable
        self._host.check_setup(None, all_write=False, streams_to_rank_0=streams)
        return prepared

    def setup_module(self, module: nn.Module) -> Any:
        self._require_supported(prepared := super().setup_module(module), [])  # type: ignore[misc]
        return prepared

    def save_checkpoint(
        self,
        path: PathLike,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: Mapping[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        if self._saves_as_stock or self._own_io_does("save_checkpoint"):
            with self._beneath_own_io("save_checkpoint", ShardedCheckpointIO(**self._host.given).save_checkpoint):
                super().save_checkpoint(path, state, storage_options=storage_options, filter=filter)  # type: ignore[misc]
            return
        if self._host.options.saves_by_itself and self._checkpointer is None:
            warn(f"save_on_signal and local_dir do nothing until the loop calls {_THE_LINE}.", once="no step")
        live = LiveState(state)
        tree = live.capture()
        spellings = {
            place[0]: self._spelling(live.objects[place], model)
            for place, model in live.models.items()
            if len(place) == 1
        }
        for key in spellings:
            for name in self._frozen_to_leave_out(live.models[key,]):
                tree[key].pop(name, None)
        for key, keep in (filter or {}).items():
            if isinstance(tree[key], dict):
                entry, spell = copy.copy(tree[key]), spellings.get(key, lambda name: name)
                for name in [name for name, value in entry.items() if not keep(spell(name), value)]:
                    del entry[name]
                tree[key] = entry
        host = self._host_of_all_ranks if contains(tree, is_sharded) else self._host
        file = self._file_for(live, spellings) if self._is_portable else None
        self._save(host.with_options(storage_options=storage_options), path, tree, live.replicas, file)

    def _file_for(self, live: LiveState, spellings: Mapping[Any, Callable[[str], str]]) -> StockFiles:
        by_name = next(iter(spellings.values()), str) if self._is_a("FSDP", "ModelParallel") else None
        optimizers = stock_optimizers(live, by_name=by_name)

        def content(tree: dict[Any, Any]) -> dict[Any, Any]:
            weights = {key: respelled(tree[key], spell) for key, spell in spellings.items()}
            return with_stock_optimizers(tree, optimizers) | weights

        return StockFiles.one_file(content)

    def load_checkpoint(
        self, path: PathLike, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Fills `state`, and returns the other entries. Modules and optimizers among those are read when used."""
        kwargs = {} if weights_only is None else {"weights_only": weights_only}  # older versions have no such argument
        if is_on_the_web(path) or self._own_io_does("load_checkpoint"):
            return cast(dict[str, Any], super().load_checkpoint(path, state, strict, **kwargs))  # type: ignore[misc]
        if isinstance(state, Optimizer):
            # `load_raw` of an optimizer's own `state_dict`, which has no names to go by.
            state.load_state_dict(self.checkpoint_io.load_checkpoint(path, **kwargs))
            return {}
        raw = isinstance(state, nn.Module)
        if self._host.options.auto_resume and state and not raw and self._is_a_runs_folder(path):
            self._checkpointer_for(path).resume(state)
            return {}
        state = {"model": state} if raw else state or {}
        resume = self._resume_from(path, weights_only, list(state) if raw else None)
        if raw and not resume.tree and resume.is_portable_file:  # `fabric.save(path, model.state_dict())`
            resume.tree = {"model": plainly_named(resume.stock_tree(resume.checkpoint.source.entries()))}
        tree = with_aliases(resume.tree, state) if state else resume.tree
        # As on stock, an entry of plain tensors is replaced and not filled, so a placeholder may have any shape.
        filled = {key: None if key in tree and _is_plain(entry) else entry for key, entry in state.items()}
        live = LiveState(filled)
        # What no live module names goes to the script, or to a lone optimizer, with stock's keys.
        unnamed = [
            key for key in tree if is_too_large_to_copy(tree[key]) and (filled.get(key) is None or not live.models)
        ]
        if resume.is_portable_file and not raw and unnamed:
            tree = tree | resume.stock_tree(unnamed)
        frozen = {
            ".".join((*map(str, place), name))
            for place, each in live.models.items()
            for name in self._frozen_to_leave_out(each)
        }
        resume.restore(live, tree, strict=strict, left_out=frozen)
        state.update(filled)
        rest = {} if raw else {key: entry for key, entry in tree.items() if key not in state}
        is_lazy = bool(state) and (self._shards_the_model or not resume.is_portable_file)
        rest = resume.for_hooks(rest, [key for key, entry in rest.items() if is_lazy and is_too_large_to_copy(entry)])
        resume.finish()
        return rest

    def _is_a_runs_folder(self, path: PathLike) -> bool:
        """A path that names a checkpoint wins. One that looks like a checkpoint's must exist, as on stock."""
        place = self._host.folder(path)
        listed = self._host.catalogue(place.parent().path, re.escape(place.name))
        is_empty = self._host.decide(f"search {path}", not place.files(), all)
        is_checkpoint = any(
            each.state is not Status.NONE and not (is_empty and each.state is Status.UNFINISHED) for each in listed
        )
        return not is_checkpoint and not re.fullmatch(_NAME_OF_A_CHECKPOINT, place.name)


def step(fabric: Any, folder: PathLike, step: int, state: dict[str, Any]) -> None:
    """The point in a Fabric loop at which `save_on_signal` and `local_dir` may save. It does nothing if we are off."""
    if isinstance(fabric.strategy, FabricCheckpointing):
        fabric.strategy._checkpointer_for(folder).step(step, state)


def _is_plain(entry: Any) -> bool:
    return all(type(leaf) is torch.Tensor for _, leaf in walk(entry, is_live))
