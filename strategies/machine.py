"""The Hypothesis state machine: a rule for each thing that can happen to a lock, and an invariant for each promise.

`lockfuzz.LockMachine` is this machine with its workers in a supervisor. The default search runs it too.

Hypothesis gives rules no weights, and switches about half of them off in each example. A race needs five rules at once,
so few examples could have one. The machine therefore replaces the strategy that picks the next rule. Each step draws
three numbers, for a rule, a worker and the rest. A number that means nothing in the present state stands for the next
one that does, so a step keeps a meaning when the shrinker drops the steps before it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from random import Random
from typing import Any
from unittest.mock import patch

from hypothesis import strategies as st
from hypothesis.internal.conjecture.engine import ConjectureRunner
from hypothesis.internal.conjecture.providers import HypothesisProvider
from hypothesis.stateful import Rule, RuleBasedStateMachine, invariant, precondition, rule

from lockfuzz.data.history import WORKERS
from lockfuzz.oracle.invariants import INVARIANTS
from lockfuzz.strategies.walk import HAZARD_RULES, PAUSE_AGAIN, Walk

MOST_WORKERS = 4  # Beyond a semaphore's further places.
_CALL_RULES = (
    "acquire",
    "acquire_shared",
    "acquire_other",
    "work",
    "held",
    "release",
    "raise_in_the_body",
    "wait",
    "resume",
    "exit",
)
# Any other rule of ours has the weight 1.
_WEIGHTS = {
    "acquire": 6,
    "acquire_shared": 3,
    "release": 6,
    "work": 4,
    "pause": 8,
    "resume": 4,
    PAUSE_AGAIN: 3,
    "exit": 2,
}
_WEIGHT_OF_A_USERS_RULE = 4
NUMBER_BITS = 12
_NUMBER = st.integers(0, 2**NUMBER_BITS - 1)


def without_near_copies() -> AbstractContextManager[object]:
    """Hypothesis follows each new example with six that differ from it in one step, and has no setting for that.

    On real processes that spends most of the time on schedules that have just run.
    """
    return patch.object(ConjectureRunner, "generate_mutations_from", lambda *_, **__: None, create=True)


def without_constants_from_the_source() -> AbstractContextManager[object]:
    """Hypothesis parses each local module for numbers worth drawing. That takes seconds, and none means a step."""
    return patch.object(HypothesisProvider, "_maybe_draw_constant", lambda *_, **__: None, create=True)


def _idle_worker(machine: "LockRules") -> st.SearchStrategy[str]:
    state = machine.walk.state
    idle = [name for name in WORKERS if not state.is_calling(name)]
    return st.sampled_from([name for name in idle if name in machine.walk.workers] or idle[:1])


# The name of a worker that is not in a call. It may hold, or not have started yet.
workers = st.runner().flatmap(_idle_worker)


class LockRules(RuleBasedStateMachine):
    walk: Walk

    def __init__(self) -> None:
        super().__init__()
        self._is_valid = self._rules_strategy.is_valid
        self._rules_strategy = _next_step(self)  # type: ignore[assignment]
        self._rules_by_name = {each.function.__name__: each for each in self.rules}
        kinds = ((name, hasattr(each.function, "is_ours")) for name, each in sorted(self._rules_by_name.items()))
        self._rule_orders = _orders_of(tuple(kinds))

    def draw_numbers(self, draw: st.DrawFn) -> tuple[int, int, int]:
        return draw(_NUMBER), draw(_NUMBER), draw(_NUMBER)

    def make(self, rule: str, arguments: dict[str, object]) -> None:
        self.walk.make(rule, **arguments)

    def is_broken(self, code: str) -> bool:
        """Whether the latest rule broke this invariant, in a way that is to fail the example."""
        return False

    def fail_for(self, code: str) -> None:
        raise NotImplementedError


@st.composite
def _next_step(draw: st.DrawFn, machine: LockRules) -> tuple[Rule, dict[str, Any]]:
    walk, rules, orders = machine.walk, machine._rules_by_name, machine._rule_orders
    first_rule, first_worker, variant = machine.draw_numbers(draw)
    names = (*walk.workers, *(name for name in walk.state.living if name not in walk.workers))
    for name in orders[first_rule % len(orders)]:
        if not hasattr(rules[name].function, "is_ours"):
            if machine._is_valid(rules[name]):
                return rules[name], {key: draw(each) for key, each in rules[name].arguments_strategies.items()}
            continue
        for worker in _rotated(names, first_worker):
            if choices := walk.choices(name, worker):
                return rules[name], choices[variant % len(choices)].arguments
    # Every worker waits for ever, or the user has taken rules away. A rule that has nothing to do does nothing.
    return rules["acquire"], {"worker": names[0]}


def _rotated(items: tuple[str, ...], start: int) -> tuple[str, ...]:
    return items[start % len(items) :] + items[: start % len(items)]


@cache
def _orders_of(rules: tuple[tuple[str, bool], ...]) -> list[tuple[str, ...]]:
    """For each number, the order in which the rules are tried.

    Each rule comes many times and in a fixed disorder, so that none gains by following one that seldom applies.
    """
    weights = {name: _WEIGHTS.get(name, 1) if is_ours else _WEIGHT_OF_A_USERS_RULE for name, is_ours in rules}
    table = [name for name, weight in weights.items() for _ in range(8 * weight)]
    Random(0).shuffle(table)
    whole = tuple(["acquire"] * ("acquire" in weights) + table)
    return [tuple(dict.fromkeys(_rotated(whole, start))) for start in range(len(whole))]


def _add(name: str, function: Callable[..., None], *decorators: Callable[[Any], Any]) -> None:
    function.__name__ = name.replace("-", "_")
    function.__qualname__ = f"{LockRules.__name__}.{function.__name__}"
    for decorator in decorators:
        function = decorator(function)
    setattr(LockRules, function.__name__, function)


def _add_rule(name: str, fields: tuple[str, ...]) -> None:
    def make(self: LockRules, *values: object, **named: object) -> None:
        self.make(name, dict(zip(fields, values, strict=False)) | named)

    vars(make)["is_ours"] = True
    _add(name, make, rule())


def _add_invariant(code: str) -> None:
    def check(self: LockRules) -> None:
        self.fail_for(code)

    # Hypothesis prints each invariant that it checks. With a precondition, a program shows only the one that broke.
    def is_broken(self: LockRules) -> bool:
        return self.is_broken(code)

    _add(code, check, invariant(), precondition(is_broken))


def _add_all() -> None:
    """A hazard and an invariant are each declared in one place, and get their rule from that."""
    for name in _CALL_RULES:
        _add_rule(name, ("worker",))
    _add_rule(PAUSE_AGAIN, ("worker", "after"))
    for name, hazard_rule in HAZARD_RULES.items():
        _add_rule(name, hazard_rule.drawn)
    for each in INVARIANTS.values():
        if each.new_check:
            _add_invariant(each.name)


_add_all()
