"""The manual's code runs as it is written.

Each test unpacks all of its page's snippets, so one more makes it fail. A page with no test fails the last one here.
"""

import contextlib
import os
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import sharded_ckpt
from tests.cli.running import cli
from tests.manual.pages import PAGES, code_in, languages, rows, snippets
from tests.support import ranks, training
from tests.support.compare import assert_identical
from tests.support.s3 import bucket, s3_port  # noqa: F401

TESTED = set()
ALONE = {"init": False, "env": dict.fromkeys(("WORLD_SIZE", "RANK", "LOCAL_RANK"))}


def runs(page, *kinds):
    TESTED.update((page, kind) for kind in kinds)
    return lambda test: test


def execute(code, **names):
    """`names` are what the page takes the reader to have."""
    exec(code, scope := {"sharded_ckpt": sharded_ckpt, **names})
    return scope


def fresh_state(layout="fsdp2", seed=0):
    model = training.wrap(training.Net(seed), layout) if dist.is_initialized() else training.Net(seed)
    optimizer = training.adamw(model.parameters())
    return {"model": model, "optimizer": optimizer, "scheduler": training.schedule(optimizer)}


def losses_from(step, stop):
    return pytest.approx(training.uninterrupted_losses(stop)[step:], rel=1e-4)


def as_launched_with(config_text):
    """An Accelerator in a worker of `accelerate launch`, whose config file ends with this text."""
    import accelerate.accelerator
    from accelerate.commands import launch

    from accelerate_ckpt import patches
    from tests.support.accelerate_runs import Run

    file = Path(f"config-{os.getpid()}.yaml")
    file.write_text(f"distributed_type: MULTI_GPU\nnum_processes: 2\n{config_text}")
    launch._validate_launch_command(launch.launch_command_parser().parse_args(["--config_file", str(file), "a.py"]))
    patches.attach(accelerate.accelerator)  # as the start-up hook would, had the fork server not imported it already
    return Run("ddp")


def test_the_readmes_one_line_changes(tmp_path):
    (plugin,), (key,), (variable,), (save, load) = (code_in(row[1]) for row in rows("README.md", "You use"))

    def with_the_plugin_and_in_a_loop():
        import lightning_ckpt
        from tests.support.lightning_runs import task_for, trainer_for

        arguments = execute(f"arguments = dict({plugin})", lightning_ckpt=lightning_ckpt)["arguments"]
        (trainer := trainer_for("ddp", max_steps=1, **arguments)).fit(task_for("ddp"))
        trainer.save_checkpoint(tmp_path / "plugin")
        execute(save, path=tmp_path / "loop", state={"step": 7})
        return execute(load, path=tmp_path / "loop", state={"step": 0})["state"]

    def with_accelerate(name, config_text):
        as_launched_with(config_text).accelerator.save_state(tmp_path / name)

    assert ranks.run(2, with_the_plugin_and_in_a_loop) == [{"step": 7}] * 2
    ranks.run(1, with_accelerate, "key", key)
    ranks.run(1, with_accelerate, "variable", "", env=dict([variable.split("=")]))
    assert {path.parent.name for path in tmp_path.glob("*/sharded_ckpt.json")} == {"loop", "key", "variable"}
    assert "random" in sharded_ckpt.read(tmp_path / "plugin")


@runs("docs/engine.md", "python")
def test_the_engines_loop_resumes(tmp_path):
    (loop,) = snippets("docs/engine.md", "python")

    def job(first):
        state, losses = fresh_state(seed=first), []

        def train_one_step():
            losses.extend(training.train(*state.values(), [first + len(losses)]))

        execute(loop, **state, train_one_step=train_one_step)
        return losses

    assert ranks.run(2, job, 0, cwds=[tmp_path] * 2)[0] == losses_from(0, 10)
    for step in (8, 9, 10):
        sharded_ckpt.remove(tmp_path / f"run/step-{step}")
    assert ranks.run(3, job, 7, cwds=[tmp_path] * 3)[0] == losses_from(7, 10)


