"""What comes of a check, a replay and a whole run, and how each reads in a terminal."""

from collections import defaultdict
from dataclasses import dataclass, field

from lockfuzz.data.finding import Finding, finding_text, heading, needs, timeline
from lockfuzz.data.words import count, joined, printable

NOBODY_WON = "Nobody ever acquired the lock."
SWEEP_STEPS = 4  # In the sweep, so many whole steps come before a pause, and so many during it.
DEEPEST = 9  # The systematic search goes no deeper. The sweep is depth 1.
SWEEP, DEEPER, LIMITS, RANDOM, EXHAUSTIVE = "sweep", "deeper", "limits", "random", "exhaustive"
# What a schedule can be run for, and how a report says that.
PURPOSES = {SWEEP: "in the sweep", DEEPER: "deeper", LIMITS: "for limits", RANDOM: "random", EXHAUSTIVE: "exhaustive"}


@dataclass(frozen=True, slots=True)
class Unconfirmed:
    """A violation that did not become a finding. Another search may yet confirm it."""

    invariant: str
    hazards: tuple[str, ...]
    remark: str  # what stands for it among the doubts or the notes
    place: str | None = None  # None if a finding at any place would settle it
    timeline: str = ""  # for one that may come from a blind spot: what broke, and the steps that led to it

    def is_settled_by(self, finding: Finding) -> bool:
        if finding.invariant != self.invariant:
            return False
        if finding.fails and not self.place:
            return set(finding.hazards) <= set(self.hazards)
        return finding.hazards == self.hazards and self.place in (None, finding.place)


@dataclass(frozen=True, slots=True)
class SweepCount:
    """How many schedules of the sweep, which is the floor of a pass, have run."""

    done: int
    of: int  # The sweep finds its schedules as it goes, so until it has ended this says only that there are more.

    @property
    def is_complete(self) -> bool:
        return self.done >= self.of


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
    inapplicable: tuple[str, ...] = ()  # those of them that have nothing to act on, which is no reason for doubt
    sweep: SweepCount | None = None
    spent: dict[str, int] = field(default_factory=dict)  # the schedules for each purpose, which add up to `schedules`
    depth: int = 0  # every schedule up to this depth was tried
    deeper: tuple[int, ...] = ()  # the schedules that were run at depth 2, at depth 3, and so on
    blind_spots: tuple[str, ...] = ()  # what the lock uses that could not be paused, timed or reset
    wins: int = 0
    refusals: int = 0
    overlaps: int = 0  # So many schedules paused an operation, or a `work` that locks for itself.
    operations: tuple[str, ...] = ()  # A race has their names here.
    pause_points: tuple[str, ...] = ()
    file_system: str = ""
    doubts: tuple[str, ...] = ()  # each makes a run without bugs inconclusive
    notes: tuple[str, ...] = ()
    fixed: tuple[str, ...] = ()  # findings of an earlier run that no longer break the lock
    unconfirmed: tuple[Unconfirmed, ...] = ()
    findings: tuple[Finding, ...] = ()
    _examples: tuple[str, ...] = field(default=(), repr=False)  # internal: for the next night's search

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"

    @property
    def met_contention(self) -> bool:
        return bool(self.refusals or self.overlaps)

    @property
    def bugs(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.kind == "bug")

    @property
    def limits(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.kind == "limit")

    def __str__(self) -> str:
        shown = [finding_text(each) if each.fails else heading(each) for each in self.findings]
        return "\n\n".join([*shown, verdict_text(self)])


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


def reasons_to_doubt(result: Result) -> list[str]:
    """Why a run without a bug is still not a pass."""
    reasons = list(result.doubts)
    if reasons and not result.schedules:  # they say why there was none
        return reasons
    if result.sweep and not result.sweep.is_complete:
        done = count(result.sweep.done, "schedule")
        advice = "" if result.blind_spots else " If its time ran out, raise --budget."
        return [*reasons, f"The run ended inside the sweep, after {done}.{advice}"]
    if result.operations and not result.met_contention:
        reasons.append("No two operations were ever under way at once.")
    elif not result.wins:
        reasons.append(NOBODY_WON)
    elif not result.met_contention:
        reasons.append("Nobody was ever refused or left waiting.")
    if promised := [name for name in result.not_tried if name in result.promises and name not in result.inapplicable]:
        reasons.append(f"Promised, but not tried: {', '.join(sorted(promised))}.")
    return reasons


def tally(result: Result) -> str:
    bugs = count(len(result.bugs), "bug")
    if accepted := sum(bool(finding.accepted) for finding in result.bugs):
        bugs += f" ({accepted} accepted)"
    effort = f"{count(result.schedules, 'schedule')} in {result.seconds:.1f} s"
    if parts := [f"{result.spent[name]} {words}" for name, words in PURPOSES.items() if result.spent.get(name)]:
        effort += f" ({', '.join(parts)})"
    return f"{bugs}, {count(len(result.limits), 'limit')}; {effort}"


def coverage(result: Result) -> str:
    """What a pass rests on."""
    if not result.sweep:
        return "No sweep ran, so nothing is complete: every schedule was random."
    faults = [name for name in result.promises if name in result.tried and name != "pause"]
    orders = f"every order of up to {SWEEP_STEPS} steps"
    if "pause" in result.tried and "pause" in result.promises:
        orders += f", then of one paused call with up to {SWEEP_STEPS} steps by the others"
    text = f"Complete: {orders}" + (f", with one use of {' or '.join(faults)}." if faults else ".")
    if result.depth > 1:
        text += f" So is all that takes up to {result.depth - 1} more of these pauses, faults or steps."
    if begun := sum(result.deeper[result.depth - 1 :]):
        text += f" Of the schedules that take {result.depth} more, {begun} ran."
    return f"{text} {count(result.spent.get(RANDOM, 0), 'random schedule')} ran."


def remarks(result: Result) -> list[str]:
    by_reason = defaultdict(list)
    for name, reason in result.not_tried.items():
        by_reason[reason].append(name)
    lines = [f"Not tried: {', '.join(sorted(names))}, because {reason}." for reason, names in by_reason.items()]
    lines += reasons_to_doubt(result) if result.verdict == "inconclusive" else result.doubts
    lines += [f"Fixed: {name}." for name in result.fixed]
    if result.passed and result.spent and not result.exhausted:
        lines.append(coverage(result))
    if result.exhausted:
        lines.append(f"Exhausted: {result.covered}")
    return [printable(line) for line in (*lines, *result.notes)]


def doubtful_timelines(result: Result) -> list[str]:
    """One for each break that is no finding because it may come from a blind spot."""
    timelines = {each.remark: each.timeline for each in result.unconfirmed if each.timeline}
    return [f"IN DOUBT  {printable(remark)}\n{timeline}" for remark, timeline in timelines.items()]


def verdict_text(result: Result) -> str:
    first = f"{result.verdict.upper()}  {printable(result.target)}  {tally(result)}"
    return "\n\n".join([*doubtful_timelines(result), "\n  ".join([first, *remarks(result)])])


def replay_text(replay: Replay, *, detailed: bool = False) -> str:
    finding = replay.finding
    if replay.verdict == "failed":
        body = finding_text(finding, detailed=detailed)
    else:
        title = printable(f"{finding.invariant}  {finding.target}  ({needs(finding.hazards)})")
        body = joined("\n\n", [title, timeline(finding, detailed=detailed)])
    return f"{body}\n\n{replay.verdict.upper()}  {printable(replay.reason)}"
