"""Every function of Accelerate and transformers that we replace.

The patches do nothing for an accelerator that is not switched on, and for a folder that is not one of ours.
"""

from types import ModuleType

from sharded_ckpt.integration.patching import Patch, PatchTable

# These attach to any process, so they are checked only once a config file has our key.
LAUNCHER = PatchTable(
    "accelerate_ckpt",
    "accelerate",
    ["accelerate"],
    {
        "commands.config.config_args": [
            Patch("load_config_from_file", "config_file", "config_file.load"),
            Patch("BaseConfig.process_config", "config_dict", "config_file.take_key"),
            Patch("BaseConfig.to_dict", "self", "config_file.put_key_back"),
        ],
        "commands.launch": [Patch("_validate_launch_command", "args", "config_file.export")],
    },
)
ACCELERATOR = PatchTable(
    "accelerate_ckpt",
    "accelerate",
    ["accelerate"],
    {
        "accelerator": [
            Patch("Accelerator.__init__", "self", "switching.init"),
            Patch("Accelerator.prepare", "self", "switching.prepare"),
            Patch("Accelerator.save_state", "self output_dir", "switching.save_state"),
            Patch("Accelerator.load_state", "self input_dir", "switching.load_state"),
            Patch(
                "Accelerator.prepare_data_loader", "self data_loader", "loader_patches.prepare", called_by="Accelerator"
            ),
            Patch("Accelerator.end_training", "self", "switching.end_training"),
            Patch("Accelerator.backward", "self loss", "loader_patches.backward"),
        ],
        "optimizer": [Patch("AcceleratedOptimizer.step", "self", "loader_patches.optimizer_step")],
        "data_loader": [
            Patch("DataLoaderShard.__iter__", "self", "loader_patches.iterate"),
            Patch("DataLoaderDispatcher.__iter__", "self", "loader_patches.iterate"),
            Patch("skip_first_batches", "dataloader num_batches", "loader_patches.skip_first_batches", in_place=True),
        ],
    },
)
# These are checked when a Trainer that is switched on starts to train.
TRAINER = PatchTable(
    "accelerate_ckpt",
    "transformers",
    ["transformers"],
    {
        "trainer_utils": [Patch("get_last_checkpoint", "folder", "trainer.get_last_checkpoint", in_place=True)],
        "trainer": [
            Patch("Trainer.__init__", "self model args", "trainer.init"),
            Patch("Trainer.train", "self resume_from_checkpoint", "trainer.train"),
            Patch("Trainer._maybe_log_save_evaluate", "self tr_loss grad_norm model trial epoch ignore_keys_for_eval"),
            Patch("Trainer._save_checkpoint", "self model trial", "trainer.dispatch"),
            Patch("Trainer.save_model", "self output_dir", "trainer.dispatch", called_by="Trainer"),
            Patch("Trainer._save", "self output_dir state_dict"),
            Patch("Trainer._save_optimizer_and_scheduler", "self output_dir", "trainer.dispatch"),
            Patch("Trainer._save_scaler", "self output_dir", "trainer.dispatch"),
            Patch("Trainer._save_rng_state", "self output_dir", "trainer.dispatch"),
            Patch("Trainer._load_from_checkpoint", "self resume_from_checkpoint model", "trainer.dispatch"),
            Patch("Trainer._load_optimizer_and_scheduler", "self checkpoint", "trainer.dispatch"),
            Patch("Trainer._load_scaler", "self checkpoint", "trainer.dispatch"),
            Patch("Trainer._load_rng_state", "self checkpoint", "trainer.dispatch"),
            Patch("Trainer._load_best_model", "self", "trainer.dispatch"),
            Patch("Trainer._push_from_checkpoint", "self checkpoint_folder"),
            Patch("Trainer.get_train_dataloader", "self", called_by="Trainer"),
            Patch("TrainerState.save_to_json", "self json_path", called_by="Trainer"),
            Patch("CallbackHandler.on_train_begin", "self", called_by="Trainer"),
            Patch("rotate_checkpoints|Trainer._rotate_checkpoints", called_by="Trainer"),
            Patch("sort_checkpoints|Trainer._sorted_checkpoints", called_by="Trainer"),
            Patch("deepspeed_load_checkpoint", "deepspeed_engine checkpoint_path", called_by="Trainer"),
            Patch("Trainer.set_initial_training_values", "self args dataloader", called_by="Trainer"),
            Patch("Trainer._load_callback_state", "self"),
            Patch("CallbackHandler.on_train_end", "self", called_by="Trainer"),
            Patch("CallbackHandler.on_epoch_begin", "self", called_by="Trainer"),
            Patch("CallbackHandler.on_step_end", "self", called_by="Trainer"),
            Patch("CallbackHandler.on_epoch_end", "self", called_by="Trainer"),
        ],
    },
)
# The functions that write weights, by module. They are replaced while a Trainer's checkpoint is laid out. If one is
# bypassed, the host's attempt fails on tensors that have no data, and it then writes the weights by itself.
WEIGHT_WRITERS = {
    "transformers.modeling_utils": "safe_save_file",
    "peft.peft_model": "safe_save_file",
    "safetensors.torch": "save_file",
}


def attach(module: ModuleType) -> None:
    ACCELERATOR.check(module)
    for table in (LAUNCHER, ACCELERATOR, TRAINER):
        table.apply(module)
    if module.__name__ == "accelerate.commands.config.config_args":
        LAUNCHER.watch()
    elif module.__name__ == "accelerate.accelerator":
        TRAINER.watch()  # a Trainer makes its Accelerator only once its own `__init__` has begun
