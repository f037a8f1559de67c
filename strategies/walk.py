"""One schedule of the machine. It sorts the list of next actions by the rule that makes each."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from lockfuzz.data.history import ANY, BODY_RAISES, RESOURCES, Action, Event, Fault, Point
from lockfuzz.data.table import point_text
from lockfuzz.hazards import HAZARDS, OPERATIONS
from lockfuzz.hazards.base import Hazard, View
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.state import CALL_KINDS, State
from lockfuzz.strategies.actions import actions_of, changed_calls, keeps_time, ordinary_actions
from lockfuzz.strategies.endings import insist
from lockfuzz.strategies.paths import Paths, kind_of

PAUSE_AGAIN = "pause_again"
_MOST_PAUSED = 2  # At once. With more, too few workers are left to act.
_STRIDES = (1, 1, 1, 2, 2, 3, 5, 8)  # How many system calls a call goes on for, before it is paused again.


class Driver(Protocol):
    """One schedule under way, in this process or in a supervisor."""

    @property
    def state(self) -> State: ...

    def step(self, action: Action) -> Event | None: ...


class Choice(NamedTuple):
    arguments: dict[str, object]  # Those of its rule.
    action: Action


class HazardRule(NamedTuple):
    hazard: Hazard
    changes_a_call: bool  # If not, it makes the hazard's own actions.
    drawn: tuple[str, ...] = ("worker", "how")


def _hazard_rules() -> dict[str, HazardRule]:
    """A rule has its hazard's name. A hazard that has both actions and changes has a second rule."""
    rules = {}
    for hazard in HAZARDS.values():
        has_actions, has_changes = (getattr(type(hazard), n) is not getattr(Hazard, n) for n in ("actions", "changes"))
        own, changing, kinds = hazard.name, hazard.name, [each.kind for each in hazard.operations]
        if has_actions and has_changes and kinds and own not in kinds:
            own = kinds[0]
        elif has_actions:
            changing = f"{hazard.name}-in-a-call"
        if has_actions:
            rules[own.replace("-", "_")] = HazardRule(hazard, False, hazard.drawn)
        rules |= {each.kind: HazardRule(hazard, False, each.drawn) for each in hazard.operations if each.drawn}
        if has_changes:
            rules[changing.replace("-", "_")] = HazardRule(hazard, changes_a_call=True)
    return rules


HAZARD_RULES = _hazard_rules()


