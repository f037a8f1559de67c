"""Runs each operation given to `lockfuzz race` alone, to check that it works and see which results vary by chance."""

import os
import re
import sys
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import LOOK, WORKERS, Action, Reply, Schedule
from lockfuzz.data.secrets import Secrets
from lockfuzz.data.target import Fate, Medium, Recipe, Target, Traits
from lockfuzz.data.words import joined, shortened
from lockfuzz.hazards.clock import JUMPS
from lockfuzz.learning.guess import Facts
from lockfuzz.learning.learner import Learned
from lockfuzz.learning.steps import finish
from lockfuzz.oracle import noise
from lockfuzz.trial.executor import Executor, Setup
from lockfuzz.trial.serial import Variation
from lockfuzz.trial.trial import Trial
from lockfuzz.world.confinement.network import NEEDS_A_SERVER
from lockfuzz.world.launcher import Calling, Start

# An operation that `lockfuzz race` runs may wait this many seconds before it counts as stuck. Files that a killed
# operation left behind may keep the other operations out for just as long.
_LONGEST_WAIT = JUMPS[-1]
_LONGEST_NAME = 36
_LINES_SHOWN = 12
# Operations are run a second time with other random seeds and with system calls that take time. That reveals which
# parts of their results vary by chance, such as timestamps.
_OTHER_RUN = Variation(stretch=0.001, number=1)
# This matches the error that Python or a shell gives for an environment variable that is not set.
_UNSET = re.compile(r"KeyError: '([A-Z][A-Z0-9_]+)'|\b([A-Z][A-Z0-9_]+): (?:parameter not set|unbound variable)")
_IS_MISSING = re.compile("No such file or directory|Directory nonexistent|FileNotFoundError")
_NOT_OBSERVED = (
    "With no --observe, only the operations' own results were compared: what each returns or raises, or its exit"
    " status. What they print and what they leave in files were not checked."
)
_IN_A_COMMAND = re.compile(r"\$\{?([A-Z][A-Z0-9_]+)")  # This matches a variable that a shell command refers to.


class RaceLearner:
    """Prepares `lockfuzz race`: checks that each operation works with no rival, and works out how to run them."""

    def __init__(self, executor: Executor, target: Target, facts: Facts, withheld: Collection[str]) -> None:
        """Prepares the experiments. `withheld` names the variables of the user's shell that the workers do not get."""
        self._target, self._withheld, self._host = target, withheld, executor.host
        traits = Traits(
            operations=_short_names([_name_of(each, executor.host.secrets) for each in target.operations]),
            is_race=True,
            has_observe=target.observe is not None,
            is_command=True,
            takes_path=False,
            timeout_seconds=_LONGEST_WAIT,
            longest_lease=_LONGEST_WAIT,
            needs=target.needs,
            medium=executor.service.medium if executor.service else Medium(),
        )
        busy = tuple(filter(None, map(str.strip, target.busy.split(","))))
        calling = Calling(Recipe("target", "", "", busy=busy), uses_random=True)
        self._executor = executor.with_setup(
            Setup(traits, calling, Start.LATE if facts["has_threads"] else Start.FORKED)
        )
        self._fates: set[Fate] = set()
        self._touches_something = False

    def learn(self) -> tuple[Learned, list[Schedule]]:
        """Returns what was learned, and for each operation the shortest schedule in which it succeeds with no rival."""
        runs = [self._first_success(number) for number in range(len(self._target.operations))]
        if self._target.observe:
            self._check_observe(runs)
        setup = self._executor.setup
        traits = replace(setup.traits, fates=frozenset(self._fates))
        calling = replace(setup.calling, late_imports=self._find_late_imports())
        notes = () if self._target.observe else (_NOT_OBSERVED,)
        idle = "No operation uses a file or a server of the run, so none can meet another. Do they use {path}?"
        doubts = () if self._touches_something or not self._executor.can_trace else (idle,)
        return Learned(replace(setup, traits=traits, calling=calling), False, notes, doubts), runs

    def _first_success(self, number: int) -> Schedule:
        """Returns the shortest schedule in which operation `number` succeeds, or raises UsageError if there is none.

        The operation is tried alone, and then after each other operation, since a read may need a write before it.
        """
        others = [other for other in range(len(self._target.operations)) if other != number]
        runs: list[Schedule] = [(Action("work", "A", operation=number),)]
        runs += [(Action("work", "A", operation=other), Action("work", "B", operation=number)) for other in others]
        failures = []
        for actions in runs:
            with self._executor.trial(judged=False) as trial:
                reply = [finish(trial, action) for action in actions][-1]
                if reply.status == "worked" and not reply.error:
                    self._note_success(trial)
                    return actions
                failures.append(self._describe_failure(trial, reply))
        name = self._executor.traits.operations[number]
        after = " It fails after each of the others too." if others else ""
        raise self._usage_error(f"{name} fails when it runs alone.{after} It {failures[0]}")

    def _note_success(self, trial: Trial) -> None:
        self._fates |= trial.state.journal.temporaries.fates
        self._touches_something |= any(event.syscalls for event in trial.history)

    def _check_observe(self, runs: list[Schedule]) -> None:
        """Raises UsageError unless the user's `observe` gives a usable result after operations have run one at a time.

        `observe` reads what the operations have stored, so it may fail until all of them have run. But if it always
        failed, or always returned None, its results would always match, and every schedule would pass.
        """
        everything = tuple(replace(actions[-1], worker=name) for actions, name in zip(runs, WORKERS, strict=False))
        again = tuple(replace(action, worker=name) for action, name in zip(everything * 2, WORKERS, strict=False))
        has_returned = False
        for actions in dict.fromkeys([*runs, everything, again]):
            with self._executor.trial(judged=False) as trial:
                for action in actions:
                    finish(trial, action)
                result, complaint, _ = trial.world.look()
            if not complaint and result != "returns None":
                return
            has_returned |= not complaint
        if has_returned:
            raise UsageError(
                "--observe returns None and prints nothing after the operations have run one at a time, so there is"
                " nothing to compare. Have it return what they have stored. If it only checks that, return True."
            )
        result = shortened(self._host.masked(result), 200)
        raise self._usage_error(
            f"--observe fails even after the operations have run one at a time: it {result}. {complaint}"
        )

    def _describe_failure(self, trial: Trial, reply: Reply) -> str:
        """Returns a description of how an operation failed, followed by the last lines of its output."""
        endings = {
            "waiting": f"has not ended after {trial.state.time:.0f} s",
            "hung": "runs on without ending or sleeping",
            "died": "ends its process without returning",
            "busy": f"{reply.result}, which --busy calls a refusal",
        }
        files = sorted(Path(self._host.sandbox.pipes).glob("*.std*"), key=lambda file: file.suffix, reverse=True)
        output = self._host.shareable("\n".join(file.read_text(errors="replace") for file in files))
        lines = [line for line in output.splitlines() if line.strip()]
        is_raised = not reply.error.lstrip("-").isdigit() or not lines
        message = joined(" ", (f"{endings.get(reply.status, reply.result)}.", reply.detail if is_raised else ""))
        return "\n  ".join(
            [message + (" Its output:" if lines else ""), *(each[:300] for each in lines[-_LINES_SHOWN:])]
        )

    def _find_late_imports(self) -> tuple[str, ...]:
        """Returns the standard modules that the operations import only when they run.

        The process from which workers are forked can then import them in advance. Also raises UsageError if --busy
        names an exception that is still unknown after the operations have run.
        """
        functions = [number for number, each in enumerate(self._target.operations) if not each.command]
        names: list[str] = []
        unknown = [
            each for each in self._executor.setup.calling.recipe.busy if not re.fullmatch(r"\d+|False|None", each)
        ]
        for number in functions:
            with self._executor.trial(judged=False) as trial:
                workers, path = trial.world.workers, trial.world.address_of("")
                before = set(workers.order("A", "modules") or ())
                if workers.order("A", "operate", number, path, "A") is not None:
                    names += [name for name in workers.order("A", "modules") or () if name not in before]
                unknown = workers.order("A", "unknown_exceptions", tuple(unknown)) or []
        if unknown:
            raise UsageError(f"--busy names {unknown[0]!r}, which is neither an exit status nor a known exception.")
        return tuple(name for name in dict.fromkeys(names) if name.partition(".")[0] in sys.stdlib_module_names)

    def _usage_error(self, message: str) -> UsageError:
        return explained(message, self._target, self._executor, self._withheld)


