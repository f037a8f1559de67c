"""Lists known bugs in published locks and programs, and installs the versions that have them."""

import os
import shlex
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import package_index

from lockfuzz.config.options import Options
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.settings import Plan

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lockfuzz" / "known-bugs"


@dataclass(frozen=True)
class Bug:
    """Describes one known bug, which is one row of the scoreboard.

    The search is told only what to run. `hazards`, `invariant`, `at_least` and `cause` decide afterwards whether a
    finding is this bug.
    """

    row: int
    lock: str
    target: str
    package: str
    broken: str  # This version of the package has the bug.
    fixed: str  # This version of the package has the fix. It is empty if there is no such version.
    hazards: str  # A matching finding needs no hazards but these, which are separated by spaces.
    invariant: str
    # A matching finding must need this hazard, which tells the bug from another bug in the same version.
    at_least: str = ""
    cause: str = ""  # A matching finding's message or detailed timeline must match this regular expression.
    beside: str = ""
    call: str = ""
    lease: float | None = None
    routines: str = "prepare"  # Which of `prepare` and `observe` a file in known_races/ defines.


def _adapter(name: str) -> str:
    return f"{HERE / 'known_locks.py'}:{name}"


def _race(name: str) -> str:
    """Returns the path of a file in known_races/, which defines `operation`."""
    return str(HERE / "known_races" / f"{name}.py")


_FILE = "filelock FileLock", "filelock", "filelock"
_SOFT = "filelock SoftFileLock", "filelock-soft", "filelock"
_FASTENERS = "fasteners InterProcessLock", "fasteners", "fasteners"
_SOFT_RW = "filelock SoftReadWriteLock", _adapter("SoftReadWriteLock"), "filelock"
_OLD_REDIS = "redis-py Lock", _adapter("RedisLock"), "redis", "2.10.6", "3.0.1"
_NODE = f"node {shlex.quote(str(HERE / 'proper_lockfile.js'))} {{path}} {{hold}}"
_MIGRATE = f"node-pg-migrate up -m {shlex.quote(str(HERE / 'known_races' / 'migrations'))}"
_KNEX = f"node {shlex.quote(str(HERE / 'known_races' / 'knex.js'))}"
_PYTHON = shlex.quote(sys.executable)
_DOWNLOAD = f"{_PYTHON} -m pip --isolated download -q --disable-pip-version-check --cache-dir cache -d {{worker}} demo"
_VIRTUALENV = (
    f"{_PYTHON} -m virtualenv -q --no-periodic-update --app-data app-data {{worker}}"
    " && {worker}/bin/python -c 'import pip'"
)

