"""Works out what the matrix of targets and hazards says, for the HTML page and for the Markdown summary."""

from dataclasses import dataclass

from lockfuzz.data.finding import Finding
from lockfuzz.data.results import Result, Run
from lockfuzz.oracle.invariants import INVARIANTS

NO_HAZARD = "none"
HELD, NOT_TRIED, NOT_ASKED_FOR, DOES_NOT_APPLY = "held", "not tried", "not asked for", "does not apply"
_FIRST_COLUMNS = (NO_HAZARD, "crash", "pause", "reenter")
_WORST_FIRST = ("bug", "accepted", "limit")


@dataclass(frozen=True)
class Cell:
    """Says what a run has shown about one target under one hazard."""

    # This is the word that the cell shows. It is the kind of its worst finding, such as "bug". A cell without findings
    # has a word such as "held" or "not tried".
    word: str
    schedules: int = 0
    findings: tuple[Finding, ...] = ()
    why_not: str = ""  # If the hazard was asked for but not tried, this is the reason.


def standing(finding: Finding) -> str:
    """Returns the word under which a finding is shown: "bug", "accepted" or "limit".

    "accepted" is a bug that the user has accepted. "limit" is a finding that needs a hazard which the lock does not
    promise to survive.
    """
    return "accepted" if finding.kind == "bug" and finding.accepted else finding.kind


def severity(finding: Finding) -> tuple[int, int, int]:
    """Returns a key that sorts the worst findings first.

    Bugs that fail the run come before other findings, and two holders at once comes before other broken invariants.
    """
    invariants = [*INVARIANTS, finding.invariant]
    return _WORST_FIRST.index(standing(finding)), invariants.index(finding.invariant), len(finding.hazards)


def worst_first(run: Run) -> list[Result]:
    """Returns the run's results with the failed ones first, then those in doubt, and then any with findings."""

    def rank(result: Result) -> tuple[bool, ...]:
        has_a_new_bug = any(each.fails and each.status == "new" for each in result.findings)
        return has_a_new_bug, result.verdict == "failed", not result.passed, bool(result.bugs), bool(result.findings)

    return sorted(run.targets, key=rank, reverse=True)


def hazard_columns(run: Run) -> list[str]:
    names = {name for result in run.targets for name in (*result.tried, *result.not_tried)}
    names |= {name for result in run.targets for finding in result.findings for name in finding.hazards}
    return [name for name in _FIRST_COLUMNS if name in names or name == NO_HAZARD] + sorted(names - set(_FIRST_COLUMNS))


def cell(result: Result, hazard: str) -> Cell:
    """Returns the cell of the results table for one target and one hazard.

    A bug is listed under each of its hazards. A finding that needs hazards which the lock does not promise to survive
    is listed only under those.
    """

    def is_here(finding: Finding) -> bool:
        blamed = [name for name in finding.hazards if finding.kind == "bug" or name not in result.promises]
        return hazard in (blamed or finding.hazards or [NO_HAZARD])

    schedules = result.tried.get(hazard, 0)
    if findings := tuple(sorted(filter(is_here, result.findings), key=severity)):
        return Cell(standing(findings[0]), schedules, findings)
    if schedules and result.wins and result.met_contention:
        return Cell(HELD, schedules)
    if schedules:
        return Cell(NOT_TRIED, schedules, why_not="no two workers ever contended for the lock")
    if hazard in result.inapplicable:
        return Cell(DOES_NOT_APPLY)
    if hazard in result.not_tried:
        return Cell(NOT_TRIED, why_not=result.not_tried[hazard])
    if not result.schedules:
        return Cell(NOT_TRIED, why_not="no schedule ran")
    return Cell(NOT_TRIED, why_not="every schedule had a hazard") if hazard == NO_HAZARD else Cell(NOT_ASKED_FOR)
