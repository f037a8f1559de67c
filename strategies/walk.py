"""Connects the rules of the state machine to the actions of one schedule.

Hypothesis deals in rules with printable arguments, such as `pause(worker='A', how='acquire: before flock')`, while a
trial deals in actions. A `Walk` groups the possible next actions by the rule that makes each, and gives each action its
arguments. When a rule is called, the walk finds the action with those arguments and runs it. A failing example that
Hypothesis has printed can therefore be run again as a program.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from lockfuzz.data.exchange import Request
from lockfuzz.data.history import ANY, BODY_RAISES, RESOURCES, Action, Event, Fault, Point
from lockfuzz.data.table import point_text
from lockfuzz.hazards import ACTION_KINDS, HAZARDS
from lockfuzz.hazards.base import Hazard, View
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.model import model_of
from lockfuzz.oracle.state import CALL_KINDS, State
from lockfuzz.strategies.actions import actions_of, changed_calls, keeps_time, ordinary_actions
from lockfuzz.strategies.endings import Take, probe_until_won
from lockfuzz.strategies.pace import Pace
from lockfuzz.strategies.paths import Paths, kind_of

PAUSE_AGAIN = "pause_again"
_MOST_PAUSED = 2  # With more calls paused at once, too few workers would be left to act.
_STRIDES = (1, 1, 1, 2, 2, 3, 5, 8)  # A resumed call is paused again after one of these numbers of system calls.
_FAVOUR = 4  # A pause at a point that the call is likely to pass is drawn this many more times.
_NAMES_A_POINT = re.compile(r": before (?:its (\d+)\w\w )?(\w+)$")
_CALL_RULES = "acquire acquire_shared acquire_other work held release raise_in_the_body wait resume exit"


class Choice(NamedTuple):
    arguments: dict[str, object]
    action: Action


class HazardRule(NamedTuple):
    hazard: Hazard
    changes_a_call: bool  # Otherwise the rule takes the hazard's own actions.
    drawn: tuple[str, ...] = ("worker", "how")  # The names of the rule's arguments.


def _hazard_rules() -> dict[str, HazardRule]:
    """A rule is normally named after its hazard. A kind of action that declares its own arguments has its own rule.

    A hazard that both has actions and changes calls gets two rules: either the rule for its actions is named after its
    first kind of action, or the other rule ends in `_in_a_call`.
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
RULES = (*_CALL_RULES.split(), PAUSE_AGAIN, *HAZARD_RULES)