def learn_the_noise(executor: Executor, runs: list[Schedule]) -> None:
    """Runs each schedule in `runs` twice, to find the parts of its results that vary by chance, such as timestamps.

    Those parts are ignored when results are compared, and finding them first lets even a short search report them.
    Raises UsageError if the whole result of the user's `observe` varies, since nothing would be left to compare.
    """
    looks = []
    for actions in runs:
        whole = (*actions, Action(LOOK)) if executor.traits.has_observe else actions
        executor.serial.sample(whole, Variation())
        looks.append(executor.serial.sample(whole, _OTHER_RUN))
    if executor.traits.has_observe and all(map(noise.is_all_noise, looks)):
        first, second = (shortened(executor.host.masked(each), 200) for each in looks[0])
        raise UsageError(
            f"--observe gives nothing to compare. After one serial run it {first}, and after the same run again it"
            f" {second}. Have it show what the operations have stored, without times or random names."
        )


def explained(message: str, target: Target, executor: Executor, withheld: Collection[str]) -> UsageError:
    """Returns the error for code that fails with no rival, with hints about what the workers' environment lacks.

    The workers may lack variables, files or servers that the code finds when it runs from the user's shell.
    """
    host = executor.host
    message = host.masked(message)
    commands = " ".join(each.command for each in target.routines)
    given = {each.partition("=")[0] for each in target.env}
    named = {*_IN_A_COMMAND.findall(commands), *(first or second for first, second in _UNSET.findall(message))}
    unset = sorted(name for name in named - given - {*withheld, *os.environ} if f"{name}=" not in commands)
    hints = [f"The workers have no variable {name}. Export it, or pass --env {name}=VALUE." for name in unset]
    if kept_back := sorted(set(withheld) - given):
        hints.append(
            f"The workers do not get your {', '.join(kept_back)}, which could lead to a real server. If it needs one,"
            f" pass --env {kept_back[0]}=VALUE. With --needs postgres, {{path}} there is a throwaway server's URL."
        )
    if "~" in message or "HOME" in message + commands:
        hints.append("The workers' HOME is an empty folder. Fill it with --prepare, or pass --env HOME=FOLDER.")
    if _IS_MISSING.search(message) and target.operations:
        hints.append("Operations run in {path}, a fresh folder, and not in yours. Fill it with --prepare.")
    if host.guard.network.has_missed_a_server:
        hints.append(f"It connects to a server that is not there. {NEEDS_A_SERVER}")
    hints += [f"It uses {spot.name}. {spot.advice}".strip() for spot in executor.blind_spots if spot.outlasts]
    return UsageError("\n".join([message, *hints]))


def _name_of(operation: Target, secrets: Secrets) -> str:
    command = " ".join(secrets.mask(operation.command).split())
    return shortened(command, _LONGEST_NAME) or operation.name.rpartition(":")[2]


def _short_names(names: list[str]) -> tuple[str, ...]:
    """Returns the names, with a number added to any name that occurs more than once."""
    return tuple(f"{name} #{number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1))
