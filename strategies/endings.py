"""How every schedule ends: all calls finish, contenders try the lock, and so whatever went wrong shows."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from lockfuzz.data.history import LINE, RESOURCES, WORKERS, Action, Event
from lockfuzz.hazards import HAZARDS, endings
from lockfuzz.hazards.calls import as_holder
from lockfuzz.hazards.clock import CLOCK, long_jump
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.invariants.progress import TRIES
from lockfuzz.oracle.state import CALL_KINDS, Hold, State
from lockfuzz.strategies.actions import keeps_time, wait_for
from lockfuzz.trial.race_ending import end_the_race
from lockfuzz.trial.trial import Trial

Take = Callable[[Action], Event | None]  # Takes one step of the schedule under way.

_MOST_ROUNDS = 40  # This is enough for nested holds, and for the holders and waiters of a semaphore.


def take_step(trial: Trial, action: Action) -> Event | None:
    """A schedule goes on past a break, which may be an accepted one, but not past a hang, which costs real time."""
    return None if trial.has_hung else trial.step(action)


def conclude(trial: Trial, hazards: Collection[str]) -> None:
    """End the schedule. Of `hazards`, only the passing of time is used."""
    state, take = trial.state, partial(take_step, trial)
    if state.traits.is_race:
        end_the_race(trial)
        return
    last = trial.history[-1].action if trial.history else Action("")
    if last.kind == "acquire" and not state.holds_or_calls(last.worker):
        if last.fault:
            repeat(state, take, replace(last, pause=None))
        elif last.resource != RESOURCES[0]:
            insist(state, take, last)
    if last.kind == "acquire" and last.shared and state.holds and not state.is_holding(last.worker):
        insist(state, take, last)
    _run_the_other_thread(state, take)
    jump = _jump_to_outlast(trial, hazards)
    if state.stalled or (state.any_paused and last.kind not in CALL_KINDS):  # It may matter only while it lasts.
        _challenge(state, take, jump)
        _ask_those_in_doubt(state, take)
    has_challenged = _let_all_end(state, take, jump=jump)
    # A rival goes first, since the last caller may be the only one that can still get the lock. Or it may be the only
    # one that cannot, unless its last call was a plain release. A command has no lock object to be stuck.
    caller = next((each.action.worker for each in reversed(trial.history) if each.action.pause), last.worker)
    replies = (reply for event in reversed(trial.history) for reply in event.replies if reply.worker == caller)
    has_left_cleanly = next((reply.status for reply in replies), "") == "released" and trial.hazards <= {PAUSE, CLOCK}
    rival = _contender(state, but=caller)
    if state.cannot_lock:
        take(Action("acquire", rival))
    insist(state, take, Action("probe", rival))
    if has_challenged and has_left_cleanly:
        return
    _let_all_end(state, take, challenges=0 if has_challenged else state.traits.capacity)
    if caller in state.living and not state.traits.is_command:
        insist(state, take, Action("probe", caller))


def let_go(trial: Trial) -> None:
    """Release all holds, so that the same workers can run another schedule."""
    _let_all_end(trial.state, partial(take_step, trial), challenges=0)


def insist(state: State, take: Take, contender: Action) -> None:
    """Try a lock that ought to be free, as often as a sound one may refuse."""
    probe = replace(contender, kind="probe", pause=None, fault=None)
    take(wait_for(probe))  # A call that is already under way is none of the tries.
    for _ in range(TRIES):
        if not state.is_open_to(probe) or state.call_of(probe):
            return
        for action in (probe, wait_for(probe)):
            if take(action) and state.has_won:
                return


def repeat(state: State, take: Take, acquire: Action) -> None:
    """Make the same call again for as long as it seems to leak."""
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


def _let_all_end(state: State, take: Take, *, challenges: int = TRIES, jump: Action | None = None) -> bool:
    """Before each release a contender tries the lock, so many times at most. Return whether any did."""
    left, failed = challenges, Counter[Hold]()
    for _ in range(_MOST_ROUNDS):
        if any(take(action) for action in endings(state)):
            continue
        if state.holds and left:
            left -= 1
            if _challenge(state, take, jump) and left and not state.overlap(RESOURCES[0]):  # A semaphore had room.
                continue
            jump = None
            if state.calls:  # Each contender that waits becomes a holder, which would be challenged in its turn.
                left = 0
        for hold in list(state.holds):
            if state.traits.has_work and not hold.works:
                take(as_holder("work", hold))
        failed.update(hold for hold in state.holds if hold.has_given_up and not state.call_of(hold.by))
        releases = [as_holder("release", hold) for hold in state.holds if failed[hold] <= TRIES]
        waits = [wait_for(call.action) for call in state.calls.values() if not call.was_waited_for]
        if not any(take(action) for action in (*releases, *waits)):
            break
    return left < challenges


def _challenge(state: State, take: Take, jump: Action | None) -> bool:
    """One contender tries the lock, and if it does not win, again after the jump. Return whether it won."""
    acquire = Action("acquire", _contender(state))
    _try_while_it_changes_files(state, take, acquire)
    if not state.has_won and jump and take(jump):
        _try_while_it_changes_files(state, take, acquire)
    return state.has_won


def _try_while_it_changes_files(state: State, take: Take, acquire: Action) -> None:
    """A refusal that has removed a file may have broken the lock for the next try."""
    for _ in range(TRIES):
        before, event = state.files, take(acquire)
        is_refused = event is not None and any(reply.status == "busy" for reply in event.replies)
        if not is_refused or set(before) <= set(state.files):
            return


def _ask_those_in_doubt(state: State, take: Take) -> None:
    for hold in list(state.holds):
        if hold.doubt and state.traits.has_held:
            take(as_holder("check", hold))


def _contender(state: State, but: str = "") -> str:
    """A worker that has no part in what is going on. One that has started is cheaper than a new one."""
    names = (*state.living, *(name for name in WORKERS if name not in state.dead), *WORKERS)
    return next(name for name in names if name != but and not state.holds_or_calls(name))


def _run_the_other_thread(state: State, take: Take) -> None:
    """A stop between two lines can matter only to the worker's other thread, which therefore makes one call."""
    for (worker, thread), call in list(state.calls.items()):
        if call.paused_at and call.paused_at.syscall == LINE:
            other = Action("acquire", worker, thread=1 - thread)
            take(replace(other, kind="release") if state.hold_of(other) else other)


def _jump_to_outlast(trial: Trial, hazards: Collection[str]) -> Action | None:
    """A holder must keep the lock while time passes, unless it has a lease that it does not renew."""
    traits = trial.state.traits
    has_had_a_fault = any(not HAZARDS[name].is_promised(traits) for name in trial.hazards)
    time_may_matter = keeps_time(traits) or CLOCK in trial.hazards
    may_lose_it = (
        traits.renews or bool(trial.state.stalled) or (has_had_a_fault and time_may_matter and not traits.lease_seconds)
    )
    return long_jump(traits) if CLOCK in hazards and may_lose_it else None
