"""A host function that we patch cannot go missing or change unnoticed."""

import importlib
import inspect
import pkgutil

import pytest

import sharded_ckpt
from accelerate_ckpt import patches as accelerate_patches
from lightning_ckpt import patches as lightning_patches
from sharded_ckpt.integration.patching import _locate, shadowed
from sharded_ckpt.integration.versions import SUPPORTED
from tests.support import ranks
from tests.support.ranks import error_of
from tests.with_accelerate.test_trainer import train

TABLES = {
    f"{module.__package__}.{name}": getattr(module, name)
    for module, names in ((lightning_patches, "TRAINER FABRIC"), (accelerate_patches, "LAUNCHER ACCELERATOR TRAINER"))
    for name in names.split()
}


@pytest.mark.parametrize("name", TABLES)
def test_each_row_is_checked_and_has_its_replacement(name):
    def job():
        table = TABLES[name]
        for path, rows in table.patches.items():
            module = importlib.import_module(f"{table.packages[0]}.{path}")
            table.check(module)
            for patch in rows:
                assert not patch.replacement or callable(
                    pkgutil.resolve_name(f"{table.integration}.{patch.replacement}")
                )
                owner, function = _locate(module, patch.function)
                changes = [(None, "is missing")] + [(lambda other: None, "takes (other)")] * bool(patch.parameters)
                for changed, fault in changes:
                    with shadowed(owner, **{function: changed}):
                        message = error_of(table.check, module)
                    assert f"{patch.function.partition('|')[0]} {fault}" in message
                    assert ">={},<{}".format(*SUPPORTED[table.host]) in message

    ranks.run(1, job, init=False)


def test_a_trainer_that_no_longer_calls_what_we_replace_is_refused_before_it_trains(tmp_path):
    def job():
        from transformers import Trainer

        code = (method := inspect.unwrap(Trainer._save_checkpoint)).__code__
        method.__code__ = code.replace(co_names=tuple(name.replace("rotate_", "prune_") for name in code.co_names))
        return error_of(train, tmp_path, save_total_limit=1)

    assert "rotate_checkpoints is no longer called by Trainer" in ranks.run(1, job)[0]
    assert not list(tmp_path.iterdir())


def test_a_strategy_method_that_lightning_no_longer_has_is_refused():
    def job():
        import lightning.pytorch as pl

        from lightning_ckpt import ShardedCheckpointIO

        del pl.strategies.Strategy.optimizer_state
        with pytest.raises(sharded_ckpt.CheckpointError, match="optimizer_state is missing"):
            pl.Trainer(accelerator="cpu", plugins=[ShardedCheckpointIO()])

    ranks.run(1, job, init=False)
