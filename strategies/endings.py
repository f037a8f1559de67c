"""Finishes a schedule in a way that makes any damage to the lock visible.

The steps that a search chooses often leave a lock broken without yet violating an invariant. For example, a deleted
lock file gives two holders only once somebody else tries to acquire. So in `conclude`, a contender tries the lock
while it is still held, paused calls resume and faults end, the holders release, and the free lock is tried.
"""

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
from lockfuzz.strategies.closings import Closings
from lockfuzz.trial.race_ending import end_the_race
from lockfuzz.trial.trial import Trial

Take = Callable[[Action], Event | None]  # Runs one step, and returns None if the step was skipped.
_MOST_ROUNDS = 40  # Enough to end all calls and holds, even nested ones and those of a semaphore.


def take_step(trial: Trial, action: Action) -> Event | None:
    """A schedule goes on past a violation, which may be an accepted one. It stops at a hang, which costs real time."""
    return None if trial.has_hung else trial.step(action)


def conclude(trial: Trial, hazards: Collection[str], closings: Closings | None = None) -> None:
    """The closing steps may jump the clock forward if that is among the `hazards`. They use no other hazard."""
    state, take = trial.state, partial(take_step, trial)
    if trial.model.is_judged_at_the_end:
        end_the_race(trial, lambda trial: bool(closings and closings.is_known(trial)))
        return
    last = trial.history[-1].action if trial.history else Action("")
    # If the last step was an acquire that failed, repeat it. If it had an injected error, the repeats show whether it
    # leaks descriptors or files. If it was for a second resource, they show whether that stays blocked.
    if last.kind == "acquire" and not state.holds_or_calls(last.worker):
        if last.fault:
            repeat_while_leaking(state, take, replace(last, pause=None))
        elif last.resource != RESOURCES[0]:
            probe_until_won(state, take, last)
    # A reader that was kept out must get in if only other readers hold.
    if last.kind == "acquire" and last.shared and state.holds and not state.is_holding(last.worker):
        probe_until_won(state, take, last)
    _run_the_other_thread(state, take)
    jump = _jump_to_outlast(trial, hazards)
    # A worker cut off from its server or disk, or a fault during a pause, may leave the lock open only until the outage
    # or the pause ends. So another worker tries to acquire first.
    if state.conditions.stalled or (state.any_paused and last.kind not in CALL_KINDS):
        _challenge(state, take, jump)
        _ask_those_in_doubt(state, take)
    has_challenged = _let_all_end(state, take, jump=jump)
    # Check that the free lock can be acquired. The `caller` is the worker that was paused last, or else the one that
    # acted last. Another worker tries first, since the caller may be the only one that can still get the lock. The
    # caller tries afterwards, since it may instead be the only one that cannot. That second try is not needed after a
    # plain release, or if the target is a command, which keeps no lock object that could be stuck.
    caller = next((each.action.worker for each in reversed(trial.history) if each.action.pause), last.worker)
    replies = (reply for event in reversed(trial.history) for reply in event.replies if reply.worker == caller)
    has_left_cleanly = next((reply.status for reply in replies), "") == "released" and trial.hazards <= {PAUSE, CLOCK}
    rival = _contender(state, but=caller)
    if state.conditions.cannot_lock:
        take(Action("acquire", rival))
    probe_until_won(state, take, Action("probe", rival))
    if has_challenged and has_left_cleanly:
        return
    _let_all_end(state, take, challenges=0 if has_challenged else state.traits.capacity)
    if caller in state.living and not state.traits.is_command:
        probe_until_won(state, take, Action("probe", caller))


def release_all(trial: Trial) -> None:
    _let_all_end(trial.state, partial(take_step, trial), challenges=0)


def probe_until_won(state: State, take: Take, contender: Action) -> None:
    """Has the contender try a lock that ought to be free, until it wins or has made `TRIES` attempts.

    Makes no attempt if another worker could rightly keep the contender out, such as by holding the lock.
    """
    probe = replace(contender, kind="probe", pause=None, fault=None)
    take(wait_for(probe))  # A call that is already under way ends first, and does not count as one of the tries.
    for _ in range(TRIES):
        if not state.is_open_to(probe) or state.call_of(probe):
            return
        for action in (probe, wait_for(probe)):
            if take(action) and state.step.has_won:
                return


