"""`lockfuzz.check` and `lockfuzz.replay`."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from . import jobs
from .config import check_accepted, load_config
from .errors import UsageError, unknown
from .hazards import hazard_names
from .options import Options
from .plan import Plan, plan_check, plan_replay
from .report.files import parse_finding, read_finding
from .report.folder import RunFolder, new_run
from .results import Accepted, Finding, Replay, Result
from .runner import point_out_unused, run_check, run_job
from .settings import SEARCHES
from .supervisor import POOL, SupervisorLost

Lock = str | Callable[..., object]
Names = str | Iterable[str]
Folder = str | os.PathLike[str]

# Where else a target's file may be: the root of the pytest session, if there is one.
EXTRA_ROOTS: list[Path] = []


def check(
    target: Lock | None = None,
    *,
    command: str | None = None,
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
    dsn: str | None = None,
    pooler: bool | None = None,
) -> Result:
    """Search for schedules that break a lock: a class, a function, or a name as on the command line.

    The arguments are those of `lockfuzz check`. Nothing is written unless `reports` names a folder.
    Raises UsageError for wrong input, or a target that cannot be driven.
    """
    given = options_from(
        command=command,
        hazards=hazards,
        promise=promise,
        no_promise=no_promise,
        accepted=accepted,
        budget=budget,
        schedules=schedules,
        until_bug=until_bug,
        seed=seed,
        jobs=jobs,
        search=search,
        dir=dir,
        call=call,
        acquire=acquire,
        release=release,
        busy=busy,
        lease=lease,
        dsn=dsn,
        pooler=pooler,
    )
    plan = plan_check(target, given, load_config(), EXTRA_ROOTS)
    folder = RunFolder(Path(reports), new_run(plan.settings.seed, "quick")) if reports else None
    try:
        result = point_out_unused(run_check(plan), plan.settings)
        if folder:
            folder.record(result)
            folder.finish()
    finally:
        if folder and not folder.run.targets:
            folder.discard()
    return result


def replay(
    finding: Folder | Finding | Mapping[str, Any],
    target: Lock | None = None,
    *,
    command: str | None = None,
    dir: Folder | None = None,
    call: str | None = None,
    acquire: str | None = None,
    release: str | None = None,
    busy: str | None = None,
    lease: float | None = None,
    dsn: str | None = None,
    pooler: bool | None = None,
) -> Replay:
    """Run a finding's schedule again. It has `passed` if that no longer breaks the lock.

    `finding` is the path of a finding file, the content of one, or a finding from `check`.
    """
    given = options_from(
        command=command,
        dir=dir,
        call=call,
        acquire=acquire,
        release=release,
        busy=busy,
        lease=lease,
        dsn=dsn,
        pooler=pooler,
    )
    return replay_with(*prepare_replay(finding, target, given))


def prepare_replay(
    finding: Folder | Finding | Mapping[str, Any], target: object, given: Options
) -> tuple[Finding, Plan]:
    roots = list(EXTRA_ROOTS)
    if isinstance(finding, Mapping):
        finding = parse_finding(finding, "this")
    elif not isinstance(finding, Finding):
        roots += Path(os.path.abspath(finding)).parents[:4]  # reports/<run>/findings/ is in the project
        finding = read_finding(Path(finding))
    return finding, plan_replay(finding, target, given, load_config(), roots)


def replay_with(finding: Finding, plan: Plan) -> Replay:
    try:
        return run_job(jobs.replay, plan, finding)
    except SupervisorLost as lost:
        return Replay(verdict="inconclusive", reason=f"The replay was lost: {lost}", finding=finding)


def serve_session(root: Path) -> None:
    EXTRA_ROOTS[:] = [root]
    POOL.keeps = True


def end_session() -> None:
    EXTRA_ROOTS.clear()
    POOL.close()


def options_from(**given: Any) -> Options:
    """Check a caller's arguments, and put them as the engine wants them."""
    for name in ("budget", "lease", "schedules", "jobs"):
        kinds = (int,) if name in ("schedules", "jobs") else (int, float)
        if (value := given.get(name)) is not None and not (type(value) in kinds and 0 < value < math.inf):
            raise UsageError(f"{name} must be a {'whole ' * (kinds == (int,))}number above 0, not {value!r}.")
    if given.get("search") not in (*SEARCHES, None):
        raise unknown("search", given["search"], SEARCHES)
    for name in ("hazards", "promise", "no_promise"):
        if given.get(name) is not None:
            given[name] = hazard_names(given[name])
    given["accepted"] = tuple(map(check_accepted, given.get("accepted", ())))
    given["dir"] = os.fspath(given["dir"]) if given.get("dir") else None
    return Options(**{name: value for name, value in given.items() if value is not None})
