"""Helpers that the tests share to write schedules, run them on real workers, and run the command line.

Supervisor processes import this file too, in order to run the functions that take a `fixture`.
"""

import io
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from lockfuzz import api
from lockfuzz.campaign.campaign import Campaign
from lockfuzz.campaign.parallel import run_request
from lockfuzz.cli.arguments import run as run_command
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.history import Action, Fault, Point
from lockfuzz.data.settings import Bounds
from lockfuzz.strategies.goals import Goals
from lockfuzz.triage.write_up import write_up

SUITE = Path(__file__).parent
NEW_PROCESS = ("/usr/bin/env",)  # A `prefix` for `cli` that only makes the command start afresh.
# This script runs a command in which one system call always fails with EPERM, as it does in a locked-down container.
_DENYING = """
import os, platform, sys
from lockfuzz.worker.confine import confine
from lockfuzz.world.kernel import numbers, seccomp as bpf
number = numbers.NUMBERS[platform.machine()][sys.argv[1]]
assert not confine(b"".join(bpf._load(0) + bpf._when(number, bpf._fail(1)) + bpf._ALLOW))
os.execv(sys.argv[2], sys.argv[2:])
"""


def denying(system_call):
    """Returns a `prefix` for `cli` that makes the named system call fail with EPERM."""
    return sys.executable, "-c", _DENYING, system_call


def lock(name):
    """Returns the target for a lock in suite/locks/. For example, `twins:Counted` is `Counted` in twins.py."""
    file, _, inside = name.partition(":")
    return f"{SUITE / 'locks' / file}.py:{inside}"


def _point(text):
    name, _, nth = text.partition("#")
    return Point(name, int(nth or 1))


def step(kind, worker="", *, pause=None, fail=None, **fields):
    """Returns one action of a schedule.

    For example, `pause="open#2"` pauses the call before its second `open`, and `fail="write ENOSPC"` makes its first
    `write` fail with ENOSPC.
    """
    fault = fail and Fault(_point(fail.split()[0]), fail.split()[1])
    return Action(kind, worker, pause=pause and _point(pause), fault=fault, **fields)


def acquire(worker, **fields):
    return step("acquire", worker, **fields)


def release(worker, **fields):
    return step("release", worker, **fields)


def kill(worker, how="SIGKILL"):
    return step("crash", worker, how=how)


def probes(worker, **fields):
    """Returns three tries at the lock by one worker, which is how many refusals it takes to break `frees-up`."""
    return [step("probe", worker, **fields)] * 3


class ScheduleRun:
    """The outcome of one schedule: its history, its findings, and the traits that were learned about the lock."""

    def __init__(self, history, findings, traits):
        self.history = history
        self.findings = findings
        self.traits = traits

    @property
    def broken(self):
        """Lists each finding as a tuple of its invariant and its hazards."""
        return [(finding.invariant, *finding.hazards) for finding in self.findings]

    @property
    def said(self):
        """Lists the replies to each step as one string, such as "A released, B held"."""
        return [", ".join(f"{reply.worker} {reply.status}" for reply in event.replies) for event in self.history]


def _run_schedule(fixture, report, schedule):
    trial = fixture.executor.run(schedule, detailed=True)
    blank, traits, folder = fixture.blank_finding(), fixture.executor.traits, fixture.workspace.working_folder
    findings = [write_up(blank, case, frozenset(), fixture.executor, folder) for case in trial.cases]
    return ScheduleRun(trial.history, findings, traits)


def run_schedule(target, *schedule, **options):
    """Runs one schedule on real workers, and returns a `ScheduleRun`.

    A step that is impossible when its turn comes, such as `work` by a worker that holds nothing, is left out of the
    history.
    """
    return run_request(
        _run_schedule, plan_check(target, options_from(**options), Config()), schedule, keep_fixture=True
    )


def check(target, **options):
    """Runs `lockfuzz.check` until a count of schedules is reached, so that a slow machine tries the same schedules."""
    return api.check(target, **{"jobs": 1, "budget": 300, "schedules": 1500, **options})


def stopping_at_the_floor():
    """Returns a context in which a campaign spends no spare runs on bounds above its floor."""
    return patch("lockfuzz.strategies.lanes._CHEAP_RUNS", 0)


def _goal(goals, steps, pauses, faults):
    goal = goals.within(Bounds(workers=0, calls=0, pauses=pauses, faults=faults))
    return goal._replace(claim=replace(goal.claim, steps=steps))


def run_briefly(fixture, report, settings, bounds=()):
    """Runs a campaign that stops at its floor. Any `bounds` take the place of that floor."""
    with stopping_at_the_floor(), ExitStack() as stack:
        if bounds:
            stack.enter_context(patch.object(Goals, "floor", lambda goals, _: [_goal(goals, *each) for each in bounds]))
        return Campaign(fixture, settings, time.monotonic(), report).run()


def check_within(target, *bounds, **options):
    """Tries every schedule within each of the bounds, which are counts of steps, pauses and faults.

    The result is a pass only if all those bounds were covered. With `schedules`, the usual searches follow.
    """
    plan = plan_check(target, options_from(**{"budget": 300, "schedules": 0, **options}), Config())
    return run_request(run_briefly, plan, plan.settings, bounds)


def check_floor(target, **options):
    """Tries what a pass needs, and spends no spare runs on larger bounds before any `schedules`."""
    return check_within(target, **options)


def keys(result):
    """Returns the set of a result's findings, each as a tuple of its invariant and its hazards."""
    return {(finding.invariant, *finding.hazards) for finding in result.findings}


def command_line(*arguments):
    return [sys.executable, "-m", "lockfuzz", *map(str, arguments)]


def _run_here(arguments):
    with patch("signal.signal"), redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
        try:
            status = run_command(arguments)
        except SystemExit as ending:
            status = ending.code
    return subprocess.CompletedProcess(arguments, status, output.getvalue(), errors.getvalue())


def cli(folder, *arguments, prefix=(), **environment):
    """Runs the `lockfuzz` command in a folder, and returns the completed process.

    Without a `prefix`, the command runs in the test's own process, which saves a second or so. The test fails if the
    command prints a traceback, since Python then exits with 1, which is also the status for a bug.
    """
    if prefix:
        done = subprocess.run(
            [*prefix, *command_line(*arguments)],
            cwd=folder,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
        )
    else:
        with chdir(folder), patch.dict(os.environ, environment):
            done = _run_here(list(map(str, arguments)))
    assert "Traceback" not in done.stdout + done.stderr, done.stdout + done.stderr
    return done


def run_pytest(folder, source, *arguments):
    """Runs pytest in a folder on a test file with the given source, and returns its standard output."""
    (folder / "test_mine.py").write_text(source)
    (folder / "pytest.ini").write_text("")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout


def summary(folder, reports="reports"):
    """Returns the parsed summary.json of the latest run in a folder."""
    return json.loads((folder / reports / "latest" / "summary.json").read_text())
