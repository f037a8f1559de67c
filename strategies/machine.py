"""Defines the Hypothesis state machine, with a rule for each thing that can happen to a lock and lockfuzz's invariants.

`lockfuzz.LockMachine` is this machine with its workers in a supervisor. The default search runs the machine too,
through `random_walks`. The rules and invariants are generated at import, from the tables of hazards and invariants.

Hypothesis gives rules no weights, and switches about half of them off in each example. A typical race condition needs
five rules at once, so few examples could have one. The machine therefore replaces the private strategy with which
Hypothesis picks the next rule. Each step draws three numbers, which choose a rule, a worker and the rule's other
arguments. If the chosen rule or worker can do nothing in the current state, the next one that can is used instead. A
step thus keeps a meaning when the shrinker drops the steps before it.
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

# The rules that take only a worker, and how often each rule is drawn. A hazard's rule has the weight 1.
_CALL_RULES = {"acquire": 6, "acquire_shared": 3, "acquire_other": 1, "work": 4, "held": 1, "release": 6}
_CALL_RULES |= {"raise_in_the_body": 1, "wait": 1, "resume": 4, "exit": 2}
_WEIGHTS = {**_CALL_RULES, "pause": 8, PAUSE_AGAIN: 3}
_WEIGHT_OF_A_USERS_RULE = 4
NUMBER_BITS = 12  # Each of the three numbers that choose a step has this many bits.
_NUMBER = st.integers(0, 2**NUMBER_BITS - 1)


def without_near_copies() -> AbstractContextManager[object]:
    """Returns a context in which Hypothesis does not follow each new example with mutated copies of it.

    Hypothesis normally runs six copies that differ from the example in one step, and has no setting to prevent that. On
    real processes, the copies would spend most of the time on schedules that have just run.
    """
    return patch.object(ConjectureRunner, "generate_mutations_from", lambda *_, **__: None, create=True)


def without_constants_from_the_source() -> AbstractContextManager[object]:
    """Returns a context in which Hypothesis does not parse the local modules for constants to draw.

    The parsing takes seconds, and no constant from the source code is useful for choosing a step.
    """
    return patch.object(HypothesisProvider, "_maybe_draw_constant", lambda *_, **__: None, create=True)


def _idle_worker(machine: "LockRules") -> st.SearchStrategy[str]:
    state = machine.walk.state
    idle = [name for name in WORKERS if not state.is_calling(name)]
    return st.sampled_from([name for name in idle if name in machine.walk.workers] or idle[:1])


# This strategy draws the name of a worker that is not in a call. The worker may hold the lock, or may not have started.
workers = st.runner().flatmap(_idle_worker)


class LockRules(RuleBasedStateMachine):
    """The base of the state machines. It picks rules by weight, and applies them to the `walk` that a subclass sets."""

    walk: Walk

    def __init__(self) -> None:
        super().__init__()
        self._is_valid = self._rules_strategy.is_valid
        self._rules_by_name = {each.function.__name__: each for each in self._rules_strategy.rules}
        self._rules_strategy = _next_step(self)  # type: ignore[assignment]
        kinds = ((name, hasattr(each.function, "is_ours")) for name, each in sorted(self._rules_by_name.items()))
        self._rule_orders = _orders_of(tuple(kinds))

    def draw_numbers(self, draw: st.DrawFn) -> tuple[int, int, int]:
        """The numbers choose the next step's rule, its worker and its other arguments."""
        return draw(_NUMBER), draw(_NUMBER), draw(_NUMBER)

    def make(self, rule: str, arguments: dict[str, object]) -> None:
        self.walk.make(rule, **arguments)

    def is_broken(self, code: str) -> bool:
        """Returns whether the last step broke the named invariant in a way that should fail the Hypothesis example."""
        return False

    def fail_for(self, code: str) -> None:
        """Fails or rejects the current example, because the named invariant is broken."""
        raise NotImplementedError


@st.composite
def _next_step(draw: st.DrawFn, machine: LockRules) -> tuple[Rule, dict[str, Any]]:
    """Draws the next rule and its arguments, skipping rules and workers that can do nothing in the current state."""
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
    # No rule applies, because every worker waits for ever or the user has removed rules. Hypothesis still needs a rule,
    # and an acquire that does not apply does nothing.
    return rules["acquire"], {"worker": names[0]}


def _rotated(items: tuple[str, ...], start: int) -> tuple[str, ...]:
    return items[start % len(items) :] + items[: start % len(items)]


@cache
def _orders_of(rules: tuple[tuple[str, bool], ...]) -> list[tuple[str, ...]]:
    """Returns, for each number that can be drawn, the order in which the rules are tried.

    `rules` pairs each rule's name with whether it is built in. Each order is a rotation of one shuffled table, in which
    a rule appears in proportion to its weight. Every rule appears many times, so that no rule is favoured by always
    following one that seldom applies.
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
    """Adds a built-in rule to `LockRules`. `fields` names its arguments, so that they can also be given by position."""

    def make(self: LockRules, *values: object, **named: object) -> None:
        self.make(name, dict(zip(fields, values, strict=False)) | named)

    vars(make)["is_ours"] = True
    _add(name, make, rule())


def _add_invariant(code: str) -> None:
    def check(self: LockRules) -> None:
        self.fail_for(code)

    # Hypothesis prints a line for each invariant that it checks. This precondition skips the invariants that hold, so
    # that a printed failing example shows only the one that broke.
    def is_broken(self: LockRules) -> bool:
        return self.is_broken(code)

    _add(code, check, invariant(), precondition(is_broken))


def _add_all() -> None:
    for name in _CALL_RULES:
        _add_rule(name, ("worker",))
    _add_rule(PAUSE_AGAIN, ("worker", "after"))
    for name, hazard_rule in HAZARD_RULES.items():
        _add_rule(name, hazard_rule.drawn)
    for each in INVARIANTS.values():
        if each.new_check:
            _add_invariant(each.name)


_add_all()
