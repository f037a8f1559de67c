"""`lockfuzz.check`, `lockfuzz.race` and `lockfuzz.replay`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockfuzz.campaign import requests
from lockfuzz.campaign.messages import SupervisorLost
from lockfuzz.campaign.parallel import point_out_unused, run_check, run_request
from lockfuzz.campaign.pool import POOL
from lockfuzz.config.options import Options, options_among
from lockfuzz.config.planning import plan_checks, plan_replay
from lockfuzz.config.pyproject import load_config
from lockfuzz.data.errors import UsageError
from lockfuzz.data.finding import Accepted, Finding
from lockfuzz.data.results import Replay, Result
from lockfuzz.data.settings import Plan
from lockfuzz.data.verdict import merge
from lockfuzz.report.files import parse_finding, read_finding
from lockfuzz.report.folder import RunFolder, new_run

Lock = str | Callable[..., object]
Names = str | Iterable[str]
Folder = str | os.PathLike[str]
Paths = Folder | Sequence[Folder]
Routine = str | Callable[..., object]
Refusals = str | int | type[BaseException] | Sequence[str | int | type[BaseException]]

_DEPTH_OF_A_FINDING = 4  # reports/<run>/findings/ is in the project

# Where else a target's file may be: the root of the pytest session, if there is one.
EXTRA_ROOTS: list[Path] = []


def check(
    target: Lock | None = None,
    *,
    command: str | None = None,
    driver: str | None = None,
    hazards: Names | None = None,
    promise: Names = (),
    no_promise: Names = (),
    accepted: Iterable[Accepted] = (),
    budget: float | None = None,
    schedules: int | None = None,
    until_bug: bool = False,
    seed: int | None = None,
    jobs: int | None = None,
    search: str = "stateful",
    dir: Folder | None = None,
    reports: Folder | None = None,
    call: str | None = None,
    acquire: str | None = None,
    release: str | None = None,
    busy: str | None = None,
    lease: float | None = None,
    needs: str | None = None,
    ready: str | None = None,
    env: Names | Mapping[str, str] | None = None,
    setup: str | None = None,
    argv: str | None = None,
    private: Paths | None = None,
    allow: Paths | None = None,
    beside: Lock | None = None,
    beside_path: Folder | None = None,
    dsn: str | None = None,
    pooler: bool | None = None,
) -> Result:
    """Search for schedules that break a lock: a class, a function, or a name as on the command line.

    The arguments are those of `lockfuzz check`. Nothing is written unless `reports` names a folder.
    Raises UsageError for wrong input, or a target that cannot be driven.
    """
    return _search(target, options_among(locals()))


def race(
    *operations: Routine,
    command: str | Sequence[str] | None = None,
    prepare: Routine | None = None,
    observe: Routine | None = None,
    busy: Refusals | None = None,
    hazards: Names | None = None,
    promise: Names = (),
    no_promise: Names = (),
    accepted: Iterable[Accepted] = (),
    budget: float | None = None,
    schedules: int | None = None,
    until_bug: bool = False,
    seed: int | None = None,
    jobs: int | None = None,
    search: str = "stateful",
    dir: Folder | None = None,
    reports: Folder | None = None,
    needs: str | None = None,
    env: Names | Mapping[str, str] | None = None,
    setup: str | None = None,
    private: Paths | None = None,
    allow: Paths | None = None,
    dsn: str | None = None,
    pooler: bool | None = None,
) -> Result:
    """Search for schedules in which these operations give results that they never give one at a time.

    Each operation is a function, its name as on the command line, or a shell command. The other arguments are those
    of `lockfuzz race`. Raises UsageError for wrong input, or an operation that fails when it runs alone.
    """
    arguments = locals() | {
        "command": None,
        "race": (*operations, *([command] if isinstance(command, str) else command or ())),
    }
    return _search(None, options_among(arguments))


def _search(target: Lock | None, given: Options) -> Result:
    plans = plan_checks(target, given, load_config(), EXTRA_ROOTS)
    folder = RunFolder(Path(given.reports), new_run(plans[0].settings.seed, "quick")) if given.reports else None
    try:
        results = [point_out_unused(run_check(plan), plan.settings) for plan in plans]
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


def replay(
    finding: Folder | Finding | Mapping[str, Any],
    target: Lock | None = None,
    *,
    command: str | None = None,
    driver: str | None = None,
    race: Routine | Sequence[Routine] | None = None,
    prepare: Routine | None = None,
    observe: Routine | None = None,
    dir: Folder | None = None,
    call: str | None = None,
    acquire: str | None = None,
    release: str | None = None,
    busy: Refusals | None = None,
    lease: float | None = None,
    needs: str | None = None,
    ready: str | None = None,
    env: Names | Mapping[str, str] | None = None,
    setup: str | None = None,
    argv: str | None = None,
    private: Paths | None = None,
    allow: Paths | None = None,
    beside: Lock | None = None,
    beside_path: Folder | None = None,
    dsn: str | None = None,
    pooler: bool | None = None,
) -> Replay:
    """Run a finding's schedule again. It has `passed` if that no longer breaks the lock.

    `finding` is the path of a finding file, the content of one, or a finding from `check` or `race`.
    For a race, `race` gives the operations, unless they are the functions that the finding names.
    """
    given = options_among(locals())
    return replay_with(*prepare_replay(finding, target, given))


def prepare_replay(
    finding: Folder | Finding | Mapping[str, Any], target: object, given: Options
) -> tuple[Finding, Plan]:
    roots = list(EXTRA_ROOTS)
    if isinstance(finding, Mapping):
        finding = parse_finding(finding, "this")
    elif not isinstance(finding, Finding):
        roots += Path(os.path.abspath(finding)).parents[:_DEPTH_OF_A_FINDING]
        finding = read_finding(Path(finding))
    return finding, plan_replay(finding, target, given, load_config(), roots)


def replay_with(finding: Finding, plan: Plan) -> Replay:
    try:
        return run_request(requests.replay, plan, finding)
    except SupervisorLost as lost:
        return Replay(verdict="inconclusive", reason=f"The replay was lost: {lost}", finding=finding)


def serve_session(root: Path) -> None:
    EXTRA_ROOTS[:] = [root]
    POOL.keeps = True


def end_session() -> None:
    EXTRA_ROOTS.clear()
    POOL.close()
