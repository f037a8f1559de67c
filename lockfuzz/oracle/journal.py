"""Turns the history of operations that ran concurrently into steps that can be replayed one at a time.

The operations pass if some order of these steps gives the same results as the concurrent run did.

- An operation that ran to its end is a required step, which every order must contain.
- An operation that was refused counts as not having run.
- An operation that was killed, or that failed because of an injected fault, is an optional step with no result. A user
  would run such an operation again, so the stored data is not read (`observe`) until that has happened.
- An outside event, such as the passing of time, is also an optional step.
- A power cut may undo any earlier step, so it makes all earlier steps optional.
"""

import sys
from dataclasses import dataclass, replace

from lockfuzz.data.history import LOOK, POWER_LOSS, Action, Event, Reply
from lockfuzz.data.target import Fate
from lockfuzz.oracle.temporaries import Temporaries

_NEVER = sys.maxsize
# A wait of this many seconds is a step, so that a replay lets it pass too. Shorter ones are part of any call.
_A_WHILE = 1.0


@dataclass(eq=False, slots=True)
class SerialStep:
    action: Action
    batch: int  # A new batch begins whenever no operation is running or awaiting a retry.
    began: int  # A position in the history.
    ended: int = _NEVER  # An operation that was cut short ends when its retry does.
    results: tuple[str, ...] = ()  # A replay must give one of these, if there are any.
    is_optional: bool = True
    took_effect: int = 0  # The position among all system calls of its last write, or else of its last system call.
    has_written: bool = False
    complaint: str = ""  # The error message of an operation that failed.


class Journal:
    def __init__(self, fates: frozenset[Fate]) -> None:
        self.steps: list[SerialStep] = []
        self.owed: dict[Action, list[SerialStep]] = {}  # Steps that were cut short, by the action that retries them.
        self.is_serial = True  # So far one at a time, with no hazard and no refusal.
        self.temporaries = Temporaries(fates)
        self._open: dict[str, SerialStep] = {}  # The operation that each worker has under way.
        self._position = self._syscalls = self._batch = 0
        self._time = 0.0

    def add(self, event: Event, excused: set[str]) -> None:
        """`excused` names the workers whose calls may fail, because of what a hazard did to them."""
        self._position += 1
        if not (self._open or self.owed):
            self._batch += 1
        self._add_action(event)
        for each in event.syscalls:
            self._syscalls += 1
            if (step := self._open.get(each.worker)) and (each.writes or not step.has_written):
                step.took_effect, step.has_written = self._syscalls, each.writes
            self.temporaries.add(each)
        for reply in event.replies:
            if reply.status in ("worked", "busy"):
                self._end(reply, event.results_of(reply.worker), is_excused=reply.faulted or reply.worker in excused)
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
            step.ended, step.results, step.is_optional = self._position, event.results_of(""), False
        elif action.kind == POWER_LOSS:
            self.is_serial = False
            self.temporaries.note_power_cut(event.files)
            for step in self.steps:
                step.results, step.is_optional = (), True
        elif action.kind != "wait":
            self.is_serial = False
            if action.file or action.seconds:
                self._append(action).ended = self._position

    def _append(self, action: Action) -> SerialStep:
        self.steps.append(SerialStep(action, self._batch, self._position, took_effect=self._syscalls))
        return self.steps[-1]

    def _end(self, reply: Reply, results: tuple[str, ...], *, is_excused: bool) -> None:
        step = self._open.pop(reply.worker)
        if reply.error and is_excused:
            self._cut_short(step)
        elif reply.status == "busy":
            self.is_serial = False
            self.steps.remove(step)
        else:
            step.results, step.is_optional, step.complaint = results, False, reply.detail
            for each in (step, *self.owed.pop(_retry_of(step), ())):
                each.ended = self._position
        self.temporaries.note_end(reply.worker, is_cut_short=step.is_optional or is_excused or bool(reply.error))

    def _cut_short(self, step: SerialStep) -> None:
        self.is_serial = False
        self.owed.setdefault(_retry_of(step), []).append(step)
        self.temporaries.note_end(step.action.worker, is_cut_short=True)


def _retry_of(step: SerialStep) -> Action:
    return replace(step.action, container="")
