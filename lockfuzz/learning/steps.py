"""Provides the small steps from which the experiments on a new target are built."""

from lockfuzz.data.history import Action, Reply
from lockfuzz.oracle.invariants.progress import TRIES
from lockfuzz.trial.trial import Trial


def latest_reply(trial: Trial, worker: str) -> Reply:
    """Returns the worker's latest reply, or a reply with the status "died" if it has died since or never replied."""
    for event in reversed(trial.history):
        for reply in reversed(event.replies):
            if reply.worker == worker:
                return reply
        if any(death.worker == worker for death in event.deaths):
            break
    return Reply(worker, "died")


def reply_to(trial: Trial, action: Action) -> Reply:
    trial.step(action)
    return latest_reply(trial, action.worker)


def finish(trial: Trial, action: Action) -> Reply:
    """Makes the call, lets time pass if it waits, and returns its worker's latest reply."""
    trial.step(action)
    return reply_to(trial, Action("wait", action.worker, thread=action.thread))


def win(trial: Trial, worker: str) -> Reply:
    """Has the worker acquire the lock, trying up to `TRIES` times if it is refused. Returns the last reply."""
    for _ in range(TRIES):
        if trial.state.is_holding(worker):
            reply = latest_reply(trial, worker)
        else:
            reply = finish(trial, Action("acquire", worker))
        if reply.status != "busy":
            break
    return reply
