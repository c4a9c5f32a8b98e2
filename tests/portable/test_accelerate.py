"""`save_state` writes stock's files, which stock resumes from."""

import itertools
import os
import sys

import pytest
import safetensors
import torch
import torch.distributed as dist
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file, save_file

import accelerate_ckpt
import sharded_ckpt
from tests.cli.running import as_json, cli
from tests.faults import journal
from tests.storage.states import flip_bit, nodes
from tests.support import ranks
from tests.support.accelerate_runs import Remembers, Run, next_draws
from tests.support.compare import assert_identical
from tests.support.ranks import error_of, our_warnings
from tests.support.training import uninterrupted_losses

LATER_LOSSES = pytest.approx(uninterrupted_losses(6)[3:], rel=1e-5)


def run_with(layout, options, seed=0, sharded_files=False, **arguments):
    """With no options, it is stock."""
    run = Run(layout, seed, **arguments)
    if layout.startswith("fsdp"):
        plugin = run.accelerator.state.fsdp_plugin
        plugin.state_dict_config = plugin.optim_state_dict_config = None
        plugin.set_state_dict_type("SHARDED_STATE_DICT" if sharded_files else "FULL_STATE_DICT")
    run.accelerator.register_for_checkpointing(Remembers(torch.full((3,), seed)))
    if options is not None:
        accelerate_ckpt.enable(run.accelerator, **options)
    return run


def saved(path, layout, options, save=None, **arguments):
    (run := run_with(layout, options, **arguments)).train(range(3))
    run.accelerator.save_state(path, **save or {})
    draws = next_draws()
    sharded_ckpt.latest(path)  # waits for a background save
    return draws


def resumed(path, layout, options):
    (run := run_with(layout, options, seed=1)).accelerator.load_state(path)
    return next_draws(), run.train(range(3, 6))


def opened(path):
    if path.suffix == ".safetensors":
        return load_file(path)
    content = torch.load(path, weights_only=False)
    return dict(content) if path.name.startswith("pytorch_model") else content


@pytest.mark.parametrize(("layout", "safe"), [("ddp", True), ("ddp", False), ("fsdp2", True)])
def test_the_files_are_stocks_and_stock_resumes_them_exactly(tmp_path, layout, safe):
    def job():
        saved(tmp_path / "stock", layout, None, {"safe_serialization": safe})
        draws = saved(tmp_path / "ours", layout, {"async_save": True}, {"safe_serialization": safe})
        dist.barrier()
        assert resumed(tmp_path / "ours", layout, None) == (draws, LATER_LOSSES)
        assert resumed(tmp_path / "ours", layout, {"read_from": "rank0"}) == (draws, LATER_LOSSES)

    ranks.run(2, job)
    ours, stock = ({each.name for each in (tmp_path / side).iterdir()} for side in ("ours", "stock"))
    assert {name for name in ours if not name.startswith("sharded")} == stock
    for name in (name for name in stock if not name.startswith("random")):
        assert_identical(opened(tmp_path / "ours" / name), opened(tmp_path / "stock" / name), name)
    assert (tmp_path / "ours/sharded_ckpt.bin").stat().st_size < 60_000, "only the random streams"


@pytest.mark.parametrize("layout", ["fsdp2", pytest.param("zero2", marks=pytest.mark.slow)])
def test_stock_fails_on_a_sharded_folder_and_resumes_its_export_or_a_portable_save(tmp_path, layout):
    draws = ranks.run(2, saved, tmp_path / "sharded", layout, {}, sharded_files=True)
    ranks.run(2, saved, tmp_path / "portable", layout, {"portable": True}, sharded_files=True)
    with pytest.raises(AssertionError, match="FileNotFoundError"):
        ranks.run(1, resumed, tmp_path / "sharded", "ddp", None)
    cli("export", tmp_path / "sharded", tmp_path / "exported", "--format", "accelerate")
    assert ranks.run(2, resumed, tmp_path / "exported", "ddp", None) == [(each, LATER_LOSSES) for each in draws]
    assert ranks.run(1, resumed, tmp_path / "portable", "ddp", None)[0][1] == LATER_LOSSES


def test_a_file_that_the_user_rewrote_is_used_and_a_damaged_or_missing_one_is_an_error(tmp_path):
    def job():
        saved(tmp_path, "ddp", {})
        file, run = tmp_path / "model.safetensors", run_with("ddp", {})
        flip_bit(file, -1)
        assert "fail their checksum" in error_of(run.accelerator.load_state, tmp_path)
        with safetensors.safe_open(file, "pt") as original:
            metadata = original.metadata()
        save_file({name: each * 0 for name, each in load_file(file).items()}, file, metadata)
        with our_warnings() as said:
            run.accelerator.load_state(tmp_path)
        assert "model.safetensors" in said[0] and not any(each.any() for each in run.model.parameters())
        saved(tmp_path, "ddp", {})
        (tmp_path / "optimizer.bin").unlink()
        assert "optimizer.bin" in error_of(run.accelerator.load_state, tmp_path)
        sharded_ckpt.load(tmp_path, {"model": run.model})

    ranks.run(1, job)


