"""The invariants of `lockfuzz race`."""

from collections.abc import Iterator

from lockfuzz.data.history import Action, Event
from lockfuzz.oracle.invariants.base import Check, Invariant, waited_in_vain
from lockfuzz.oracle.invariants.progress import TRIES
from lockfuzz.oracle.state import State

SERIALIZABLE = "serializable"


def _named(state: State, action: Action) -> str:
    return f"{state.traits.operations[action.operation]} (worker {action.worker})"


def _clean_calls(state: State, event: Event) -> Iterator[str]:
    """An exception or a failing exit status is a result like any other, which `serializable` judges."""
    for call, reply in state.step.ended:
        if reply.status == "hung":
            yield f"{_named(state, call.action)} runs on without ending or sleeping."
    strays = {death.worker: death.status for death in event.deaths if death.stray}
    for call in state.step.killed_calls:
        if call.action.worker in strays:
            yield f"{_named(state, call.action)} dies with status {strays[call.action.worker]}."


class _FreesUp:
    """Checks that an operation with nothing in its way neither waits for ever nor keeps being refused."""

    def __init__(self) -> None:
        self._refusals = 0

    def __call__(self, state: State, event: Event) -> Iterator[str]:
        if state.conditions.stalled or state.conditions.cannot_lock:
            return
        timeout = state.traits.timeout_seconds if state.traits.virtual_time else 0
        if waited_in_vain(state, event) and state.step.elapsed >= timeout:
            names = [_named(state, call.action) for call in state.calls.values()]
            yield f"{' and '.join(names)} {'wait' if names[1:] else 'waits'} for ever, with nothing else under way."
        for call, reply in state.step.ended:
            is_refused_alone = reply.status == "busy" and not (reply.faulted or state.calls)
            if not is_refused_alone:
                self._refusals = 0
            elif call.action.kind == "probe":
                self._refusals += 1
            if self._refusals == TRIES:
                name = _named(state, call.action)
                yield f"With nothing else under way, {name} is refused three times. {reply.detail}".strip()


def new_checks() -> list[tuple[str, Check]]:
    return [("clean-calls", _clean_calls), ("frees-up", _FreesUp())]


INVARIANTS = (
    Invariant(SERIALIZABLE, "operations that run side by side give results that they could also give one at a time"),
)
