"""All that stock's `save_state` and `load_state` do."""

import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import accelerate_ckpt
import sharded_ckpt
from sharded_ckpt.storage.local import LocalFolder
from tests.support import ranks
from tests.support.accelerate_runs import Remembers, Run, accelerator_for, next_draws
from tests.support.compare import assert_identical
from tests.support.training import Net, adamw, batch, by_name

SHARDED = {"portable": False}


def enabled(layout="ddp", seed=0, options=None, **kwargs):
    run = Run(layout, seed, **kwargs)
    accelerate_ckpt.enable(run.accelerator, **options or {})
    return run


def automatic(folder, limit=None):
    return ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, total_limit=limit)


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def test_several_models_and_optimizers_the_scaler_and_the_accumulation_step(tmp_path):
    def start(seed):
        accelerator = accelerator_for("ddp")
        accelerate_ckpt.enable(accelerator)
        first, second = Net(seed), Net(seed + 1)
        temperature = nn.Parameter(torch.ones(()))  # in an optimizer, but in no model
        prepared = accelerator.prepare(
            first, second, adamw(first.parameters()), torch.optim.SGD([*second.parameters(), temperature], 0.1, 0.9)
        )
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0 + seed)
        return accelerator, prepared

    def state(accelerator, prepared):
        return (
            by_name(prepared[0], prepared[2]),
            by_name(prepared[1], prepared[3]),
            accelerator.scaler.get_scale(),
            accelerator.step,
        )

    def save():
        accelerator, prepared = start(0)
        for model, optimizer in zip(prepared[:2], prepared[2:], strict=True):
            model(batch(0, dist.get_rank(), 2)).backward()
            optimizer.step()
        accelerator.step = 5
        assert accelerator.save_state(str(tmp_path), safe_serialization=False) == tmp_path
        return state(accelerator, prepared)

    def load():
        accelerator, prepared = start(7)
        assert accelerator.load_state(str(tmp_path), map_location="on_device") is None
        return state(accelerator, prepared)

    saved = ranks.run(2, save)[0]
    for loaded in ranks.run(3, load):
        assert_identical(loaded, saved)


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_each_rank_gets_back_its_own_objects_buffers_and_random_streams(tmp_path, layout):
    def own(run, remembers):
        return remembers.value, run.accelerator.unwrap_model(run.model).scale.clone(), next_draws()

    def save():
        run, rank = enabled(layout), dist.get_rank()
        remembers = Remembers({"rank": rank, "seen": [torch.arange(rank + 1)] * rank})
        run.accelerator.register_for_checkpointing(remembers)
        run.accelerator.unwrap_model(run.model).scale.add_(rank)
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(rank)
        run.accelerator.save_state("ckpt")
        return own(run, remembers)

    def load():
        run, remembers = enabled(layout, 1), Remembers()
        run.accelerator.register_for_checkpointing(remembers)
        with ranks.our_warnings() as said:
            run.accelerator.load_state("ckpt")
        return own(run, remembers), said

    saved = ranks.run(3, save, cwds=[tmp_path] * 3)
    for cwds in ([tmp_path] * 3, [tmp_path, tmp_path / "empty", tmp_path / "empty"]):
        assert_identical(ranks.run(3, load, cwds=cwds), [(each, []) for each in saved])
    grown = ranks.run(4, load, cwds=[tmp_path] * 4)
    assert [len(said) for _, said in grown] == [1, 0, 0, 0]
    assert [state[0]["rank"] for state, _ in grown] == [0] * 4
    assert [state[2] for state, _ in grown[:3]] == [state[2] for state in saved]
    assert len({draw for state, _ in grown for draw in state[2]}) == 12


