"""Checks that generated file, lock, timer and socket calls give the same results in workers as in plain processes."""

import pytest
from differential.compare import disagreement


@pytest.mark.parametrize("first", range(0, 48, 12))
def test_generated_calls_give_the_same_results_in_workers_as_in_plain_processes(first):
    for seed in range(first, first + 12):
        assert not disagreement(seed)


def test_a_sleeping_waiter_is_not_told_of_a_deadlock_that_forms_later():
    """The kernel looks for a deadlock only as a wait begins.

    With this seed, an open file description lock completes a cycle of waiters after that moment.
    """
    assert not disagreement(1185)
