"""What stock Lightning writes comes back under Lightning's keys, and resumes in a bare loop."""

import pytest
from lightning.pytorch.strategies import ModelParallelStrategy

import sharded_ckpt
from tests.foreign.runs import SAVED_STEP, assert_is_saved_state, assert_resumes
from tests.support import lightning_runs, ranks
from tests.support.compare import assert_identical
from tests.support.training import Net, adamw, by_name


def _fit_and_save(path, layout):
    trainer = lightning_runs.trainer_for(
        layout, max_steps=SAVED_STEP, callbacks=[lightning_runs.ChecksLayout(layout, 2)]
    )
    trainer.fit(lightning_runs.task_for(layout))
    trainer.save_checkpoint(path)


@pytest.mark.parametrize(
    ("layout", "marker", "target"),
    [
        ("ddp", "", "fsdp2"),
        ("fsdp2", "meta.pt", "fsdp1-full"),
        ("zero2", "latest", "fsdp2"),
        ("zero3", "latest", "ddp"),
    ],
)
def test_resumes_at_another_world_size(tmp_path, layout, marker, target):
    path = tmp_path / "last.ckpt"
    ranks.run(2, _fit_and_save, path, layout)
    assert (path / marker).is_file()
    tree = sharded_ckpt.read(path)
    assert tree.keys() >= {"state_dict", "optimizer_states", "lr_schedulers", "loops", "callbacks", "epoch"}
    assert (tree["global_step"], tree["hyper_parameters"]) == (SAVED_STEP, {"seed": 0})
    assert_is_saved_state(tree["state_dict"], *tree["optimizer_states"], prefix="net.")
    assert_resumes(path, 3, target, rename={"net.": ""})
    sharded_ckpt.verify(path)


def _by_sorted_names(model):
    """Two groups, neither in the model's order. The blocks' parameters have equal shapes."""
    named = sorted(model.named_parameters(), key=lambda pair: pair[0], reverse=True)
    return adamw([{"params": [each for _, each in named if each.ndim == n]} for n in (2, 1)])


class SortedTask(lightning_runs.Task):
    def configure_optimizers(self):
        return _by_sorted_names(self.net)


def test_a_gathered_file_numbers_parameters_by_their_place_in_the_model(tmp_path):
    def save():
        strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=False)
        checks = [lightning_runs.ChecksLayout("fsdp2", 2)]
        trainer = lightning_runs.trainer_for("fsdp2", strategy=strategy, max_steps=2, callbacks=checks)
        task = lightning_runs.task_for("fsdp2", base=SortedTask)
        trainer.fit(task)
        trainer.save_checkpoint(tmp_path / "full.ckpt")
        return by_name(task.net, trainer.optimizers[0])

    expected, _ = ranks.run(2, save)
    model = Net(1)
    state = {"model": model, "optimizer": _by_sorted_names(model)}
    sharded_ckpt.load(tmp_path / "full.ckpt", state, rename={"net.": ""})
    assert_identical(by_name(*state.values()), expected)
