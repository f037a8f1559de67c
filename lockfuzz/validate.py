"""Checks a finding that comes from a file, before any of it is run."""

from collections.abc import Collection

from .errors import UsageError, unknown
from .hazards import MOVES, hazard_names
from .hazards.naming import ALIASES
from .history import RESOURCES, WORKERS, Action, Schedule
from .invariants import INVARIANTS
from .results import Finding
from .world.faults import EVERY_ERROR

MOST_STEPS = 1000
_LONGEST_JUMP = 10**8
_FROM_OUTSIDE = ("corrupt", "unlink", "clock", "disconnect")


def check_finding(finding: Finding) -> None:
    _among("invariant", finding.invariant, INVARIANTS)
    _among("kind", finding.kind, ("bug", "limit"))
    hazard_names(finding.hazards)
    check_schedule(finding.schedule)
    if len(finding.labels) != len(finding.history):
        raise UsageError("it needs one label for each step of its history")
    if not 0 <= finding.lease_seconds <= _LONGEST_JUMP:
        raise UsageError("its lease_seconds is out of range")


def check_schedule(schedule: Schedule) -> None:
    if not 0 < len(schedule) <= MOST_STEPS:
        raise UsageError(f"its schedule must have from 1 to {MOST_STEPS} steps")
    for number, action in enumerate(schedule, 1):
        try:
            _check_action(action)
        except UsageError as error:
            raise UsageError(f"step {number}: {error}") from None


def _check_action(action: Action) -> None:
    _among("action", action.kind, MOVES)
    _among(f"way to {action.kind}", action.how, MOVES[action.kind].hows)
    _among("resource", action.resource, RESOURCES)
    _among("alias", action.alias, ("", *ALIASES))
    for name in filter(None, (action.worker, action.child)):
        _among("worker", name, WORKERS)
    if not action.worker and action.kind not in _FROM_OUTSIDE:
        raise UsageError(f"{action.kind} needs a worker")
    if action.fault:
        _among("error", action.fault.error, EVERY_ERROR)
    if action.thread not in (0, 1) or action.slot not in (0, 1):
        raise UsageError("thread and slot must be 0 or 1")
    if not 0 <= action.seconds <= _LONGEST_JUMP:
        raise UsageError(f"seconds must be from 0 to {_LONGEST_JUMP}")
    # Names are relative to the resources' folder, which is one below the top of the sandbox.
    if action.file.startswith("/") or ".." in action.file.removeprefix("../").split("/"):
        raise UsageError(f"the file {action.file!r} is outside the sandbox")


def _among(what: str, name: str, choices: Collection[str]) -> None:
    if name not in choices:
        raise unknown(what, name, [choice or '""' for choice in choices])
