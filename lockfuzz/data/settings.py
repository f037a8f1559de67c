"""Defines the settings of a search. The command line, the configuration and the Python API all produce them."""

import hashlib
from dataclasses import dataclass

from lockfuzz.data.finding import Accepted, Finding
from lockfuzz.data.target import Target

SEARCHES = ("stateful", "machine", "exhaustive")


@dataclass(frozen=True, slots=True, kw_only=True)
class Workspace:
    """Describes the surroundings in which a target runs: its folders, its import path and its database server."""

    folder: str = ""  # The sandbox is made inside this folder, if the user gave one with --dir.
    sys_path: tuple[str, ...] = ()
    working_folder: str = ""
    dsn: str = ""  # This is the connection string of the user's own PostgreSQL server, if there is one.
    pooler: bool = False  # If true, workers reach PostgreSQL through a connection pooler such as PgBouncer.


@dataclass(frozen=True, slots=True, kw_only=True)
class Bounds:
    """Limits the size of the schedules that the exhaustive search tries."""

    workers: int = 3
    calls: int = 2  # Each worker makes at most this many calls.
    pauses: int = 2
    faults: int = 1  # A schedule has at most this many uses of hazards other than pause.
    reduce: bool = True  # If true, the systematic searches skip schedules that are equivalent to others.


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """Says which hazards a search tries, which of them the lock must survive, and when the search stops."""

    hazards: frozenset[str] | None = None  # These hazards are tried. None means all hazards that apply to the target.
    # If true, the hazards that the lock must survive are tried in addition to those in `hazards`.
    with_promised: bool = False
    promise: frozenset[str] = frozenset()
    no_promise: frozenset[str] = frozenset()
    budget: float = 30.0
    # The search stops after this many schedules, not counting the initial set of short ones. 0 means no limit.
    schedules: int = 0
    until_bug: bool = False
    seed: int = 0
    search: str = "stateful"
    bounds: Bounds = Bounds()
    shared_notes: str = ""  # The jobs of an exhaustive search share what they learn through the file at this path.
    # Parallel searches use the file at this path to agree on which of them runs which of the initial short schedules.
    shared_claims: str = ""
    accepted: tuple[Accepted, ...] = ()
    earlier: tuple[Finding, ...] = ()  # These findings of earlier runs are replayed before the search starts.
    # The random search starts from these schedules, which an earlier nightly run saved. If this is None, the search
    # starts from no saved schedules and saves none for the next run.
    examples: tuple[str, ...] | None = None
    shard: int = 0  # This is the number of this machine, when several machines share a run.
    # If true, the time budget starts to count only after the sweep, the fixed set of short schedules that runs first.
    budget_starts_after_sweep: bool = False
    # Parallel searches split the sweep, the fixed set of short schedules that runs first. The pair holds the index of
    # this search's part and the number of parts. With None, this search leaves the sweep to other searches.
    sweep_part: tuple[int, int] | None = (0, 1)


@dataclass(frozen=True)
class Plan:
    """Holds everything that is needed to check one target."""

    target: Target
    workspace: Workspace
    settings: Settings
    jobs: int = 1


def derived_seed(*parts: object) -> int:
    """Hashes the parts into a seed, so that each of a run's searches gets a different but repeatable seed."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:6], "big")
