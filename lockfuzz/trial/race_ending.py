"""Adds the same final steps to each schedule of racing operations, so that any damage shows in some result."""

from collections.abc import Callable

from lockfuzz.data.history import LOOK, WORKERS, Action, unused_name
from lockfuzz.hazards import endings
from lockfuzz.oracle.invariants.progress import TRIES
from lockfuzz.trial.trial import Trial

# Each round ends one hazard or one call, so this bound only keeps a mistake from becoming an endless loop.
_MOST_ROUNDS = 10 * len(WORKERS)


def end_the_race(trial: Trial, is_known: Callable[[Trial], bool] = lambda trial: False) -> None:
    """Finishes a schedule of racing operations in a way that exposes any damage they have done.

    It lets all operations end, reruns those that were cut short, calls the user's `observe` to read the final state,
    and runs each operation once more. If the operations ran one at a time and without a fault, it only lets them end.
    `is_known` says whether the steps after the reruns are sure to pass.
    """
    journal = trial.state.journal
    if not _let_all_end(trial) or journal.is_serial:
        return
    if all(_run(trial, each) for each in list(journal.owed)) and not is_known(trial):
        close_the_race(trial)


def close_the_race(trial: Trial) -> None:
    trial.step(Action(LOOK))
    for number in range(len(trial.state.traits.operations)):
        if not _run(trial, Action("work", unused_name(trial.state.dead), operation=number)):
            break


def _run(trial: Trial, action: Action) -> bool:
    """Runs an operation, and retries up to `TRIES` times while it reports busy. Returns whether it ran to its end."""
    for kind in ("work", *["probe"] * TRIES):
        trial.step(Action(kind, action.worker, operation=action.operation))
        if not _let_all_end(trial):
            return False
        if not any(reply.status == "busy" for _, reply in trial.state.step.ended):
            return True
    return False


def _let_all_end(trial: Trial) -> bool:
    """Ends every pause and other hazard in force, and waits for the open calls. Returns whether all calls ended."""
    state = trial.state
    for _ in range(_MOST_ROUNDS):
        if trial.has_hung:
            return False
        if any(trial.step(action) for action in endings(state)):
            continue
        if not state.calls:
            return True
        worker, _ = next(iter(state.calls))
        trial.step(Action("wait", worker))
        if not (state.step.ended or state.any_paused):
            break
    return False
