"""Defines the results of a check, a replay and a whole run, and renders each as text for a terminal."""

from collections import defaultdict
from dataclasses import dataclass, field

from lockfuzz.data.finding import Finding, finding_text, in_one_line, needs, timeline
from lockfuzz.data.words import count, joined, one_line, printable

NOBODY_WON = "Nobody ever acquired the lock."
# The sweep is the fixed set of short schedules that runs first. Each has up to this many steps before a call is paused,
# and as many again while it is paused.
SWEEP_STEPS = 4
# The search goes no deeper than this. Depth 1 is the initial set of short schedules, and each further depth allows one
# more pause, fault or step.
DEEPEST = 9
SWEEP, DEEPER, LIMITS, RANDOM, EXHAUSTIVE = "sweep", "deeper", "limits", "random", "exhaustive"
# The search has several phases, and each schedule belongs to one. This maps each phase to the words that follow its
# count in a report, as in "120 in the sweep".
PURPOSES = {
    SWEEP: "in the sweep",
    DEEPER: "deeper",
    LIMITS: "looking for limits",
    RANDOM: "random",
    EXHAUSTIVE: "exhaustive",
}


@dataclass(frozen=True, slots=True)
class Unconfirmed:
    """Describes a violation of an invariant that did not become a finding. Another job may still confirm it."""

    invariant: str
    hazards: tuple[str, ...]
    # The result shows this sentence to the user, to report the violation.
    remark: str
    # This says where the schedule paused or failed. If it is None, a finding with the same invariant and hazards
    # explains this violation wherever that finding pauses or fails.
    place: str | None = None
    # If the violation may be due to something that lockfuzz cannot control, this shows the steps that led to it.
    timeline: str = ""

    def is_settled_by(self, finding: Finding) -> bool:
        """Returns whether the finding explains this unconfirmed violation, which then need not be reported."""
        if finding.invariant != self.invariant:
            return False
        if finding.fails and not self.place:
            return set(finding.hazards) <= set(self.hazards)
        return finding.hazards == self.hazards and self.place in (None, finding.place)


@dataclass(frozen=True, slots=True)
class SweepCount:
    """Counts progress through the sweep, the fixed set of short schedules that must all run for a target to pass."""

    done: int
    # This is the total number of schedules to run. More are discovered as they run, so until the end it is a lower
    # bound.
    of: int

    @property
    def is_complete(self) -> bool:
        return self.done >= self.of


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """Holds the result of checking one target: the verdict, the findings, and what was tried."""

    target: str
    verdict: str  # The verdict is "passed", "failed" or "inconclusive".
    schedules: int = 0
    actions: int = 0
    seconds: float = 0.0
    exhausted: bool = False
    covered: str = ""  # If an exhaustive search has finished, this says what it tried.
    learned: str = ""
    version: str = ""
    promises: tuple[str, ...] = ()
    tried: dict[str, int] = field(default_factory=dict)  # This counts the schedules that used each hazard.
    # This maps each hazard that was asked for, but not tried, to the reason.
    not_tried: dict[str, str] = field(default_factory=dict)
    inapplicable: tuple[str, ...] = ()  # These hazards cannot affect the target, so leaving them out raises no doubt.
    bounds: tuple[str, ...] = ()  # Each phrase gives a number that limited what was tried.
    sweep: SweepCount | None = None
    # This maps each phase of the search, such as "random", to the number of schedules that it ran. The numbers add up
    # to `schedules`.
    spent: dict[str, int] = field(default_factory=dict)
    # The search has tried every schedule up to this depth. Depth 1 is the initial set of short schedules, and each
    # further depth allows one more pause, fault or step.
    depth: int = 0
    # Item 0 counts the schedules that ran with one more pause, fault or step than the initial short schedules have.
    # Item 1 counts those with two more, and so on.
    deeper: tuple[int, ...] = ()
    blind_spots: tuple[str, ...] = ()  # The lock uses these things, which lockfuzz cannot pause, time or reset.
    wins: int = 0
    refusals: int = 0
    # This many schedules paused a racing operation, or a `work` method that does its own locking.
    overlaps: int = 0
    operations: tuple[str, ...] = ()  # For a race, these are the names of its operations.
    pause_points: tuple[str, ...] = ()
    file_system: str = ""
    doubts: tuple[str, ...] = ()  # Any one of these doubts makes a run without bugs inconclusive.
    notes: tuple[str, ...] = ()
    # These are the names of findings from an earlier run whose schedules no longer break the lock.
    fixed: tuple[str, ...] = ()
    unconfirmed: tuple[Unconfirmed, ...] = ()
    findings: tuple[Finding, ...] = ()
    # The next nightly run starts its random search from these saved schedules.
    _examples: tuple[str, ...] = field(default=(), repr=False)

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
        shown = [finding_text(each) if each.fails else in_one_line(each) for each in self.findings]
        return "\n\n".join([*shown, verdict_text(self)])


