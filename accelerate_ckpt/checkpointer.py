"""`save_state` and `load_state`, with all that stock's do: hooks, automatic names and their limit."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate_ckpt import entries, hooks
from accelerate_ckpt.entries import ITERATION, STEP
from accelerate_ckpt.state_load import StateLoad
from sharded_ckpt.adapters.state import LiveState
from sharded_ckpt.adapters.tensors import identity, is_dense
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.folders import drop_supplements
from sharded_ckpt.formats import manifest
from sharded_ckpt.hosting.host import Host, of_rank_0
from sharded_ckpt.hosting.lone_save import LoneSaver
from sharded_ckpt.hosting.series import Series
from sharded_ckpt.hosting.stock_files import StockFiles
from sharded_ckpt.loading.finding import may_look
from sharded_ckpt.ranks.assembly import together
from sharded_ckpt.saving import background
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import PathLike, as_text, open_folder

_STOCK = StockFiles(
    r"random_states_\d+\.pkl",
    r"model(_\d+)?\.safetensors|(pytorch_model(_fsdp)?|optimizer|scheduler|sampler|dl_state_dict)(_\d+)?(_rank\d+)?(\.bin)?"
    r"|scaler\.pt|custom_checkpoint_\d+\.pkl|latest|zero_to_fp32\.py",
)


class BadRequest(CheckpointError, ValueError):
    """Stock raises ValueError for these, and scripts catch it."""


def checkpointer_of(accelerator: Any) -> "Checkpointer | None":
    found: Checkpointer | None = vars(accelerator).get("_sharded_ckpt")
    return found


class Checkpointer:
    def __init__(self, host: Host) -> None:
        self.host = host
        self._lone = LoneSaver(host)

    def save_state(
        self, accelerator: Any, output_dir: PathLike | None = None, safe_serialization: bool = True, **kwargs: Any
    ) -> Path | str:
        """The other arguments choose among stock's file formats, and have no meaning for ours."""
        background.settle()
        project, alone = accelerator.project_configuration, entries.is_replicated(accelerator)
        if project.automatic_checkpoint_naming:
            output_dir = f"{_series(accelerator).folder}/checkpoint_{accelerator.save_iteration}"
            self._require_unused(accelerator, output_dir, alone=alone)
        if output_dir is None:
            raise BadRequest(
                "save_state needs an output_dir, or automatic_checkpoint_naming in the ProjectConfiguration."
            )
        path, own = as_text(output_dir), entries.own_entries(accelerator)
        live = LiveState(entries.shared_entries(accelerator) | own)
        delete_stock_files = _STOCK.deleter(path)
        tree = hooks.capture_after_save_hooks(accelerator, live, path, self.host.options)
        tree |= {STEP: accelerator.step, ITERATION: project.iteration}
        if alone:
            own_tree = {key: tree[key] for key in own} | _buffers(live, tree)
            self._lone.save(path, tree, own_tree, entries.trained_tensors(accelerator))
        else:
            self.host.write(self.host.prepare(path, lambda: (tree, live.replicas)))
        if accelerator.is_main_process or not alone:
            background.after_commit(delete_stock_files)
        if project.automatic_checkpoint_naming and project.total_limit is not None:
            self._rotate(accelerator, alone=alone)
        project.iteration += 1
        return path if "://" in path else Path(path)

    def load_state(
        self,
        accelerator: Any,
        input_dir: PathLike | None = None,
        load_kwargs: Mapping[str, Any] | None = None,
        *,
        strict: bool = True,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        map_location: str | None = None,
        **kwargs: Any,
    ) -> None:
        if map_location not in (None, "cpu", "on_device"):  # state is loaded in place, so both mean the same
            raise TypeError(f"Unsupported optimizer map location passed: {map_location!r}. Use 'cpu' or 'on_device'.")
        given = self.host.with_options(weights_only=(load_kwargs or {}).get("weights_only")).given
        path = self._latest(accelerator) if input_dir is None else os.path.expanduser(as_text(input_dir))
        self._require_present(path)
        skipped = ("optimizer",) * (load_module_only or not load_optimizer_states)
        skipped += ("scheduler",) * (load_module_only or not load_lr_scheduler_states)
        loading = StateLoad(accelerator, path, given, skipped)
        if loading.resume.rank == 0:
            _STOCK.warn_if_saved_over(path)
        loading.restore(strict=strict and load_module_strict)
        if accelerator.project_configuration.automatic_checkpoint_naming:
            self._continue_numbering(accelerator, loading.iteration)
        loading.resume.finish()

    def _require_present(self, path: str) -> None:
        """Only this is a ValueError, on which scripts start afresh. A damaged checkpoint must not look like none."""
        with together(f"load {path}", self.host.given) as (team, options):
            folder = open_folder(of_rank_0(team, path), options.storage_options)
            present = team.decide(may_look(team, options) and folder.kind() != "missing", any)
        if not present:
            raise BadRequest(f"Tried to find {path} but folder does not exist. Check the path, and that it is mounted.")

    def _require_unused(self, accelerator: Any, path: str, *, alone: bool) -> None:
        """The remains of a save that never committed may be written over."""
        folder = open_folder(path, self.host.options.storage_options)
        taken = accelerator.is_main_process and (folder.size(manifest.MANIFEST) is not None or _is_stock(folder))
        with together(f"save {path}", self.host.given, alone=alone) as (team, _):
            taken = team.decide(taken, any)
        if taken:
            raise BadRequest(
                f"Checkpoint directory {path} already exists. Resume with load_state(), which continues the numbering, "
                "or set `iteration` in the ProjectConfiguration."
            )

    def _rotate(self, accelerator: Any, *, alone: bool) -> None:
        series, number = _series(accelerator), accelerator.save_iteration
        limit, rank = max(1, accelerator.project_configuration.total_limit), accelerator.process_index

        def drop_own_supplements() -> None:
            # On a disk of its own, rank 0 cannot. Its last commit may still be in flight, so one more is kept.
            parent = open_folder(series.folder, self.host.options.storage_options)
            for name in parent.folders():
                match, old = re.fullmatch(series.pattern, name), parent.child(name)
                if match and int(match[1]) < number - limit and old.size(manifest.MANIFEST) is None:
                    drop_supplements(old, lambda _, owner: owner == rank)
                    old.remove_if_empty()

        if alone and rank != 0:
            background.after_commit(drop_own_supplements)
        else:
            background.after_commit(
                lambda: series.rotate(limit, [f"checkpoint_{number}"], self.host.given, alone=alone)
            )

    def _latest(self, accelerator: Any) -> str:
        if not accelerator.project_configuration.automatic_checkpoint_naming:
            raise BadRequest("No input_dir provided and automatic checkpoint naming is disabled. Pass the folder.")
        found = _series(accelerator).latest(self.host.given)
        if found is None:
            raise NoCheckpoint(f"There is no checkpoint in {_series(accelerator).folder} to resume from.")
        return found.path

    def _continue_numbering(self, accelerator: Any, loaded: int | None) -> None:
        project = accelerator.project_configuration
        highest = _series(accelerator).highest_number(self.host.given)
        project.iteration = max(project.iteration, highest + 1, 0 if loaded is None else loaded + 1)


class NoCheckpoint(CheckpointError, FileNotFoundError):
    """Scripts that resume if they can catch stock's FileNotFoundError."""


def _series(accelerator: Any) -> Series:
    if accelerator.project_dir is None:
        raise BadRequest("automatic_checkpoint_naming needs a project_dir in the ProjectConfiguration.")
    return Series(f"{as_text(accelerator.project_dir)}/checkpoints", r"checkpoint_([0-9]+)", _is_stock)


def _is_stock(folder: Folder) -> bool:
    return any(re.fullmatch(_STOCK.marker, name) for name in folder.files())


def _buffers(live: LiveState, tree: Mapping[str, Any]) -> dict[str, Any]:
    """Of each model that is saved, what is not a parameter, and so is not kept equal between ranks."""
    parameters = {identity(each) for model in live.models.values() for each in model.module.parameters()}
    return {
        key: {
            name: value for name, value in tree[key].items() if not (is_dense(value) and identity(value) in parameters)
        }
        for key in tree
        if re.fullmatch(r"model(_[0-9]+)?", key)
    }
