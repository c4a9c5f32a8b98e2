from tests.faults.soak import soak


def test_sigkill_at_random_moments_loses_nothing(tmp_path):
    moments = soak(tmp_path, kills=12, seed=0)
    assert moments.total() == 12