def test_under_ddp_the_main_process_may_save_alone_and_is_never_paired_with_an_older_save(tmp_path):
    def save():
        run, remembers = enabled(options={"timeout": 5, **SHARDED}), Remembers(("first", dist.get_rank()))
        run.accelerator.register_for_checkpointing(remembers)
        run.accelerator.save_state(tmp_path)
        run.accelerator.wait_for_everyone()
        remembers.value = ("second", dist.get_rank())
        if run.accelerator.is_main_process:
            run.accelerator.save_state(tmp_path)
        with ranks.our_warnings() as said:
            run.accelerator.load_state(tmp_path)
        alone = remembers.value, said, names_in(tmp_path)
        run.train(range(1))
        remembers.value = ("third", dist.get_rank())
        run.accelerator.save_state(tmp_path)
        run.accelerator.load_state(tmp_path)
        return alone, remembers.value

    (first, later_first), (second, later_second) = ranks.run(2, save)
    assert first[0] == second[0] == ("second", 0)
    assert "rank 1 did not take part" in first[1][0]
    assert len(first[2]) == 2, "the manifest and one data file; the older save's supplement is gone"
    assert (later_first, later_second) == (("third", 0), ("third", 1))
    sharded_ckpt.remove(tmp_path)
    assert not tmp_path.exists()


def test_under_fsdp_saving_on_the_main_process_alone_names_the_absent_ranks(tmp_path):
    def save():
        run = enabled("fsdp2", options={"timeout": 2})
        if run.accelerator.is_main_process:
            with ranks.our_warnings() as said:
                error = ranks.error_of(run.accelerator.save_state, tmp_path)
            return said, error

    said, error = ranks.run(3, save)[0]
    assert "ranks 1-2" in said[0]
    assert "ranks 1-2 did not arrive" in error


def test_a_large_registered_object_that_is_equal_on_all_ranks_is_written_once(tmp_path):
    def run():
        run = enabled()
        average = Remembers({"equal": torch.arange(5_000_000.0), "own": torch.full((3,), dist.get_rank())})
        run.accelerator.register_for_checkpointing(average)
        run.accelerator.save_state(tmp_path)
        saved, average.value = average.value, None
        run.accelerator.load_state(tmp_path)
        assert_identical(average.value, saved)

    ranks.run(3, run)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) < 21_000_000


def test_pre_hooks_may_take_over_a_model(tmp_path):
    def start(seed):
        accelerator = accelerator_for("ddp")
        accelerate_ckpt.enable(accelerator)
        first, second = Net(seed), Net(seed + 1)
        accelerator.prepare(first, second, adamw(first.parameters()))

        def on_save(models, weights, folder):
            if accelerator.is_main_process:
                torch.save(weights.pop(0), Path(folder, "mine.pt"))

        def on_load(models, folder):
            accelerator.unwrap_model(models.pop(0)).load_state_dict(torch.load(Path(folder, "mine.pt")))

        accelerator.register_save_state_pre_hook(on_save)
        accelerator.register_load_state_pre_hook(on_load)
        return accelerator, first, second

    def load():
        accelerator, *models = start(5)
        accelerator.load_state(tmp_path)
        return [dict(model.state_dict()) for model in models]

    ranks.run(2, lambda: start(0)[0].save_state(tmp_path))
    assert "model" not in sharded_ckpt.read(tmp_path)
    assert_identical(ranks.run(2, load), [[dict(Net(seed).state_dict()) for seed in (0, 1)]] * 2)


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_total_limit_deletes_after_the_commit_and_numbering_goes_on(tmp_path, layout, async_save):
    folder = tmp_path / "checkpoints"

    def run(resume):
        publish, complete_at_commit = LocalFolder.publish, []

        def slow_publish(*args):
            time.sleep(0.1)
            complete_at_commit.append(len(list(folder.glob("*/sharded_ckpt.json"))))
            publish(*args)

        LocalFolder.publish = slow_publish
        run, step = (
            enabled(layout, options={"async_save": async_save}, project_config=automatic(tmp_path, 1)),
            Remembers(0),
        )
        run.accelerator.register_for_checkpointing(step)
        if resume:
            run.accelerator.load_state()
        for _ in range(3):
            run.train([step.value])
            step.value += 1
            run.accelerator.save_state()
        run.accelerator.end_training()
        return complete_at_commit

    assert ranks.run(2, run, False)[0] == [0, 1, 1]
    assert names_in(folder) == ["checkpoint_2"]
    (folder / "checkpoint_3").mkdir()  # as a killed save leaves it
    assert ranks.run(2, run, True)[0] == [1, 1, 1]
    assert names_in(folder) == ["checkpoint_5"]
    assert sharded_ckpt.read(folder / "checkpoint_5")["custom_0"] == {"value": 6}


