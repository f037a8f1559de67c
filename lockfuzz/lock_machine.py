"""Defines `lockfuzz.LockMachine`, the Hypothesis state machine that users subclass.

The machine and the user's rules run in the test's process. The workers belong to a supervisor process, and the machine
sends each step there through a `Remote`. All the examples of one machine class share one supervisor.
"""

import atexit
import pickle
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from inspect import isfunction
from pathlib import Path
from typing import Any, ClassVar

from hypothesis import HealthCheck, Phase, reject, settings
from hypothesis.database import InMemoryExampleDatabase, MultiplexedDatabase
from hypothesis.errors import Flaky
from hypothesis.stateful import invariant, precondition, run_state_machine_as_test

from lockfuzz.api import SESSION, project
from lockfuzz.campaign.remote import Remote, RemoteSchedule
from lockfuzz.config.keywords import Lock
from lockfuzz.config.options import Where, declared_for, options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import reports_folder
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
from lockfuzz.strategies.machine import LockRules
from lockfuzz.worker import MESSAGE_BYTES

# The options that a subclass can set as class attributes, and their likely misspellings.
_OPTIONS = ("hazards", "promise", "no_promise", "accepted", "reports", *declared_for(Where.LOCK))
_MISSPELT = {"promises": "promise", "no_promises": "no_promise", "hazard": "hazards"}
# Real processes are slow, and lockfuzz discards each example whose violation turns out not to be a bug.
_NO_HEALTH_CHECKS = (HealthCheck.too_slow, HealthCheck.filter_too_much)
_USUAL_STEPS, _USUAL_EXAMPLES = 30, 300  # A bug that takes several pauses needs many long examples.

_remotes: dict[type["LockMachine"], Remote] = {}
_for_pytest: list[Result] = []  # Results that wait for the session's report.
_unreported: list[Result] = []  # Inconclusive results for which nothing was raised. The plugin fails their test.
_bugs: dict[type["LockMachine"], AssertionError] = {}  # The latest failure of each class that lockfuzz has shrunk.
_shrinking: set[type["LockMachine"]] = set()  # The classes whose `TestCase` has let Hypothesis shrink.


class _IsShrunk(BaseException):
    """Stops Hypothesis's shrinker, which would need hundreds of real runs for what lockfuzz has already done."""


