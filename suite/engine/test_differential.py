"""Generated file, lock, timer and socket calls give the same results in the workers' world as in plain processes."""

import pytest
from differential.compare import disagreement


@pytest.mark.parametrize("first", range(0, 48, 12))
def test_the_workers_world_agrees_with_the_kernel(first):
    for seed in range(first, first + 12):
        assert not disagreement(seed)


def test_a_sleeper_is_not_told_of_a_deadlock_that_an_open_files_lock_has_closed():
    assert not disagreement(1185)