class Walk:
    """One schedule of the state machine. It lists what each rule can do next, and runs the action that is chosen."""

    def __init__(
        self, state: State, step: Take, workers: Sequence[str], hazards: Collection[str], paths: Paths
    ) -> None:
        self.state, self._step, self.workers, self.hazards = state, step, workers, hazards
        self._paths, self.pace = paths, Pace()
        self._drawn: dict[tuple[str, str], object] = {}
        # The ordinary actions and each rule's choices are cached until the next step changes the state.
        self._ordinary: dict[tuple[str, str], list[Action]] | None = None
        self._by_hazard: dict[str, list[Action]] = {}
        self._choices: dict[tuple[str, str], list[Choice]] = {}

    def can(self, rule: str) -> bool:
        if rule in HAZARD_RULES and HAZARD_RULES[rule].hazard.name not in self.hazards:
            return False
        offers = (each for worker in self._names() for each in self._offers(rule, worker))
        return any(self.pace.allows(self.state, each.action) for each in offers)

    def argument(self, rule: str, name: str, draw: Callable[[], int]) -> object:
        """Returns one argument of the rule's next step. The first that is asked for decides them all."""
        if (rule, name) not in self._drawn:
            self._drawn = {(rule, key): value for key, value in self._choose(rule, draw()).items()}
        return self._drawn.pop((rule, name))

    def _choose(self, rule: str, number: int) -> dict[str, object]:
        """Returns the arguments of one of the rule's choices. The number picks the worker, and then the choice."""
        names = self._names()
        number, first = divmod(number, len(names))
        for turn in range(len(names)):
            choices = self._all(rule, names[(first + turn) % len(names)])
            if choices := [each for each in choices if self.pace.allows(self.state, each.action)]:
                choices += list(filter(self._is_likely, choices)) * _FAVOUR
                return choices[number % len(choices)].arguments
        return {"worker": names[0]}

    def make(self, rule: str, arguments: dict[str, object]) -> None:
        """Runs the action that the rule and its arguments select.

        Does nothing if they select no action in this state, as can happen in a printed program that was edited. Such a
        program may also name a pause that the rule would not draw.
        """
        for worker in [str(arguments["worker"])] if "worker" in arguments else self.workers:
            choices = chain(self._all(rule, worker), self._named_pauses(rule, worker, arguments))
            if chosen := next((each for each in choices if each.arguments == arguments), None):
                self.take(chosen.action)
                return

    def call_for(self, event: Event) -> tuple[str, dict[str, object]] | None:
        """Returns the rule and arguments that would now take the step of an event from another run, if any would."""
        action = replace(event.action, child="")
        own = [each.name for each in event.syscalls if each.worker == action.worker and each.nth]
        if action.pause and action.kind == "resume":
            return PAUSE_AGAIN, {"worker": action.worker, "after": len(own)}
        if at := action.pause and next((each.at for each in event.replies if each.worker == action.worker), None):
            how = f"{self._call_in_words(action)}: {_in_words(Point(at.syscall, own.count(at.syscall) + 1))}"
            return PAUSE, {"worker": action.worker, "how": how}
        wanted = action, replace(action, kind=CALL_KINDS.get(action.kind, action.kind))
        choices = ((rule, each) for rule in RULES for worker in self._names() for each in self._all(rule, worker))
        return next(
            ((rule, each.arguments) for rule, each in choices if replace(each.action, child="") in wanted), None
        )

    def _is_likely(self, choice: Choice) -> bool:
        action = choice.action
        if action.kind not in CALL_KINDS or not action.pause:
            return False
        is_kept_out = CALL_KINDS[action.kind] == "acquire" and bool(self.state.holds)
        return action.pause in self._paths.likely[kind_of(action, self.state.traits), is_kept_out]

    def _names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.workers, *self.state.living)))

    def _all(self, rule: str, worker: str) -> list[Choice]:
        if (rule, worker) not in self._choices:
            self._choices[rule, worker] = list(self._offers(rule, worker))
        return self._choices[rule, worker]

    def _offers(self, rule: str, worker: str) -> Iterator[Choice]:
        """Yields the actions that the rule can take in this state, either by the given worker or by no worker."""
        if rule in HAZARD_RULES:
            hazard, changes_a_call, _ = HAZARD_RULES[rule]
            if hazard.name in self.hazards:
                yield from self._changed_calls(hazard, worker) if changes_a_call else self._own_actions(rule, worker)
        elif rule == PAUSE_AGAIN:
            for after in _STRIDES:
                yield from self._pauses_again(worker, after)
        else:
            yield from (Choice(_arguments_of(each), each) for each in self._ordinary_actions().get((rule, worker), ()))

    def _pauses_again(self, worker: str, after: int) -> Iterator[Choice]:
        for resume in self._ordinary_actions().get(("resume", worker), ()) if PAUSE in self.hazards else ():
            yield Choice({"worker": worker, "after": after}, replace(resume, pause=Point(ANY, after)))

    def _named_pauses(self, rule: str, worker: str, arguments: dict[str, object]) -> Iterator[Choice]:
        if rule == PAUSE_AGAIN and isinstance(after := arguments["after"], int):
            yield from self._pauses_again(worker, after)
        elif rule == PAUSE and PAUSE in self.hazards and (named := _NAMES_A_POINT.search(str(arguments["how"]))):
            yield from self._changed_calls(HAZARDS[PAUSE], worker, Point(named[2], int(named[1] or 1)))

    def take(self, action: Action) -> None:
        """Runs the action. If an acquire does not win although it has nobody to lose to, the worker tries again.

        One refusal proves nothing, because a sound lock may refuse a few times.
        """
        self._ordinary, self._by_hazard, self._choices = None, {}, {}
        state = self.state
        if not self._noted_step(action) or action.kind != "acquire" or action.pause or state.step.has_won:
            return
        if not state.holds_on(action.resource) or action.shared:
            probe_until_won(state, self._noted_step, action)

    def _noted_step(self, action: Action) -> Event | None:
        if event := self._step(action):
            self.pace.note(event)
        return event

    def _ordinary_actions(self) -> dict[tuple[str, str], list[Action]]:
        """Returns the actions that need no hazard, by their rule and their worker."""
        if self._ordinary is None:
            self._ordinary = {}
            for action in ordinary_actions(self.state, self.workers):
                self._ordinary.setdefault((_rule_of(action), action.worker), []).append(action)
        return self._ordinary

    def _actions_of(self, hazard: str) -> list[Action]:
        if hazard not in self._by_hazard:
            self._by_hazard[hazard] = actions_of(hazard, self.state, self.workers)
        return self._by_hazard[hazard]

    def _own_actions(self, rule: str, worker: str) -> list[Choice]:
        hazard, _, drawn = HAZARD_RULES[rule]
        actions = (each for each in self._actions_of(hazard.name) if each.worker in (worker, ""))
        return [
            Choice({name: worker if name == "worker" else getattr(each, name) for name in drawn}, each)
            for each in actions
            if self._can_matter(each.file) and (ACTION_KINDS[each.kind].drawn or hazard.drawn) == drawn
        ]

    def _changed_calls(self, hazard: Hazard, worker: str, at: Point | None = None) -> Iterator[Choice]:
        state, paused = self.state, sum(bool(call.paused_at) for call in self.state.calls.values())
        if hazard.name == PAUSE and paused >= _MOST_PAUSED and not at:
            return
        own = (each for (_, name), some in self._ordinary_actions().items() if name == worker for each in some)
        calls = [each for each in own if each.kind in CALL_KINDS]
        if state.traits.has_background:
            offered = (each for name in self.hazards for each in self._actions_of(name))
            calls += [each for each in offered if each.worker == worker and each.kind == "beat"]
        for call in calls:
            if call.resource == RESOURCES[0] and (call.kind != "probe" or keeps_time(state.traits) or at):
                points = {at: Request(at.syscall)} if at else self._paths.points[kind_of(call, state.traits)]
                for changed in changed_calls(hazard.name, View(state, self.workers, tuple(points.items())), call):
                    how = f"{self._call_in_words(call)}: {_in_words(getattr(changed, next(iter(hazard.plain))))}"
                    yield Choice({"worker": worker, "how": how}, changed)

    def _call_in_words(self, call: Action) -> str:
        traits = self.state.traits
        name = traits.operations[call.operation] if traits.operations else call.kind
        if call.kind == "probe":
            return f"{name if model_of(traits).operations else 'acquire'}, once any lease has run out"
        if call.how == BODY_RAISES:
            return "release, after its body has raised"
        return f"{name} shared" if call.shared else name

    def _can_matter(self, file: str) -> bool:
        """Without this filter, most draws would hit the second resource's files, or one that the lock never uses."""
        used = self._paths.used_files
        return not file or ((file in used or not used) and RESOURCES[1].partition(".")[0] not in file)


def _arguments_of(action: Action) -> dict[str, object]:
    operation = {"operation": action.operation} if action.kind == "work" else {}
    return {"worker": action.worker, **operation}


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
