"""The Hypothesis state machine: a rule for each thing that can happen to a lock, and an invariant for each promise.

`lockfuzz.LockMachine` is this machine with its workers in a supervisor. The default search runs it too.
"""

from collections.abc import Callable
from typing import Any

from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from lockfuzz.data.errors import UsageError
from lockfuzz.data.target import Traits
from lockfuzz.hazards import HAZARDS
from lockfuzz.hazards.base import Hazard
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.invariants import INVARIANTS
from lockfuzz.strategies.draws import change_for, field_for, worker_for, workers
from lockfuzz.strategies.offers import Moves

_HAZARD_OF_RULE = {"crash": "crash", "corrupt": "corrupt", "unlink": "unlink"}


def _switched_off(machine: object, **fields: object) -> None:
    raise UsageError("this rule is for a hazard or a method that this machine does not have.")


def _when(name: str) -> Callable[[Any], Any]:
    def is_possible(machine: "LockRules") -> bool:
        return bool(machine.moves.offered(name))

    return precondition(is_possible)


class LockRules(RuleBasedStateMachine):
    moves: Moves

    @_when("acquire")
    @rule(worker=worker_for("acquire"))
    def acquire(self, worker: str) -> None:
        self.moves.make("acquire", worker=worker)

    @_when("acquire-shared")
    @rule(worker=worker_for("acquire-shared"))
    def acquire_shared(self, worker: str) -> None:
        self.moves.make("acquire-shared", worker=worker)

    @_when("acquire-other")
    @rule(worker=worker_for("acquire-other"))
    def acquire_other(self, worker: str) -> None:
        """A second resource, in the same folder."""
        self.moves.make("acquire-other", worker=worker)

    @_when("work")
    @rule(worker=worker_for("work"))
    def work(self, worker: str) -> None:
        self.moves.make("work", worker=worker)

    @_when("check")
    @rule(worker=worker_for("check"))
    def held(self, worker: str) -> None:
        self.moves.make("check", worker=worker)

    @_when("release")
    @rule(worker=worker_for("release"))
    def release(self, worker: str) -> None:
        self.moves.make("release", worker=worker)

    @_when("wait")
    @rule(worker=worker_for("wait"))
    def wait(self, worker: str) -> None:
        self.moves.make("wait", worker=worker)

    @_when("resume")
    @rule(worker=worker_for("resume"))
    def resume(self, worker: str) -> None:
        self.moves.make("resume", worker=worker)

    @_when("exit")
    @rule(worker=worker_for("exit"))
    def exit(self, worker: str) -> None:
        self.moves.make("exit", worker=worker)

    @_when("crash")
    @rule(worker=worker_for("crash"), how=field_for("crash", "how"))
    def crash(self, worker: str, how: str) -> None:
        self.moves.make("crash", worker=worker, how=how)

    @_when("corrupt")
    @rule(file=field_for("corrupt", "file"), how=field_for("corrupt", "how"))
    def corrupt(self, file: str, how: str) -> None:
        self.moves.make("corrupt", file=file, how=how)

    @_when("unlink")
    @rule(file=field_for("unlink", "file"), how=field_for("unlink", "how"))
    def unlink(self, file: str, how: str) -> None:
        self.moves.make("unlink", file=file, how=how)

    @classmethod
    def keep_only_rules_for(cls, traits: Traits, hazards: frozenset[str]) -> None:
        """Before the first instance. Among many rules that never apply, Hypothesis draws and shrinks badly."""
        applies = {name: hazard in hazards for name, hazard in _HAZARD_OF_RULE.items()}
        applies |= {
            "acquire_shared": traits.has_shared,
            "acquire_other": traits.has_second_resource,
            "held": traits.has_held,
        }
        applies |= {"work": traits.has_work and not traits.locks_for_itself, "resume": PAUSE in hazards}
        for name, does_apply in applies.items():
            ours = getattr(LockRules, name)
            if getattr(cls, name) in (ours, _switched_off):
                setattr(cls, name, ours if does_apply else _switched_off)

    def is_broken(self, code: str) -> bool:
        """Whether the latest rule broke this invariant, in a way that is to fail the example."""
        return False

    def fail_for(self, code: str) -> None:
        raise NotImplementedError


def _add(name: str, function: Callable[..., None], *decorators: Callable[[Any], Any]) -> str:
    function.__name__ = name.replace("-", "_")
    function.__qualname__ = f"{LockRules.__name__}.{function.__name__}"
    for decorator in decorators:
        function = decorator(function)
    setattr(LockRules, function.__name__, function)
    return function.__name__


def _add_actions_of(hazard: Hazard) -> None:
    def strike(self: LockRules, **fields: object) -> None:
        self.moves.make(hazard.name, **fields)

    arguments: dict[str, Any] = {field: field_for(hazard.name, field) for field in hazard.drawn}
    _HAZARD_OF_RULE[_add(hazard.name, strike, rule(**arguments), _when(hazard.name))] = hazard.name


def _add_changes_by(hazard: Hazard, name: str) -> None:
    def call_with_a_change(self: LockRules, worker: str, how: str) -> None:
        self.moves.make_changed(hazard.name, worker, how)

    def is_possible(self: LockRules) -> bool:
        return any(self.moves.can_change(hazard.name, how) for how in self.moves.changes.get(hazard.name, ()))

    as_a_rule = rule(worker=workers, how=change_for(hazard.name))
    _HAZARD_OF_RULE[_add(name, call_with_a_change, as_a_rule, precondition(is_possible))] = hazard.name


def _add_invariant(code: str) -> None:
    def check(self: LockRules) -> None:
        self.fail_for(code)

    # Hypothesis prints each invariant that it checks. With a precondition, a program shows only the one that broke.
    def is_broken(self: LockRules) -> bool:
        return self.is_broken(code)

    _add(code, check, invariant(), precondition(is_broken))


def _add_the_rest() -> None:
    """A hazard and an invariant are each declared in one place, and get their rule from that."""
    for hazard in HAZARDS.values():
        has_actions = type(hazard).actions is not Hazard.actions
        if type(hazard).changes is not Hazard.changes and not hazard.changes_caller:
            _add_changes_by(hazard, f"{hazard.name}-in-a-call" if has_actions else hazard.name)
        if has_actions and not hasattr(LockRules, hazard.name):
            _add_actions_of(hazard)
    for each in INVARIANTS.values():
        if each.new_check:
            _add_invariant(each.name)


_add_the_rest()