@dataclass(frozen=True, slots=True, kw_only=True)
class Replay:
    """Holds the result of replaying a finding."""

    verdict: str  # The verdict is "failed" if the schedule still breaks the lock, or "passed" or "inconclusive".
    reason: str
    finding: Finding  # This copy of the finding has the history of the replay.

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"

    def __str__(self) -> str:
        return replay_text(self)


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    seed: int
    profile: str = "quick"
    shards: tuple[str, ...] = ()  # The run consists of these shards, each written like "2/4".
    started: str = ""
    # This run's random search started from schedules that an earlier run had saved. This is the name of that run.
    examples_from: str = ""
    kernel: str = ""
    python: str = ""
    doubts: tuple[str, ...] = ()
    targets: tuple[Result, ...] = ()


def reasons_to_doubt(result: Result) -> list[str]:
    """Returns the reasons why a result without a bug is still not a pass. The list is empty for a pass."""
    reasons = list(result.doubts)
    if reasons and not result.schedules:  # No schedule ran, and the doubts already say why.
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


def coverage(result: Result) -> list[str]:
    """Returns the sentences that say which schedules a pass has covered."""
    if not result.sweep:
        return ["No sweep ran, so nothing is complete: every schedule was random."]
    faults = [name for name in result.promises if name in result.tried and name != "pause"]
    complete = f"Complete: every order of up to {SWEEP_STEPS} steps."
    if "pause" in result.tried and "pause" in result.promises:
        complete += f" Each was also tried with one call paused while the others take up to {SWEEP_STEPS} more steps."
    if faults:
        complete += f" Each was also tried with one fault ({', '.join(faults)})."
    beyond = []
    if result.depth > 1:
        extra = f"up to {result.depth - 1} more pauses, faults or steps"
        beyond.append(f"every schedule with {extra if result.depth > 2 else 'one more pause, fault or step'}")
    if begun := sum(result.deeper[result.depth - 1 :]):
        beyond.append(f"{begun:,} of those with {result.depth} more" if beyond else count(begun, "deeper schedule"))
    beyond.append(count(result.spent.get(RANDOM, 0), "random schedule"))
    return [complete, f"Beyond that: {'; '.join(beyond)}."]


def remarks(result: Result) -> list[str]:
    by_reason = defaultdict(list)
    for name, reason in result.not_tried.items():
        by_reason[reason].append(name)
    lines = [f"Not tried: {', '.join(sorted(names))}, because {reason}." for reason, names in by_reason.items()]
    lines += reasons_to_doubt(result) if result.verdict == "inconclusive" else result.doubts
    lines += [f"Fixed: {name}." for name in result.fixed]
    if result.passed and result.spent and not result.exhausted:
        lines += coverage(result)
    if result.exhausted:
        lines.append(f"Exhausted: {result.covered}")
    if result.passed and result.bounds:
        lines.append(f"Bounds: {'; '.join(result.bounds)}.")
    left_out = set(result.promises) - {*result.tried, *result.not_tried, *result.inapplicable}
    if result.passed and left_out:
        noun = "race" if result.operations else "lock"
        lines.append(f"Not tried: {', '.join(sorted(left_out))}, which this {noun} promises.")
    return [one_line(line) for line in (*lines, *result.notes)]


def doubtful_timelines(result: Result) -> list[str]:
    """Returns a table of steps for each violation that may be due only to something that lockfuzz cannot control."""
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
    return f"{body}\n\n{replay.verdict.upper()}  {one_line(replay.reason)}"
