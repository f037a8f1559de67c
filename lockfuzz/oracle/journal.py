"""Rewrites the history of a race as the steps that a serial run would take, each with the result that it must give.

- An operation that ran to its end is a required step, which every serial order must contain.
- An operation that was refused counts as not having run.
- An operation that was killed, or that failed because of an injected fault, is an optional step with no result. A user
  would run such an operation again, so `observe` does not run until that has happened.
- An outside event, such as the passing of time, is also an optional step.
- A power cut may undo any earlier step, so it makes all earlier steps optional.
"""

import sys
from dataclasses import dataclass, replace

from lockfuzz.data.history import LOOK, POWER_LOSS, Action, Event, Reply
from lockfuzz.oracle.temporaries import Temporaries

_NEVER = sys.maxsize
# A wait becomes a step of its own if it lasts at least this many seconds. Calls take shorter times anyway.
_A_WHILE = 1.0


@dataclass(eq=False, slots=True)
class SerialStep:
    """Describes one step of a serial run, with the result that the step gave in the race and when it happened."""

    action: Action
    batch: int  # Steps have the same batch number unless a moment at which nothing was under way lies between them.
    began: int  # This is the position in the history at which the step began.
    # This is the position in the history at which the step ended, or at which its retry did if it was cut short.
    ended: int = _NEVER
    # A serial run must give one of these results. If there are none, any result is accepted.
    results: tuple[str, ...] = ()
    is_optional: bool = True  # A serial order may leave out an optional step.
    # This is the position, among all system calls of the history, of the step's last write. If the step wrote nothing,
    # it is the position of its last system call.
    took_effect: int = 0
    has_written: bool = False
    complaint: str = ""  # If the operation failed, this is its error message.


class Journal:
    """Collects the serial steps of one race, event by event."""

    def __init__(self, temporary_names: frozenset[str]) -> None:
        self.steps: list[SerialStep] = []
        # These operations were cut short and have not been run again yet. The key is the action that would retry them.
        self.owed: dict[Action, list[SerialStep]] = {}
        # This stays true while no operation has overlapped another, met a hazard or been refused.
        self.is_serial = True
        self.temporaries = Temporaries(temporary_names)
        self._open: dict[str, SerialStep] = {}  # This maps each worker to the operation that it has under way.
        self._position = self._syscalls = self._batch = 0
        self._time = 0.0

    def add(self, event: Event, excused: set[str]) -> None:
        """Adds one event of the history.

        `excused` names the workers whose calls are allowed to fail, because of what a hazard did to them.
        """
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
            for each in (step, *self.owed.pop(_retry_of(step), ())):
                each.ended = self._position
        self.temporaries.note_end(reply.worker, is_cut_short=step.is_optional)

    def _cut_short(self, step: SerialStep) -> None:
        self.is_serial = False
        self.owed.setdefault(_retry_of(step), []).append(step)
        self.temporaries.note_end(step.action.worker, is_cut_short=True)


def _retry_of(step: SerialStep) -> Action:
    """Returns the action that runs the step's operation again: the same action, but not in a container."""
    return replace(step.action, container="")