BUGS = (
    Bug(1, *_FILE, "3.0.0", "3.0.2", "pause", "one-holder"),
    Bug(
        2,
        "portalocker TemporaryFileLock",
        _adapter("TemporaryFileLock"),
        "portalocker",
        "3.2.0",
        "4.0.0",
        "pause",
        "one-holder",
    ),
    Bug(3, "pid PidFile", "pid", "pid", "2.2.4", "2.2.5", "", "one-holder"),
    Bug(4, "gunicorn Pidfile", _adapter("GunicornPidfile"), "gunicorn", "27.0.1", "", "pause", "one-holder"),
    Bug(5, "celery create_pidlock", _adapter("CeleryPidlock"), "celery", "5.7.0", "", "crash pause", "one-holder"),
    Bug(6, *_SOFT, "3.21.2", "3.22.0", "crash", "frees-up"),
    Bug(7, *_SOFT, "4.0.12", "4.1.0", "crash pause", "one-holder"),
    Bug(8, *_SOFT, "4.2.0", "4.2.1", "pause clock", "one-holder"),
    Bug(9, *_SOFT, "3.29.7", "3.30.0", "crash pid-reuse", "frees-up"),
    Bug(10, *_SOFT, "3.29.2", "3.29.3", "crash corrupt", "clean-calls"),
    Bug(11, *_SOFT, "3.29.7", "3.30.0", "errno clock", "one-holder"),
    Bug(12, *_SOFT, "4.2.0", "4.2.1", "alias same-process", "frees-up"),
    Bug(13, *_FILE, "3.29.7", "3.30.0", "errno", "frees-up"),
    Bug(14, *_FILE, "3.29.7", "3.30.0", "fork", "one-holder"),
    Bug(15, *_FILE, "3.10.7", "3.11.0", "thread", "one-holder"),
    Bug(16, "zc.lockfile LockFile", "zc-lockfile", "zc.lockfile", "1.2.0", "1.2.1", "fork", "frees-up"),
    Bug(17, *_FASTENERS, "0.20", "", "same-process", "one-holder"),
    Bug(18, *_FASTENERS, "0.20", "", "reenter", "last-release"),
    Bug(19, "npm proper-lockfile", _NODE, "proper-lockfile", "4.1.2", "", "crash clock pause", "one-holder"),
    Bug(20, "shell flock, then rm", "flock {path} sh -c '{hold}; rm {path}'", "", "", "", "", "one-holder"),
    # Rows 21 and 22 were reported upstream without a schedule that reproduces them.
    Bug(
        21,
        "filelock StrictSoftFileLock",
        _adapter("StrictSoftFileLock"),
        "filelock",
        "3.30.3",
        "3.31.0",
        "pause",
        "one-holder",
    ),
    Bug(22, *_SOFT, "4.2.5", "4.2.6", "crash pause", "one-holder"),
    Bug(23, *_SOFT, "4.0.12", "4.1.0", "errno pause", "one-holder", "errno"),
    Bug(24, *_SOFT_RW, "3.29.3", "3.29.4", "errno clock", "one-holder", cause="background.*utime fails"),
    Bug(25, *_SOFT_RW, "3.29.7", "3.30.0", "errno clock", "one-holder", cause="shared .write is cut short"),
    Bug(
        26, *_SOFT_RW, "3.29.4", "3.29.5", "pause clock", "one-holder", cause=r"release.*\n +\w  unlink.\S*write. = ok"
    ),
    Bug(27, *_OLD_REDIS, "crash pause", "frees-up", cause="before send PEXPIRE"),
    Bug(28, *_OLD_REDIS, "pause clock", "one-holder", cause="before send DEL"),
    Bug(
        29,
        "redis-py Lock",
        _adapter("EndlessRedisLock"),
        "redis",
        "8.1.0",
        "8.2.0",
        "disconnect",
        "frees-up",
        cause="release .*raises ConnectionError",
    ),
    Bug(
        30,
        "redis-py asyncio.Lock",
        _adapter("AsyncRedisLock"),
        "redis",
        "7.1.0",
        "7.2.1",
        "interrupt",
        "frees-up",
        cause="release .*raises CancelledError",
    ),
    Bug(31, *_FILE, "4.0.12", "4.1.0", "errno", "one-holder", cause="always gives ENOSYS"),
    Bug(
        32,
        "filelock SoftFileLease",
        _adapter("SoftFileLease"),
        "filelock",
        "3.32.0",
        "3.32.2",
        "errno",
        "frees-up",
        cause="thread fails",
    ),
    Bug(33, *_FILE, "3.29.4", "3.29.5", "mixed pause", "one-holder", "mixed", beside="flock"),
    Bug(34, *_SOFT_RW, "3.32.2", "4.0.0", "container crash pause", "frees-up", "container"),
    Bug(
        35,
        "diskcache Lock",
        "diskcache:Lock",
        "diskcache",
        "5.6.4",
        "",
        "clock",
        "one-holder",
        call='Lock(Cache(path), "k", expire=30)',
        lease=30,
    ),
    Bug(36, "fsspec simplecache", _race("fsspec_cache"), "fsspec", "2026.9.0", "", "crash pause", "serializable"),
    Bug(37, "Django FileBasedCache.incr", _race("django_counter"), "django", "5.2.20", "", "pause", "serializable"),
    Bug(
        38,
        "reflex update_json_file",
        _race("reflex_settings"),
        "reflex",
        "0.9.10",
        "0.10.1",
        "pause",
        "serializable",
        cause="observe -> returns",
        routines="prepare observe",
    ),
    Bug(39, "npm node-pg-migrate up", _MIGRATE, "node-pg-migrate", "5.10.0", "", "pause", "serializable"),
    Bug(
        40,
        "mlflow set_experiment",
        _race("mlflow_experiment"),
        "mlflow-skinny",
        "3.19.0",
        "",
        "pause",
        "serializable",
        cause="nightly.*nightly",
        routines="observe",
    ),
    Bug(41, "pip download", _DOWNLOAD, "pip", "23.3", "23.3.1", "pause", "serializable", cause="cache/http"),
    Bug(42, "virtualenv", _VIRTUALENV, "virtualenv", "20.0.24", "20.0.26", "pause", "serializable", cause="app-data"),
    Bug(43, "npm knex migrate.latest", _KNEX, "knex", "0.21.12", "", "pause", "serializable", cause="admin.*admin"),
)


