"""Which checkpoint a restart takes, what the local tier holds, and what rotation spares."""

import os
import re
import shutil
import threading
import time

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric

import accelerate_ckpt
import lightning_ckpt
import sharded_ckpt
from sharded_ckpt.saving.saver import saver
from sharded_ckpt.storage.local import LocalFolder
from tests.cli.running import as_json, data_files
from tests.preemption.loops import LOOPS, Job, bare, with_lightning
from tests.preemption.soak import soak
from tests.storage.states import before, nodes
from tests.support import ranks

TIER = {"auto_resume": True, "local_dir": "fast", "local_every": 1}


class CrashError(Exception):
    pass


def crash_in(when):
    def at_step(step):
        if step == when:
            saver.wait_until_idle()
            raise CrashError

    return at_step


def crashed(loop, job):
    with pytest.raises(CrashError):
        loop(job)
    return job.losses


@pytest.mark.slow
@pytest.mark.parametrize("host", LOOPS)
def test_a_restart_takes_the_newest_step_of_any_tier(tmp_path, host):
    def first():
        expected = LOOPS[host](Job(tmp_path / "whole", options={"auto_resume": True}))
        crashed(LOOPS[host], Job(tmp_path / "run", every=4, options=TIER, at_step=crash_in(7)))
        return expected

    def again():
        return crashed(LOOPS[host], Job(tmp_path / "run", options=TIER | {"local_every": 100}, at_step=crash_in(8)))

    expected = ranks.run(2, first, cwds=nodes(tmp_path, *"ab"))[0]
    assert [each.name for each in (tmp_path / "a").glob("fast/*/*/*")] == ["step-6"]
    # One node is replaced and another is added; and then all are new.
    for disks, steps in (("cbd", [7]), ("ef", [5, 6, 7])):
        losses = ranks.run(len(disks), again, cwds=nodes(tmp_path, *disks))[0]
        assert losses == pytest.approx({step: expected[step] for step in steps}, rel=1e-4)


def count_to(folder, stop, **options):
    state = {"weights": torch.zeros(4), "step": 0}
    with sharded_ckpt.Checkpointer(folder, **options) as checkpoints:
        report = checkpoints.resume(state)
        start = state["step"]
        assert (report is None) == (start == 0) and state["weights"][0] == start
        for step in range(start, stop):
            state["weights"] += 1
            checkpoints.step(step + 1, state)
    return start


def test_a_bare_loop_saves_keeps_and_resumes(tmp_path):
    assert [count_to(tmp_path, stop, every=2, keep=2) for stop in (5, 9)] == [0, 4]
    assert sorted(os.listdir(tmp_path)) == ["step-6", "step-8"]
    for each in tmp_path.iterdir():
        data_files(each)[0].unlink()
    assert "no checkpoint there is complete" in ranks.error_of(count_to, tmp_path, 9)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"every": 0}, "every must"),
        ({"every": 2.5}, "every must"),
        ({"keep": 0}, "keep must"),
        ({"local_every": 3}, "needs local_dir"),
    ],
)
def test_bad_settings_are_explained(tmp_path, options, cause):
    assert cause in ranks.error_of(sharded_ckpt.Checkpointer, tmp_path, **options)


def test_another_runs_local_files_are_never_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDED_CKPT", f"local_dir={tmp_path / 'fast'},local_every=1")
    assert [count_to(tmp_path / name, 3) for name in "aba"] == [0, 0, 3]
    shutil.rmtree(tmp_path / "a")
    assert count_to(tmp_path / "a", 2) == 0
    assert sorted(each.name for each in tmp_path.glob("fast/*/*/*")) == ["step-2", "step-3"]
    assert sharded_ckpt.read(tmp_path / "a" / "step-2")["step"] == 2


def killed_after(steps, folder, **options):
    """Leaves only local checkpoints."""
    with pytest.raises(CrashError), sharded_ckpt.Checkpointer(folder, **options) as checkpoints:
        checkpoints.resume(state := {"weights": torch.zeros(4), "step": 0})
        for step in range(steps):
            state["weights"] += 1
            checkpoints.step(step + 1, state)
        raise CrashError


