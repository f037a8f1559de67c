"""Runs each operation given to `lockfuzz race` alone, to check that it works and see which results vary by chance."""

import os
import re
import sys
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import LOOK, WORKERS, Action, Reply, Schedule
from lockfuzz.data.secrets import Secrets
from lockfuzz.data.target import Lease, Medium, Race, Recipe, Target, Traits
from lockfuzz.data.words import for_a_shell, joined, shortened
from lockfuzz.hazards.clock import JUMPS
from lockfuzz.learning.guess import Facts
from lockfuzz.learning.learner import Learned, hints
from lockfuzz.learning.steps import finish
from lockfuzz.oracle import noise
from lockfuzz.trial.executor import Executor, Setup
from lockfuzz.trial.serial import Variation
from lockfuzz.trial.trial import Trial
from lockfuzz.worker import LATE_IMPORTS
from lockfuzz.world.host import Host
from lockfuzz.world.launch.launcher import Calling, Start
from lockfuzz.world.steps.pacer import Allowance

# The seconds that an operation may wait, also for what a killed one left behind, before it counts as stuck.
_LONGEST_WAIT = JUMPS[-1]
MOST_SYSCALLS = 300_000  # For one operation, in the sandbox. A job needs about 7 kB of memory for each.
MOST_SLEEPS = 10_000
_NO_CLASS = r"\d+|False|None"  # The values of --busy that name no exception.
_LONGEST_NAME = 36
_LINES_SHOWN = 12
# Other random seeds, and system calls that take time, show which parts of a result vary by chance.
_OTHER_RUN = Variation(stretch=0.001, number=1)
# What Python or a shell says about an environment variable that is not set.
_UNSET = re.compile(r"KeyError: '([A-Z][A-Z0-9_]+)'|\b([A-Z][A-Z0-9_]+): (?:parameter not set|unbound variable)")
_IS_MISSING = re.compile("No such file or directory|Directory nonexistent|FileNotFoundError")
_NOT_OBSERVED = (
    "With no --observe, only the operations' own results were compared: what each returns or raises, or its exit"
    " status. What they print and what they leave in files were not checked."
)
_SHELL_VARIABLE = re.compile(r"\$\{?([A-Z][A-Z0-9_]+)")