@runs("docs/data.md", "python")
def test_the_data_pages_loop_goes_on_in_mid_epoch(tmp_path):
    (loop,) = snippets("docs/data.md", "python")

    def job(batches):
        from torch.utils.data import DataLoader, DistributedSampler

        loader = DataLoader(range(12), sampler=DistributedSampler(range(12)))
        names, seen = {"sharded_ckpt": sharded_ckpt, "loader": loader, **fresh_state()}, []

        def train_one_step():
            if len(seen) == batches:
                raise InterruptedError
            seen.append(int(names["batch"]))

        with contextlib.suppress(InterruptedError):
            exec(loop, names := names | {"train_one_step": train_one_step})
        return seen

    legs = [ranks.run(size, job, batches, cwds=[tmp_path] * size) for size, batches in ((2, 3), (3, None))]
    assert sorted(each for leg in legs for rank in leg for each in rank) == sorted(2 * [*range(12)])


@runs("docs/lightning.md", "python")
def test_the_lightning_page_resumes(tmp_path):
    (script,) = snippets("docs/lightning.md", "python")

    def job(first):
        from tests.support.lightning_runs import Task

        class Interrupted(Task):
            def on_train_epoch_end(self):
                self.trainer.should_stop = self.global_step == 4

        model = Interrupted(seed=first)
        assert execute(script, model=model)["trainer"].global_step == (10 if first else 4)
        return model.losses

    assert ranks.run(1, job, 0, cwds=[tmp_path], **ALONE) == [losses_from(0, 4)]
    assert "random" in sharded_ckpt.read(next(tmp_path.rglob("last.ckpt")))
    assert ranks.run(1, job, 4, cwds=[tmp_path], **ALONE) == [losses_from(4, 10)]


@runs("docs/accelerate.md", "yaml", "python")
def test_the_accelerate_page_switches_it_on_both_ways(tmp_path):
    (config,), (script,) = (snippets("docs/accelerate.md", kind) for kind in ("yaml", "python"))

    def by_the_config_file():
        run = as_launched_with(config)
        run.train(range(2))
        run.accelerator.save_state("run/by-config")
        run.accelerator.end_training()

    def in_code():
        from tests.support.accelerate_runs import Run

        run = Run("fsdp2")
        run.train(range(2))
        execute(script, accelerator=run.accelerator)
        return run.train(range(2, 5))

    ranks.run(2, by_the_config_file, cwds=[tmp_path] * 2)
    assert ranks.run(2, in_code, cwds=[tmp_path] * 2)[0] == losses_from(2, 5)
    assert {path.parent.name for path in tmp_path.glob("run/*/sharded_ckpt.json")} == {"by-config", "first"}


@runs("docs/layouts.md", "python")
@runs("docs/migrating.md", "python")
def test_deepspeed_saves_and_stock_checkpoints_load(tmp_path):
    (save,), (loads,) = (snippets(f"docs/{page}.md", "python") for page in ("layouts", "migrating"))

    def save_each_way():
        from tests.support.layouts import deepspeed_config, deepspeed_on_cpu
        from tests.support.lightning_runs import task_for, trainer_for

        model = training.Net()
        scheduler = training.schedule(optimizer := training.adamw(model.parameters()))
        settings = {"optimizer": optimizer, "lr_scheduler": scheduler, "config": deepspeed_config(2)}
        engine = deepspeed_on_cpu().initialize(model=model, **settings)[0]
        for step in range(3):
            engine.backward(engine(training.batch(step, *training.rank_and_size())))
            engine.step()
        execute(save, path="ours", engine=engine, scheduler=scheduler)
        engine.save_checkpoint("runs/deepspeed")
        (trainer := trainer_for("ddp", max_steps=3)).fit(task_for("ddp"))
        trainer.save_checkpoint("last.ckpt")

    def resume_from_each():
        found = []
        for line in ('sharded_ckpt.load("ours", state)', *loads.splitlines()):
            state = fresh_state(seed=1)
            execute(line, state=state, **state)
            found.append(training.train(*state.values(), range(3, 5)))
        return found

    ranks.run(2, save_each_way, cwds=[tmp_path] * 2)
    assert ranks.run(3, resume_from_each, cwds=[tmp_path] * 3)[0] == [losses_from(3, 5)] * 3


def replaced(code, replacements):
    for old, new in replacements.items():
        assert old in code
        code = code.replace(old, new)
    return code


