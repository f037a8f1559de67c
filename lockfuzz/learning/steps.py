"""The steps that the experiments on a new target are built from."""

from lockfuzz.data.history import Action, Reply
from lockfuzz.oracle.invariants.progress import TRIES
from lockfuzz.trial.trial import Trial


def latest_reply(trial: Trial, worker: str) -> Reply:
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
    trial.step(action)
    return reply_to(trial, Action("wait", action.worker, thread=action.thread))


def win(trial: Trial, worker: str) -> Reply:
    for _ in range(TRIES):
        reply = (
            latest_reply(trial, worker) if trial.state.is_holding(worker) else finish(trial, Action("acquire", worker))
        )
        if reply.status != "busy":
            break
    return reply
