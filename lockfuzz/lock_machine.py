"""`lockfuzz.LockMachine`: the state machine for users to subclass."""

import atexit
import pickle
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, ClassVar

from hypothesis import HealthCheck, Phase, reject, settings

from lockfuzz.api import EXTRA_ROOTS, Lock
from lockfuzz.campaign.remote import Remote, RemoteSchedule
from lockfuzz.config.options import Where, declared_for, options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import load_config
from lockfuzz.data.errors import UsageError
from lockfuzz.data.finding import finding_text
from lockfuzz.data.flags import flags_to_show
from lockfuzz.data.history import RESOURCES, WORKERS, Action
from lockfuzz.data.results import Result
from lockfuzz.data.settings import Plan
from lockfuzz.data.target import Recipe
from lockfuzz.oracle.state import State
from lockfuzz.report.files import file_of
from lockfuzz.report.folder import RunFolder, new_run
from lockfuzz.strategies.machine import MOST_WORKERS, LockRules, without_near_copies
from lockfuzz.strategies.walk import Walk
from lockfuzz.worker import MESSAGE_BYTES

_OPTIONS = ("hazards", "promise", "no_promise", "accepted", "reports", *declared_for(Where.DRIVE_FLAGS))
_MISSPELT = {"promises": "promise", "no_promises": "no_promise", "hazard": "hazards"}
# Real processes are slow, and the first example starts them. An example whose break proves harmless is rejected.
_NO_HEALTH_CHECKS = (HealthCheck.too_slow, HealthCheck.filter_too_much)

_USUAL_STEPS, _USUAL_EXAMPLES = 30, 200  # A race of several pauses needs long examples, and many.

_remotes: dict[type["LockMachine"], Remote] = {}
_for_pytest: list[Result] = []
_unsaid: list[Result] = []


class LockMachine(LockRules):
    """A Hypothesis state machine that drives a real lock in real processes.

    Subclass it, and set `target`, `command` or `driver`. `hazards`, `promise`, `accepted` and the keywords that say
    how to drive a lock are class attributes, as for `check`. Without `hazards`, it uses those that the lock promises.
    """

    target: ClassVar[Lock | None] = None
    _options: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for wrong, right in _MISSPELT.items():
            if wrong in vars(cls) and not callable(vars(cls)[wrong]):
                raise UsageError(f"{cls.__name__}.{wrong} would be ignored. Write {right}.")
        given = {name: value for name, value in vars(cls).items() if name in _OPTIONS}
        given = {name: value for name, value in given.items() if not (callable(value) and hasattr(LockMachine, name))}
        cls._options = cls._options | given
        for name in given:
            if hasattr(LockMachine, name):  # acquire, release and call are also a rule or a method
                delattr(cls, name)
        cls.TestCase = _test_case(cls, super().TestCase)

    def __init__(self) -> None:
        machine = type(self)
        if machine not in _remotes or not _remotes[machine].is_usable:
            end_machines()  # each would keep a supervisor, and perhaps its turn at a server
            _remotes[machine] = Remote(_plan_of(machine))
        self._remote = _remotes[machine]
        briefing = self._remote.briefing
        super().__init__()
        self._schedule = RemoteSchedule(self._remote)
        workers = WORKERS[: MOST_WORKERS + briefing.traits.capacity - 1]
        self.walk = Walk(self._schedule, workers, sorted(briefing.hazards), briefing.paths)

    @property
    def path(self) -> Path:
        """The resource."""
        if not self.walk.state.traits.medium.files:
            raise UsageError("this lock is kept in a server, so it has no path. Use self.address.")
        return Path(self.address)

    @property
    def address(self) -> str:
        """What the target is given: the resource's path, or the server's address."""
        self._schedule.watch()
        return self._remote.briefing.address

    @property
    def holders(self) -> tuple[str, ...]:
        """The names of the workers that surely hold the resource."""
        holds = self.walk.state.holds_on(RESOURCES[0])
        return tuple(dict.fromkeys(hold.by.worker for hold in holds if hold.is_sure))

    @property
    def busy_workers(self) -> tuple[str, ...]:
        """The names of those that are in a call: paused, or waiting."""
        return tuple(dict.fromkeys(worker for worker, _ in self.walk.state.calls))

    @property
    def depths(self) -> dict[str, int]:
        """For each living worker, its acquires less its releases, of either resource."""
        depths = dict.fromkeys(self.walk.state.living, 0)
        for hold in self.walk.state.holds:
            depths[hold.by.worker] += hold.depth
        return depths

    @property
    def kernel_locks(self) -> list[tuple[str, int]]:
        """A worker and an inode, for each lock that the kernel has granted. Inodes are numbered as they appear."""
        self._schedule.watch()
        return list(dict.fromkeys((lock.worker, lock.inode) for lock in self._remote.ask("kernel_locks")))

    def call(self, worker: str, method: str, /, *arguments: object, **keywords: object) -> Any:
        """Call a method of that worker's lock object, and return or raise as it does."""
        if worker not in WORKERS:
            raise UsageError(f"{worker!r} is no worker. Draw one from lockfuzz.workers, or take one of self.holders.")
        state, recipe = self.walk.state, self._remote.briefing.recipe
        if self._schedule.has_ended:  # as in a teardown, after a failure
            return None
        if state.is_calling(worker):
            raise UsageError(f"{worker} is in a call. Draw from lockfuzz.workers, or leave out self.busy_workers.")
        if not (recipe.reusable or state.is_holding(worker)):
            reject()  # it has no lock object
        if counted := _as_our_action(state, recipe, worker, method):
            return self._call_as(counted, has_arguments=bool(arguments or keywords))
        request = pickle.dumps((method, arguments, keywords))
        if len(request) >= MESSAGE_BYTES // 2:
            raise UsageError(f"the arguments of {method}() are too large to send to a worker.")
        self._schedule.watch()
        answer = self._remote.ask("invoke", worker, request)
        if answer is None and (state.calls or state.stalled):
            reject()  # it waits for a call that the schedule has stopped
        if answer is None:
            raise AssertionError(f"The {method}() of {worker} waits for ever, or ends its process.")
        self.walk.take(Action("observe", worker))
        return _outcome(*answer)

    def teardown(self) -> None:
        self._schedule.has_ended = True
        if self._remote.is_usable and self._remote in _remotes.values():
            self._remote.ask("end")

    def is_broken(self, code: str) -> bool:
        return code in self._schedule.broken

    def fail_for(self, code: str) -> None:
        __tracebackhide__ = True
        judgement = self._schedule.judge(code)
        message = f"{code}: {self._schedule.broken[code]}"
        if finding := judgement.finding:
            reports = self._options.get("reports", "reports")
            flags = flags_to_show(self._remote.plan.target, self._remote.plan.workspace.working_folder)
            text = finding_text(finding, f"{reports}/latest/{file_of(finding)}", flags=flags)
            message += f"\n\nShrunk and confirmed:\n{text}"
        elif not judgement.needs_own_rules:
            reject()  # triage has explained it, or has a doubt that the test states at its end
        raise AssertionError(message)

    def _call_as(self, action: Action, *, has_arguments: bool) -> bool:
        if has_arguments:
            raise UsageError(f"self.call cannot give arguments to the lock's {action.kind}. Set `{action.kind}`.")
        self.walk.take(action)
        return any(reply.status in ("held", "released", "worked") for _, reply in self.walk.state.ended)


