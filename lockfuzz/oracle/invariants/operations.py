"""What must be true of the operations of a race."""

from collections.abc import Iterator

from lockfuzz.data.history import Action, Event
from lockfuzz.oracle.invariants.base import Check, Invariant, waited_in_vain
from lockfuzz.oracle.invariants.progress import TRIES
from lockfuzz.oracle.state import State

SERIALIZABLE = "serializable"


def _named(state: State, action: Action) -> str:
    return f"{state.traits.operations[action.operation]} (worker {action.worker})"


def _clean_calls(state: State, event: Event) -> Iterator[str]:
    """To raise or to exit with an error is a result like any other, and is compared with the serial runs."""
    for call, reply in state.ended:
        if reply.status == "hung":
            yield f"{_named(state, call.action)} runs on without ending or sleeping."
    strays = {death.worker: death.status for death in event.deaths if death.stray}
    for call in state.killed_calls:
        if call.action.worker in strays:
            yield f"{_named(state, call.action)} dies with status {strays[call.action.worker]}."


class _NobodyInTheWay:
    """With no other operation under way, an operation ends, and is not refused for good."""

    def __init__(self) -> None:
        self._refusals = 0

    def __call__(self, state: State, event: Event) -> Iterator[str]:
        if state.stalled or state.cannot_lock:
            return
        if waited_in_vain(state, event) and state.elapsed >= state.traits.timeout_seconds * state.traits.virtual_time:
            names = [_named(state, call.action) for call in state.calls.values()]
            yield f"{' and '.join(names)} {'wait' if names[1:] else 'waits'} for ever, with nothing else under way."
        for call, reply in state.ended:
            is_refused_alone = reply.status == "busy" and not (reply.faulted or state.calls)
            self._refusals = self._refusals + (call.action.kind == "probe") if is_refused_alone else 0
            if self._refusals == TRIES:
                name = _named(state, call.action)
                yield f"With nothing else under way, {name} is refused three times. {reply.detail}".strip()


def new_checks() -> list[tuple[str, Check]]:
    return [("clean-calls", _clean_calls), ("frees-up", _NobodyInTheWay())]


INVARIANTS = (Invariant(SERIALIZABLE, "in a race, the results are those of the same operations run one at a time"),)
