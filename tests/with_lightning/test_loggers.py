"""Loggers' `log_model` uploads the checkpoint's folder, after it has committed."""

import pytest
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger

import sharded_ckpt
from lightning_ckpt import ShardedCheckpointIO
from tests.support import ranks
from tests.support.lightning_runs import Task, checkpoints_in, trainer_for

OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_BASE_URL": "http://127.0.0.1:9",
}


def fit(logger, folder, async_save, portable=False):
    plugins, callbacks = [ShardedCheckpointIO(async_save=async_save, portable=portable)], [checkpoints_in(folder)]
    trainer_for("single", max_steps=2, logger=logger, callbacks=callbacks, plugins=plugins).fit(Task())


@pytest.mark.parametrize(("async_save", "portable"), [(False, False), (True, False), (True, True)])
def test_mlflow_gets_every_checkpoint_whole(tmp_path, async_save, portable):
    def run():
        fit(
            MLFlowLogger(tracking_uri=f"file:{tmp_path}/mlruns", log_model="all"),
            tmp_path / "run",
            async_save,
            portable,
        )

    ranks.run(1, run, init=False, env=OFFLINE)
    uploaded = sorted((tmp_path / "mlruns").rglob("step=*.ckpt"))
    assert [sharded_ckpt.read(path)["global_step"] for path in uploaded] == [1, 2]


def test_wandb_gets_the_folder_under_stocks_name(tmp_path):
    def run():
        logger, names = WandbLogger(save_dir=tmp_path, offline=False, log_model=True, mode="offline"), []
        log_artifact = logger.experiment.log_artifact

        def watched(artifact, **kwargs):
            names.extend(artifact.manifest.entries)
            return log_artifact(artifact, **kwargs)

        logger.experiment.log_artifact = watched
        try:
            fit(logger, tmp_path / "run", False)
        finally:
            import wandb

            wandb.teardown()
        return sorted(names)

    folders = dict.fromkeys(("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"), str(tmp_path))
    (names,) = ranks.run(1, run, init=False, env=OFFLINE | folders)
    assert names == sorted(f"model.ckpt/{path.name}" for path in (tmp_path / "run/step=2.ckpt").iterdir())
