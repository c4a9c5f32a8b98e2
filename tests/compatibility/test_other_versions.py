"""What was saved with other versions of torch and the hosts resumes here. `make test-compat` runs it both ways."""

import os

import pytest
import torch

from tests.compatibility import test_old_checkpoints
from tests.compatibility.make_fixtures import WORLD_SIZE, WRITERS
from tests.compatibility.write_checkpoints import LAYOUTS
from tests.layouts.cases import contents
from tests.layouts.test_matrix import resume_each, uninterrupted
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.with_accelerate import test_trainer

OTHER_PYTHON = os.environ.get("SHARDED_CKPT_OTHER_PYTHON")


def check_layouts(root):
    pairs = list(zip(LAYOUTS, LAYOUTS[1:] + LAYOUTS[:1], strict=True))
    results = ranks.run(3, resume_each, root, pairs, 3)[0]
    for source, target in pairs:
        assert not isinstance(results[source, target], str), results[source, target]
        assert results[source, target][1] == pytest.approx(uninterrupted()[1], rel=2e-5)
        assert_identical(contents(root / f"{source} to {target}"), contents(root / source))


def check_trainer(root):
    whole = ranks.run(2, test_trainer.train, root / "stock", ours="0")[0]
    resumed = ranks.run(3, test_trainer.train, root / "trainer", resume=True)[0]
    assert resumed == pytest.approx(whole, rel=1e-4)


# One test, so that parallel workers do not each have the checkpoints written.
@pytest.mark.skipif(not OTHER_PYTHON, reason="needs the second environment that `make test-compat` sets up")
@pytest.mark.timeout(1200)
def test_resumes_what_the_other_environment_saved(tmp_path, subtests):
    ranks.command([OTHER_PYTHON, "-m", "tests.compatibility.write_checkpoints", tmp_path], tmp_path, timeout=900)
    assert (tmp_path / "torch.txt").read_text() != torch.__version__
    for name in WRITERS:
        with subtests.test(name):
            test_old_checkpoints.test_reads_whole(tmp_path / "fixtures", name)
            for size in (WORLD_SIZE, 3):
                test_old_checkpoints.test_resumes(tmp_path / "fixtures", name, size)
    for check in (check_layouts, check_trainer):
        with subtests.test(check.__name__):
            check(tmp_path)
