"""Follows one schedule, and tells the steering what it shows of the lock: each call's path, and each situation."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from lockfuzz.data.history import Action, Event, Point
from lockfuzz.oracle.model import CALL_KINDS
from lockfuzz.strategies.steered.steering import LONGEST_OPENING, Opening, Steering, Trace, context_of, situation_of
from lockfuzz.trial.trial import Trial

_MOST_POINTS = 60  # of one call. Past these it is most likely polling
_ORDINARY = (*CALL_KINDS, "resume", "wait")


@dataclass(slots=True)
class _Tracked:
    """A call under way, as far as it has come."""

    context: tuple[Hashable, ...]
    position: int
    expected: Trace
    hazards: frozenset[str]
    was_failed: bool = False
    has_written: bool = False  # since it was failed, if it was
    points: list[tuple[Point, str]] = field(default_factory=list)
    path: list[tuple[str, str]] = field(default_factory=list)


class Coverage:
    def __init__(self, trial: Trial, steering: Steering) -> None:
        self.trial = trial
        self.state = trial.state
        self.steering = steering
        self._mishaps: tuple[Hashable, ...] = ()  # the last two since the last win
        self._tracked: dict[tuple[str, int], _Tracked] = {}

    def step(self, action: Action) -> Event | None:
        state, trial = self.state, self.trial
        tracks = trial.world.traced
        context = self.context(action) if tracks and action.kind in CALL_KINDS else ()
        mishap = self.mishap(action) if action.kind not in _ORDINARY or action.fault or action.alias else None
        event = trial.step(action)
        if event is None:
            return None
        if context:
            tracked = _Tracked(context, len(trial.history), self.steering.expect(context), trial.hazards)
            self._tracked[action.worker, action.thread] = tracked
        if tracks:
            self._learn_from(event)
        is_early = self.steering.enabled and len(trial.history) <= LONGEST_OPENING and not trial.cases
        if is_early and (state.holds or state.calls or state.unclean):
            situation = self.situation()
            self.steering.offer(
                situation, Opening(trial.schedule, trial.hazards, looks=situation[0], had_a_past=bool(trial.past))
            )
        if trial.cases:
            self.steering.note_break(trial.cases[0].hazards)
        if state.has_won:
            self._mishaps = ()
        if mishap:
            self._mishaps = (*self._mishaps[-1:], mishap)
        return event

    def points(self, call: Action) -> Trace:
        """The system calls that this call is expected to make from here on."""
        if tracked := self._tracked.get((call.worker, call.thread)):
            return tuple(point for point in tracked.expected if point not in tracked.points)[1:]
        return self.steering.expect(self.context(call))

    def expect(self, call: Action, trace: Trace) -> None:
        self.steering.saw(self.context(call), trace)

    def context(self, call: Action) -> tuple[Hashable, ...]:
        kind, *rest = context_of(self.state, call, self._mishaps)
        return (kind, call.fault), *rest  # a call that is failed takes a path of its own

    def situation(self) -> tuple[Hashable, Hashable]:
        return situation_of(self.state), tuple(sorted(self.trial.hazards - self.steering.promised))

    def mishap(self, action: Action) -> Hashable:
        """An action, told by the part that its worker plays and not by its name."""
        call = self.state.call_of(action)
        part = call.paused_at if call else self.state.is_holding(action.worker)
        return action.kind, part, action.file, action.how, action.seconds, action.fault, action.alias, action.slot

    def _learn_from(self, event: Event) -> None:
        for syscall in event.syscalls:
            tracked = self._tracked.get((syscall.worker, syscall.thread))
            if tracked and syscall.nth and len(tracked.points) < _MOST_POINTS:
                if syscall.injected:  # what is new in a failed call is how it goes on
                    tracked.points, tracked.path = [], [(syscall.name, syscall.file)]
                    tracked.hazards, tracked.was_failed = self.trial.hazards, True
                    tracked.has_written = False
                    continue
                tracked.has_written |= syscall.writes
                point = Point(syscall.name, syscall.nth), syscall.detail
                if point not in tracked.points[-1:]:
                    tracked.points.append(point)
                tracked.path.append((syscall.name, syscall.outcome))
        for call, reply in self.state.ended:
            tracked = self._tracked.pop((reply.worker, reply.thread), None)
            if tracked is None or (call.action.fault and not (tracked.was_failed and tracked.has_written)):
                continue
            trace = tuple(tracked.points)
            self.steering.saw(tracked.context, trace)
            was_broken = any(len(case.history) <= tracked.position for case in self.trial.cases)
            if trace and not call.action.pause and not was_broken and tracked.position <= LONGEST_OPENING:
                schedule = tuple(each.action for each in self.trial.history[: tracked.position])
                path = call.kind, reply.status, tuple(dict.fromkeys(tracked.path)), call.overlapped
                has_effect = reply.status in ("held", "released", "worked") or call.has_written
                opening = Opening(schedule, tracked.hazards, trace, has_effect, had_a_past=bool(self.trial.past))
                self.steering.offer(path, opening)
        for death in event.deaths:
            self._tracked = {lane: each for lane, each in self._tracked.items() if lane[0] != death.worker}
