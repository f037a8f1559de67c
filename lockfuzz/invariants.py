"""What must stay true of a lock. Each invariant reads the model after a step, and never acts."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from .history import Action, Event
from .model import EXPIRED, LOST, Call, Hold, State

INVARIANTS = {
    "one-holder": "a resource has at most one holder (N for a semaphore; readers or one writer)",
    "one-holder-per-inode": "no two rival holders have their kernel lock on the same inode",
    "last-release": "nested holds keep the lock until the last release, and that release frees it",
    "frees-up": "with no holder, no call under way and any lease run out, a contender wins within three tries",
    "independent": "holding one resource never blocks another",
    "clean-calls": "a call succeeds, says busy, waits for a reason, or passes on an injected error",
    "names-holder": "an undisturbed refusal names a live holder or nobody",
    "no-leak": "repeating a call does not grow a worker's descriptors or the folder's files",
    "knows-loss": "after a lock is lost, the holder's next held() is false",
}
TRIES = 3
LONG_WAIT = 60.0
_GROWTHS = 3


@dataclass(frozen=True, slots=True)
class Violation:
    code: str
    message: str


def reported_as(code: str, hazards: frozenset[str]) -> str:
    """A break that needs a nested acquire is a miscount. Only the shrunk schedule can tell."""
    return "last-release" if code in ("one-holder", "frees-up") and "reenter" in hazards else code


def who(action: Action) -> str:
    extras = ["second thread"] * action.thread + ["second lock object"] * action.slot
    return f"{action.worker} ({', '.join(extras)})" if extras else action.worker


def _listed(holds: list[Hold]) -> str:
    *others, last = dict.fromkeys(who(hold.by) for hold in holds)
    return f"{', '.join(others)} and {last}" if others else last


def one_holder(state: State, event: Event) -> Iterator[Violation]:
    for resource in dict.fromkeys(hold.by.resource for hold in state.entered):
        holders = state.overlap(resource)
        if not holders:
            continue
        allowed = f", which allows {state.traits.capacity}" if state.traits.capacity > 1 else ""
        writing = ", one of them as a writer" if any(hold.by.shared for hold in holders) else ""
        yield Violation("one-holder", f"{_listed(holders)} hold {resource} at once{allowed}{writing}.")
        if pair := _on_one_inode(state, event, holders):
            message = f"{_listed(pair)} both hold {resource}, with their kernel locks on the same inode."
            yield Violation("one-holder-per-inode", message)


def _on_one_inode(state: State, event: Event, holders: list[Hold]) -> list[Hold]:
    # The kernel does not say what each of a process's locks is for, or whether it is only a parent's.
    simple = [h for h in holders if sum(other.by.worker == h.by.worker for other in state.holds) == 1]
    simple = [hold for hold in simple if not state.living[hold.by.worker].is_child]
    inodes = {h: {lock.inode for lock in event.locks if lock.worker == h.by.worker} for h in simple}
    for first in simple:
        for second in simple:
            both_read = first.by.shared and second.by.shared
            if first is not second and not both_read and inodes[first] and inodes[first] <= inodes[second]:
                return [first, second]
    return []


def clean_calls(state: State, event: Event) -> Iterator[Violation]:
    for call, reply in state.ended:
        if reply.status == "hung":
            yield Violation("clean-calls", f"{_called(call)} runs on without ending or sleeping.")
        elif reply.status == "raised" and not (reply.faulted or call.excused):
            yield Violation("clean-calls", f"{_called(call)} raises {reply.detail}")
    for death in event.deaths:
        if death.stray:
            kinds = [each.kind for each in state.killed_calls if each.action.worker == death.worker]
            where = f"in its {kinds[0]}" if kinds else "between calls"
            yield Violation("clean-calls", f"{death.worker} dies {where}, with status {death.status}.")
    stuck = _waited_in_vain(state, event)
    is_alone = stuck and len(state.calls) == 1 and all(hold is stuck.hold for hold in state.holds)
    if stuck and is_alone and (stuck.kind != "acquire" or stuck.hold):
        yield Violation("clean-calls", f"{_called(stuck)} waits, though nobody else holds or is in a call.")


def _called(call: Call) -> str:
    return f"The {'held()' if call.kind == 'check' else call.kind} of {who(call.action)}"


def _waited_in_vain(state: State, event: Event) -> Call | None:
    """The call that this step gave all the time it could need."""
    call = state.call_of(event.action)
    if event.action.kind != "wait" or call is None or call.excused or state.ended or state.any_paused:
        return None
    return call if state.elapsed >= LONG_WAIT or not state.traits.virtual_time else None


def names_holder(state: State, event: Event) -> Iterator[Violation]:
    for call, reply in state.ended:
        if reply.names and not (call.overlapped or state.tampered):
            holds = state.holds_on(call.action.resource)
            if all(hold.by.worker != reply.names for hold in holds):
                truth = f"the holder is {_listed(holds)}" if holds else "nobody holds"
                yield Violation("names-holder", f"A refusal names {reply.names}, but {truth}.")


def knows_loss(state: State, event: Event) -> Iterator[Violation]:
    for call, reply in state.ended:
        hold = call.hold
        if reply.status == "yes" and call.after_loss and hold in state.holds and hold and hold.doubt:
            cause = "its session ended" if hold.doubt == LOST else "its lease ran out and another took over"
            yield Violation("knows-loss", f"{who(call.action)} says that it still holds, after {cause}.")


class Progress:
    """`frees-up` and `independent`: counts the tries that fail for no reason."""

    def __init__(self) -> None:
        self.resource = ""
        self.failed = 0

    def __call__(self, state: State, event: Event) -> Iterator[Violation]:
        action, before = event.action, self.failed
        if action.kind not in ("probe", "wait") or state.entered or not is_free(state, action.resource):
            self.failed = 0
            return
        if action.resource != self.resource:
            self.resource, self.failed, before = action.resource, 0, 0
        if state.unclean and state.time - state.last_change < state.traits.lease_seconds:
            return
        waited = _waited_in_vain(state, event)
        in_vain = waited is not None and waited.kind == "acquire" and not waited.hold
        refused = [call.action for call, reply in state.ended if reply.status == "busy"]
        tries = sum(each.kind == "probe" and each.resource == action.resource for each in refused)
        self.failed += TRIES if in_vain else tries
        if before < TRIES <= self.failed:
            yield from self._blame(state, "waits for ever" if in_vain else "is refused three times")

    def _blame(self, state: State, fate: str) -> Iterator[Violation]:
        others = [hold for hold in state.holds if hold.is_sure]
        if not state.holds or all(hold.doubt == EXPIRED for hold in state.holds):
            yield Violation("frees-up", f"Nobody holds {self.resource}, yet a contender {fate}.")
        elif others and self.resource not in state.ever_won and not state.unclean:
            message = f"While {_listed(others)} holds {others[0].by.resource}, a contender for {self.resource} {fate}."
            yield Violation("independent", message)


def is_free(state: State, resource: str) -> bool:
    """Whether a contender for this resource has nobody to lose to."""
    if state.stalled or any(call.paused_at or call.kind != "acquire" for call in state.calls.values()):
        return False
    return all(hold.doubt == EXPIRED for hold in state.holds_on(resource))


class Growth:
    """`no-leak`: watches one worker repeat a call, or an acquire and its release."""

    def __init__(self) -> None:
        self.caller: Action | None = None
        self.samples: list[tuple[object, int, int]] = []

    def __call__(self, state: State, event: Event) -> Iterator[Violation]:
        action = event.action
        if len(state.ended) != 1 or state.ended[0][0] is not state.started or event.deaths:
            self.caller = None
            return
        if not self.caller or _party(self.caller) != _party(action):
            self.samples = []
        self.caller = action
        call, reply = state.ended[0]
        depth = sum(hold.depth for hold in state.holds)
        what_happened = call.kind, action.shared, action.fault, reply.status, depth
        self.samples.append((what_happened, reply.descriptors, len(event.files)))
        # A semaphore may fill one slot after another.
        needed = _GROWTHS + state.traits.capacity - 1
        if len(self.samples) <= needed:
            return
        for column, what in ((1, f"{action.worker}'s descriptors"), (2, "the folder's files")):
            if counts := self._grown(column, needed):
                self.samples = []
                yield Violation(
                    "no-leak", f"Each repeat of the call adds to {what}: {counts[-1] - counts[0]} more in {needed}."
                )

    def _grown(self, column: int, needed: int) -> list[int]:
        for period in (1, 2):
            window = self.samples[-(needed * period + 1) :]
            if len(window) <= needed * period:
                break
            counts = [sample[1] if column == 1 else sample[2] for sample in window[::period]]
            grows = all(earlier < later for earlier, later in pairwise(counts))
            if grows and all(a[0] == b[0] for a, b in zip(window, window[period:], strict=False)):
                return counts
        return []


def _party(action: Action) -> object:
    return action.worker, action.thread, action.slot, action.resource, action.alias
