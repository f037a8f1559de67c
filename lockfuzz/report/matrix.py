"""Works out what the matrix of targets and hazards says, for the HTML page and for the Markdown summary."""

from dataclasses import dataclass

from lockfuzz.data.finding import Finding, severity, standing
from lockfuzz.data.results import Result, Run
from lockfuzz.data.words import count, joined
from lockfuzz.hazards import HAZARDS
from lockfuzz.hazards.pause import PAUSE

NO_HAZARD = "none"
HELD, SAMPLED, IN_DOUBT = "held", "sampled", "in doubt"
NOT_TRIED, NOT_ASKED_FOR, DOES_NOT_APPLY = "not tried", "not asked for", "does not apply"
_FIRST_COLUMNS = (NO_HAZARD, "crash", "pause", "reenter")


@dataclass(frozen=True)
class Cell:
    """Says what a run has shown about one target under one hazard."""

    word: str  # The standing of the worst finding, such as "bug", or else a word such as "held".
    bounds: str = ""
    findings: tuple[Finding, ...] = ()
    why_not: str = ""  # If the hazard was asked for but not tried, this is the reason.


def worst_first(run: Run) -> list[Result]:
    """Returns the run's results with the failed ones first, then those in doubt, and then any with findings."""

    def rank(result: Result) -> tuple[bool, ...]:
        has_a_new_bug = any(each.fails and each.status == "new" for each in result.findings)
        return has_a_new_bug, result.verdict == "failed", not result.passed, bool(result.bugs), bool(result.findings)

    return sorted(run.targets, key=rank, reverse=True)


def hazard_columns(run: Run) -> list[str]:
    names = {name for result in run.targets for name in (*result.tried, *result.not_tried)}
    names |= {name for result in run.targets for name in result.promises if name not in result.inapplicable}
    names |= {name for result in run.targets for finding in result.findings for name in finding.hazards}
    return [name for name in _FIRST_COLUMNS if name in names or name == NO_HAZARD] + sorted(names - set(_FIRST_COLUMNS))


def never_tried(result: Result) -> list[str]:
    """Returns the hazards that could affect the target, and that no schedule has used. Promised ones come first."""
    names = [name for name in HAZARDS if cell(result, name).word in (NOT_TRIED, NOT_ASKED_FOR)]
    return sorted(names, key=lambda name: (name not in result.promises, name))


def cell(result: Result, hazard: str) -> Cell:
    """A bug is listed under each of its hazards, and a limit only under those that are not promised."""

    def is_here(finding: Finding) -> bool:
        blamed = [name for name in finding.hazards if finding.kind == "bug" or name not in result.promises]
        return hazard in (blamed or finding.hazards or [NO_HAZARD])

    if findings := tuple(sorted(filter(is_here, result.findings), key=severity)):
        return Cell(standing(findings[0]), findings=findings)
    bounds = _bounds(result, hazard)
    is_tried = result.tried.get(hazard) or (bounds and hazard == NO_HAZARD)
    if is_tried and result.exercised.wins and result.exercised.met_contention:
        return Cell(IN_DOUBT if result.verdict == "inconclusive" else HELD if bounds else SAMPLED, bounds)
    if is_tried:
        return Cell(NOT_TRIED, why_not="no two workers ever contended for the lock")
    if hazard in result.inapplicable:
        return Cell(DOES_NOT_APPLY)
    if hazard in result.not_tried:
        return Cell(NOT_TRIED, why_not=result.not_tried[hazard])
    if not result.schedules:
        return Cell(NOT_TRIED, why_not="no schedule ran")
    return Cell(NOT_TRIED, why_not="every schedule had a hazard") if hazard == NO_HAZARD else Cell(NOT_ASKED_FOR)


def _bounds(result: Result, hazard: str) -> str:
    """Returns the widest bounds within which every schedule with this hazard was tried, if there are any."""
    survey = result.survey
    surveyed = [survey.claim] if survey and survey.settled == survey.places else []
    claims = [*result.claims, *surveyed]
    if hazard != NO_HAZARD:
        claims = [
            each for each in claims if hazard in each.hazards and (each.pauses if hazard == PAUSE else each.faults)
        ]
    if not claims:
        return "the given --bounds" * result.exhausted
    claim = max(claims, key=lambda each: (not each.forgets, each.steps, each.workers, each.pauses))
    if claim not in result.claims and hazard not in (NO_HAZARD, PAUSE):
        return "2 operations, 1 kill"
    size = count(claim.workers, "operation") if claim.workers else count(claim.steps, "step")
    pauses = count(claim.pauses, "pause") if claim.pauses and hazard != NO_HAZARD else ""
    faults = count(claim.faults, "fault") if hazard not in (NO_HAZARD, PAUSE) else ""
    return joined(", ", (size, pauses, faults)) + "*" * claim.forgets
