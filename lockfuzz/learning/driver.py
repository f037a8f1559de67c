"""Reads what a driver declares, and makes sure that it answers each of its calls before any search begins.

A call that the driver never answers looks like a lock that waits for ever. Without these checks, that mistake in the
driver would be reported as a bug in the lock.
"""

from dataclasses import replace
from typing import Any

from lockfuzz.data.errors import UsageError, check_among
from lockfuzz.data.exchange import WAITS
from lockfuzz.data.history import RESOURCES, Action, Reply
from lockfuzz.learning.attempts import Attempt, Grade
from lockfuzz.learning.guess import Facts
from lockfuzz.learning.steps import finish, win
from lockfuzz.oracle.invariants.base import LONG_WAIT
from lockfuzz.trial.executor import Executor
from lockfuzz.trial.trial import Trial
from lockfuzz.worker.shapes import DECLARED
from lockfuzz.world.confinement.network import NO_SERVER
from lockfuzz.world.launch.driver import DriverChannel
from lockfuzz.world.steps.inspector import NO_ANSWER_FROM_VERIFY

_CALLS = ("acquire", "release", "held", "acquire_shared", "release_shared", "work", "verify", "prepare")
_NEEDS_ANOTHER = {"work": "verify", "verify": "work", "release_shared": "acquire_shared"}
_FLUSH = "End each line with a newline, and flush it."
_ONE_LINE = f"Each call takes one line: yes, no, or error and a text. {_FLUSH}"


def facts_of(executor: Executor) -> Facts:
    """Returns what the driver's first line declares, under the keys that inspecting a Python target gives."""
    declared = _first_line(executor)
    for name in declared:
        check_among("key", name, (*DECLARED, "calls"))
    calls = declared.pop("calls", [])
    if not isinstance(calls, list):
        raise UsageError(f'the driver\'s "calls" is {calls!r}, but must be a list such as ["held"].')
    for name in calls:
        check_among("call", str(name), _CALLS)
        if _NEEDS_ANOTHER.get(name, name) not in calls:
            raise UsageError(
                f'the driver has {name} among its "calls", which is no use without {_NEEDS_ANOTHER[name]}.'
            )
    return {
        "is_class": True,
        "declared": {name: value for name, value in declared.items() if value is not None},
        "methods": dict.fromkeys(("acquire", "release", *calls)),
        "has_prepare": "prepare" in calls,
        "has_work": "work" in calls,
        "verify": [(name, True, "") for name in ("path", "done", "begun")] if "verify" in calls else None,
        "has_threads": False,
    }


def try_each_call(executor: Executor) -> None:
    """Makes each of the driver's optional calls once with no rival, and raises UsageError if any of them fails."""
    traits = executor.traits
    if not (traits.has_held or traits.has_work or traits.has_shared):
        return
    with executor.trial() as trial:
        win(trial, "A")
        calls = {"held": Action("check", "A"), "work": Action("work", "A"), "release": Action("release", "A")}
        calls |= {"acquire_shared": Action("acquire", "A", shared=True), "release_shared": Action("release", "A")}
        for name, action in calls.items():
            known = len(trial.history)
            reply = finish(trial, action)
            if len(trial.history) > known:
                _check_answered(trial, reply, name)
                if reply.status in ("raised", "died"):
                    ending = f"answers `{name}` with {reply.detail!r}" if reply.detail else f"ends during `{name}`"
                    raise UsageError(_channel(trial, "A").with_output(f"with no rival, the driver {ending}."))
        if any(event.complaint == NO_ANSWER_FROM_VERIFY for event in trial.history):
            raise UsageError(f"the driver does not answer `verify DONE BEGUN`. {_ONE_LINE}")


def checked(trial: Trial, attempt: Attempt) -> Attempt:
    """Fails the attempt if a driver ended or gave an error, which is far likelier its mistake than the lock's."""
    if not trial.state.traits.is_a_driver:
        return attempt
    reply = attempt.last_reply
    _check_answered(trial, reply, "release" if attempt.last_call == "A's release" else "acquire")
    failed = [death.worker for event in trial.history for death in event.deaths]
    if reply.status == "raised":
        failed.append(reply.worker)
    if not failed:
        return attempt
    if failed[0] != reply.worker:
        attempt = replace(attempt, last_call=f"after its last answer, {failed[0]}", last_reply=Reply(failed[0], "died"))
    return replace(attempt, grade=Grade.FAILS, output=tuple(_channel(trial, failed[0]).output()))


def _check_answered(trial: Trial, reply: Reply, call: str) -> None:
    """Raises UsageError if a call is unanswered, though it neither polls nor waits for a kernel lock or a server."""
    if reply.status != "waiting":
        return
    own = [each for event in trial.history for each in event.syscalls if each.worker == reply.worker and each.nth]
    has_polled = any(each.worker == reply.worker and each.nth for each in trial.history[-1].syscalls)
    is_blocked = bool(own) and (own[-1].error == WAITS or own[-1].name in ("send", "watch", "connect"))
    if not (has_polled or is_blocked):
        message = f"the driver does not answer `{call}`. {_ONE_LINE}"
        raise UsageError(_channel(trial, reply.worker).with_output(message))


def _first_line(executor: Executor) -> dict[str, Any]:
    """Starts the driver and returns the JSON object that it prints first. Raises UsageError if it prints none."""
    with executor.trial() as trial:
        world = trial.world
        worker_thread = world.workers.thread("A")
        world.workers.send(worker_thread, "start", world.address_of(RESOURCES[0]))
        world.pacer.run()
        if worker_thread.answer is None:
            world.pass_time(LONG_WAIT)
        executor.host.guard.refusals.end_the_run_if_any()
        if worker_thread.answer is not None:
            return dict(worker_thread.answer)
        status = worker_thread.worker.status
        ending = "waits without printing" if status is None else f"ends with status {status} before it prints"
        message = f"the driver {ending} its first line, a JSON object such as {{}}."
        if executor.host.guard.network.has_missed_a_server:
            message += f" {NO_SERVER}"
        elif status is None:
            message += f" {_FLUSH} `lockfuzz init --language sh` writes an example."
        raise UsageError(_channel(trial, "A").with_output(message))


def _channel(trial: Trial, name: str) -> DriverChannel:
    worker = trial.world.pids.latest_named(name)
    channel = worker and worker.threads[0].channel
    assert isinstance(channel, DriverChannel)
    return channel
