"""Rewrites the history of a race as the steps that a serial run would take, each with the result that it must give.

- An operation that ended is a step that every serial order has.
- One that was refused counts as not run.
- One that was killed, or that failed because of an injected fault, is an optional step with no result. Its user would
  run it again, and until that has happened, nobody observes what it left.
- What came from outside, such as the passing of time, is an optional step too.
- A power cut may undo any step before it, which thereby becomes optional.
"""

import sys
from dataclasses import dataclass, replace

from lockfuzz.data.history import LOOK, POWER_LOSS, Action, Event, Reply
from lockfuzz.oracle.temporaries import Temporaries

_NEVER = sys.maxsize
_A_WHILE = 1.0  # In seconds. Less is what calls take anyway.


@dataclass(eq=False, slots=True)
class SerialStep:
    action: Action
    batch: int  # The steps between two moments at which nothing is under way have the same number.
    began: int  # This and `ended` are positions in the history.
    ended: int = _NEVER
    results: tuple[str, ...] = ()  # A serial run must give one of these, if there are any.
    is_optional: bool = True
    took_effect: int = 0  # The position of its last write among all system calls, or else that of its last one.
    has_written: bool = False
    complaint: str = ""  # What it said, if it failed.


class Journal:
    def __init__(self, temporary_names: frozenset[str]) -> None:
        self.steps: list[SerialStep] = []
        self.owed: dict[Action, list[SerialStep]] = {}  # These operations were cut short, and have yet to run again.
        self.is_serial = True  # No operation has met another, a fault or a refusal.
        self.temporaries = Temporaries(temporary_names)
        self._open: dict[str, SerialStep] = {}  # By worker.
        self._position = self._syscalls = self._batch = 0
        self._time = 0.0

    def add(self, event: Event, excused: set[str]) -> None:
        """The calls of the `excused` workers may fail because of what a hazard did to them."""
        self._position += 1
        self._batch += not (self._open or self.owed)
        self._add_action(event)
        for each in event.syscalls:
            self._syscalls += 1
            if (step := self._open.get(each.worker)) and (each.writes or not step.has_written):
                step.took_effect, step.has_written = self._syscalls, each.writes
            self.temporaries.add(each)
        for reply in event.replies:
            if reply.status in ("worked", "busy"):
                self._end(self._open.pop(reply.worker), reply, is_excused=reply.faulted or reply.worker in excused)
        for death in event.deaths:
            if step := self._open.pop(death.worker, None):
                self._cut_short(step)
        self._time = event.time

    def _add_action(self, event: Event) -> None:
        action = event.action
        waited = {"probe": event.called_at, "wait": event.time}.get(action.kind, 0) - self._time
        if waited >= _A_WHILE:
            self._append(Action("clock", seconds=round(waited))).ended = self._position
        if action.kind in ("work", "probe"):
            self.is_serial &= action.kind == "work" and not (self._open or action.pause or action.fault)
            plain = Action("work", action.worker, operation=action.operation, container=action.container)
            self._open[action.worker] = self._append(plain)
        elif action.kind == LOOK:
            step = self._append(action)
            step.ended, step.results, step.is_optional = self._position, event.observed, False
        elif action.kind == POWER_LOSS:
            self.is_serial = False
            for step in self.steps:
                step.results, step.is_optional = (), True
        elif action.kind != "wait":
            self.is_serial = False
            if action.file or action.seconds:
                self._append(action).ended = self._position

    def _append(self, action: Action) -> SerialStep:
        self.steps.append(SerialStep(action, self._batch, self._position, took_effect=self._syscalls))
        return self.steps[-1]

    def _end(self, step: SerialStep, reply: Reply, *, is_excused: bool) -> None:
        if reply.error and is_excused:
            self._cut_short(step)
        elif reply.status == "busy":
            self.is_serial = False
            self.steps.remove(step)
        else:
            step.results, step.is_optional, step.complaint = (reply.result,), False, reply.detail
            for each in (step, *self.owed.pop(_as_its_user_runs_it(step), ())):
                each.ended = self._position
        self.temporaries.note_end(reply.worker, is_cut_short=step.is_optional)

    def _cut_short(self, step: SerialStep) -> None:
        self.is_serial = False
        self.owed.setdefault(_as_its_user_runs_it(step), []).append(step)
        self.temporaries.note_end(step.action.worker, is_cut_short=True)


def _as_its_user_runs_it(step: SerialStep) -> Action:
    return replace(step.action, container="")
