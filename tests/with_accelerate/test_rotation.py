"""What Accelerate's and Trainer's limits delete and leave, and where a restarted job goes on."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

import sharded_ckpt
from sharded_ckpt.storage.local import LocalFolder
from tests.storage.states import before, never_commit
from tests.support import ranks
from tests.support.accelerate_runs import Run
from tests.support.compare import assert_identical
from tests.support.ranks import our_warnings, the_same
from tests.support.training import gathered
from tests.support.versions import older_than
from tests.with_accelerate.test_features import SHARDED, automatic, enabled, names_in
from tests.with_accelerate.test_trainer import train


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def with_callback(callback):
    def subclass(base):
        class WithCallback(base):
            def __init__(self, *args, callbacks, **kwargs):
                super().__init__(*args, callbacks=[*callbacks, callback], **kwargs)
                callback.trainer = self

        return WithCallback

    return subclass


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_total_limit_deletes_what_hooks_wrote_and_not_the_users_files(tmp_path, layout):
    def job():
        accelerator = enabled(layout, project_config=automatic(tmp_path, 1)).accelerator

        def hook(models, weights, folder):
            Path(folder, "ema").mkdir(exist_ok=True)
            Path(folder, "ema", f"rank-{dist.get_rank()}.bin").write_text("of this save")

        accelerator.register_save_state_pre_hook(hook)
        for number in range(3):
            folder = accelerator.save_state()
            dist.barrier()
            if number == 0 and accelerator.is_main_process:
                (folder / "model.safetensors").write_text("the user's own")
            dist.barrier()

    ranks.run(2, job)
    assert names_in(tmp_path / "checkpoints") == ["checkpoint_0", "checkpoint_2"]
    assert names_in(tmp_path / "checkpoints/checkpoint_0") == ["model.safetensors"]


def test_a_save_over_a_stock_state_spares_files_with_similar_names(tmp_path):
    own = ["latest", "optimizer/notes.txt", "optimizer_0/notes.txt", "scheduler/scheduler_config.json"]
    for name in own:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("the user's own")
    ranks.run(1, lambda: Run("ddp").accelerator.save_state(tmp_path))
    assert "optimizer.bin" in files_in(tmp_path)
    ranks.run(1, lambda: enabled(options=SHARDED).accelerator.save_state(tmp_path))
    assert [name for name in files_in(tmp_path) if not name.startswith("sharded")] == own


def test_load_state_starts_afresh_after_a_killed_first_save_and_not_after_damage(tmp_path):
    def job():
        accelerator = enabled(options=SHARDED, project_config=automatic(tmp_path)).accelerator
        with our_warnings() as said:
            accelerator.load_state()
        return said, accelerator.save_state().name

    first = tmp_path / "checkpoints/checkpoint_0"
    sharded_ckpt.save(first, {"weights": torch.ones(2)})
    never_commit(first)
    (said, name), _ = ranks.run(2, job)
    assert "starts afresh" in said[0] and name == "checkpoint_0"
    (first / "sharded_ckpt.json").unlink()
    assert "no checkpoint there is complete" in the_same(ranks.run(2, ranks.error_of, job))


@pytest.mark.parametrize("best_at_end", [False, True])
def test_save_total_limit_leaves_what_is_not_a_checkpoint(tmp_path, best_at_end):
    class Notes(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            Path(args.output_dir, f"checkpoint-{state.global_step}", "notes.txt").write_text("the user's own")

    (tmp_path / "checkpoint-1").mkdir()
    (tmp_path / "checkpoint-1/model.safetensors").write_text("the user's own")
    best = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "earliness",
        "eval_strategy": "steps",
        "eval_steps": 3,
    }
    ranks.run(2, train, tmp_path, save_total_limit=1, subclass=with_callback(Notes()), **best if best_at_end else {})
    kept = "checkpoint-3" if best_at_end else "checkpoint-7"
    others = [f"checkpoint-{step}/notes.txt" for step in (3, 6, 7) if f"checkpoint-{step}" != kept]
    assert [name for name in files_in(tmp_path) if not name.startswith(kept)] == [
        "checkpoint-1/model.safetensors",
        *others,
    ]
    sharded_ckpt.verify(tmp_path / kept)


@pytest.mark.parametrize(("killed_in_save", "resumed_at"), [(1, 0), (2, 3)])
@pytest.mark.parametrize("how", ["True", "get_last_checkpoint"])
def test_a_trainer_restarts_after_a_kill_in_mid_save(tmp_path, killed_in_save, resumed_at, how):
    def killed():
        commits = []

        def die(*_):
            commits.append(None)
            if len(commits) == killed_in_save:
                os.kill(os.getpid(), signal.SIGKILL)

        before(LocalFolder, "publish", die)
        train(tmp_path)

    class Starts(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            self.step = state.global_step

    def restarted():
        import accelerate_ckpt  # noqa: F401  (after `get_last_checkpoint` was imported by name)

        with our_warnings() as said:
            train(
                tmp_path,
                resume=how == "True" or get_last_checkpoint(tmp_path),
                subclass=with_callback(starts := Starts()),
            )
        return starts.step, said

    assert ranks.run(1, killed, may_die=[0])[0].exitcode == -signal.SIGKILL
    ((step, said),) = ranks.run(1, restarted)
    assert step == resumed_at and f"checkpoint-{resumed_at + 3} (incomplete)" in said[0]


class Records(TrainerCallback):
    def __init__(self):
        self.weights = {}

    def on_step_end(self, args, state, control, model, **kwargs):
        self.weights[state.global_step] = self.now()

    def now(self):
        return gathered(self.trainer.model.transformer.wpe.weight).detach().clone()


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_load_from_checkpoint_loads_the_folder_that_it_names(tmp_path, layout):
    class RollsBack(Records):
        def on_step_end(self, args, state, control, **kwargs):
            self.trainer._load_from_checkpoint(str(tmp_path / "checkpoint-3"))
            super().on_step_end(args, state, control, **kwargs)

    def job():
        def afterwards(trainer):
            trainer._load_from_checkpoint(str(tmp_path / "checkpoint-6"))
            with pytest.raises(ValueError, match="does not exist"):
                trainer._load_from_checkpoint(str(tmp_path / "checkpoint-5"))
            return callback.weights[7], callback.now()

        callback = RollsBack()
        return train(
            tmp_path, layout, resume=str(tmp_path / "checkpoint-6"), subclass=with_callback(callback), after=afterwards
        )

    ranks.run(2, train, tmp_path, layout, stop_at=6)
    saved = [sharded_ckpt.read(tmp_path / f"checkpoint-{step}")["model"]["transformer.wpe.weight"] for step in (3, 6)]
    assert_identical(list(ranks.run(2, job)[1]), saved)


@pytest.mark.skipif(older_than("transformers", "5"), reason="it has no enable_jit_checkpoint")
@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_sigterm_on_either_side_of_an_optimizer_step_commits_one_step(tmp_path, layout):
    class Preempts(Records):
        def on_pre_optimizer_step(self, args, state, control, **kwargs):
            self.signal(0, 2)

        def on_step_end(self, args, state, control, **kwargs):
            super().on_step_end(args, state, control, **kwargs)
            self.signal(1, 3)

        def signal(self, rank, step):
            if (dist.get_rank(), self.trainer.state.global_step) == (rank, step):
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(0.3)

    def job():
        from transformers.trainer_jit_checkpoint import CheckpointManager

        CheckpointManager.__init__.__defaults__ = (0,)  # its three seconds of grace
        callback = Preempts()
        train(tmp_path, layout, enable_jit_checkpoint=True, save_steps=99, subclass=with_callback(callback))
        return callback.weights

    weights, _ = ranks.run(2, job)
    assert names_in(tmp_path) == [f"checkpoint-{max(weights)}"] and max(weights) == 4
    assert_identical(sharded_ckpt.read(tmp_path / "checkpoint-4")["model"]["transformer.wpe.weight"], weights[4])


def test_a_folder_of_checkpoints_is_not_taken_for_a_missing_one(tmp_path):
    def job():
        accelerator = enabled().accelerator
        accelerator.save_state(tmp_path / "first")
        with pytest.raises(FileNotFoundError) as raised:
            accelerator.load_state(tmp_path)
        return isinstance(raised.value, ValueError)

    assert ranks.run(2, job) == [False, False]


def test_stocks_checkpoint_of_a_named_adapter_resumes(tmp_path):
    def named(base):
        class Named(base):
            def __init__(self, model, *args, **kwargs):
                import peft

                config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
                super().__init__(peft.get_peft_model(model, config, adapter_name="style"), *args, **kwargs)

        return Named

    same = {"subclass": named, "prepare": lambda model: None}
    ranks.run(1, train, tmp_path, ours="0", stop_at=3, **same)
    stock = ranks.run(1, train, tmp_path, ours="0", resume=True, save_strategy="no", **same)
    assert ranks.run(1, train, tmp_path, resume=True, **same) == stock
