"""Finds out whether a target has `work` and `verify`, which change and check the data that its lock guards."""

from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import Action, Point, Reply
from lockfuzz.data.target import Target
from lockfuzz.hazards.clock import JUMPS
from lockfuzz.learning.guess import Facts
from lockfuzz.learning.steps import finish, latest_reply
from lockfuzz.trial.executor import Executor

_SIGNATURE = "@staticmethod def verify(path, done, begun)"


def work_of(target: Target, facts: Facts) -> str:
    """Returns the expression for `work`, or "". Only `verify(path, done, begun)` shows that these names mean ours."""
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
    """Pauses A's `work` at each system call in turn, and lets B work. Returns B's first other reply than "worked"."""
    if not executor.can_trace:
        return None
    history = executor.run((Action("work", "A"),)).history
    points = [Point(each.name, each.nth) for event in history for each in event.syscalls if each.nth]
    for point in points:
        with executor.trial() as trial:
            trial.step(Action("work", "A", pause=point))
            reply = finish(trial, Action("work", "B"))
            if reply.status == "waiting":
                # B may time out in the end. A `wait` action is skipped while A is paused, so move the clock instead.
                trial.step(Action("clock", seconds=JUMPS[-1]))
                reply = latest_reply(trial, "B")
        if reply.status != "worked":
            return reply
    return None
