import pytest

from tests.support import ranks


@pytest.mark.slow
def test_the_demo_runs_and_says_so_when_the_model_cannot_be_downloaded(tmp_path):
    script = ranks.ROOT / "examples/demo/run.py"
    output = ranks.command(["python", script], tmp_path, timeout=580, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "cannot be downloaded" in output
    assert output.count("world size 2 -> 3") == 2
    assert output.count("36 rows, 0 were lost and 0 repeated") == 2
    assert "The resumed losses match" in output
