"""What a run asks for and what it gives, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .history import History, Schedule

FORMAT = 1
Key = tuple[str, frozenset[str]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """A broken invariant, a shrunk schedule, and the hazards that this schedule needs."""

    target: str
    invariant: str
    hazards: tuple[str, ...] = ()
    kind: str = "bug"  # or limit
    message: str = ""
    evidence: str = ""
    why: str = ""
    fix: str = ""
    source: str = ""  # where replay finds the target; empty if it has to be told
    flags: tuple[str, ...] = ()  # shown in the replay command, and never taken from here
    lease_seconds: float = 0.0
    pooler: bool = False
    accepted: str = ""  # the reason, if the configuration accepts it
    status: str = ""  # new or known, against an earlier run
    minimal: bool = True  # false if the budget ended while it was shrinking
    schedule: Schedule
    labels: tuple[str, ...] = ()
    history: History = ()

    @property
    def key(self) -> Key:
        return self.invariant, frozenset(self.hazards)

    @property
    def fails(self) -> bool:
        return self.kind == "bug" and not self.accepted

    def __str__(self) -> str:
        from .report.text import finding_text

        return finding_text(self)


@dataclass(frozen=True, slots=True)
class Accepted:
    """A finding that is known, and is not to fail a run."""

    invariant: str
    hazards: Sequence[str]
    reason: str
    target: str = ""  # empty for every target

    @property
    def key(self) -> Key:
        return self.invariant, frozenset(self.hazards)


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """What came of checking one target."""

    target: str
    verdict: str  # passed, failed or inconclusive
    schedules: int = 0
    actions: int = 0
    seconds: float = 0.0
    exhausted: bool = False
    covered: str = ""  # what an exhaustive search that finished has tried
    learned: str = ""
    version: str = ""
    promises: tuple[str, ...] = ()
    tried: dict[str, int] = field(default_factory=dict)  # schedules that used each hazard
    not_tried: dict[str, str] = field(default_factory=dict)  # and why not
    wins: int = 0
    refusals: int = 0
    pause_points: tuple[str, ...] = ()
    file_system: str = ""
    doubts: tuple[str, ...] = ()  # each makes a run without bugs inconclusive
    notes: tuple[str, ...] = ()
    fixed: tuple[str, ...] = ()  # findings of an earlier run that no longer break the lock
    findings: tuple[Finding, ...] = ()
    _examples: tuple[str, ...] = field(default=(), repr=False)  # internal: for the next night's search

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"

    @property
    def bugs(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.kind == "bug")

    @property
    def limits(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.kind == "limit")

    def __str__(self) -> str:
        from .report.text import result_text

        return result_text(self)


@dataclass(frozen=True, slots=True, kw_only=True)
class Replay:
    """What came of replaying a finding."""

    verdict: str  # passed if it no longer breaks the lock, failed if it does, or inconclusive
    reason: str
    finding: Finding  # with the history of this replay

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"

    def __str__(self) -> str:
        from .report.text import replay_text

        return replay_text(self)


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    seed: int
    profile: str = "quick"
    shards: tuple[str, ...] = ()  # such as 2/4
    started: str = ""
    examples_from: str = ""  # the run whose examples this one began with
    kernel: str = ""
    python: str = ""
    doubts: tuple[str, ...] = ()
    targets: tuple[Result, ...] = ()


def name_of(key: Key) -> str:
    invariant, hazards = key
    return f"{invariant} (needs: {', '.join(sorted(hazards)) or 'no hazard'})"