class Walk:
    def __init__(
        self, driver: Driver, workers: Sequence[str], hazards: Collection[str], paths: Paths, *, with_exits: bool = True
    ) -> None:
        self.driver = driver
        self.state = driver.state
        self.workers = workers
        self.hazards = hazards
        self._paths = paths
        self._with_exits = with_exits
        # These two are worked out once in each state.
        self._ordinary: list[Action] | None = None
        self._choices: dict[tuple[str, str], list[Choice]] = {}

    def choices(self, rule: str, worker: str) -> list[Choice]:
        """What this rule can do now, with this worker or with none."""
        if (rule, worker) not in self._choices:
            self._choices[rule, worker] = self._work_out(rule, worker) if self._with_exits or rule != "exit" else []
        return self._choices[rule, worker]

    def _work_out(self, rule: str, worker: str) -> list[Choice]:
        if rule in HAZARD_RULES:
            hazard, changes_a_call, _ = HAZARD_RULES[rule]
            if hazard.name not in self.hazards:
                return []
            return self._changed_calls(hazard, worker) if changes_a_call else self._own_actions(rule, worker)
        actions = [each for each in self._ordinary_actions() if each.worker == worker]
        if rule == PAUSE_AGAIN:
            resumes = [each for each in actions if each.kind == "resume" and PAUSE in self.hazards]
            stops = ((replace(each, pause=Point(ANY, after)), after) for each in resumes for after in _STRIDES)
            return [Choice({"worker": worker, "after": after}, action) for action, after in stops]
        return [Choice(_arguments_of(action), action) for action in actions if _rule_of(action) == rule]

    def make(self, rule: str, **arguments: object) -> None:
        """Do nothing if the arguments mean no action here, as they may in a program that was edited."""
        workers = [str(arguments["worker"])] if "worker" in arguments else self.workers
        choices = (choice for worker in workers for choice in self.choices(rule, worker))
        if chosen := next((each for each in choices if each.arguments == arguments), None):
            self.take(chosen.action)

    def take(self, action: Action) -> None:
        """A refusal with nobody to lose to is followed up, since one alone proves nothing."""
        self._ordinary, self._choices = None, {}
        if self.driver.step(action) and action.kind == "acquire" and not (self.state.has_won or action.pause):
            insist(self.state, self.driver.step, action)

    def _ordinary_actions(self) -> list[Action]:
        if self._ordinary is None:
            self._ordinary = ordinary_actions(self.state, self.workers)
        return self._ordinary

    def _own_actions(self, rule: str, worker: str) -> list[Choice]:
        hazard, _, drawn = HAZARD_RULES[rule]
        actions = (each for each in actions_of(hazard.name, self.state, self.workers) if each.worker in (worker, ""))
        return [
            Choice({name: worker if name == "worker" else getattr(each, name) for name in drawn}, each)
            for each in actions
            if self._can_matter(each.file) and (OPERATIONS[each.kind].drawn or hazard.drawn) == drawn
        ]

    def _changed_calls(self, hazard: Hazard, worker: str) -> list[Choice]:
        state, choices = self.state, []
        if hazard.comes_after and not state.mount:
            return []
        if hazard.name == PAUSE and sum(bool(call.paused_at) for call in state.calls.values()) >= _MOST_PAUSED:
            return []
        calls = [each for each in self._ordinary_actions() if each.worker == worker and each.kind in CALL_KINDS]
        if state.traits.has_background:
            offered = (each for name in self.hazards for each in actions_of(name, state, self.workers))
            calls += [each for each in offered if each.worker == worker and each.kind == "beat"]
        for call in calls:
            if call.resource == RESOURCES[0] and (call.kind != "probe" or keeps_time(state.traits)):
                view = View(state, self.workers, tuple(self._paths.points[kind_of(call, state.traits)].items()))
                for changed in changed_calls(hazard.name, view, call):
                    how = f"{self._call_in_words(call)}: {_in_words(getattr(changed, next(iter(hazard.plain))))}"
                    choices.append(Choice({"worker": worker, "how": how}, changed))
        return choices

    def _call_in_words(self, call: Action) -> str:
        traits = self.state.traits
        name = traits.operations[call.operation] if traits.operations else call.kind
        if call.kind == "probe":
            return f"{name if traits.is_race else 'acquire'}, once any lease has run out"
        if call.how == BODY_RAISES:
            return "release, after its body has raised"
        return f"{name} shared" if call.shared else name

    def _can_matter(self, file: str) -> bool:
        """Blind draws would mostly hit the second resource's files, or one that the lock never uses."""
        used = self._paths.used_files
        return not file or ((file in used or not used) and RESOURCES[1].partition(".")[0] not in file)


def _arguments_of(action: Action) -> dict[str, object]:
    return {"worker": action.worker, "operation": action.operation} if action.operation else {"worker": action.worker}


def _rule_of(action: Action) -> str:
    if action.kind == "acquire" and action.shared:
        return "acquire_shared"
    if action.kind == "acquire" and action.resource != RESOURCES[0]:
        return "acquire_other"
    if action.how == BODY_RAISES:
        return "raise_in_the_body"
    return "held" if action.kind == "check" else action.kind


def _in_words(change: object) -> str:
    if isinstance(change, Fault):
        return f"{change.error} at {point_text(change.at)}"
    if isinstance(change, Point):
        return f"before {point_text(change)}"
    return "with the other lock" if change is True else str(change)
