"""Generated file, lock, timer and socket calls give the same results in the workers' world as in plain processes."""

import pytest
from differential.compare import disagreement


@pytest.mark.parametrize("first", range(0, 48, 12))
def test_the_workers_world_agrees_with_the_kernel(first):
    for seed in range(first, first + 12):
        assert not disagreement(seed)