@pytest.mark.slow
def test_a_crash_during_an_overwrite_leaves_the_old_or_the_new_and_never_a_mixture_for_stock(tmp_path):
    def job():
        run, states = run_with("ddp", {}), []
        for number in range(2):
            run.train([number])
            start = journal.snapshot(tmp_path / "disk")
            with journal.Recorder(tmp_path / f"journal-{number}"):
                run.accelerator.save_state(tmp_path / "disk/state")
            states.append(
                {name: (tmp_path / "disk/state" / name).read_bytes() for name in ("model.safetensors", "optimizer.bin")}
            )
        calls, counts = journal.calls_in(tmp_path / "journal-1"), []
        for count, surviving in itertools.product(range(len(calls) + 1), journal.CRASHES.values()):
            wreck = tmp_path / f"crash-{len(counts)}"
            journal.rebuild(journal.after_crash(start, calls[:count], surviving), tmp_path / "disk", wreck)
            with our_warnings() as said:
                run.accelerator.load_state(wreck / "state")
            counts.append(run.scheduler.scheduler.last_epoch)
            present = {
                name: (wreck / "state" / name).read_bytes() for name in states[0] if (wreck / "state" / name).exists()
            }
            assert not said and any(present.items() <= each.items() for each in states), (count, surviving)
        return counts

    (counts,) = ranks.run(1, job)
    assert set(counts) == {1, 2} and set(counts[-len(journal.CRASHES) :]) == {2}


def test_a_portable_folder_in_a_bucket_is_replaced(bucket):
    def job():
        options = {"portable": True, "storage_options": bucket.options}
        (run := run_with("fsdp2", options)).accelerator.save_state(bucket.url)
        run.train(range(3))
        run.accelerator.save_state(bucket.url)
        return resumed(bucket.url, "fsdp2", options)[1]

    assert ranks.run(2, job)[0] == LATER_LOSSES
    assert not any("-part-" in key or "-claim-" in key for key in bucket.keys())  # noqa: SIM118


def test_save_on_each_node_gives_stock_its_files_there(tmp_path):
    def job():
        os.environ["LOCAL_RANK"] = "0"
        saved("state", "ddp", {}, project_config=ProjectConfiguration(save_on_each_node=True))
        return [resumed("state", "ddp", options)[1] for options in (None, {})]

    assert ranks.run(2, job, cwds=nodes(tmp_path, *"ab")) == [[LATER_LOSSES] * 2] * 2


def test_a_rank_opens_no_other_ranks_files_as_it_saves(tmp_path):
    def job():
        run, own, opens = run_with("ddp", {}), f"-rank-{dist.get_rank()}", []
        sys.addaudithook(lambda event, arguments: opens.append(str(arguments[0])) if event == "open" else None)
        for rank in range(3):
            if rank == dist.get_rank():
                run.accelerator.save_state(tmp_path)
            dist.barrier()
        return [each for each in opens if "-rank-" in each and own not in each]

    assert ranks.run(3, job) == [[]] * 3


@pytest.mark.parametrize("writes_the_file", [False, True])
def test_weights_that_a_hook_replaces_or_writes_on_the_main_process_load_on_every_rank(tmp_path, writes_the_file):
    def save():
        def hook(models, weights, folder):
            if dist.get_rank() == 0:
                weights[0] = {name: each.clone() for name, each in weights[0].items()}
                if writes_the_file:
                    save_file(weights.pop(), f"{folder}/model.safetensors")

        (run := run_with("ddp", {})).train(range(3))
        run.accelerator.register_save_state_pre_hook(hook)
        run.accelerator.save_state(tmp_path)

    def resume():
        (run := run_with("ddp", {}, seed=1)).accelerator.load_state(tmp_path)
        return run.train(range(3, 6))

    ranks.run(2, save)
    assert ranks.run(2, resume)[1] == LATER_LOSSES


def test_diff_pairs_stocks_optimizer_positions_with_our_names(tmp_path):
    for name, options in (("stock", None), ("ours", {})):
        ranks.run(1, saved, tmp_path / name, "ddp", options)
    assert as_json("diff", tmp_path / "stock", tmp_path / "ours", "--entry", "optimizer")["identical"]
