"""Every function of Lightning that we replace, in both of its namespaces.

The patches do nothing for a Trainer or Fabric that is not switched on, and for a path that is not one of ours.
"""

import importlib.util
from types import ModuleType

from sharded_ckpt.integration.patching import Patch, PatchTable, version_of, when_imported
from sharded_ckpt.integration.versions import is_supported

TRAINER = PatchTable(
    "lightning_ckpt",
    "lightning",
    ["lightning.pytorch", "pytorch_lightning"],
    {
        "trainer.connectors.accelerator_connector": [
            Patch("_AcceleratorConnector._check_config_and_set_final_flags", "self strategy", "switching.check_config"),
            Patch("_AcceleratorConnector._lazy_init_strategy", "self", "switching.init_strategy"),
        ],
        "trainer.trainer": [
            Patch("Trainer._run", "self", "resuming.run"),
            Patch("Trainer._run_stage", "self", "preemption.run_stage"),
            Patch("Trainer.save_checkpoint", "self filepath", "shared_strategy.save_with_ours"),
        ],
        "trainer.connectors.checkpoint_connector": [
            Patch("_CheckpointConnector._parse_ckpt_path", "self state_fn ckpt_path", "resuming.parse_ckpt_path"),
            Patch("_CheckpointConnector.resume_start", "self checkpoint_path", "resuming.resume_start"),
            Patch("_CheckpointConnector.resume_end", "self", "resuming.resume_end"),
        ],
        "trainer.connectors.logger_connector.logger_connector": [
            Patch("_LoggerConnector.on_batch_end", "self", "preemption.batch_end")
        ],
        "loops.fit_loop": [
            Patch("_FitLoop._load_combined_loader_states", "self", "loops.loaders_made"),
            Patch("_FitLoop.on_advance_end", "self", "loops.end_epoch"),
        ],
        "loops.training_epoch_loop": [
            Patch("_TrainingEpochLoop.reset", "self", "loops.reset_counts"),
            Patch("_TrainingEpochLoop.on_run_start", "self data_fetcher", "loops.start_epoch"),
            Patch("_TrainingEpochLoop._should_check_val_fx", "self data_fetcher", "loops.validates_now"),
            Patch("_TrainingEpochLoop._broadcast_sigterm_tensor", "self", "signals.before_a_batch"),
        ],
        "loops.evaluation_loop": [Patch("_EvaluationLoop.on_run_start", "self", "loops.start_validation")],
        "utilities.combined_loader": [
            Patch("CombinedLoader.__iter__", "self", "train_loaders.start"),
            Patch("CombinedLoader.__next__", "self", "train_loaders.fetch"),
        ],
        "trainer.connectors.signal_connector": [
            Patch("_SignalConnector._slurm_sigusr_handler_fn", "self", "signals.on_requeue_signal"),
            Patch("_SignalConnector._sigterm_notifier_fn", "self signum", "signals.on_sigterm"),
        ],
        "callbacks.model_checkpoint": [
            Patch("ModelCheckpoint._save_checkpoint", "self trainer filepath", "rotation.save"),
            Patch("ModelCheckpoint.file_exists", "self filepath trainer", "rotation.file_exists"),
            Patch("ModelCheckpoint._link_checkpoint", "trainer filepath linkpath", "rotation.link"),
            Patch(
                "ModelCheckpoint._should_remove_checkpoint", "self trainer previous current", "rotation.should_remove"
            ),
            Patch("ModelCheckpoint._remove_checkpoint", "self trainer filepath", "rotation.remove"),
        ],
        "loggers.logger": [Patch("Logger.after_save_checkpoint", "self checkpoint_callback")],
        "loggers.utilities": [
            Patch("_scan_checkpoints", "checkpoint_callback logged_model_time", "loggers.scan", in_place=True)
        ],
        "loggers.wandb": [
            Patch("WandbLogger._scan_and_log_checkpoints", "self checkpoint_callback", "loggers.log_to_wandb")
        ],
        "loggers.mlflow": [
            Patch("MLFlowLogger._scan_and_log_checkpoints", "self checkpoint_callback", "loggers.log_to_mlflow")
        ],
        "core.saving": [
            Patch("pl_load", "path_or_url map_location", "standalone.load"),
            Patch("_load_state", "cls checkpoint", "standalone.load_state"),
        ],
        "cli": [Patch("LightningCLI._parse_ckpt_path", "self", "standalone.parse_hyperparameters")],
    },
)
FABRIC = PatchTable(
    "lightning_ckpt",
    "lightning",
    ["lightning.fabric", "lightning_fabric"],
    {
        "fabric": [
            Patch("Fabric.save", "self path state", "shared_strategy.save_with_ours"),
            Patch("Fabric.setup_dataloaders", "self", "train_loaders.track_fabrics"),
        ],
        "loggers.csv_logs": [Patch("CSVLogger.__init__", "self", "loggers.note_version")],
        "loggers.tensorboard": [Patch("TensorBoardLogger.__init__", "self", "loggers.note_version")],
        "connector": [
            Patch("_Connector._check_config_and_set_final_flags", "self strategy", "switching.check_config"),
            Patch("_Connector._lazy_init_strategy", "self", "switching.init_strategy"),
        ],
    },
)


def watch() -> None:
    if not any(importlib.util.find_spec(name) for name in ("lightning", "pytorch_lightning", "lightning_fabric")):
        raise ImportError("lightning_ckpt needs Lightning. Install it with: pip install 'sharded-ckpt[lightning]'")
    FABRIC.watch()
    TRAINER.watch()
    for package in FABRIC.packages:
        when_imported(f"{package}.plugins.io.checkpoint_io", "lightning_ckpt.plugin")


def attach(module: ModuleType) -> None:
    for table in (FABRIC, TRAINER):
        # Another version is refused only once it is switched on: some other library may be using that namespace.
        if is_supported("lightning", version_of(module.__name__)):
            table.check(module)
        table.apply(module)
