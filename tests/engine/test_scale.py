"""The planner and manifest at a thousand simulated ranks, in one process."""

from benchmarks.scale import simulate


def test_a_thousand_ranks_cost_about_sixteen_times_what_sixty_four_do():
    small, large = simulate(64), simulate(1024)
    assert large.manifest_bytes < 20_000_000
    assert large.manifest_bytes < 20 * small.manifest_bytes
    assert large.store_bytes < 20 * small.store_bytes
    assert large.repeat_store_bytes < large.store_bytes / 3
    assert large.elements_planned == large.elements_wanted