@pytest.mark.parametrize("more", [{}, {"portable": True, "replicas": 2}])
def test_the_tier_survives_the_loss_of_rank_0s_node_with_no_shared_disk(tmp_path, more):
    ranks.run(2, killed_after, 3, "run", cwds=nodes(tmp_path, *"ab"), **TIER | more)
    shutil.rmtree(tmp_path / "a")
    assert ranks.run(2, count_to, "run", 3, cwds=nodes(tmp_path, *"ab"), **TIER | more) == [3, 3]
    shutil.rmtree(tmp_path / "b")  # the resume has made a second copy again
    assert ranks.run(2, count_to, "run", 3, cwds=nodes(tmp_path, *"ab"), **TIER | more) == [3, 3]


def test_closing_makes_a_resumed_local_checkpoint_durable(tmp_path):
    options = TIER | {"local_dir": tmp_path / "fast"}
    killed_after(3, tmp_path / "run", **options)
    assert count_to(tmp_path / "run", 3, **options) == 3
    assert sharded_ckpt.read(tmp_path / "run" / "step-3")["step"] == 3


def test_other_saves_in_the_runs_folder_are_not_resumed(tmp_path):
    count_to(tmp_path, 2, every=2)
    sharded_ckpt.save(tmp_path / "best", {"weights": torch.ones(4)})
    assert count_to(tmp_path, 4, every=2) == 2


def test_fabric_does_not_start_afresh_on_a_mistyped_path(tmp_path):
    def job():
        fabric = Fabric(accelerator="cpu", devices=1, plugins=[lightning_ckpt.ShardedCheckpointIO(auto_resume=True)])
        with pytest.raises(FileNotFoundError):
            fabric.load(tmp_path / "run" / "step-100", state := {"step": 0})
        fabric.load(tmp_path / "rnu", state)
        return ranks.error_of(lightning_ckpt.step, fabric, tmp_path / "run", 1, state)

    assert "a restart would not find" in ranks.run(1, job, init=False)[0]


def test_the_files_of_accelerates_hooks_are_replicated_and_rotated_in_the_tier(tmp_path):
    def job(crashes_in):
        from accelerate import Accelerator

        run, loaded = Job(tmp_path / "run", options=TIER, at_step=crash_in(crashes_in)), []

        def save(models, weights, folder):
            if dist.get_rank() == 0:
                os.mkdir(f"{folder}/average")
                torch.save(max(run.losses), f"{folder}/average/step.pt")

        def add_hooks(accelerator, *_):
            accelerator.register_save_state_pre_hook(save)
            accelerator.register_load_state_pre_hook(lambda _, at: loaded.append(torch.load(f"{at}/average/step.pt")))

        before(Accelerator, "register_for_checkpointing", add_hooks)
        return loaded, list(crashed(LOOPS["accelerate"], run))

    assert ranks.run(2, job, 4, cwds=nodes(tmp_path, *"ab")) == [([], [1, 2, 3])] * 2
    assert [each.name for each in (tmp_path / "a").glob("fast/*/*/*")] == ["step-3"]
    assert ranks.run(2, job, 5, cwds=nodes(tmp_path, *"cb")) == [([3], [4])] * 2


def test_the_tier_is_refused_for_a_trainer_that_reads_files_of_its_own(tmp_path):
    def job():
        import transformers

        class Averaging(transformers.Trainer):
            def _load_from_checkpoint(self, path, model=None):
                self.average = torch.load(f"{path}/average.pt")

        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
        accelerate_ckpt.enable((trainer := Averaging(torch.nn.Linear(2, 2), arguments)).accelerator, **TIER)
        return ranks.error_of(trainer.train)

    assert "its own _load_from_checkpoint" in ranks.run(1, job)[0]


def test_slow_durable_storage_does_not_hold_up_local_saves(tmp_path):
    def job():
        has_trained = threading.Event()

        def slow(folder, name, *_):
            assert "run/step" not in folder.path or has_trained.wait(30), "training stood still"

        before(LocalFolder, "create", slow)
        bare(
            Job(tmp_path / "run", every=5, steps=9, options=TIER, at_step=lambda step: step == 9 and has_trained.set())
        )

    ranks.run(2, job, cwds=nodes(tmp_path, *"ab"))
    assert sorted(os.listdir(tmp_path / "run")) == ["sharded_ckpt.run", "step-5", "step-9"]
    sharded_ckpt.verify(tmp_path / "run" / "step-5")