def repeat_while_leaking(state: State, take: Take, acquire: Action) -> None:
    """Repeats the acquire and its release for as long as the number of file descriptors and files keeps growing."""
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
    """Ends pauses, faults, holds and waiting calls, and returns whether any contender tried the lock meanwhile.

    A contender tries the lock before each round of releases, at most `challenges` times in all. `jump` is a clock jump
    after which a contender that did not win tries again.
    """
    left, failed = challenges, Counter[Hold]()
    for _ in range(_MOST_ROUNDS):
        if any(take(action) for action in endings(state)):
            continue
        if state.holds and left:
            left -= 1
            # If the contender rightly got in beside the holders, as with a semaphore that had room, try one more.
            if _challenge(state, take, jump) and left and not state.overlap(RESOURCES[0]):
                continue
            jump = None
            # A contender that is left waiting becomes the next holder. Having yet another worker try the lock then
            # would add a new waiter in every round, so there are no more tries.
            if state.calls:
                left = 0
        for hold in list(state.holds):
            if state.traits.has_work and not hold.works:
                take(as_holder("work", hold.by))
        failed.update(hold for hold in state.holds if hold.has_given_up and not state.call_of(hold.by))
        releases = [as_holder("release", hold.by) for hold in state.holds if failed[hold] <= TRIES]
        waits = [wait_for(call.action) for call in state.calls.values() if not call.was_waited_for]
        if not any(take(action) for action in (*releases, *waits)):
            break
    return left < challenges


def _challenge(state: State, take: Take, jump: Action | None) -> bool:
    """Has an idle worker try the lock, and again after any `jump`. Returns whether it won."""
    acquire = Action("acquire", _contender(state))
    _try_while_it_changes_files(state, take, acquire)
    if not state.step.has_won and jump and take(jump):
        _try_while_it_changes_files(state, take, acquire)
    return state.step.has_won


def _try_while_it_changes_files(state: State, take: Take, acquire: Action) -> None:
    """A refused acquire that has removed or changed the holder's file may let the next try in by mistake."""
    for _ in range(TRIES):
        before, event = state.files, take(acquire)
        is_refused = event is not None and any(reply.status == "busy" for reply in event.replies)
        if not is_refused or set(before) <= set(state.files):
            return


def _ask_those_in_doubt(state: State, take: Take) -> None:
    for hold in list(state.holds):
        if hold.doubt and state.traits.has_held:
            take(as_holder("check", hold.by))


def _contender(state: State, but: str = "") -> str:
    """Returns an idle worker. A living one is preferred, because starting a new one takes longer."""
    names = (*state.living, *(name for name in WORKERS if name not in state.dead), *WORKERS)
    return next(name for name in names if name != but and not state.holds_or_calls(name))


def _run_the_other_thread(state: State, take: Take) -> None:
    """A pause between two lines of Python can matter only to another thread of the same worker."""
    for (worker, thread), call in list(state.calls.items()):
        if call.paused_at and call.paused_at.syscall == LINE:
            other = Action("acquire", worker, thread=1 - thread)
            take(replace(other, kind="release") if state.hold_of(other) else other)


def _jump_to_outlast(trial: Trial, hazards: Collection[str]) -> Action | None:
    """Returns a jump that the holder must outlast. There is none for a lease that it does not renew, and may lose."""
    traits = trial.state.traits
    has_had_a_fault = any(not HAZARDS[name].is_promised(traits) for name in trial.hazards)
    time_may_matter = keeps_time(traits) or CLOCK in trial.hazards
    may_lose_it = (
        traits.lease.renews
        or bool(trial.state.conditions.stalled)
        or (has_had_a_fault and time_may_matter and not traits.lease.seconds)
    )
    return long_jump(traits) if CLOCK in hazards and may_lose_it else None