class LockMachine(LockRules):
    """A Hypothesis state machine whose rules run a real lock in real worker processes.

    The machine has built-in rules that acquire, release, pause and crash, and it checks lockfuzz's own invariants.
    Subclass it to name your lock, and to add rules and invariants of your own:

        class LeaseMachine(lockfuzz.LockMachine):
            target = MyLease
            hazards = ("crash", "clock")

            @rule(worker=lockfuzz.workers)
            def refresh(self, worker):
                if worker in self.holders:
                    self.call(worker, "refresh")

            @invariant()
            def holder_has_a_record(self):
                assert not self.holders or self.path.with_name("app.db.lease").exists()

        TestLease = LeaseMachine.TestCase

    Set one of the class attributes `target`, `command` and `driver`. You can also set `hazards`, `promise`,
    `no_promise`, `accepted`, `reports`, and the keywords that say how to call and run a lock, such as `acquire` or
    `env`. Each means the same as in `lockfuzz.check`, but without `hazards` the machine tries only the hazards that the
    lock must survive.

    Your rules and invariants can read `holders`, `busy_workers`, `depths`, `kernel_locks`, `path` and `address`. They
    can run a method of the lock in a worker with `call`. The strategy `lockfuzz.workers` draws an idle worker.

    `TestCase` runs 300 examples of 30 steps, unless you give it other settings. It fails on a bug, on a failure of your
    own code, or if the result is inconclusive. Accepted bugs go into the report, and fail nothing. So do findings that
    need a hazard that the lock does not have to survive. A machine is purely random, and does not run the systematic
    search that `check` and `campaigns` run.
    """

    target: ClassVar[Lock | None] = None
    _options: ClassVar[dict[str, Any]] = {}
    _was_built_in = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for wrong, right in _MISSPELT.items():
            if wrong in vars(cls) and not callable(vars(cls)[wrong]):
                raise UsageError(f"{cls.__name__}.{wrong} would be ignored. Write {right}.")
        given = {name: value for name, value in vars(cls).items() if name in _OPTIONS}
        # `acquire`, `release` and `call` name both options and methods. A function overrides the method. Any other
        # value sets the option, and is deleted so that it does not hide the method.
        for name in [name for name in given if hasattr(LockMachine, name)]:
            if callable(given[name]):
                del given[name]
            else:
                delattr(cls, name)
        cls._options = cls._options | given
        cls.TestCase = _test_case(cls, super().TestCase)

    def __init__(self) -> None:
        machine = type(self)
        if machine in _bugs and machine in _shrinking:
            raise _IsShrunk
        if machine not in _remotes or not _remotes[machine].is_usable:
            # Another machine's supervisor could hold a server that only one search can use at a time.
            end_machines()
            _remotes[machine] = Remote(_plan_of(machine))
        self._remote = _remotes[machine]
        briefing = self._remote.briefing
        super().__init__()
        self._schedule = RemoteSchedule(self._remote)
        self.walk = briefing.walk(self._schedule.state, self._schedule.step)
        # A walk that has nothing worth drawing falls back on `acquire`, and cannot if the user has restricted that.
        self.walk.pace.allows_everything = not self.is_as_built_in("acquire")

    @property
    def path(self) -> Path:
        """Returns the path of the resource that the lock guards. Raises `UsageError` for a lock in a server."""
        if not self.walk.state.traits.medium.files:
            raise UsageError("this lock is kept in a server, so it has no path. Use self.address.")
        return Path(self.address)

    @property
    def address(self) -> str:
        """Returns the text that the lock is given: the path of the resource, or the URL of the server."""
        return self._remote.briefing.address

    @property
    def holders(self) -> tuple[str, ...]:
        """Returns the names of the workers that are certain to hold the resource.

        A worker that may have lost the lock, for example because its lease has run out, is left out.
        """
        holds = self.walk.state.holds_on(RESOURCES[0])
        return tuple(dict.fromkeys(hold.by.worker for hold in holds if hold.is_sure))

    @property
    def busy_workers(self) -> tuple[str, ...]:
        """Returns the names of the workers that are in the middle of a call, either paused or waiting."""
        return tuple(dict.fromkeys(worker for worker, _ in self.walk.state.calls))

    @property
    def depths(self) -> dict[str, int]:
        """Maps each living worker to how many of its acquires it has not released yet.

        The built-in rule `acquire_other` locks a second, unrelated resource, and those acquires count too.
        """
        depths = dict.fromkeys(self.walk.state.living, 0)
        for hold in self.walk.state.holds:
            depths[hold.by.worker] += hold.depth
        return depths

    @property
    def kernel_locks(self) -> list[tuple[str, int]]:
        """Returns a `(worker, inode)` pair for each file lock that the kernel has granted to a worker.

        The inodes are numbered in the order in which they first appear, and not as the file system numbers them.
        """
        return list(dict.fromkeys((lock.worker, lock.inode) for lock in self._remote.ask("kernel_locks")))

    def call(self, worker: str, method: str, /, *arguments: object, **keywords: object) -> Any:
        """Calls a method of the worker's lock object, and returns its result or raises its exception.

        The worker must not be in a call already. The method runs as one step, with no pause or injected error.
        Arguments and results travel by pickle. A result that cannot be pickled, or is over 32 kB, comes back as its
        `repr`. Hypothesis discards the example if the worker has no lock object, or if the method has to wait for a
        paused call.

        Three methods instead run as ordinary steps, just as the built-in rules run them: the lock's acquire, a holder's
        release, and a holder's `work`, which changes the data that the lock guards. These take no arguments, and the
        result says whether the call succeeded.
        """
        if worker not in WORKERS:
            raise UsageError(f"{worker!r} is no worker. Draw one from lockfuzz.workers, or take one of self.holders.")
        state, recipe = self.walk.state, self._remote.briefing.recipe
        if self._schedule.has_ended:  # This happens when a teardown makes a call after a failure.
            return None
        if state.is_calling(worker):
            raise UsageError(f"{worker} is in a call. Draw from lockfuzz.workers, or leave out self.busy_workers.")
        if not (recipe.reusable or state.is_holding(worker)):
            reject()  # Each acquire of this lock makes a new object, so only a holder has an object to call.
        if action := _as_built_in_action(state, recipe, worker, method):
            return self._call_as(action, has_arguments=bool(arguments or keywords))
        request = pickle.dumps((method, arguments, keywords))
        if len(request) >= MESSAGE_BYTES // 2:
            raise UsageError(f"the arguments of {method}() are too large to send to a worker.")
        answer = self._remote.ask("invoke", worker, request)
        if answer is None and (state.calls or state.conditions.stalled):
            reject()  # The method is presumably blocked by a paused call or a stalled connection.
        if answer is None:
            raise AssertionError(f"The {method}() of {worker} waits for ever, or ends its process.")
        self.walk.take(Action("observe", worker))  # The call thus gets a step in the history.
        return _outcome(*answer)

    def make(self, name: str, **arguments: object) -> None:
        self._was_built_in = True
        super().make(name, **arguments)

    def _note_a_users_rule(self) -> bool:
        """Hypothesis calls this after every rule. A rule of the user's may have changed the lock's files unseen."""
        if not self._was_built_in:
            self.walk.pace.note_a_change()
        self._was_built_in = False
        return False

    @precondition(_note_a_users_rule)
    @invariant()
    def _after_a_rule(self) -> None:
        """Never runs, because Hypothesis would print a line for it after each step."""

    def teardown(self) -> None:
        self._schedule.has_ended = True
        if self._remote.is_usable and self._remote in _remotes.values():
            self._remote.ask("end")

    def is_broken(self, code: str) -> bool:
        return code in self._schedule.broken

    def fail_for(self, code: str) -> None:
        """Fails the current Hypothesis example, which broke the invariant named `code`.

        If the violation is not a bug, or cannot be confirmed, the example is discarded instead. The failure message
        includes the shrunk finding, if the violation can be reproduced without the user's own rules.
        """
        __tracebackhide__ = True
        judgement = self._schedule.judge(code)
        finding, program = judgement.finding, judgement.program
        if not all(self.is_as_built_in(line.partition("(")[0]) for line in program):
            program = ()
        message = f"{code}: {finding.message if finding and program else self._schedule.broken[code]}"
        if finding:
            own = self._options.get("reports")
            reports = reports_folder(own or SESSION.get("reports"))
            run = SESSION["run"] if SESSION and not own else self._remote.run
            flags = flags_to_show(self._remote.plan.target, self._remote.plan.workspace.working_folder)
            text = finding_text(finding, f"{reports}/{run}/{file_of(finding)}", flags=flags)
            message += f"\n\nShrunk and confirmed:\n{text}"
        elif not judgement.needs_own_rules:
            reject()  # An unconfirmed violation is still reported when the whole test ends.
        error = AssertionError(message)
        if finding:
            vars(error)["program"] = [f"state.{line}" for line in program]
            _bugs[type(self)] = error
        raise error

    def _call_as(self, action: Action, *, has_arguments: bool) -> bool:
        """Runs a user's call of acquire, release or work as a normal step, and returns whether it succeeded."""
        if has_arguments:
            raise UsageError(f"self.call cannot give arguments to the lock's {action.kind}. Set `{action.kind}`.")
        self.walk.take(action)
        return any(reply.status in ("held", "released", "worked") for _, reply in self.walk.state.step.ended)