@runs("docs/storage.md", "python")
def test_the_storage_page_on_disks_and_in_a_bucket(tmp_path, bucket):  # noqa: F811
    """Only the places change: each rank's working directory is its local disk, and MinIO is the object store."""
    on_disks, in_a_bucket = snippets("docs/storage.md", "python")
    on_disks = replaced(on_disks, {'"/local/': '"local/'})
    places = {"s3://bucket": bucket.url, "https://s3.example.com": bucket.options["endpoint_url"]}
    in_a_bucket = replaced(in_a_bucket, places)

    def job():
        for code in (on_disks, in_a_bucket):
            execute(code, state=fresh_state())

    keys = {"AWS_ACCESS_KEY_ID": bucket.options["key"], "AWS_SECRET_ACCESS_KEY": bucket.options["secret"]}
    ranks.run(2, job, cwds=[tmp_path / "a", tmp_path / "b"], env=keys)
    expected = dict(training.Net().state_dict())
    for path in (tmp_path / "a/local", tmp_path / "b/local", bucket.url):
        stored = sharded_ckpt.read(f"{path}/run/step-100", storage_options=bucket.options)
        assert_identical(dict(stored["model"]), expected)


@runs("docs/preemption.md", "python")
def test_the_preemption_page_resumes(tmp_path):
    (code,) = snippets("docs/preemption.md", "python")

    def job():
        steps = []
        for _ in range(2):
            steps.append([])
            execute(code, **fresh_state(), train_one_step=lambda: steps[-1].append(1))
        return list(map(len, steps)), sorted(os.listdir("run"))

    assert ranks.run(2, job, cwds=[tmp_path] * 2) == [([10, 2], ["step-4", "step-8"])] * 2


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """What the shell lines name: one model, trained by a bare loop and by Lightning, and a folder with a config."""
    root = tmp_path_factory.mktemp("manual")

    def save():
        from lightning_ckpt import ShardedCheckpointIO
        from tests.support.lightning_runs import task_for, trainer_for

        (trainer := trainer_for("single", max_steps=3, plugins=[ShardedCheckpointIO()])).fit(task_for("single"))
        trainer.save_checkpoint("run/last.ckpt")
        training.train(*(state := fresh_state()).values(), range(3))
        sharded_ckpt.save("run/step-100", state)
        sharded_ckpt.save("run/checkpoint-500", {"model": torch.nn.Linear(2, 2)})
        Path("run/checkpoint-500/config.json").write_text("{}")

    ranks.run(1, save, cwds=[root], **ALONE)
    return root


@pytest.mark.parametrize("page", [page for page in PAGES if "sh" in languages(page)])
def test_shell_lines(page, checkpoints, tmp_path):
    """The command's lines are run. Those that install or take minutes are checked against the project's files."""
    shutil.copytree(checkpoints, tmp_path, dirs_exist_ok=True)
    extras = tomllib.loads((ranks.ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for line in "".join(snippets(page, "sh")).replace("\\\n", "").splitlines():
        match shlex.split(line, comments=True):
            case []:
                pass
            case ["sharded-ckpt", *arguments]:
                with contextlib.chdir(tmp_path):
                    assert cli(*arguments).stdout, line
            case ["make", target, *_]:
                assert re.search(rf"^{target}:", (ranks.ROOT / "Makefile").read_text(), re.M), line
            case ["pip", "install", requirement]:
                assert set(re.fullmatch(r"(?:\.|sharded-ckpt)\[(.*)]", requirement)[1].split(",")) <= set(extras), line
            case ["python", "-m", module, *_] if module.startswith("benchmarks"):
                assert list(ranks.ROOT.glob(module.replace(".", "/") + "*")), line
            case ["python", script, *_] if script.startswith("benchmarks/"):
                assert (ranks.ROOT / script).is_file(), line
            case _:
                pytest.fail(f"Nothing runs this line of {page}: {line}")


def test_no_snippet_goes_unrun():
    """A block that is not to be run, such as a diagram or a program's output, is marked `text`."""
    diagrams = {("docs/architecture.md", ""), ("docs/format.md", "")}
    found = {(page, language) for page in PAGES for language in languages(page) - {"sh", "text"}}
    assert found - diagrams == TESTED
