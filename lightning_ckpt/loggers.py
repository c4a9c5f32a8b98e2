"""Loggers' versions, and their `log_model`. Stock silently skips a checkpoint that is a folder; here it is uploaded."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sharded_ckpt.integration.checkpoints import MANIFEST
from sharded_ckpt.integration.patching import shadowed


def scan(stock: Callable[..., list[Any]], callback: Any, logged_at: dict[str, float]) -> list[Any]:
    """Stock's list of files, and after it the committed folders that have not been logged."""
    candidates = {getattr(callback, "last_model_path", ""): (getattr(callback, "current_score", None), "latest")}
    candidates[getattr(callback, "best_model_path", "")] = getattr(callback, "best_model_score", None), "best"
    candidates |= {path: (score, "best_k") for path, score in getattr(callback, "best_k_models", {}).items()}
    committed = [
        (manifest.stat().st_mtime, path, *about)
        for path, about in candidates.items()
        if path and (manifest := Path(path, MANIFEST)).is_file()
    ]
    new = sorted((each for each in committed if each[0] > logged_at.get(each[1], -1)), key=lambda each: each[:2])
    return stock(callback, logged_at) + new


def _has_folders(callback: Any) -> bool:
    return bool(scan(lambda *_: [], callback, {}))


def log_to_wandb(stock: Callable[..., None], logger: Any, callback: Any) -> None:
    if not _has_folders(callback):
        stock(logger, callback)
        return
    import wandb

    add_file = wandb.Artifact.add_file

    def add(artifact: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        return (wandb.Artifact.add_dir if os.path.isdir(path) else add_file)(artifact, path, *args, **kwargs)

    with shadowed(wandb.Artifact, add_file=add):
        stock(logger, callback)


def log_to_mlflow(stock: Callable[..., None], logger: Any, callback: Any) -> None:
    if not _has_folders(callback):
        stock(logger, callback)
        return
    client = logger.experiment
    log_file = client.log_artifact

    def log(run_id: str, path: str, destination: str) -> None:
        if os.path.isdir(path):
            client.log_artifacts(run_id, path, f"{destination}/{os.path.basename(path)}")
        else:
            log_file(run_id, path, destination)

    with shadowed(client, log_artifact=log):
        stock(logger, callback)


def note_version(stock: Callable[..., None], logger: Any, *args: Any, **kwargs: Any) -> None:
    """The first use of a logger fills its version in, and nothing then shows who chose it."""
    stock(logger, *args, **kwargs)
    logger._numbers_its_versions = logger._version is None


def has_a_version_for_each_launch(logger: Any) -> bool:
    version = getattr(logger, "_version", None)
    is_the_jobs_id = str(version) == os.environ.get("SLURM_JOB_ID")  # as the default logger's is under SLURM
    return is_the_jobs_id or getattr(logger, "_numbers_its_versions", version is None)
