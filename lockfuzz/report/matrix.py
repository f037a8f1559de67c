"""Targets by hazards: what one cell says."""

from dataclasses import dataclass

from lockfuzz.data.finding import Finding
from lockfuzz.data.results import Result, Run

NO_HAZARD = "none"
_ORDER = (NO_HAZARD, "crash", "pause", "reenter")
_WORST_FIRST = ("bug", "accepted", "limit")


@dataclass(frozen=True)
class Cell:
    word: str  # held, limit, accepted, bug or not tried
    schedules: int
    findings: tuple[Finding, ...] = ()
    why_not: str = ""  # it was tried


def standing(finding: Finding) -> str:
    return "accepted" if finding.kind == "bug" and finding.accepted else finding.kind


def hazard_columns(run: Run) -> list[str]:
    names = {name for result in run.targets for name in (*result.tried, *result.not_tried)}
    names |= {name for result in run.targets for finding in result.findings for name in finding.hazards}
    return [name for name in _ORDER if name in names or name == NO_HAZARD] + sorted(names - set(_ORDER))


def cell(result: Result, hazard: str) -> Cell:
    """A limit stands under the hazards that were not promised, since those are what make it one."""

    def is_here(finding: Finding) -> bool:
        blamed = [name for name in finding.hazards if finding.kind == "bug" or name not in result.promises]
        return hazard in (blamed or finding.hazards or [NO_HAZARD])

    here = filter(is_here, result.findings)
    findings = tuple(sorted(here, key=lambda each: (_WORST_FIRST.index(standing(each)), len(each.hazards))))
    schedules = result.tried.get(hazard, 0)
    if findings:
        return Cell(standing(findings[0]), schedules, findings)
    if not schedules:
        usual = "every schedule had a hazard" if hazard == NO_HAZARD else "it was not asked for, or does not apply"
        return Cell("not tried", 0, why_not=result.not_tried.get(hazard, usual if result.schedules else "nothing ran"))
    if not (result.wins and result.met_contention):
        return Cell("not tried", schedules, why_not="no two workers ever contended for the lock")
    return Cell("held", schedules)