def test_mistakes_raise_what_stock_raises(tmp_path):
    def run():
        accelerator = enabled().accelerator
        with pytest.raises(ValueError, match="does not exist"):
            accelerator.load_state(tmp_path / "nowhere")
        with pytest.raises(ValueError, match="automatic checkpoint naming is disabled"):
            accelerator.load_state()
        accelerator.save_state(tmp_path / "saved")
        with pytest.raises(TypeError, match="Unsupported optimizer map location"):
            accelerator.load_state(tmp_path / "saved", map_location="elsewhere")
        accelerator.register_for_checkpointing(Remembers())
        with pytest.raises(RuntimeError, match=r"holds 0 registered object\(s\), but 1 are registered"):
            accelerator.load_state(tmp_path / "saved")
        accelerator = enabled("fsdp2", project_config=automatic(tmp_path)).accelerator
        with pytest.raises(FileNotFoundError):
            accelerator.load_state()
        accelerator.save_state()
        accelerator.project_configuration.iteration = 0
        with pytest.raises(ValueError, match="already exists"):
            accelerator.save_state()
        with pytest.raises(sharded_ckpt.CheckpointError, match="Did you mean 'replicas'"):
            accelerate_ckpt.enable(accelerator, replica=2)

    ranks.run(2, run)


def test_keyword_arguments_reach_the_load_and_registered_objects_are_trusted_as_on_stock(tmp_path):
    def run():
        run, odd = enabled(), Remembers(time.gmtime(0))
        run.accelerator.register_for_checkpointing(odd)
        with ranks.our_warnings() as said:
            run.accelerator.save_state(tmp_path)
        run.model.module.register_buffer("added", torch.ones(1))
        untrusted = ranks.error_of(run.accelerator.load_state, tmp_path, load_kwargs={"weights_only": True})
        strict = ranks.error_of(run.accelerator.load_state, tmp_path)
        odd.value = None
        run.accelerator.load_state(tmp_path, strict=False)
        return said, untrusted, strict, odd.value

    said, untrusted, strict, value = ranks.the_same(ranks.run(2, run))
    assert said == []
    assert "weights_only=False" in untrusted
    assert "model.added" in strict
    assert value == time.gmtime(0)


def test_what_a_pre_hook_changes_is_saved(tmp_path):
    def run():
        accelerator, remembers = enabled().accelerator, Remembers("stale")
        accelerator.register_for_checkpointing(remembers)
        accelerator.register_save_state_pre_hook(lambda *_: setattr(remembers, "value", "set by the hook"))
        accelerator.save_state(tmp_path)

    ranks.run(1, run)
    assert sharded_ckpt.read(tmp_path)["custom_0"] == {"value": "set by the hook"}


def test_a_damaged_checkpoint_is_not_the_error_that_scripts_take_for_none(tmp_path):
    def run():
        accelerator = enabled().accelerator
        accelerator.save_state(tmp_path)
        (tmp_path / "sharded_ckpt.json").write_text("{")
        with pytest.raises(sharded_ckpt.CheckpointError, match="damaged") as raised:
            accelerator.load_state(tmp_path)
        return isinstance(raised.value, ValueError | FileNotFoundError)

    assert ranks.run(1, run) == [False]


def test_a_folder_that_stock_and_we_both_save_to_never_gives_old_state_silently(tmp_path):
    def run():
        Run("ddp").accelerator.save_state(tmp_path, safe_serialization=False)
        (tmp_path / "notes.txt").write_text("the user's own")
        enabled(options=SHARDED).accelerator.save_state(tmp_path)
        others = [name for name in names_in(tmp_path) if not name.startswith("sharded")]
        Run("ddp").accelerator.save_state(tmp_path, safe_serialization=False)
        with ranks.our_warnings() as said:
            enabled().accelerator.load_state(tmp_path)
        return others, said

    ((others, said),) = ranks.run(1, run)
    assert others == ["notes.txt"]
    assert "also holds a stock checkpoint" in said[0]


