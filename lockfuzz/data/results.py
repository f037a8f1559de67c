"""Defines the results of a check, a replay and a whole run, and renders each as text for a terminal."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from lockfuzz.data.finding import Finding, by_cause, finding_text, in_one_line, needs, standing, timeline
from lockfuzz.data.table import WIDTH
from lockfuzz.data.words import count, joined, one_line, printable

NOBODY_WON = "Nobody ever acquired the lock."
UNTIL_BUG = "--until-bug left it out"  # A verdict does not repeat this reason why a hazard was not tried.
# Why a real schedule was run. These are keys of `Result.spent` in stored summaries.
FLOOR, FURTHER, OTHER_HAZARDS, RANDOM = "sweep", "deeper", "limits", "random"


@dataclass(frozen=True, slots=True)
class Unconfirmed:
    """Describes a violation of an invariant that did not become a finding. Another job may still confirm it."""

    invariant: str
    hazards: tuple[str, ...]
    remark: str  # The sentence that the user sees.
    place: str | None = None  # None if a finding with the same key explains it, whatever its place.
    timeline: str = ""  # Its steps, if it may be due to a blind spot.

    def is_settled_by(self, finding: Finding) -> bool:
        if finding.invariant != self.invariant:
            return False
        if finding.fails and not self.place:
            return set(finding.hazards) <= set(self.hazards)
        return finding.hazards == self.hazards and self.place in (None, finding.place)


@dataclass(frozen=True, slots=True)
class Floor:
    """How far a search has come towards the bounds that a pass needs."""

    done: int  # The number of real schedules run for it.
    of: int  # Until the floor is reached, this is an estimate.
    seconds_left: float = 0.0

    @property
    def is_complete(self) -> bool:
        return self.done >= self.of


@dataclass(frozen=True, slots=True)
class SharedPath:
    """A file, a folder or a part of a server that the operations of a race share."""

    name: str
    how: str
    line: str = ""
    is_tried: bool = False


@dataclass(frozen=True, slots=True)
class Surveyed:
    """How far a race has come with its schedules of two operations, and one pause or kill."""

    shared: tuple[SharedPath, ...]
    hazards: tuple[str, ...]
    places: int
    settled: int  # The places that were tried, or that the other operation cannot tell from one that was.

    @property
    def claim(self) -> "Claim":
        """The least claim that covers the survey's schedules. It is a little wider, as each kill is at its pause."""
        return Claim(pauses=1, faults=len(self.hazards) - 1, hazards=self.hazards, workers=2, calls=1)

    def __str__(self) -> str:
        kills = "crash" in self.hazards
        what = "is paused before a system call while the other runs" + ", or is killed there" * kills
        if self.settled == self.places:
            return f"No schedule of 2 operations breaks it in which one {what}."
        share = f"{self.settled:,} of the {self.places:,} schedules"
        return f"Nothing breaks it in {share} of 2 operations in which one {what}. The others were not tried."


@dataclass(frozen=True, slots=True, kw_only=True)
class Claim:
    """Bounds within which every schedule has been tried. For `steps` and `workers`, 0 means any number."""

    steps: int = 0
    pauses: int = 0
    faults: int = 0
    hazards: tuple[str, ...] = ()
    forgets: bool = False  # If true, it assumes that a process remembers nothing from one try to the next.
    workers: int = 0  # In a race, each worker runs one operation.
    calls: int = 0  # For each worker, if there is a bound on workers.

    def covers(self, other: "Claim") -> bool:
        sizes = (self.steps, other.steps), (self.workers, other.workers), (self.calls, other.calls)
        return (
            all(not own or 0 < theirs <= own for own, theirs in sizes)
            and self.pauses >= other.pauses
            and self.faults >= other.faults
            and set(self.hazards) >= set(other.hazards)
            and self.forgets <= other.forgets
        )

    def __str__(self) -> str:
        size = count(self.workers, "operation") if self.workers else count(self.steps, "step")
        faults = f"{count(self.faults, 'fault')} ({', '.join(name for name in self.hazards if name != 'pause')})"
        uses = joined(" and ", (count(self.pauses, "pause") if self.pauses else "", faults if self.faults else ""))
        return f"up to {size}, with {f'up to {uses}' if uses else 'no pause or fault'}"


def strongest(claims: Iterable[Claim]) -> tuple[Claim, ...]:
    """Drops each claim that another covers. Those with no assumption come first."""
    claims = set(claims)
    kept = (each for each in claims if not any(other != each and other.covers(each) for other in claims))
    return tuple(sorted(kept, key=lambda c: (c.forgets, -c.pauses, -c.steps, -c.faults, c.hazards)))


