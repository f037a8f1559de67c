"""Finds out whether a target has guarded data, and how its `work` is called."""

from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import Action, Point, Reply
from lockfuzz.data.target import Target
from lockfuzz.hazards.clock import JUMPS
from lockfuzz.learning.guess import Facts
from lockfuzz.learning.steps import finish, latest_reply
from lockfuzz.trial.executor import Executor

_SIGNATURE = "@staticmethod def verify(path, done, begun)"
_MOST_POINTS = 40  # at which a rival is let in, to see how it is refused


def work_of(target: Target, facts: Facts) -> str:
    """The expression that calls it, or nothing. Either name alone may mean something else to a lock."""
    names = [name for name, _, _ in facts["verify"] or ()]
    if not {"done", "begun"} & set(names) and not (len(names) == 3 and facts["has_work"] and names[0] != "self"):
        return ""
    if len(names) != 3 or names[0] == "self":
        raise UsageError(f"{target.name}: its verify takes ({', '.join(names)}). Write {_SIGNATURE}.")
    if facts["is_class"] and not facts["has_work"]:
        raise UsageError(f"{target.name} has verify, but no method work() that changes what it guards.")
    return "lock.work()" if facts["is_class"] else "target(path)"


def unused_work(facts: Facts) -> str:
    return f"It has work(), which is only called if it also has {_SIGNATURE}." if facts["has_work"] else ""


def rivals_reply(executor: Executor) -> Reply | None:
    """For a `work` that locks for itself: what a rival first meets that is no success, while A is inside."""
    if not executor.can_trace:
        return None
    history = executor.run((Action("work", "A"),)).history
    points = [Point(each.name, each.nth) for event in history for each in event.syscalls if each.nth]
    for point in points[:_MOST_POINTS]:
        with executor.trial() as trial:
            trial.step(Action("work", "A", pause=point))
            reply = finish(trial, Action("work", "B"))
            if reply.status == "waiting":  # it may give up in the end, though not while a call is paused
                trial.step(Action("clock", seconds=JUMPS[-1]))
                reply = latest_reply(trial, "B")
        if reply.status != "worked":
            return reply
    return None
