"""The share of a Lightning job's time that goes to steps that are kept, when it is interrupted again and again."""

import os
import random
import signal
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from benchmarks import tables
from benchmarks.settings import Settings
from benchmarks.states import RANKS
from benchmarks.timing import OURS
from lightning_ckpt import ShardedCheckpointIO
from tests.support import ranks
from tests.support.lightning_runs import trainer_for

CASES = ("lightning-ddp",)
_STEP_SECONDS, _GRACE_SECONDS, _DURABLE_EVERY, _LOCAL_EVERY = 0.25, 3.0, 40, 4


class _Task(pl.LightningModule):
    def __init__(self, width: int, log: Path, interruption: tuple[float, signal.Signals]) -> None:
        super().__init__()
        self.layer, self._log, self._interruption = torch.nn.Linear(width, width), log, interruption

    def on_train_start(self) -> None:
        seconds, number = self._interruption
        if self.global_rank == 0:
            self._log.write_text(str(self.global_step))
        threading.Timer(seconds, os.kill, (os.getpid(), number)).start()
        threading.Timer(seconds + _GRACE_SECONDS, os._exit, (1,)).start()

    def training_step(self, _: Any) -> torch.Tensor:
        time.sleep(_STEP_SECONDS)  # as the host would wait for a GPU
        return self.layer(torch.ones(self.layer.in_features)).square().mean()

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), lr=1e-5, fused=True)


def _life(folder: Path, fast: str | None, width: int, interruption: tuple[float, signal.Signals]) -> None:
    options = {"auto_resume": True, "save_on_signal": True, "overlap": True, "local_every": _LOCAL_EVERY}
    plugins = [] if fast is None else [ShardedCheckpointIO(local_dir=fast, **options)]
    saving = pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=_DURABLE_EVERY, save_last=True, save_top_k=0)
    trainer = trainer_for("ddp", plugins=plugins, callbacks=[saving], max_epochs=1)
    task = _Task(width, folder.with_suffix(".step"), interruption)
    try:
        trainer.fit(task, DataLoader(range(10**5)), ckpt_path="last" if fast is None else None)
    finally:
        os._exit(0)


def measure(case: str, settings: Settings) -> dict[str, Any]:
    draw, (count, width, scale) = random.Random(0), (2, 8, 0.1) if settings.smoke else (8, 1024, 1.0)
    lives = [(scale * draw.uniform(8, 24), (signal.SIGTERM, signal.SIGKILL)[each % 2]) for each in range(count)]
    found = {}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as ram_disk:
        for name, fast in {OURS: ram_disk, "stock": None}.items():
            ranks.run(1, int)  # starts the fork server
            folder, started = settings.folder / name, time.monotonic()
            # One more launch shows which step the job would go on from.
            for interruption in (*lives, (0.0, signal.SIGKILL)):
                seconds = time.monotonic() - started
                ranks.run(RANKS, _life, folder, fast, width, interruption, may_die=range(RANKS))
            found[name] = {"steps": int(folder.with_suffix(".step").read_text()), "seconds": seconds}
    return found


def report(results: dict[str, Any]) -> str:
    lines = [
        [name, str(each["steps"]), f"{each['seconds']:.0f}", f"{each['steps'] * _STEP_SECONDS / each['seconds']:.0%}"]
        for name, each in results[CASES[0]].items()
    ]
    return tables.markdown(["Interrupted", "Steps kept", "Seconds", "Useful training"], lines)
