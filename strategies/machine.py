"""Defines the Hypothesis state machine, with a rule for each thing that can happen to a lock and lockfuzz's invariants.

`lockfuzz.LockMachine` is this machine with its workers in a supervisor, and `random_walks` runs it within a check. The
`Walk` of an example knows what can happen next, so a rule's precondition and its arguments both come from there.

Hypothesis switches some rules off in each example (swarm testing), which lets the others meet more often.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from lockfuzz.data.history import WORKERS
from lockfuzz.oracle.invariants import INVARIANTS
from lockfuzz.strategies.walk import HAZARD_RULES, RULES, Walk

# A choice is drawn as a number of a fixed range, which has a meaning in every state.
_NUMBER = st.integers(0, 4095)
_MACHINE = st.runner()


def can(name: str) -> Callable[["LockRules"], bool]:
    def has_something_to_do(machine: "LockRules") -> bool:
        return machine.walk.can(name)

    return has_something_to_do


@st.composite
def possible(draw: st.DrawFn, name: str, argument: str = "worker") -> Any:
    """Draws an argument of the named rule."""
    machine: LockRules = draw(_MACHINE)
    return machine.walk.argument(name, argument, partial(draw, _NUMBER))


def _idle_worker(machine: "LockRules") -> st.SearchStrategy[str]:
    state = machine.walk.state
    idle = [name for name in WORKERS if not state.is_calling(name)]
    return st.sampled_from([name for name in idle if name in machine.walk.workers] or idle[:1])


# Draws the name of a worker that is not in a call. The worker may hold the lock, or may not have started.
workers = _MACHINE.flatmap(_idle_worker)


class LockRules(RuleBasedStateMachine):
    """Applies its rules to the `walk` that a subclass sets. A rule that is called when it cannot apply does nothing."""

    walk: Walk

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

    @precondition(can("acquire_shared"))
    @rule(worker=possible("acquire_shared"))
    def acquire_shared(self, worker: str) -> None:
        self.make("acquire_shared", worker=worker)

    @precondition(can("acquire_other"))
    @rule(worker=possible("acquire_other"))
    def acquire_other(self, worker: str) -> None:
        """Acquires a second, unrelated resource."""
        self.make("acquire_other", worker=worker)

    @precondition(can("work"))
    @rule(worker=possible("work"))
    def work(self, worker: str) -> None:
        self.make("work", worker=worker, operation=0)

    @precondition(can("held"))
    @rule(worker=possible("held"))
    def held(self, worker: str) -> None:
        """Asks a holder whether it still has the lock."""
        self.make("held", worker=worker)

    @precondition(can("release"))
    @rule(worker=possible("release"))
    def release(self, worker: str) -> None:
        self.make("release", worker=worker)

    @precondition(can("raise_in_the_body"))
    @rule(worker=possible("raise_in_the_body"))
    def raise_in_the_body(self, worker: str) -> None:
        self.make("raise_in_the_body", worker=worker)

    @precondition(can("wait"))
    @rule(worker=possible("wait"))
    def wait(self, worker: str) -> None:
        """Lets time pass for a call that waits."""
        self.make("wait", worker=worker)

    @precondition(can("exit"))
    @rule(worker=possible("exit"))
    def exit(self, worker: str) -> None:
        self.make("exit", worker=worker)

    @precondition(can("pause"))
    @rule(worker=possible("pause"), how=possible("pause", "how"))
    def pause(self, worker: str, how: str) -> None:
        """Begins a call and pauses it, as in `how="acquire: before flock"`."""
        self.make("pause", worker=worker, how=how)

    @precondition(can("pause_again"))
    @rule(worker=possible("pause_again"), after=possible("pause_again", "after"))
    def pause_again(self, worker: str, after: int) -> None:
        """Lets a paused call make `after` more system calls."""
        self.make("pause_again", worker=worker, after=after)

    @precondition(can("resume"))
    @rule(worker=possible("resume"))
    def resume(self, worker: str) -> None:
        self.make("resume", worker=worker)

    @precondition(can("crash"))
    @rule(worker=possible("crash"), how=possible("crash", "how"))
    def crash(self, worker: str, how: str) -> None:
        self.make("crash", worker=worker, how=how)

    @precondition(can("corrupt"))
    @rule(file=possible("corrupt", "file"), how=possible("corrupt", "how"))
    def corrupt(self, file: str, how: str) -> None:
        self.make("corrupt", file=file, how=how)

    @precondition(can("unlink"))
    @rule(file=possible("unlink", "file"), how=possible("unlink", "how"))
    def unlink(self, file: str, how: str) -> None:
        self.make("unlink", file=file, how=how)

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


# The other hazards get rules of the same form, so that a new hazard or invariant needs no line here.
for _name, _hazard_rule in HAZARD_RULES.items():
    if not hasattr(LockRules, _name):
        _add_rule(_name, _hazard_rule.drawn)
for _invariant in INVARIANTS.values():
    if _invariant.new_check:
        _add_invariant(_invariant.name)
