"""How every schedule of a race ends, so that whatever went wrong shows in a result."""

from lockfuzz.data.history import LOOK, WORKERS, Action
from lockfuzz.hazards import endings
from lockfuzz.oracle.invariants.progress import TRIES
from lockfuzz.trial.trial import Trial

_MOST_ROUNDS = 40  # Each resumes a call or lets one end.


def end_the_race(trial: Trial) -> None:
    """All operations end, those that were cut short run again, `observe` looks, and each operation runs once more."""
    state, journal = trial.state, trial.state.journal
    if not _let_all_end(trial) or journal.is_serial:
        return
    if all(_run(trial, each) for each in list(journal.owed)):
        trial.step(Action(LOOK))
        all(_run_anew(trial, number) for number in range(len(state.traits.operations)))


def _run_anew(trial: Trial, operation: int) -> bool:
    worker = next((name for name in WORKERS if name not in trial.state.dead), WORKERS[-1])
    return _run(trial, Action("work", worker, operation=operation))


def _run(trial: Trial, action: Action) -> bool:
    """Try as often as a sound program may refuse. Return whether the operation ran to an end."""
    for kind in ("work", *["probe"] * TRIES):
        trial.step(Action(kind, action.worker, operation=action.operation))
        if not _let_all_end(trial):
            return False
        if not any(reply.status == "busy" for _, reply in trial.state.ended):
            return True
    return False


def _let_all_end(trial: Trial) -> bool:
    state = trial.state
    for _ in range(_MOST_ROUNDS):
        if trial.has_hung:
            return False
        if any(trial.step(action) for action in endings(state)):
            continue
        if not state.calls:
            return True
        trial.step(Action("wait", next(iter(state.calls))[0]))
        if not (state.ended or state.any_paused):
            break
    return False