def _as_built_in_action(state: State, recipe: Recipe, worker: str, method: str) -> Action | None:
    """The lock's own acquire, release and work must run as steps, or the invariants would lose track of them."""
    if recipe.acquire.startswith(f"lock.{method}(") or (method == "acquire_shared" and state.traits.has_shared):
        return Action("acquire", worker, shared=method == "acquire_shared")
    if state.is_holding(worker) and (recipe.release.startswith(f"lock.{method}(") or method == "release_shared"):
        return Action("release", worker)
    can_work = state.is_holding(worker) or bool(state.traits.operations)
    return Action("work", worker) if can_work and recipe.work.startswith(f"lock.{method}(") else None


def _outcome(how: str, pickled: bytes, words: str) -> Any:
    """Returns or raises what a method did in a worker. What cannot be unpickled is replaced by its text."""
    value: Any = RuntimeError(words) if how == "raised" else words
    with suppress(Exception):
        value = pickle.loads(pickled)
    if how == "raised":
        raise value
    return value


def _plan_of(machine: type[LockMachine]) -> Plan:
    if machine.target is None and machine._options.keys().isdisjoint(("command", "driver")):
        raise UsageError(f'{machine.__name__} needs a target, as in target = "lease" or target = MyLock.')
    plan = plan_check(machine.target, options_from(**machine._options), project())
    if plan.settings.hazards is not None:
        return plan
    return replace(plan, settings=replace(plan.settings, hazards=frozenset(), with_promised=True))