def _joined(claims: Iterable[Claim]) -> tuple[Claim, ...]:
    """Makes one claim of those that differ only in what their single fault may be."""
    hazards = defaultdict[Claim, set[str]](set)
    for claim in claims:
        hazards[replace(claim, hazards=()) if claim.faults == 1 else claim].update(claim.hazards)
    return strongest(replace(claim, hazards=tuple(sorted(names))) for claim, names in hazards.items())


@dataclass(frozen=True, slots=True, kw_only=True)
class Subject:
    """Says what exactly was tested."""

    learned: str = ""  # How the target is called.
    version: str = ""  # Of a bundled lock's library.
    file_system: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Exercised:
    """Counts what happened in the real schedules, which shows whether they put the target to any test."""

    wins: int = 0
    refusals: int = 0
    overlaps: int = 0  # Schedules that paused a racing operation, or a `work` that does its own locking.
    pause_points: tuple[str, ...] = ()
    rules: dict[str, int] = field(default_factory=dict)  # How often Hypothesis drew each rule of the machine.
    # Summaries of earlier versions have these two instead of `Result.claims`.
    depth: int = 0
    deeper: tuple[int, ...] = ()

    @property
    def met_contention(self) -> bool:
        return bool(self.refusals or self.overlaps)

    def __add__(self, other: "Exercised") -> "Exercised":
        return replace(
            self,
            wins=self.wins + other.wins,
            refusals=self.refusals + other.refusals,
            overlaps=self.overlaps + other.overlaps,
            pause_points=tuple(sorted({*self.pause_points, *other.pause_points})),
            rules=dict(Counter(self.rules) + Counter(other.rules)),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """Holds the result of checking one target: the verdict, the findings, and what was tried."""

    target: str
    verdict: str  # "passed", "failed" or "inconclusive".
    schedules: int = 0
    actions: int = 0
    seconds: float = 0.0
    exhausted: bool = False
    covered: str = ""  # What a finished exhaustive search has tried.
    subject: Subject = Subject()
    promises: tuple[str, ...] = ()
    tried: dict[str, int] = field(default_factory=dict)  # The number of schedules that used each hazard.
    not_tried: dict[str, str] = field(default_factory=dict)  # The reason, for each hazard that was asked for.
    inapplicable: tuple[str, ...] = ()  # These hazards cannot affect the target, so leaving them out raises no doubt.
    bounds: tuple[str, ...] = ()  # Each phrase gives a number that limited what was tried.
    claims: tuple[Claim, ...] = ()
    survey: Surveyed | None = None
    sweep: Floor | None = None  # None if the search has no floor, as a `LockMachine` has none.
    spent: dict[str, int] = field(default_factory=dict)  # Says why each of the `schedules` was run.
    exercised: Exercised = field(default_factory=Exercised)
    blind_spots: tuple[str, ...] = ()  # What the lock uses, and lockfuzz cannot pause, time or reset.
    operations: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()  # Any one of these doubts makes a run without bugs inconclusive.
    notes: tuple[str, ...] = ()
    fixed: tuple[str, ...] = ()  # The names of earlier findings that no longer break the lock.
    unconfirmed: tuple[Unconfirmed, ...] = ()
    findings: tuple[Finding, ...] = ()
    # The next nightly run starts its random search from these Hypothesis examples.
    _examples: tuple[str, ...] = field(default=(), repr=False)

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
        bugs = by_cause(each for each in self.findings if each.fails)
        shown = [finding_text(worst, symptoms=others) for worst, *others in bugs]
        return "\n\n".join([*shown, *(in_one_line(e) for e in self.findings if not e.fails), verdict_text(self)])


@dataclass(frozen=True, slots=True, kw_only=True)
class Replay:
    verdict: str  # "failed" if the schedule still breaks the lock, or "passed" or "inconclusive".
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
    examples_from: str = ""  # The run whose saved schedules the random search started from.
    kernel: str = ""
    python: str = ""
    doubts: tuple[str, ...] = ()
    targets: tuple[Result, ...] = ()


def reasons_to_doubt(result: Result) -> list[str]:
    """Returns why a result without a bug is still not a pass."""
    reasons = list(result.doubts)
    if reasons and not result.schedules:  # No schedule ran, and the doubts already say why.
        return reasons
    if result.sweep and not result.sweep.is_complete:
        return [*reasons, _short_of_the_floor(result, result.sweep)]
    if result.operations and not result.exercised.met_contention:
        reasons.append("No two operations were ever under way at once.")
    elif not result.exercised.wins:
        reasons.append(NOBODY_WON)
    elif not result.exercised.met_contention:
        reasons.append("Nobody was ever refused or left waiting.")
    if promised := [name for name in result.not_tried if name in result.promises and name not in result.inapplicable]:
        reasons.append(f"Promised, but not tried: {', '.join(sorted(promised))}.")
    return reasons


def _short_of_the_floor(result: Result, floor: Floor) -> str:
    reason = f"The run ended before it had the floor that a pass needs, after {count(floor.done, 'real schedule')}."
    if floor.seconds_left and not (result.blind_spots or result.doubts):  # More time would not lift a doubt.
        reason += f" That would take about {floor.seconds_left:,.0f} s more: raise --budget."
    return reason


def _found(result: Result) -> str:
    """Counts the findings, of which those with one cause are one."""
    groups = Counter(standing(group[0]) for group in by_cause(result.findings))
    nouns = {"bug": "bug", "accepted": "accepted bug", "limit": "limit"}
    return ", ".join(count(groups[word], noun) for word, noun in nouns.items() if groups[word])


def tally(result: Result) -> str:
    return f"{_found(result) or 'no finding'}; {count(result.schedules, 'real schedule')} in {result.seconds:.1f} s"


def coverage(result: Result) -> list[str]:
    """Returns the sentences that say which schedules of the promised hazards have been tried."""
    claims = _joined(each for each in result.claims if set(each.hazards) <= {*result.promises, "pause"})
    breaks = "breaks it, other than as accepted" if result.bugs else "breaks it"
    sentences: list[str] = []
    assumption = ", if a process remembers nothing from one try to the next"
    for claim in claims:
        sentence = f"Nor does any of {claim}" if sentences else f"No schedule of {claim}, {breaks}"
        sentences.append(f"{sentence}{assumption * claim.forgets}.")
        assumption = ", on that assumption" if claim.forgets else assumption
    if survey := result.survey:
        if not any(each.covers(survey.claim) for each in claims):
            sentences.append(str(survey).replace("breaks it", breaks))
        if untried := [each.name for each in survey.shared if not each.is_tried]:
            sentences.append(f"Shared, but not tried yet: {', '.join(untried)}. --focus goes straight to one.")
    if walks := result.spent.get(RANDOM):
        either = " either" * bool(sentences)
        sentences.append(f"{count(walks, 'random schedule')} found no {'other ' * bool(result.bugs)}bug{either}.")
    return sentences


def shared_text(survey: Surveyed) -> str:
    rows = [(one_line(f"{each.name} ({each.how})"), one_line(each.line)) for each in survey.shared]
    width = max((len(what) for what, line in rows if line), default=0)
    return "Shared: " + ("\n        ".join(f"{what:{width}}   {line}".rstrip() for what, line in rows) or "nothing")


def remarks(result: Result) -> list[str]:
    by_reason = defaultdict(list)
    for name, reason in result.not_tried.items():
        if reason != UNTIL_BUG:
            by_reason[reason].append(name)
    lines = [f"Not tried: {', '.join(sorted(names))}, because {reason}." for reason, names in by_reason.items()]
    lines += reasons_to_doubt(result) if result.verdict == "inconclusive" else result.doubts
    lines += [f"Fixed: {name}." for name in result.fixed]
    is_unfinished = result.verdict == "inconclusive" and not (result.doubts or result.unconfirmed)
    if (result.passed or is_unfinished) and not result.exhausted:
        lines += coverage(result)
    if result.exhausted:
        lines.append(f"Exhausted: {result.covered}")
    runs = result.spent.get(OTHER_HAZARDS, 0)
    bounds = [*result.bounds, *[f"{count(runs, 'real schedule')} for the hazards that are not promised"] * bool(runs)]
    if result.passed and bounds:
        lines.append(f"Bounds: {'; '.join(bounds)}.")
    left_out = set(result.promises) - {*result.tried, *result.not_tried, *result.inapplicable}
    if result.passed and left_out:
        noun = "race" if result.operations else "lock"
        lines.append(f"Not tried: {', '.join(sorted(left_out))}, which this {noun} promises.")
    return [one_line(line) for line in (*lines, *result.notes)]


def doubtful_timelines(result: Result) -> list[str]:
    timelines = {each.remark: each.timeline for each in result.unconfirmed if each.timeline}
    return [f"IN DOUBT  {printable(remark)}\n{timeline}" for remark, timeline in timelines.items()]


def verdict_text(result: Result) -> str:
    first = joined(
        "  ", (result.verdict.upper(), printable(result.target), _found(result), f"in {result.seconds:.1f} s")
    )
    return "\n\n".join([*doubtful_timelines(result), "\n  ".join([first, *remarks(result)])])


def replay_text(replay: Replay, *, detailed: bool = False, width: int = WIDTH) -> str:
    finding = replay.finding
    if replay.verdict == "failed":
        body = finding_text(finding, detailed=detailed, width=width)
    else:
        title = printable(f"{finding.invariant}  {finding.target}  ({needs(finding.hazards)})")
        body = joined("\n\n", [title, timeline(finding, detailed=detailed, width=width)])
    return f"{body}\n\n{replay.verdict.upper()}  {one_line(replay.reason)}"
