"""`save_state` and `load_state`, with all that stock's do: hooks, automatic names and their limit."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from accelerate_ckpt import entries, hooks, loader_entries, pace, state_files
from accelerate_ckpt.entries import CUSTOM, ITERATION, PACE, STEP
from accelerate_ckpt.errors import BadRequestError, MissingCheckpointError
from accelerate_ckpt.loaders import Training
from accelerate_ckpt.state_load import StateLoad
from sharded_ckpt import CheckpointNotFoundError
from sharded_ckpt.integration.checkpoints import (
    ACCELERATE,
    HostCheckpoints,
    HostFiles,
    LoneSaver,
    PathLike,
    Status,
    as_text,
    saver,
)
from sharded_ckpt.integration.patching import shadowed
from sharded_ckpt.integration.recovery import Recovery
from sharded_ckpt.integration.state import LiveState, frozen_names, identity, is_dense, is_optimizer

_NAME = r"checkpoint_([0-9]+)"
_STOCK_FILES = HostFiles(
    mark=r"random_states_\d+\.pkl",
    state=r"model(_\d+)?\.safetensors|"
    r"(pytorch_model(_fsdp)?|optimizer|scheduler|sampler|dl_state_dict)(_\d+)?(_rank\d+)?\.bin"
    r"|scaler\.pt|(random_states|custom_checkpoint)_\d+\.pkl",
    sharded_folders=r"pytorch_model(_fsdp)?(_\d+)?|optimizer_\d+",
    required=(r"random_states_0\.pkl",),
)


def checkpoints_of(accelerator: Any) -> "StateCheckpoints | None":
    found: StateCheckpoints | None = vars(accelerator).get("_sharded_ckpt")
    return found


class StateCheckpoints:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.host = HostCheckpoints(given, ACCELERATE, _STOCK_FILES, trusted=CUSTOM)
        self._lone, self.training = LoneSaver(), Training()
        self.belongs_to_a_trainer = self.is_stepped_by_the_script = False
        self._recovery: Recovery | None = None
        self._steps = 0

    def check_setup(self, accelerator: Any) -> None:
        options, is_named = self.host.options, accelerator.project_configuration.automatic_checkpoint_naming
        if (options.saves_by_itself or options.auto_resume) and not is_named:
            raise BadRequestError(
                "auto_resume, save_on_signal and local_dir need to know the run's folder. Pass project_config="
                "ProjectConfiguration(project_dir=..., automatic_checkpoint_naming=True) to the Accelerator."
            )
        is_unsharded = state_files.stock_is_unsharded(accelerator)
        is_portable, folder = options.is_portable(is_unsharded), _folder_of(accelerator) if is_named else None
        streams = is_portable and not entries.is_replicated(accelerator)
        self.host.check_setup(folder, all_write=not is_portable, streams_to_rank_0=streams)

    def step(self, accelerator: Any) -> None:
        """A point between two optimizer steps."""

        def save_locally(host: HostCheckpoints, path: str) -> None:
            with (
                shadowed(self, host=host),
                shadowed(
                    accelerator.project_configuration,
                    automatic_checkpoint_naming=False,
                    iteration=self._iteration_of_all(accelerator),
                ),
            ):
                self.save_state(accelerator, path, is_of_all_ranks=True)

        if self.host.options.saves_by_itself:
            self._steps += 1
            self._recovery_of(accelerator).step(self._steps, lambda: self._save_on_signal(accelerator), save_locally)

    def end_training(self, accelerator: Any) -> None:
        try:
            if self._recovery is not None:
                self._recovery.finish(lambda: self._save_on_signal(accelerator))
        finally:
            if self._recovery is not None:
                self._recovery.close()

    def _save_on_signal(self, accelerator: Any) -> None:
        accelerator.project_configuration.iteration = self._iteration_of_all(accelerator)
        accelerator.save_state()

    def _iteration_of_all(self, accelerator: Any) -> int:
        """A script that saves on its main process alone leaves the others' count behind."""
        return self.host.decide("number the checkpoint", int(accelerator.project_configuration.iteration), max)

    def _recovery_of(self, accelerator: Any) -> Recovery:
        self._recovery = self._recovery or Recovery(self.host, _folder_of(accelerator))
        return self._recovery

    def save_state(
        self, accelerator: Any, output_dir: PathLike | None = None, safe_serialization: bool = True, **kwargs: Any
    ) -> Path | str:
        """Stock passes the other arguments on to DeepSpeed."""
        saver.settle()
        project, is_local = accelerator.project_configuration, kwargs.get("is_of_all_ranks", False)
        alone = entries.is_replicated(accelerator) and not is_local
        if project.automatic_checkpoint_naming:
            output_dir = self._next_path(accelerator, alone=alone)
        if output_dir is None:
            raise BadRequestError(
                "save_state needs an output_dir, or automatic_checkpoint_naming in the ProjectConfiguration."
            )
        path, own = as_text(output_dir), entries.own_entries(accelerator)
        live, folder = LiveState(entries.shared_entries(accelerator) | own), self.host.folder(path)
        delete_stock_files = self.host.files.deleter(folder)
        written_by_hooks: Callable[[], list[str]] = list
        has_hooks = bool(accelerator._save_model_state_pre_hook)
        if has_hooks and is_local:
            tree = hooks.capture_with_hooks_files(accelerator, live)
        else:
            if has_hooks and project.automatic_checkpoint_naming:
                written_by_hooks = self.host.watch_companions(path, marks=accelerator.is_main_process)
            elif has_hooks and not folder.is_remote:
                folder.make()
            tree = hooks.capture_after_save_hooks(accelerator, live, path)
        tree |= {
            STEP: accelerator.step,
            ITERATION: project.iteration,
            PACE: pace.capture(accelerator, self.training),
            **(positions := loader_entries.capture(accelerator)),
        }
        if kwargs.get("exclude_frozen_parameters") and accelerator.distributed_type.name == "DEEPSPEED":
            for key in entries.keyed("model", accelerator._models):
                for name in frozen_names(live.models[key,]):
                    tree[key].pop(name, None)
        files, companions = None, written_by_hooks()
        # Stock cannot write to a URL, so nothing expects its files there.
        if self.host.options.is_portable(state_files.stock_is_unsharded(accelerator) and not folder.is_remote):
            files = state_files.files_for(accelerator, live, safe_serialization=safe_serialization)
            ranks = range(accelerator.num_processes) if accelerator.is_main_process else [accelerator.process_index]
            companions += map(state_files.random_file_name, ranks)
        request = self.host.request(
            path,
            tree,
            {} if alone else live.replicas,
            companions=companions,
            stock_files=files,
            counts_non_finite=is_local or project.total_limit is not None,
        )
        if alone:
            self._lone.save(
                request,
                {key: tree[key] for key in own} | positions | _buffers(live, tree),
                _own_optimizers(accelerator, tree),
                entries.trained_tensors(accelerator),
            )
        else:
            saver.submit(request)
        if accelerator.is_main_process or not alone:
            saver.after_commit(delete_stock_files)
        if files is not None:
            if (
                alone
                and project.save_on_each_node
                and accelerator.is_local_main_process
                and not accelerator.is_main_process
            ):
                state_files.copy_for_this_node(path, files.contents(tree))
            self.host.write_beside(
                path, state_files.random_file_name(accelerator.process_index), state_files.random_file(tree)
            )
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
        path = self._latest(accelerator) if input_dir is None else os.path.expanduser(as_text(input_dir))
        if path is None:
            return
        host = self.host.for_path_of_each_rank(path) if entries.is_replicated(accelerator) else self.host
        host = host.with_options(weights_only=(load_kwargs or {}).get("weights_only"))
        skipped = ("optimizer",) * (load_module_only or not load_optimizer_states)
        skipped += ("scheduler",) * (load_module_only or not load_lr_scheduler_states)
        try:
            loading = StateLoad(accelerator, path, host, skipped)
        except CheckpointNotFoundError as error:
            # As on stock, a folder that exists is no ValueError: it may be the parent of the checkpoints.
            if host.decide(f"load {path}", self.host.folder(path).kind() != "missing", any):
                raise
            raise MissingCheckpointError(str(error)) from None
        if loading.resume.rank == 0:
            self.host.files.warn_if_saved_over(self.host.folder(path))
        loading.restore(self.training, strict=strict and load_module_strict)
        if accelerator.project_configuration.automatic_checkpoint_naming:
            self._continue_numbering(accelerator, loading.iteration)
        loading.resume.finish(loading.notes)

    def _next_path(self, accelerator: Any, *, alone: bool) -> str:
        """The remains of a save that never committed may be written over."""
        name, folder = f"checkpoint_{accelerator.save_iteration}", _folder_of(accelerator)
        if (not alone or accelerator.is_main_process) and any(
            each.is_whole for each in self.host.alone(alone).catalogue(folder, name)
        ):
            raise BadRequestError(
                f"Checkpoint directory {folder}/{name} already exists. Resume with load_state(), which continues the "
                "numbering, or set `iteration` in the ProjectConfiguration."
            )
        return f"{folder}/{name}"

    def _rotate(self, accelerator: Any, *, alone: bool) -> None:
        folder, number = _folder_of(accelerator), accelerator.save_iteration
        limit, rank = max(1, accelerator.project_configuration.total_limit), accelerator.process_index
        if alone and rank != 0:
            # Rank 0 cannot reach another node's disk. Its last commit may still be in flight, so one more is kept.
            self.host.drop_supplements(folder, _NAME, rank, below=number - limit)
        else:
            self.host.alone(alone).rotate(folder, _NAME, limit, [f"checkpoint_{number}"])

    def _latest(self, accelerator: Any) -> str | None:
        """None if the run has to start afresh."""
        if not accelerator.project_configuration.automatic_checkpoint_naming:
            raise BadRequestError("No input_dir provided and automatic checkpoint naming is disabled. Pass the folder.")
        catalogue = self.host.catalogue(_folder_of(accelerator), _NAME)
        options = self.host.options
        found = self._recovery_of(accelerator).newest(catalogue) if options.local_dir else self.host.latest(catalogue)
        if found is None and not options.auto_resume and all(each.state is not Status.UNFINISHED for each in catalogue):
            raise MissingCheckpointError(f"There is no checkpoint in {_folder_of(accelerator)} to resume from.")
        return None if found is None else found.path

    def _continue_numbering(self, accelerator: Any, loaded: int | None) -> None:
        project = accelerator.project_configuration
        used = [each.number for each in self.host.catalogue(_folder_of(accelerator), _NAME) if each.is_whole]
        project.iteration = max([project.iteration, *(number + 1 for number in (*used, loaded) if number is not None)])


def _folder_of(accelerator: Any) -> str:
    if accelerator.project_dir is None:
        raise BadRequestError("automatic_checkpoint_naming needs a project_dir in the ProjectConfiguration.")
    return f"{as_text(accelerator.project_dir)}/checkpoints"


def _own_optimizers(accelerator: Any, tree: Mapping[str, Any]) -> dict[str, Any]:
    """torch's optimizers have equal state on every rank. Another may keep a parameter's state on one rank only."""
    optimizers = entries.keyed("optimizer", accelerator._optimizers).items()
    others = (key for key, each in optimizers if not type(each.optimizer).__module__.startswith("torch.optim."))
    return {key: tree[key] for key in others if is_optimizer(tree[key])}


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
