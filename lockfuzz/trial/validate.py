"""Validates a finding that was loaded from a file, before any of its schedule is run."""

from lockfuzz.data.errors import UsageError, check_among
from lockfuzz.data.finding import Finding
from lockfuzz.data.history import RESOURCES, WORKERS, Action, Schedule
from lockfuzz.hazards import ACTION_KINDS, HAZARDS, hazard_names
from lockfuzz.hazards.clock import LONGEST_JUMP
from lockfuzz.oracle.invariants import INVARIANTS
from lockfuzz.services import PROVIDERS

MOST_STEPS = 1000


def check_finding(finding: Finding) -> None:
    check_among("invariant", finding.invariant, INVARIANTS)
    check_among("kind", finding.kind, ("bug", "limit"))
    check_among("service", finding.service, ("", *PROVIDERS))
    hazard_names(finding.hazards)
    check_schedule(finding.schedule)
    if len(finding.labels) != len(finding.history):
        raise UsageError("it needs one label for each step of its history")
    if not 0 <= finding.lease_seconds <= LONGEST_JUMP:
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
    check_among("action", action.kind, ACTION_KINDS)
    check_among(f"way to {action.kind}", action.how, ACTION_KINDS[action.kind].hows)
    check_among("resource", action.resource, RESOURCES)
    for name in filter(None, (action.worker, action.child)):
        check_among("worker", name, WORKERS)
    if not action.worker and ACTION_KINDS[action.kind].needs_worker:
        raise UsageError(f"{action.kind} needs a worker")
    if action.namesake < 0:
        raise UsageError("namesake must not be negative")
    for hazard in HAZARDS.values():
        hazard.validate(action)
    # File names are relative to box/locks/, one level below the top of the sandbox, so one leading "../" stays inside.
    # An absolute name stands for an outside file that was redirected into the sandbox. Neither kind of name is opened:
    # it is only compared with the names of the sandbox's files.
    if ".." in action.file.removeprefix("../").split("/"):
        raise UsageError(f"the file {action.file!r} is outside the sandbox")