def test_a_hosts_slow_save_does_not_hold_up_training(tmp_path):
    def job():
        has_trained = threading.Event()
        before(LocalFolder, "create", lambda folder, name, *_: "part" not in name or has_trained.wait(60))
        started = time.monotonic()
        with_lightning(
            Job(tmp_path, 4, 7, options=TIER | {"local_every": 5}, at_step=lambda step: step == 7 and has_trained.set())
        )
        return time.monotonic() - started

    assert max(ranks.run(2, job)) < 30


def test_lightning_finds_the_run_under_a_new_logger_version_and_skips_bare_weights(tmp_path):
    def job():
        from lightning.pytorch.callbacks import ModelCheckpoint

        steps = []
        for stop in (3, 6):
            saving = [
                ModelCheckpoint(every_n_train_steps=2),
                ModelCheckpoint(filename="weights", save_weights_only=True),
            ]
            steps.append(
                list(
                    with_lightning(
                        Job(tmp_path, steps=stop, options={"auto_resume": True}), logger=True, callbacks=saving
                    )
                )
            )
            dist.barrier()
        return steps

    assert ranks.run(2, job)[0] == [[1, 2, 3], [3, 4, 5, 6]]


@pytest.mark.slow
@pytest.mark.parametrize("host", ["bare", "lightning", "accelerate", "trainer"])
@pytest.mark.parametrize("options", [{}, {"overlap": True}], ids=["blocking", "overlapped"])
def test_rotation_spares_the_last_finite_checkpoint(tmp_path, host, options):
    ranks.run(2, LOOPS[host], Job(tmp_path, every=1, steps=6, keep=1, poisoned_from=4, options=options))
    listed = as_json("ls", tmp_path)["checkpoints"]
    trees = [sharded_ckpt.read(each["path"]) for each in listed]
    is_finite = [
        all(each.isfinite().all() for each in (tree.get("model") or tree["state_dict"]).values()) for tree in trees
    ]
    assert [each["step"] for each in listed] == [3, 6] and is_finite == [True, False]


def test_values_that_are_never_finite_do_not_hide_a_divergence(tmp_path):
    state = {"mask": torch.full((3,), -torch.inf), "weights": torch.full((9,), 6e4, dtype=torch.half)}
    with sharded_ckpt.Checkpointer(tmp_path, every=1, keep=1) as checkpoints:
        for step, broken, kept in ((1, 0, [1]), (2, 0, [2]), (3, 1, [2, 3]), (4, 5, [2, 4]), (5, 0, [5])):
            state["weights"].fill_(6e4)[:broken] = torch.nan
            checkpoints.step(step, state)
            assert sorted(os.listdir(tmp_path)) == [f"step-{each}" for each in kept]


@pytest.mark.slow
def test_a_few_random_interruptions(tmp_path):
    assert soak(tmp_path, 5, seed=2).total() >= 5


@pytest.mark.slow
def test_the_recipe_is_signalled_killed_and_loses_a_disk(tmp_path):
    def losses(folder, *more):
        port = f"--master-port={ranks.free_port()}"
        launcher = ["torchrun", "--nproc-per-node=2", "--max-restarts=2", "--master-addr=127.0.0.1", port]
        output = ranks.command([*launcher, ranks.ROOT / "examples/restarting_loop.py", folder, *more], tmp_path)
        return re.findall(r"attempt (\d) step (\d+) loss (\d+\.\d{8})", output)

    expected, found = losses("calm"), losses("rough", "--interrupt")
    assert {each[1:] for each in found} == {each[1:] for each in expected} and len(expected) == 12
    first_steps = [min(int(step) for attempt, step, _ in found if attempt == each) for each in "012"]
    # A signal is answered at the end of its step or of the next, and a kill may catch the last local save unfinished.
    assert first_steps[0] == 1 and first_steps[1] in (4, 5) and first_steps[2] in (7, 8)
