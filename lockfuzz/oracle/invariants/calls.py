"""A call must end properly, and what it reports must be true."""

from collections.abc import Iterator

from lockfuzz.data.history import Event
from lockfuzz.oracle.invariants.base import Invariant, listed, waited_in_vain, who
from lockfuzz.oracle.state import LOST, Call, State


def _clean_calls(state: State, event: Event) -> Iterator[str]:
    for call, reply in state.step.ended:
        if reply.status == "hung":
            yield f"{_called(call)} runs on without ending or sleeping."
        elif reply.status == "raised" and not (reply.faulted or call.excused):
            yield f"{_called(call)} raises {reply.detail}"
    for death in event.deaths:
        if death.stray and death.worker not in state.step.may_have_given_up:
            kinds = [each.kind for each in state.step.killed_calls if each.action.worker == death.worker]
            where = f"in its {kinds[0]}" if kinds else "between calls"
            output = f" Its output: {' | '.join(map(str.strip, death.output))}" if death.output else ""
            yield f"{death.worker} dies {where}, with status {death.status}.{output}"
    stuck, conditions = waited_in_vain(state, event), state.conditions
    if not stuck or conditions.cannot_lock or any(hold is not stuck.hold for hold in state.holds):
        return
    if len(state.calls) == 1:
        if stuck.kind != "acquire" or stuck.hold:
            yield f"{_called(stuck)} waits, though nobody else holds or is in a call."
    elif stuck.kind == "release" and state.traits.virtual_time and not conditions.stalled and _nothing_moves(event):
        yield f"{_called(stuck)} and a contender wait for each other."


def _nothing_moves(event: Event) -> bool:
    """A contender that writes or takes a kernel lock may have left a gap for a release. One that polls has not."""
    return not any(
        each.writes or each.name == "send" or (each.name in ("flock", "fcntl") and not each.error)
        for each in event.syscalls
    )


def _called(call: Call) -> str:
    return f"The {'held()' if call.kind == 'check' else call.kind} of {who(call.action)}"


def _names_holder(state: State, event: Event) -> Iterator[str]:
    for call, reply in state.step.ended:
        if reply.names and not (call.overlapped or state.conditions.tampered or state.conditions.pids_mislead):
            holds = state.holds_on(call.action.resource)
            if all(hold.by.worker != reply.names for hold in holds):
                truth = f"the holder is {listed(holds)}" if holds else "nobody holds"
                yield f"A refusal names {reply.names}, but {truth}."


def _knows_loss(state: State, event: Event) -> Iterator[str]:
    for call, reply in state.step.ended:
        hold = call.hold
        if reply.status == "yes" and call.after_loss and hold in state.holds and hold and hold.doubt:
            cause = "its session ended" if hold.doubt == LOST else "its lease ran out and another took over"
            yield f"{who(call.action)} says that it still holds, after {cause}."


INVARIANTS = (
    Invariant(
        "clean-calls",
        "a call does not hang, deadlock, end its process or raise an exception without a good reason",
        lambda: _clean_calls,
    ),
    Invariant(
        "names-holder",
        "a refusal that says who holds the lock names a worker that really holds it",
        lambda: _names_holder,
    ),
    Invariant(
        "knows-loss",
        "a holder that has lost its session, or its lease to a rival, gets false from its next held()",
        lambda: _knows_loss,
    ),
)
