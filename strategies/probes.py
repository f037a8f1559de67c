"""Short questions that every search puts to a lock."""

from collections.abc import Callable
from dataclasses import replace

from lockfuzz.data.history import Action, Event
from lockfuzz.hazards.calls import as_holder
from lockfuzz.oracle.invariants.progress import TRIES
from lockfuzz.oracle.model import State

Take = Callable[[Action], Event | None]  # a step of the schedule under way


def wait_for(call: Action) -> Action:
    return Action("wait", call.worker, call.resource, call.thread)


def insist(state: State, take: Take, contender: Action) -> None:
    """Try a lock that ought to be free, as often as a sound one may refuse."""
    probe = replace(contender, kind="probe", pause=None, fault=None)
    take(wait_for(probe))  # a call that is already under way is none of the tries
    for _ in range(TRIES):
        if not state.is_free(probe.resource) or state.call_of(probe):
            return
        for action in (probe, wait_for(probe)):
            if take(action) and state.has_won:
                return


def use(state: State, take: Take) -> None:
    """Each holder that has not yet changed the guarded data does so."""
    for hold in list(state.holds) if state.traits.has_work else ():
        if not hold.works:
            take(as_holder("work", hold))


def repeat(state: State, take: Take, acquire: Action) -> None:
    """The same call, again while it seems to leak."""
    before = None
    for _ in range(TRIES + 1 + state.traits.capacity):
        event = take(acquire)
        if event is None or not event.replies:
            return
        take(Action("release", acquire.worker))
        now = event.replies[-1].descriptors + len(event.files)
        if before is not None and now <= before:
            return
        before = now
