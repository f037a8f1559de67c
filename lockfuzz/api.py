"""Defines the public functions `check`, `race` and `replay`, which run lockfuzz from Python code."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from lockfuzz.campaign import requests
from lockfuzz.campaign.messages import SupervisorLost
from lockfuzz.campaign.parallel import note_unused_acceptances, run_check, run_request
from lockfuzz.campaign.pool import POOL
from lockfuzz.config.keywords import CheckKeywords, Folder, Lock, RaceKeywords, ReplayKeywords, Routine, spelled_out
from lockfuzz.config.options import Options, options_from
from lockfuzz.config.planning import plan_checks, plan_replay
from lockfuzz.config.pyproject import Config, load_config
from lockfuzz.data.errors import UsageError
from lockfuzz.data.finding import Finding
from lockfuzz.data.results import Replay, Result
from lockfuzz.data.settings import Plan
from lockfuzz.data.verdict import merge
from lockfuzz.report.files import parse_finding, read_finding
from lockfuzz.report.folder import RunFolder, new_run
from lockfuzz.report.memory import run_folders

# A finding lies in PROJECT/reports/RUN/findings/. A replay looks for the lock's file in each of those four folders.
_DEPTH_OF_A_FINDING = 4
SESSION: dict[str, str] = {}  # Under pytest: its root folder, its reports folder, and the name of its run.


@spelled_out
def check(target: Lock | None = None, **keywords: Unpack[CheckKeywords]) -> Result:
    """Searches for schedules that break a lock, and returns the verdict with the findings.

        result = lockfuzz.check(MyLock, hazards=["pause", "crash"], budget=10)
        assert result.passed, str(result)

    A hazard is a family of faults, such as "crash" or "unlink". `lockfuzz list` shows them all. A finding is a bug if
    the lock promises to survive every hazard that the finding needs. Any other finding is a limit, which fails nothing.
    A bug raises no exception, so look at the result's `passed`, `verdict`, `bugs` and `limits`.

    The keywords are named after the flags of `lockfuzz check`. `[tool.lockfuzz]` in the nearest pyproject.toml applies
    too, and the keywords take priority over it.

    Give the lock in exactly one of three ways:
        target: A class, a function, or a name: "path/to/file.py:Name", "package.module:Name" or a bundled lock.
        command: A shell command that takes the lock on {path}, and runs {hold} while it holds the lock.
        driver: A shell command that starts a driver, which is a program that reads lock calls from its input.

    These keywords say what to search:
        hazards: The hazards to try. By default, all that apply are tried, except those of NFS and power loss.
        promise: Hazards that the lock must survive, in addition to the default ones, such as "pause" and "crash".
        no_promise: Hazards that the lock need not survive, even if it promises them by default.
        accepted: Known findings, each a `lockfuzz.Accepted`. They are still reported, but fail nothing.
        budget: How many seconds to search, including the time to shrink findings. By default, until it is done.
        schedules: Stop after this many schedules beyond the floor, which is the bounds that a pass needs.
        until_bug: Stop at the first bug, and try only the promised hazards.
        seed: The seed of the random choices. The default is 0.
        jobs: How many searches run in parallel. The default is one for each processor core.
        search: What follows the floor. "stateful" mixes systematic and random schedules, "machine" runs only
            random ones, and "exhaustive" tries every schedule within small bounds.
        reports: The folder in which to write a report. Without this keyword, no report is written.

    lockfuzz works out how to call a Python lock. These keywords tell it what it cannot guess:
        call: An expression that makes the lock object, such as "target(path, timeout=0)".
        acquire: The name of the method that acquires, or an expression such as "lock.create(os.getpid())".
        release: The name of the method that releases, or an expression, in which `handle` is what acquire returned.
            "exit" says that the lock is held until its process ends.
        busy: The names of the exceptions that mean that the lock is busy, separated by commas. The text "None"
            says that a result of None means busy.
        lease: The number of seconds after which the lock expires.
        ready: For a command without {hold}, a regular expression for the line that it prints once it holds.

    These keywords set up the worker processes:
        needs: "redis" or "postgres" starts a throwaway server, and the lock gets its URL instead of a path.
        dsn: The address of your own PostgreSQL server, to use instead of a throwaway one.
        pooler: Put PgBouncer, in transaction mode, between the workers and PostgreSQL.
        env: Environment variables, as a mapping or as "NAME=VALUE". In a value, {path} is the lock's path or URL.
        prepare: A function or a command that makes the files or data from which every schedule starts.
        setup: An expression to run once after the target is imported, such as "django.setup()".
        argv: The command line that the workers show in /proc and `sys.argv`.
        private: Paths outside the sandbox at which the workers find an empty folder, or no file.
        allow: Paths or "HOST:PORT" addresses that the workers may really use. They must have no part in the lock.
        dir: The folder in which to make the sandboxes, which decides what file system is tested.

    These keywords test an upgrade, in which some workers run a second lock on the same resource:
        beside: The second lock, as a class, a function, a name or a command.
        beside_path: A folder with another version of the lock, which comes first on those workers' import path.

    Raises `UsageError` for wrong input, or if lockfuzz finds no way to call the target.
    """
    return _search(target, options_from(**keywords))


@spelled_out
def race(*operations: Routine, command: str | Sequence[str] | None = None, **keywords: Unpack[RaceKeywords]) -> Result:
    """Searches for schedules in which operations give results that they never give when they run one at a time.

        result = lockfuzz.race(put, collect, prepare=init, observe=listing)
        assert result.passed, str(result)

    The operations need no lock and no assertion. Each worker process runs one of them, and lockfuzz pauses and kills
    the workers at their system calls. An operation's result is what it returns, the class of what it raises, or its
    exit status. A bug raises no exception, so look at `passed` in the `Result` that this function returns.

    These arguments describe the race:
        operations: Up to eight operations. Each is a function, a name such as "path/to/file.py:name" or
            "package.module:name", or a shell command. A single operation races against itself.
        command: One or more shell commands to add to the operations.
        prepare: A function or a command that makes the files or data from which every schedule starts.
        observe: A function or a command that runs after the operations have ended, and returns or prints what
            they left behind. Without it, only the operations' own results are compared.
        busy: The exceptions or exit statuses with which an operation refuses to run while another is under way.
        focus: Globs of the only paths at whose calls an operation is paused or killed.

    A function takes `(path)` or `(path, worker)`, and a command may contain {path} and {worker}. The path is a fresh
    folder, or the server's URL if `needs` is given. The worker is a letter that differs for each process.

    The other keywords mean the same as in `lockfuzz.check`, except that `search` cannot be "exhaustive". Raises
    `UsageError` for wrong input, or for an operation that fails both alone and after each of the others.
    """
    commands = [command] if isinstance(command, str) else command or ()
    return _search(None, options_from(race=(*operations, *commands), **keywords))


def _search(target: Lock | None, given: Options) -> Result:
    """Checks the target once for each of its entries in pyproject.toml, and merges the results."""
    plans = plan_checks(target, given, project())
    folder = RunFolder(Path(given["reports"]), new_run(plans[0].settings.seed, "quick")) if given["reports"] else None
    try:
        results = [note_unused_acceptances(run_check(plan), plan.settings) for plan in plans]
    except BaseException:
        if folder:
            folder.discard()
        raise
    result = results[0] if len(results) == 1 else merge(results, side_by_side=False)
    if folder:
        folder.run = replace(folder.run, targets=tuple(results))
        try:
            folder.finish()
        except UsageError as error:
            raise UsageError(f"{error}\n\n{result}") from None
    return result


@spelled_out
def replay(
    finding: Folder | Finding | Mapping[str, Any], target: Lock | None = None, **keywords: Unpack[ReplayKeywords]
) -> Replay:
    """Runs the schedule of a finding again, and returns whether the schedule still breaks the lock or the race.

        replay = lockfuzz.replay("finding.json", MyLock)
        assert replay.passed, str(replay)

    The `verdict` of the returned `Replay` is "passed" if nothing breaks, and "failed" if the finding occurs again,
    even if it needs a hazard that the lock does not have to survive. It is "inconclusive" if the schedule cannot run,
    or breaks only sometimes.

    These arguments say what to replay:
        finding: The path of a finding file, the parsed JSON of such a file, or a `Finding` from `check` or `race`.
        target: The lock to run the schedule on. By default, the lock that the finding names is imported, so pass
            your own for a finding that you do not trust.
        race: The operations of a race. Leave them out if they are all functions that the finding names.

    The other keywords mean the same as in `lockfuzz.check` and `lockfuzz.race`. A replay never takes a shell command,
    an expression or an environment variable from a finding. So pass `command`, `call`, `prepare`, `env` and the like
    again, unless the configuration has them.

    Raises `UsageError` if the finding is not valid, or if such an argument is missing.
    """
    return replay_with(*prepare_replay(finding, target, options_from(**keywords)))


def prepare_replay(
    finding: Folder | Finding | Mapping[str, Any], target: object, given: Options
) -> tuple[Finding, Plan]:
    roots: Sequence[Path] = ()
    if isinstance(finding, Mapping):
        finding = parse_finding(finding, "this")
    elif not isinstance(finding, Finding):
        roots = Path(os.path.abspath(finding)).parents[:_DEPTH_OF_A_FINDING]
        _refuse_a_stale_path(Path(finding))
        finding = read_finding(Path(finding))
    return finding, plan_replay(finding, target, given, project(*roots))


def _refuse_a_stale_path(path: Path) -> None:
    """Raises UsageError if a path through `latest` is gone because a newer run lacks a finding of an earlier run."""
    run = path.parent.parent
    if run.name == "latest" and not path.exists():
        copies = [each / "findings" / path.name for each in run_folders(run.parent)]
        if newest := max((each for each in copies if each.exists()), default=None):
            raise UsageError(f"the latest run does not have {path.name}. An earlier run has it: {newest}")


def replay_with(finding: Finding, plan: Plan) -> Replay:
    try:
        return run_request(requests.replay, plan, finding)
    except SupervisorLost as lost:
        return Replay(verdict="inconclusive", reason=f"The replay was lost: {lost}", finding=finding)


def project(*roots: Path) -> Config:
    """Returns the configuration, with a target's file also looked for in pytest's root folder and in `roots`."""
    return replace(load_config(), other_roots=(Path(SESSION["root"]), *roots) if SESSION else roots)


def serve_session(root: Path, reports: str | None, run: str) -> None:
    SESSION.update(root=str(root), reports=reports or "", run=run)
    POOL.keeps = True


def end_session() -> None:
    SESSION.clear()
    POOL.close()
