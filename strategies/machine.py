"""Defines the Hypothesis state machine, with a rule for each thing that can happen to a lock and lockfuzz's invariants.

`lockfuzz.LockMachine` is this machine with its workers in a supervisor, and `random_walks` runs it within a check. The
`Walk` of an example knows what can happen next, so a rule's precondition and its arguments both come from there.

Hypothesis switches some rules off in each example (swarm testing), which lets the others meet more often.
"""

from collections.abc import Callable
from functools import partial
from inspect import Parameter, Signature
from typing import Any

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from lockfuzz.data.history import WORKERS
from lockfuzz.oracle.invariants import INVARIANTS
from lockfuzz.strategies.walk import HAZARD_RULES, PAUSE_AGAIN, RULES, Walk

# A choice is drawn as a number of a fixed range, which has a meaning in every state.
_NUMBER = st.integers(0, 4095)


def can(name: str) -> Callable[["LockRules"], bool]:
    def has_something_to_do(machine: "LockRules") -> bool:
        return machine.walk.can(name)

    return has_something_to_do


@st.composite
def possible(draw: st.DrawFn, name: str, argument: str = "worker") -> Any:
    """Draws an argument of the named rule."""
    machine: LockRules = draw(st.runner())
    return machine.walk.argument(name, argument, partial(draw, _NUMBER))


def _idle_worker(machine: "LockRules") -> st.SearchStrategy[str]:
    state = machine.walk.state
    idle = [name for name in WORKERS if not state.is_calling(name)]
    return st.sampled_from([name for name in idle if name in machine.walk.workers] or idle[:1])


# Draws the name of a worker that is not in a call. The worker may hold the lock, or may not have started.
workers = st.runner().flatmap(_idle_worker)


_Rule = Callable[..., None]
_ABOUT = {
    "acquire_other": "Acquires a second, unrelated resource.",
    "held": "Asks a holder whether it still has the lock.",
    "wait": "Lets time pass for a call that waits.",
    "pause": 'Begins a call and pauses it, as in `how="acquire: before flock"`.',
    PAUSE_AGAIN: "Lets a paused call make `after` more system calls.",
}


class LockRules(RuleBasedStateMachine):
    """Applies its rules to the `walk` that a subclass sets. A rule that is called when it cannot apply does nothing."""

    walk: Walk
    # The end of this module adds these rules, and one for each other hazard.
    acquire_shared: _Rule
    acquire_other: _Rule
    held: _Rule
    release: _Rule
    raise_in_the_body: _Rule
    wait: _Rule
    exit: _Rule
    pause: _Rule
    pause_again: _Rule
    resume: _Rule
    crash: _Rule
    corrupt: _Rule
    unlink: _Rule

    @classmethod
    def is_as_built_in(cls, name: str) -> bool:
        """Says whether the subclass has left the rule alone. It may have removed it, or given it a precondition."""
        return getattr(cls, name) is getattr(LockRules, name)

    def make(self, name: str, **arguments: object) -> None:
        self.walk.make(name, arguments)

    def _may_acquire(self) -> bool:
        """Hypothesis needs one rule to be possible."""
        return self.walk.can("acquire") or not any(map(self.walk.can, filter(self.is_as_built_in, RULES)))

    @precondition(_may_acquire)
    @rule(worker=possible("acquire"))
    def acquire(self, worker: str) -> None:
        self.make("acquire", worker=worker)

    @precondition(can("work"))
    @rule(worker=possible("work"))
    def work(self, worker: str) -> None:
        self.make("work", worker=worker, operation=0)

    def is_broken(self, code: str) -> bool:
        """Returns whether the last step broke the named invariant in a way that should fail the Hypothesis example."""
        return False

    def fail_for(self, code: str) -> None:
        """Fails or rejects the current example, because the named invariant is broken."""
        raise NotImplementedError


def _add(name: str, function: Callable[..., None], *decorators: Callable[[Any], Any]) -> None:
    function.__name__ = name.replace("-", "_")
    function.__qualname__ = f"{LockRules.__name__}.{function.__name__}"
    for decorator in decorators:
        function = decorator(function)
    setattr(LockRules, function.__name__, function)


def _add_rule(name: str, fields: tuple[str, ...]) -> None:
    def make(self: LockRules, *values: object, **named: object) -> None:
        self.make(name, **dict(zip(fields, values, strict=False)), **named)

    # Hypothesis gives the rule this signature, so that a wrong argument is a TypeError.
    vars(make)["__signature__"] = Signature([Parameter(n, Parameter.POSITIONAL_OR_KEYWORD) for n in ("self", *fields)])
    make.__doc__ = _ABOUT.get(name)
    strategies: dict[str, Any] = {field: possible(name, field) for field in fields}
    _add(name, make, rule(**strategies), precondition(can(name)))


def _add_invariant(code: str) -> None:
    def check(self: LockRules) -> None:
        self.fail_for(code)

    # Hypothesis prints a line for each invariant that it checks. This precondition skips the invariants that hold, so
    # that a printed failing example shows only the one that broke.
    def is_broken(self: LockRules) -> bool:
        return self.is_broken(code)

    _add(code, check, invariant(), precondition(is_broken))


# A new hazard or invariant needs no line here.
_ARGUMENTS = {PAUSE_AGAIN: ("worker", "after")} | {name: each.drawn for name, each in HAZARD_RULES.items()}
for _name in RULES:
    if not hasattr(LockRules, _name):
        _add_rule(_name, _ARGUMENTS.get(_name, ("worker",)))
for _invariant in INVARIANTS.values():
    if _invariant.new_check:
        _add_invariant(_invariant.name)
