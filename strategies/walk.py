"""Connects the rules of the state machine to the actions of one schedule.

Hypothesis deals in rules with printable arguments, such as `pause(worker='A', how='acquire: before flock')`, while a
trial deals in actions. A `Walk` groups the possible next actions by the rule that makes each, and gives each action its
arguments. When a rule is called, the walk finds the action with those arguments and runs it. A failing example that
Hypothesis has printed can therefore be run again as a program.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from lockfuzz.data.history import ANY, BODY_RAISES, RESOURCES, Action, Fault, Point
from lockfuzz.data.table import point_text
from lockfuzz.hazards import ACTION_KINDS, HAZARDS
from lockfuzz.hazards.base import Hazard, View
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.state import CALL_KINDS, State
from lockfuzz.strategies.actions import actions_of, changed_calls, keeps_time, ordinary_actions
from lockfuzz.strategies.endings import Take, probe_until_won
from lockfuzz.strategies.paths import Paths, kind_of

PAUSE_AGAIN = "pause_again"
_MOST_PAUSED = 2  # At most this many calls are paused at once. With more, too few workers would be left to act.
_STRIDES = (1, 1, 1, 2, 2, 3, 5, 8)  # A resumed call is paused again after one of these numbers of system calls.


class Choice(NamedTuple):
    arguments: dict[str, object]  # Those with which a rule takes the action.
    action: Action


class HazardRule(NamedTuple):
    hazard: Hazard
    changes_a_call: bool  # If this is false, the rule takes the hazard's own actions instead of changing a call.
    drawn: tuple[str, ...] = ("worker", "how")  # These are the names of the rule's arguments.


def _hazard_rules() -> dict[str, HazardRule]:
    """Returns the rules of all hazards, by rule name.

    A rule is normally named after its hazard. A hazard that both has actions and changes calls gets two rules: either
    the rule for its actions is named after its first kind of action, or the other rule ends in `_in_a_call`. A kind of
    action that declares its own arguments also gets its own rule.
    """
    rules = {}
    for hazard in HAZARDS.values():
        has_actions, has_changes = (getattr(type(hazard), n) is not getattr(Hazard, n) for n in ("actions", "changes"))
        own, changing, kinds = hazard.name, hazard.name, [each.kind for each in hazard.action_kinds]
        if has_actions and has_changes and kinds and own not in kinds:
            own = kinds[0]
        elif has_actions:
            changing = f"{hazard.name}-in-a-call"
        if has_actions:
            rules[own.replace("-", "_")] = HazardRule(hazard, False, hazard.drawn)
        rules |= {each.kind: HazardRule(hazard, False, each.drawn) for each in hazard.action_kinds if each.drawn}
        if has_changes:
            rules[changing.replace("-", "_")] = HazardRule(hazard, changes_a_call=True)
    return rules


HAZARD_RULES = _hazard_rules()


class Walk:
    """One schedule of the state machine. It lists what each rule can do next, and runs the action that is chosen."""

    def __init__(
        self, state: State, step: Take, workers: Sequence[str], hazards: Collection[str], paths: Paths
    ) -> None:
        self.state, self._step, self.workers, self.hazards = state, step, workers, hazards
        self._paths, self.with_exits = paths, True
        # The ordinary actions and each rule's choices are cached until the next step changes the state.
        self._ordinary: list[Action] | None = None
        self._choices: dict[tuple[str, str], list[Choice]] = {}

    def choices(self, rule: str, worker: str) -> list[Choice]:
        """Returns the actions that the rule can take in this state, either by the given worker or by no worker."""
        if (rule, worker) not in self._choices:
            self._choices[rule, worker] = self._work_out(rule, worker) if self.with_exits or rule != "exit" else []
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
        """Runs the action that the rule and its arguments select.

        Does nothing if they select no action in this state, as can happen in a printed program that was edited.
        """
        workers = [str(arguments["worker"])] if "worker" in arguments else self.workers
        choices = (choice for worker in workers for choice in self.choices(rule, worker))
        if chosen := next((each for each in choices if each.arguments == arguments), None):
            self.take(chosen.action)

    def take(self, action: Action) -> None:
        """Runs the action. If an acquire does not win although it has nobody to lose to, the worker tries again.

        One refusal proves nothing, because a sound lock may refuse a few times.
        """
        self._ordinary, self._choices = None, {}
        if self._step(action) and action.kind == "acquire" and not (self.state.has_won or action.pause):
            probe_until_won(self.state, self._step, action)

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
            if self._can_matter(each.file) and (ACTION_KINDS[each.kind].drawn or hazard.drawn) == drawn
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
        """Returns whether an action on this file is worth drawing. An action that names no file always is.

        Without this filter, most draws would hit the second resource's files, or a file that the lock never uses.
        """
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
