"""Checks that generated file, lock, timer and socket calls give the same results in workers as in plain processes.

The model of what workers share must give those results too.
"""

import pytest
from differential.compare import compare, disagreement
from differential.sequences import DIE, MODELLED_THEMES, OPENING
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st


@pytest.mark.parametrize("first", range(0, 48, 12))
def test_generated_calls_give_the_same_results_in_workers_as_in_plain_processes(first):
    for number in range(first, first + 12):
        assert not disagreement(number)


def test_a_sleeping_waiter_is_not_told_of_a_deadlock_that_forms_later():
    """The kernel looks for a deadlock only as a wait begins.

    With this seed, an open file description lock completes a cycle of waiters after that moment.
    """
    assert not disagreement(1185)


@st.composite
def sequences(draw, theme):
    def pick(choices):
        return draw(st.sampled_from(choices))

    calls = (pick([*theme(pick) * 2, DIE]) for _ in range(draw(st.integers(15, 40))))
    return OPENING + [(pick("AB"), call) for call in calls]


@pytest.mark.parametrize("theme", MODELLED_THEMES)
def test_the_model_gives_the_kernels_answers(theme):
    scores = []

    @seed(0)
    @settings(max_examples=20, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(sequences(theme))
    def agrees(steps):
        difference, score = compare(steps, is_still=True)
        assert not difference
        scores.append(score)

    agrees()
    assert sum(each.answered for each in scores) > 0.7 * sum(each.requests for each in scores)
