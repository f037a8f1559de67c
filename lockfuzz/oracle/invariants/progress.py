"""A lock that ought to be free can be acquired."""

from collections.abc import Callable, Iterator

from lockfuzz.data.history import Action, Event
from lockfuzz.oracle.invariants.base import Invariant, listed, waited_in_vain
from lockfuzz.oracle.state import State

TRIES = 3  # A sound lock may refuse once while it clears a stale lock file, and a second refusal is a margin.


class _FailedTries:
    """Calls `blame` after `TRIES` refusals in a row that ought to have been wins, or after one endless wait."""

    def __init__(self, blame: Callable[[State, str, str], Iterator[str]]) -> None:
        self.blame = blame
        self.resource = self.worker = ""
        self.failed = 0

    def __call__(self, state: State, event: Event) -> Iterator[str]:
        action, before, step, past = event.action, self.failed, state.step, state.past
        if action.kind not in ("probe", "wait") or step.has_won or not state.is_open_to(_contender(state, action)):
            self.failed, self.worker = 0, ""
            return
        # A contender may remember its refusals, so another one starts anew. Only a search that has forgotten the first
        # lets a new worker stand in for it.
        if action.resource != self.resource or (self.worker != action.worker and self.worker in state.living):
            self.resource, self.failed, before = action.resource, 0, 0
        self.worker = action.worker
        if past.had_a_fault_or_pause and state.time - past.last_change < state.traits.lease.seconds_to_expire:
            return
        waited = waited_in_vain(state, event)
        in_vain = waited is not None and waited.kind == "acquire" and not waited.hold
        refused = [call.action for call, reply in step.ended if reply.status == "busy"]
        tries = sum(each.kind == "probe" and each.resource == action.resource for each in refused)
        self.failed += TRIES if in_vain else tries
        if before < TRIES <= self.failed:
            yield from self.blame(state, self.resource, "waits for ever" if in_vain else "is refused three times")


def _contender(state: State, action: Action) -> Action:
    """Returns the action that started the current or just ended call on this thread, if there is one."""
    calls = (*state.calls.values(), *(call for call, _ in state.step.ended))
    return next((each.action for each in calls if action.is_by(each.action)), action)


def _readers_share(state: State, resource: str, outcome: str) -> Iterator[str]:
    if readers := [hold for hold in state.holds_on(resource) if hold.is_sure]:
        yield f"While only readers hold {resource} ({listed(readers)}) and no writer wants it, a reader {outcome}."


def _frees_up(state: State, resource: str, outcome: str) -> Iterator[str]:
    if all(map(state.may_be_broken, state.holds)):
        yield f"Nobody holds {resource}, yet a contender {outcome}."


def _independent(state: State, resource: str, outcome: str) -> Iterator[str]:
    others = [hold for hold in state.holds if hold.is_sure]
    if others and resource not in state.past.ever_won and not state.past.had_a_fault_or_pause:
        yield f"While {listed(others)} holds {others[0].by.resource}, a contender for {resource} {outcome}."


INVARIANTS = (
    Invariant(
        "frees-up",
        "a lock that nobody is using can be acquired within three tries, once any lease has run out",
        lambda: _FailedTries(_frees_up),
        shows_locks=True,
    ),
    Invariant(
        "readers-share",
        "a reader gets the lock within three tries while only readers hold it and no writer wants it",
        lambda: _FailedTries(_readers_share),
        shows_locks=True,
    ),
    Invariant(
        "independent",
        "holding the lock on one resource never keeps a worker from locking a different resource",
        lambda: _FailedTries(_independent),
    ),
)
