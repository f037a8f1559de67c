"""What a user can set, from the command line, the configuration or Python, and how those combine."""

import re
import secrets
from dataclasses import dataclass, fields, replace

from .errors import UsageError, unknown
from .results import Accepted
from .settings import Bounds

# Each profile's seconds for one target.
PROFILES = {"quick": 30.0, "nightly": 600.0}
QUICK_SEED = 0


@dataclass(frozen=True, kw_only=True)
class Options:
    """None, or empty, where nothing was said."""

    hazards: frozenset[str] | None = None
    promise: frozenset[str] = frozenset()
    no_promise: frozenset[str] = frozenset()
    accepted: tuple[Accepted, ...] = ()
    budget: float | None = None
    schedules: int | None = None
    until_bug: bool | None = None
    seed: int | None = None
    profile: str | None = None
    shard: tuple[int, int] | None = None
    jobs: int | None = None
    search: str | None = None
    bounds: Bounds | None = None
    dir: str | None = None
    reports: str | None = None
    dsn: str | None = None
    pooler: bool | None = None
    command: str | None = None
    call: str | None = None
    acquire: str | None = None
    release: str | None = None
    busy: str | None = None
    lease: float | None = None

    def over(self, weaker: "Options") -> "Options":
        """Promises and accepted findings add up; for the rest, ours win."""
        said = {each.name: value for each in fields(self) if (value := getattr(self, each.name)) is not None}
        said["promise"] = (weaker.promise - self.no_promise) | self.promise
        said["no_promise"] = (weaker.no_promise - self.promise) | self.no_promise
        said["accepted"] = self.accepted + weaker.accepted
        return replace(weaker, **said)

    def with_seed(self) -> "Options":
        if self.seed is not None:
            return self
        return replace(self, seed=secrets.randbelow(2**31) if self.profile == "nightly" else QUICK_SEED)


def parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= 10_000:
        raise UsageError(f"a shard is I/N with I from 1 to N, such as 2/4, not {text!r}.")
    return int(found[1]), int(found[2])


def parse_bounds(text: str) -> Bounds:
    limits = {"workers": range(2, 9), "calls": range(1, 9), "pauses": range(9), "faults": range(9)}
    bounds = {}
    for part in text.split(","):
        name, _, value = (word.strip() for word in part.partition("="))
        if name not in limits:
            raise unknown("bound", name, limits)
        if not value.isdecimal() or int(value) not in limits[name]:
            raise UsageError(f"the bound {name} must be from {limits[name][0]} to {limits[name][-1]}, not {value!r}.")
        bounds[name] = int(value)
    return replace(Bounds(), **bounds)  # type: ignore[arg-type]