def _test_case(machine: type[LockMachine], plain: Any) -> Any:
    """Returns a subclass of `plain`, Hypothesis's own test case, with settings that suit real processes."""

    @wraps(plain.runTest)
    def run_test(self: Any) -> None:
        __tracebackhide__ = True
        unchecked = [*dict.fromkeys((*self.settings.suppress_health_check, *_NO_HEALTH_CHECKS))]
        # The `explain` phase would see only lockfuzz's own lines, since the lock runs in other processes.
        phases = [phase for phase in self.settings.phases if phase is not Phase.explain]
        try:
            _run(machine, settings(self.settings, deadline=None, suppress_health_check=unchecked, phases=phases))
        except AssertionError as error:
            _show_the_shrunk_program(error)
            raise
        finally:
            result = _end(machine)
        # Although every example has passed, the search may be inconclusive, or a limit may have shrunk to a bug.
        if result and not result.passed:
            raise AssertionError(str(result))

    defaults = settings(
        plain.settings, stateful_step_count=_USUAL_STEPS, max_examples=_USUAL_EXAMPLES, report_multiple_bugs=False
    )
    return type(plain.__name__, (plain,), {"runTest": run_test, "settings": defaults, "__module__": machine.__module__})


def _run(machine: type[LockMachine], given: settings) -> None:
    """Leaves to Hypothesis's shrinker only a failure of the user's own code.

    Its phases cannot change during a run. So after a bug, a second run without it replays the example and reports it.
    """
    __tracebackhide__ = True
    _bugs.pop(machine, None)
    if not given.derandomize:
        given = settings(
            given, database=MultiplexedDatabase(InMemoryExampleDatabase(), *filter(None, [given.database]))
        )
    own = (each for base in machine.__mro__ if base not in LockMachine.__mro__ for each in vars(base).values())
    if any(map(isfunction, own)):
        _shrinking.add(machine)
        try:
            run_state_machine_as_test(machine, settings=given)
            return
        except (_IsShrunk, Flaky):  # Hypothesis may take the example that was cut short for a flaky one.
            if machine not in _bugs:
                raise
        finally:
            _shrinking.remove(machine)
    phases = {*given.phases, *[Phase.reuse] * (machine in _bugs)} - {Phase.shrink}
    try:
        run_state_machine_as_test(machine, settings=settings(given, phases=phases))
    except Exception as error:
        if machine not in _bugs or error is _bugs[machine]:
            raise
        raise _bugs[machine] from error
    if machine in _bugs:  # The replay has gone otherwise, but the finding is confirmed.
        raise _bugs[machine]


def _show_the_shrunk_program(error: AssertionError) -> None:
    """Replaces the steps that Hypothesis has noted on the error with those of the shrunk finding."""
    notes: list[str] = getattr(error, "__notes__", [])
    first = next((number + 1 for number, note in enumerate(notes) if note.startswith("state = ")), 0)
    if (program := getattr(error, "program", ())) and first and "state.teardown()" in notes:
        notes[first : notes.index("state.teardown()")] = program


def _end(machine: type[LockMachine]) -> Result | None:
    """Stops a machine's supervisor. A result that has findings, or did not pass, goes into a report."""
    remote = _remotes.pop(machine, None)
    result = remote.close() if remote else None
    if remote and result and (result.findings or not result.passed):
        reports = machine._options.get("reports")
        if SESSION and not reports:
            _for_pytest.append(result)
        else:
            run = replace(new_run(0, "quick"), targets=(result,))
            RunFolder(Path(reports_folder(reports)), run, remote.run).finish()
    return result


@atexit.register
def end_machines() -> None:
    """Ends every machine that is still running. A machine that is run without its `TestCase` does not end itself."""
    for machine in list(_remotes):
        if (result := _end(machine)) and not result.passed and not any(each.fails for each in result.findings):
            _unreported.append(result)


def take_results() -> tuple[list[Result], list[Result]]:
    """Ends every machine, and hands pytest the results for its report, and those for which it must fail the test."""
    end_machines()
    taken = _for_pytest.copy(), _unreported.copy()
    _for_pytest.clear()
    _unreported.clear()
    return taken
