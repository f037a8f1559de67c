"""How the fixed schedules of the sweep and the short list are played, and by whom."""

from collections.abc import Iterable
from functools import partial

from lockfuzz.data.history import WORKERS, Action, Event, Schedule
from lockfuzz.hazards import endings, interludes
from lockfuzz.hazards.calls import as_holder
from lockfuzz.strategies.probes import insist, use, wait_for
from lockfuzz.trial.trial import Trial

CAST = CALLER, RIVAL, NEWCOMER = WORKERS[:3]
HOLDERS = WORKERS[len(CAST) :]
_MOST_CHALLENGES, _MOST_ENDINGS = 3, 40  # enough for nested holds, and for a semaphore's holders and waiters


def take_step(trial: Trial, action: Action) -> Event | None:
    """It goes on past a break, which may be an accepted one. But each hang costs real time."""
    return None if trial.has_hung else trial.step(action)


def play(schedule: Schedule, trial: Trial) -> int:
    for action in schedule:
        take_step(trial, action)
    return 0


def conclude(trial: Trial, hazards: Iterable[str]) -> None:
    """Let everything end, with a contender at the door, and see that the lock can still be had.

    A holder that renews its lease, and is still there after the first contender, must also outlast these hazards'
    interludes.
    """
    state, take, challenges = trial.state, partial(take_step, trial), 0
    for _ in range(_MOST_ENDINGS):
        if any(take(action) for action in endings(state)):
            continue
        idle = [name for name in (RIVAL, NEWCOMER) if not state.is_at_stake(name)]
        if state.holds and idle and challenges < _MOST_CHALLENGES:
            challenges += 1
            take(Action("acquire", idle[0]))
            for interlude in interludes(hazards, state.traits) if challenges == 1 and state.traits.renews else ():
                take(interlude)
                take(Action("acquire", idle[0]))
        use(state, take)
        releases = [as_holder("release", hold) for hold in state.holds]
        waits = [wait_for(call.action) for call in state.calls.values() if not call.was_waited_for]
        if not any(take(action) for action in (*releases, *waits)):
            break
    # The caller's own lock object may be what is stuck, or may be the only one that is not. A command has none.
    remembers = CALLER in state.living and not state.traits.is_command
    for name in (CALLER, RIVAL) if remembers else (RIVAL,):
        insist(state, take, Action("probe", name))
        take(Action("release", name))
