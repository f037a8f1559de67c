"""Targets by hazards: what one cell says."""

from dataclasses import dataclass

from lockfuzz.data.finding import Finding
from lockfuzz.data.results import Result, Run

NO_HAZARD = "none"
_ORDER = (NO_HAZARD, "crash", "pause", "reenter")


@dataclass(frozen=True)
class Cell:
    word: str  # held, limit, bug or not tried
    schedules: int
    findings: tuple[Finding, ...] = ()


def hazard_columns(run: Run) -> list[str]:
    names = {name for result in run.targets for name in (*result.tried, *result.not_tried)}
    names |= {name for result in run.targets for finding in result.findings for name in finding.hazards}
    return [name for name in _ORDER if name in names or name == NO_HAZARD] + sorted(names - set(_ORDER))


def cell(result: Result, hazard: str) -> Cell:
    """A limit stands under the hazards that were not promised, since those are what make it one."""

    def is_here(finding: Finding) -> bool:
        blamed = [name for name in finding.hazards if finding.kind == "bug" or name not in result.promises]
        return hazard in (blamed or finding.hazards or [NO_HAZARD])

    findings = tuple(sorted(filter(is_here, result.findings), key=lambda each: (each.kind, len(each.hazards))))
    schedules = result.schedules if hazard == NO_HAZARD else result.tried.get(hazard, 0)
    if findings:
        return Cell(findings[0].kind, schedules, findings)
    return Cell("held" if schedules and result.wins and result.met_contention else "not tried", schedules)