def install(bug: Bug, version: str) -> Path:
    """Installs a version of the bug's package into the cache, unless it is there already, and returns its folder."""
    if not bug.package:
        return CACHE
    if bug.target in (_NODE, _MIGRATE, _KNEX):
        return install_from_npm(f"{bug.package}@{version}", *([] if bug.target == _NODE else ["pg@8"]))
    return install_from_pypi(f"{bug.package}=={version}")


def install_from_pypi(requirement: str) -> Path:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", "--target"]
    return _install_once(pip, requirement)


def install_from_npm(*requirements: str) -> Path:
    return _install_once(["npm", "install", "--silent", "--prefix"], *requirements)


def _install_once(installer: list[str], *requirements: str) -> Path:
    folder = CACHE / requirements[0]
    if not folder.is_dir():
        draft = CACHE / f"{requirements[0]}.{os.getpid()}"
        subprocess.run([*installer, draft, *requirements], check=True)
        draft.rename(folder)
    return folder


def plan_for(bug: Bug, version: str, options: Options) -> Plan:
    """Installs a version of the bug's package, and returns the plan that checks that version."""
    folder = install(bug, version)
    if "{hold}" in bug.target:
        prefix = f"NODE_PATH={shlex.quote(str(folder / 'node_modules'))} " if bug.package else ""
        return plan_check(None, Options(options, command=prefix + bug.target), Config())
    if bug.target == _MIGRATE:
        # node-pg-migrate exits with 1 both when its lock is taken and when it fails. This wrapper tells the two apart
        # by the message, and exits with 75 when the lock is taken.
        run = f"{shlex.quote(str(folder / 'node_modules/.bin'))}/{bug.target}"
        command = (
            f'said=$({run} 2>&1) && exit; case $said in *"already running"*) exit 75;; esac; echo "$said" >&2; exit 1'
        )
        options = Options(options, race=(command,), busy="75", needs="postgres", env=("DATABASE_URL={path}",))
        return plan_check(None, options, Config())
    if bug.target == _KNEX:
        first, latest, show = (f"{_KNEX} {word} {{path}}" for word in ("up", "latest", "show"))
        options = Options(options, race=(latest,), prepare=first, observe=show, busy="75", needs="postgres")
        return plan_check(None, Options(options, env=(f"NODE_PATH={folder / 'node_modules'}",)), Config())
    if bug.target in (_DOWNLOAD, _VIRTUALENV):
        options = Options(options, race=(bug.target,), env=(f"PYTHONPATH={folder}",))
        if bug.target == _DOWNLOAD:
            index = package_index.address()
            command = f"{bug.target} -i http://{index}/simple --trusted-host 127.0.0.1"
            options = Options(options, race=(command,), allow=(index,))
        return plan_check(None, options, Config())
    if bug.invariant == "serializable":
        routines = {name: f"{bug.target}:{name}" for name in bug.routines.split()}
        options = Options(options, race=(f"{bug.target}:operation",), **routines)
    options = Options(options, beside=bug.beside or None, call=bug.call or None, lease=bug.lease)
    plan = plan_check(None if options["race"] else bug.target, options, Config())
    return replace(plan, workspace=replace(plan.workspace, sys_path=(str(folder), *plan.workspace.sys_path)))