class RaceLearner:
    def __init__(
        self, executor: Executor, target: Target, facts: Facts, withheld: Collection[str], users_folder: str
    ) -> None:
        """`withheld` names the variables of the user's shell that the workers do not get."""
        self._target, self._withheld, self._host, self._users_folder = target, withheld, executor.host, users_folder
        self._race = Race(has_observe=target.observe is not None)
        traits = Traits(
            operations=_short_names([_name_of(each, executor.host.secrets) for each in target.operations]),
            race=self._race,
            is_command=True,
            takes_path=False,
            timeout_seconds=_LONGEST_WAIT,
            lease=Lease(longest=_LONGEST_WAIT),
            needs=target.needs,
            medium=executor.service.medium if executor.service else Medium(),
        )
        busy = tuple(filter(None, map(str.strip, target.busy.split(","))))
        calling = Calling(Recipe("target", "", "", busy=busy, path_is=""))
        start = Start.LATE if facts["has_threads"] else Start.FORKED
        self._executor = executor.with_setup(Setup(traits, calling, start))
        self._exits_quietly = True
        self._late_imports: dict[str, None] = {}
        self._used = Allowance(0.0)  # The most that any run has needed.
        self._results: dict[Schedule, list[str]] = {}
        self._looks: dict[Schedule, tuple[str, str]] = {}  # The result of `observe` after each run, and its error.

    def learn(self, most_seconds: float) -> tuple[Learned, Executor]:
        """An operation that runs alone may use `most_seconds` of processor time."""
        timing = self._executor.timing
        timing.allow(Allowance(most_seconds, MOST_SYSCALLS, MOST_SLEEPS))
        runs = [self._first_success(number) for number in range(len(self._target.operations))]
        if self._target.observe:
            self._check_observe(runs)
        self._check_busy()
        timing.allow_more_than(self._used)
        setup = self._executor.setup
        # The process from which workers are forked imports these in advance.
        standard = tuple(name for name in self._late_imports if name.partition(".")[0] in sys.stdlib_module_names)
        traits = replace(setup.traits, race=self._race)
        calling = replace(setup.calling, late_imports=standard, exits_quietly=self._exits_quietly)
        setup = replace(setup, traits=traits, calling=calling)
        notes = () if self._target.observe else (_NOT_OBSERVED,)
        idle = "No operation uses a file or a server of the run, so none can meet another. Do they use {path}?"
        doubts = () if self._race.calls_alone or not self._executor.can_trace else (idle,)
        executor = self._executor.with_setup(setup)
        self._learn_the_noise(executor, runs)
        return Learned(setup, False, notes, doubts), executor

    def _first_success(self, number: int) -> Schedule:
        """Returns a run in which the operation succeeds: alone, or after another, since a read may need a write."""
        others = [other for other in range(len(self._target.operations)) if other != number]
        runs: list[Schedule] = [(Action("work", "A", operation=number),)]
        runs += [(Action("work", "A", operation=other), Action("work", "B", operation=number)) for other in others]
        failures = []
        for actions in runs:
            with self._executor.trial(judged=False) as trial:
                reply = [finish(trial, action) for action in actions][-1]
                if reply.status == "worked" and not reply.error:
                    self._note_success(trial, actions)
                    return actions
                failures.append((self._describe_failure(trial, reply), self._missed_in_the_project(trial)))
        name, (failure, missed) = self._executor.traits.operations[number], failures[0]
        after = " It fails after each of the others too." if others else ""
        raise self._usage_error(f"{name} fails when it runs alone.{after} It {failure}", missed)

    def _note_success(self, trial: Trial, actions: Schedule) -> None:
        calls = Counter(call.worker for event in trial.history for call in event.syscalls)
        fates = self._race.fates | trial.state.journal.temporaries.fates
        self._race = replace(self._race, calls_alone=max(self._race.calls_alone, *calls.values(), 0), fates=fates)
        self._exits_quietly &= all(call.nth for event in trial.history for call in event.syscalls)
        if (imports := Path(self._host.sandbox.pipes, LATE_IMPORTS)).exists():
            self._late_imports |= dict.fromkeys(imports.read_text().split())
        self._results[actions] = [trial.result_of(action.worker) for action in actions]
        if self._target.observe:
            self._looks[actions] = trial.world.inspector.look()[:2]
        self._used = Allowance(*map(max, self._used, trial.world.pacer.used))  # type: ignore[arg-type]

    def _check_observe(self, runs: list[Schedule]) -> None:
        """Raises UsageError if `observe` always fails or returns None, since every schedule would then pass.

        It reads what the operations have stored, so it may fail until all of them have run.
        """
        everything = tuple(replace(actions[-1], worker=name) for actions, name in zip(runs, WORKERS, strict=False))
        again = tuple(replace(action, worker=name) for action, name in zip(everything * 2, WORKERS, strict=False))
        for actions in [*runs, everything, again]:
            if actions not in self._looks:
                with self._executor.trial(judged=False) as trial:
                    for action in actions:
                        finish(trial, action)
                    self._note_success(trial, actions)
            result, complaint = self._looks[actions]
            if not complaint and result != "returns None":
                return
        if not all(complaint for _, complaint in self._looks.values()):
            raise UsageError(
                "--observe returns None and prints nothing after the operations have run one at a time, so there is"
                " nothing to compare. Have it return what they have stored. If it only checks that, return True."
            )
        result = shortened(self._host.masked(result), 200)
        raise self._usage_error(
            f"--observe fails even after the operations have run one at a time: it {result}. {complaint}"
        )

    def _check_busy(self) -> None:
        """Raises UsageError if --busy names an exception that is not in any module that the operations import."""
        names = [each for each in self._executor.setup.calling.recipe.busy if not re.fullmatch(_NO_CLASS, each)]
        if names and not all(each.command for each in self._target.operations):
            with self._executor.trial(judged=False) as trial:
                names = trial.ask("A", "unknown_exceptions", names, tuple(self._late_imports)) or []
        if names:
            raise UsageError(f"--busy names {names[0]!r}, which is neither an exit status nor a known exception.")

    def _learn_the_noise(self, executor: Executor, runs: list[Schedule]) -> None:
        """Runs each schedule again to find what varies by chance, so that even a short search can report that."""
        looks = []
        for actions in runs:
            whole, results = actions, self._results[actions]
            if self._target.observe:
                whole, results = (*actions, Action(LOOK)), [*results, self._looks[actions][0]]
            executor.serial.keep(whole, results, Variation())
            looks.append(executor.serial.sample(whole, _OTHER_RUN))
        if self._target.observe and all(map(noise.is_all_noise, looks)):
            first, second = (shortened(self._host.masked(each), 200) for each in looks[0])
            raise UsageError(
                f"--observe gives nothing to compare. After one serial run it {first}, and after the same run again it"
                f" {second}. Have it show what the operations have stored, without times or random names."
            )

    def _describe_failure(self, trial: Trial, reply: Reply) -> str:
        allowed, used = trial.world.pacer.allowance, trial.world.pacer.used
        endings = {
            "waiting": "waits, and has not ended when a day has passed on its clock",
            "hung": f"has not ended after {allowed.seconds:g} s of processor time. To allow more, raise --budget",
            "died": "ends its process without returning",
            "busy": f"{reply.result}, which --busy calls a refusal",
        }
        if used.syscalls >= MOST_SYSCALLS:
            endings["waiting"] = f"has not ended after {MOST_SYSCALLS:,} system calls, which is the limit"
        elif used.sleeps >= MOST_SLEEPS:
            endings["waiting"] = f"has not ended after {MOST_SLEEPS:,} sleeps, which is the limit"
        files = sorted(Path(self._host.sandbox.pipes).glob("*.std*"), key=lambda file: file.suffix, reverse=True)
        output = self._host.shareable("\n".join(file.read_text(errors="replace") for file in files))
        lines = [line for line in output.splitlines() if line.strip()]
        is_raised = not reply.error.lstrip("-").isdigit() or not lines
        message = joined(" ", (f"{endings.get(reply.status, reply.result)}.", reply.detail if is_raised else ""))
        message += " Its output:" if lines else ""
        return "\n  ".join([message, *(each[:300] for each in lines[-_LINES_SHOWN:])])

    def _missed_in_the_project(self, trial: Trial) -> str:
        """Says how a failed run seems to have looked in its working folder for what the user's folder has."""
        folder, project = self._host.sandbox.locks, Path(self._users_folder)
        syscalls = [each for event in trial.history for each in event.syscalls]
        missing = [each.request.path.removeprefix(f"{folder}/") for each in syscalls if each.error == "ENOENT"]
        words = [word for each in self._target.operations for word in each.command.split()]
        for name in (*missing, *words):
            if name.strip("./") and not name.startswith("/") and os.path.lexists(project / name):
                return f"It needs {name}, which is in your folder."
        has_listed = any((each.name, each.file) == ("listdir", ".") for each in syscalls)
        return "It lists its working folder, and may expect your project there." * has_listed

    def _usage_error(self, message: str, missed: str = "") -> UsageError:
        if missed or _IS_MISSING.search(message):
            copy = for_a_shell("--prepare", for_a_shell("cp", "-R", f"{self._users_folder}/.", "."))
            fresh = f"Operations run in a fresh folder, and not in yours. To copy yours into it, pass {copy}"
            message += "\n" + joined(" ", (missed, fresh))
        return explained(message, self._target, self._host, self._withheld)


