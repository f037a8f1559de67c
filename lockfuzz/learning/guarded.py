"""Finds out whether a target has guarded data, and how its `work` is called."""

from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import Action, Point, Reply
from lockfuzz.data.target import Target
from lockfuzz.hazards.clock import JUMPS
from lockfuzz.learning.guess import Facts
from lockfuzz.learning.steps import finish, latest_reply
from lockfuzz.trial.executor import Executor

_SIGNATURE = "@staticmethod def verify(path, done, begun)"
_MOST_POINTS = 40  # To see how a rival is refused, `work` is paused at no more than this many of its system calls.


def work_of(target: Target, facts: Facts) -> str:
    """Returns the expression that calls the target's `work`, or "" if the target has no guarded data.

    A lock may have a method named `work` or `verify` for some other purpose, so the parameters of `verify` decide.
    """
    names = [name for name, _, _ in facts["verify"] or ()]
    if not {"done", "begun"} & set(names) and not (len(names) == 3 and facts["has_work"] and names[0] != "self"):
        return ""
    if len(names) != 3 or names[0] == "self":
        raise UsageError(f"{target.name}: its verify takes ({', '.join(names)}). Write {_SIGNATURE}.")
    if facts["is_class"] and not facts["has_work"]:
        raise UsageError(f"{target.name} has verify, but no method work() that changes what it guards.")
    return "lock.work()" if facts["is_class"] else "target(path)"


def unused_work(facts: Facts) -> str:
    """Returns a note that explains why the target's `work` is not called, or "" if the target has no `work`."""
    return f"It has work(), which is only called if it also has {_SIGNATURE}." if facts["has_work"] else ""


def rivals_reply(executor: Executor) -> Reply | None:
    """Finds out how a `work` that locks for itself refuses a rival.

    Pauses A's `work` at each of its system calls in turn, and lets B call `work` meanwhile. Returns B's first reply
    that is not a success, or None if there is none.
    """
    if not executor.can_trace:
        return None
    history = executor.run((Action("work", "A"),)).history
    points = [Point(each.name, each.nth) for event in history for each in event.syscalls if each.nth]
    for point in points[:_MOST_POINTS]:
        with executor.trial() as trial:
            trial.step(Action("work", "A", pause=point))
            reply = finish(trial, Action("work", "B"))
            if reply.status == "waiting":
                # B may time out in the end. A `wait` action does not apply while A is paused, so the clock jumps.
                trial.step(Action("clock", seconds=JUMPS[-1]))
                reply = latest_reply(trial, "B")
        if reply.status != "worked":
            return reply
    return None
