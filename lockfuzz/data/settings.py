"""Defines the settings of a search. The command line, the configuration and the Python API all produce them."""

import hashlib
from dataclasses import dataclass

from lockfuzz.data.finding import Accepted, Finding
from lockfuzz.data.target import Target

SEARCHES = ("stateful", "machine", "exhaustive")
# A check with no budget ends as soon as it has the floor after the first number of seconds. At the second, it gives up.
USUAL_SECONDS, MOST_SECONDS = 30.0, 300.0
LONGEST_ALONE = 120.0  # With no budget, an operation of a race may take this many seconds when it runs alone.


@dataclass(frozen=True, slots=True, kw_only=True)
class Workspace:
    folder: str = ""  # From --dir. The sandbox is made inside it.
    sys_path: tuple[str, ...] = ()
    working_folder: str = ""
    dsn: str = ""  # The connection string of the user's own PostgreSQL server.
    pooler: bool = False  # Workers reach PostgreSQL through a connection pooler such as PgBouncer.


@dataclass(frozen=True, slots=True, kw_only=True)
class Bounds:
    """Limits the size of the schedules that the exhaustive search tries."""

    workers: int = 3
    calls: int = 2  # Each worker makes at most this many calls.
    pauses: int = 2
    faults: int = 1  # A schedule has at most this many uses of hazards other than pause.


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    hazards: frozenset[str] | None = None  # None means all that apply to the target.
    with_promised: bool = False  # The promised hazards are tried in addition to `hazards`.
    promise: frozenset[str] = frozenset()
    no_promise: frozenset[str] = frozenset()
    budget: float = 30.0
    ends_when_done: bool = False  # The user gave no budget, so `budget` is only when the check gives up.
    schedules: int | None = None  # The search stops after this many real schedules beyond the floor.
    until_bug: bool = False
    seed: int = 0
    search: str = "stateful"
    bounds: Bounds = Bounds()
    focus: tuple[str, ...] = ()
    job: tuple[int, int] = (0, 1)  # This job's index, and the number of jobs.
    shared_runs: str = ""  # The path of the file through which the jobs share their runs.
    epoch: int = 0  # The time of day at which the still clocks of such jobs start.
    accepted: tuple[Accepted, ...] = ()
    earlier: tuple[Finding, ...] = ()  # These findings of earlier runs are replayed before the search starts.
    examples: tuple[str, ...] | None = None  # Saved by a nightly run, for the random search. With None, none are saved.
    shard: int = 0  # This machine's number, when several share a run.
    budget_starts_at_the_floor: bool = False
    has_a_floor: bool = True  # If false, another search of the same run is to reach the floor.


@dataclass(frozen=True)
class Plan:
    target: Target
    workspace: Workspace
    settings: Settings
    jobs: int = 1


def derived_seed(*parts: object) -> int:
    """Hashes the parts into a seed, so that each of a run's searches gets a different but repeatable seed."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:6], "big")