def explained(message: str, target: Target, host: Host, withheld: Collection[str]) -> UsageError:
    """Returns the error for code that fails with no rival, with hints about what the workers lack and the user has."""
    message = host.masked(message)
    commands = " ".join(each.command for each in target.routines)
    given = {each.partition("=")[0] for each in target.env}
    named = {*_SHELL_VARIABLE.findall(commands), *(first or second for first, second in _UNSET.findall(message))}
    unset = sorted(name for name in named - given - {*withheld, *os.environ} if f"{name}=" not in commands)
    advice = [f"The workers have no variable {name}. Export it, or pass --env {name}=VALUE." for name in unset]
    if kept_back := sorted(set(withheld) - given):
        advice.append(
            f"The workers do not get your {', '.join(kept_back)}, which could lead to a real server. If it needs one,"
            f" pass --env {kept_back[0]}=VALUE. With --needs postgres, {{path}} there is a throwaway server's URL."
        )
    if "~" in message or "HOME" in message + commands:
        advice.append("The workers' HOME is an empty folder. Fill it with --prepare, or pass --env HOME=FOLDER.")
    return UsageError("\n".join([message, *advice, *hints(host)]))


def _name_of(operation: Target, secrets: Secrets) -> str:
    command = " ".join(secrets.mask(operation.command).split())
    return shortened(command, _LONGEST_NAME) or operation.name.rpartition(":")[2]


def _short_names(names: list[str]) -> tuple[str, ...]:
    """Returns the names, with a number added to any name that occurs more than once."""
    return tuple(f"{name} #{number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1))