def _as_our_action(state: State, recipe: Recipe, worker: str, method: str) -> Action | None:
    """The model must hear of the calls that it keeps count of."""
    if recipe.acquire.startswith(f"lock.{method}(") or (method == "acquire_shared" and state.traits.has_shared):
        return Action("acquire", worker, shared=method == "acquire_shared")
    if state.is_holding(worker) and (recipe.release.startswith(f"lock.{method}(") or method == "release_shared"):
        return Action("release", worker)
    can_work = state.is_holding(worker) or bool(state.traits.operations)
    return Action("work", worker) if can_work and recipe.work.startswith(f"lock.{method}(") else None


def _outcome(how: str, pickled: bytes, words: str) -> Any:
    """What cannot be brought here stands as its text."""
    value: Any = RuntimeError(words) if how == "raised" else words
    with suppress(Exception):
        value = pickle.loads(pickled)
    if how == "raised":
        raise value
    return value


def _plan_of(machine: type[LockMachine]) -> Plan:
    if machine.target is None and machine._options.keys().isdisjoint(("command", "driver")):
        raise UsageError(f'{machine.__name__} needs a target, as in target = "lease" or target = MyLock.')
    plan = plan_check(machine.target, options_from(**machine._options), load_config(), EXTRA_ROOTS)
    if plan.settings.hazards is not None:
        return plan
    return replace(plan, settings=replace(plan.settings, hazards=frozenset(), with_promised=True))


def _test_case(machine: type[LockMachine], plain: Any) -> Any:
    @wraps(plain.runTest)
    def run_test(self: Any) -> None:
        __tracebackhide__ = True
        unchecked = [*dict.fromkeys((*self.settings.suppress_health_check, *_NO_HEALTH_CHECKS))]
        # To explain a failure, Hypothesis would trace our lines, and the lock's run in other processes.
        phases = [phase for phase in self.settings.phases if phase is not Phase.explain]
        self.settings = settings(self.settings, deadline=None, suppress_health_check=unchecked, phases=phases)
        try:
            with without_near_copies():
                plain.runTest(self)
        finally:
            result = _end(machine)
        # A bug that a limit hid, or a doubt, shows in no single example.
        if result and not result.passed:
            raise AssertionError(str(result))

    defaults = settings(
        plain.settings, stateful_step_count=_USUAL_STEPS, max_examples=_USUAL_EXAMPLES, report_multiple_bugs=False
    )
    return type(plain.__name__, (plain,), {"runTest": run_test, "settings": defaults, "__module__": machine.__module__})


def _end(machine: type[LockMachine]) -> Result | None:
    result = _remotes.pop(machine).close() if machine in _remotes else None
    if result and (result.findings or not result.passed):
        reports = machine._options.get("reports")
        if EXTRA_ROOTS and not reports:
            _for_pytest.append(result)
        else:
            run = replace(new_run(0, "quick"), targets=(result,))
            RunFolder(Path(reports or load_config().options.reports or "reports"), run).finish()
    return result


@atexit.register
def end_machines() -> None:
    """For those that were run without their TestCase."""
    for machine in list(_remotes):
        if (result := _end(machine)) and not result.passed and not any(each.fails for each in result.findings):
            _unsaid.append(result)


def take_results() -> list[Result]:
    """Of the machines of the test that has just run, for the pytest session's report."""
    end_machines()
    results, _for_pytest[:] = _for_pytest[:], []
    return results


def take_unsaid() -> list[Result]:
    """Those that ended in doubt, with no exception to show it."""
    results, _unsaid[:] = _unsaid[:], []
    return results
