"""How to search. Every way in (the command line, the configuration, the Python functions) ends here."""

import hashlib
from dataclasses import dataclass

from lockfuzz.data.finding import Accepted, Finding
from lockfuzz.data.target import Target

SEARCHES = ("stateful", "machine", "exhaustive")


@dataclass(frozen=True, slots=True, kw_only=True)
class Workspace:
    """Where a target runs."""

    folder: str = ""
    sys_path: tuple[str, ...] = ()
    working_folder: str = ""
    dsn: str = ""
    pooler: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Bounds:
    """Of the exhaustive search."""

    workers: int = 3
    calls: int = 2  # for each worker
    pauses: int = 2
    faults: int = 1  # uses of any hazard but pause
    reduce: bool = True  # The sweep heeds this one too.


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    hazards: frozenset[str] | None = None  # None for all that apply
    with_promised: bool = False  # try the promised hazards beside those named
    promise: frozenset[str] = frozenset()
    no_promise: frozenset[str] = frozenset()
    budget: float = 30.0
    schedules: int = 0  # stop after so many beyond the sweep; 0 for no limit
    until_bug: bool = False
    seed: int = 0
    search: str = "stateful"
    bounds: Bounds = Bounds()
    shared_notes: str = ""  # the file through which the jobs of an exhaustive search tell each other what they learn
    shared_claims: str = ""  # the file in which jobs agree on who takes which part of the sweep
    accepted: tuple[Accepted, ...] = ()
    earlier: tuple[Finding, ...] = ()  # replayed before the search
    examples: tuple[str, ...] | None = None  # from the last night; None if the search keeps none
    shard: int = 0  # which of several machines this is
    sweep_is_extra: bool = False  # the budget begins only after it
    sweep_part: tuple[int, int] | None = (0, 1)  # which of how many parts of the sweep to run; None leaves it to others


@dataclass(frozen=True)
class Plan:
    """All that a campaign needs."""

    target: Target
    workspace: Workspace
    settings: Settings
    jobs: int = 1


def derived_seed(*parts: object) -> int:
    """A seed of its own for each job, shard and campaign."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:6], "big")