def test_an_accelerator_that_is_not_enabled_stays_stock(tmp_path):
    def run():
        enabled()
        Run("ddp").accelerator.save_state(tmp_path, safe_serialization=False)

    ranks.run(1, run)
    assert "optimizer.bin" in names_in(tmp_path)
    assert "sharded_ckpt.json" not in names_in(tmp_path)


@pytest.mark.parametrize(("size", "seedable"), [(1, False), (2, False), (2, True)])
def test_a_resume_at_the_same_world_size_is_bit_identical(tmp_path, size, seedable):
    """From every step of three epochs, with dropout, shuffling, accumulation, a scheduler and a stateful loader."""

    def train(resume_from):
        loading = DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=seedable)
        accelerator = accelerator_for("ddp", gradient_accumulation_steps=2, dataloader_config=loading)
        accelerate_ckpt.enable(accelerator)
        torch.manual_seed(0 if resume_from is None else 99)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1))
        optimizer = adamw(model.parameters())
        loader = DataLoader(torch.randn(48, 4, generator=torch.Generator().manual_seed(0)), batch_size=4, shuffle=True)
        model, optimizer, loader, scheduler = accelerator.prepare(
            model, optimizer, loader, lr_scheduler.CosineAnnealingLR(optimizer, 40)
        )
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(accelerator.process_index + (0 if resume_from is None else 50))
        done, losses = Remembers(0), []
        accelerator.register_for_checkpointing(done)
        if resume_from is not None:
            accelerator.load_state(tmp_path / str(resume_from))
        for _ in range(done.value // len(loader), 3):
            for rows in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(loss := (model(rows) - random.random() - np.random.rand()).square().mean())
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                losses.append(loss.item())
                done.value += 1
                if resume_from is None and accelerator.sync_gradients:
                    accelerator.save_state(tmp_path / str(done.value))
        return losses

    def compare():
        whole = train(None)
        return len(whole), [done for done in range(2, len(whole), 2) if train(done) != whole[done:]]

    assert ranks.run(size, compare) == [(36 // size, [])] * size


SCHEDULES = {
    "linear": lambda optimizer, horizon: lr_scheduler.LambdaLR(optimizer, lambda count: 1 - count / horizon),
    "cosine": lambda optimizer, horizon: lr_scheduler.CosineAnnealingLR(optimizer, horizon),
    "warm-up": lambda optimizer, horizon: lr_scheduler.SequentialLR(
        optimizer,
        [
            lr_scheduler.LinearLR(optimizer, 0.1, total_iters=horizon // 6),
            lr_scheduler.CosineAnnealingLR(optimizer, horizon),
        ],
        [horizon // 6],
    ),
}


def test_the_learning_rate_continues_at_another_world_size(tmp_path):
    def rates(kind, scaled, steps, resume=False):
        accelerator = accelerator_for("ddp")
        accelerate_ckpt.enable(accelerator)
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        horizon = 12 * (accelerator.num_processes if scaled else 6)
        _, optimizer, scheduler = accelerator.prepare(model, optimizer, SCHEDULES[kind](optimizer, horizon))
        accelerator.register_for_checkpointing(scheduler)  # as many scripts do, though it is prepared
        if resume:
            accelerator.load_state(tmp_path / f"{kind}-{scaled}")
        found = [optimizer.param_groups[0]["lr"]]
        for step in range(steps):
            optimizer.step()
            scheduler.step()
            found.append(optimizer.param_groups[0]["lr"])
            if step == 5 and not resume:
                accelerator.save_state(tmp_path / f"{kind}-{scaled}")
        return found

    cases = [(kind, scaled) for kind in SCHEDULES for scaled in (True, False)]
    whole = ranks.run(2, lambda: {case: rates(*case, 12) for case in cases})[0]
    resumed = ranks.run(3, lambda: {case: rates(*case, 4, resume=True) for case in cases})[0]
    for kind in SCHEDULES:
        assert resumed[kind, True] == pytest.approx(whole[kind, True][6:11]), kind
        # With a horizon in samples, two steps on three processes are three steps on two.
        assert resumed[kind, False][::2] == pytest.approx(whole[kind, False][6::3]), kind
