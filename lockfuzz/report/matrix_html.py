"""Renders the matrix of targets and hazards for the HTML page, with its legend."""

from lockfuzz.data.finding import Finding, full_name, severity, standing
from lockfuzz.data.results import Result, Run
from lockfuzz.hazards import HAZARDS
from lockfuzz.report import matrix
from lockfuzz.report.files import slug
from lockfuzz.report.markup import Markup, definitions, tag
from lockfuzz.report.timeline import anchor, meaning_of

# Each outcome has a meaning, and a sign of its own for readers and printers without colour.
_OUTCOMES = {
    "bug": ("✕", "the lock breaks under hazards that it promises to survive, which fails the run"),
    "accepted": ("○", "a bug that the configuration accepts with a reason, so it does not fail the run"),
    "limit": (
        "△",
        "the lock breaks only under a hazard that it does not promise to survive, which does not fail the run",
    ),
    matrix.HELD: (
        "✓",
        "every schedule with that hazard was tried, up to the bounds in the cell, and no finding needs the hazard",
    ),
    matrix.SAMPLED: ("~", "no finding needs the hazard, but only some schedules with it were tried"),
    matrix.IN_DOUBT: ("!", "no finding needs the hazard, but the verdict is inconclusive"),
    matrix.NOT_TRIED: ("?", "the hazard was asked for but not tried, for the numbered reason above"),
    matrix.NOT_ASKED_FOR: ("·", "the options of this run left the hazard out"),
    matrix.DOES_NOT_APPLY: ("n/a", "the hazard cannot affect this lock"),
}
SIGNS = {word: sign for word, (sign, _) in _OUTCOMES.items()}
_OTHER_WORDS = {
    "*": "these bounds assume that a process remembers nothing from one try to the next",
    "holds, may hold": "in a timeline, a worker holds from its acquire to its release. It only may hold once its"
    " lease has run out, its session has ended or its release has failed, and a second holder is then no overlap",
    "new, known": "a finding is known if an earlier run in the same reports folder had it",
    "passed, failed": "a target fails if it has a bug that is not accepted",
    "inconclusive": "no such bug was found, but lockfuzz has a doubt, which it names",
    "floor": "the bounds within which every pass has tried every schedule",
}
_MOST_ROOMY_COLUMNS = 9  # With more hazards than this, the headings are upright and plain cells show only a sign.


def matrix_html(run: Run) -> Markup:
    hazards, results = matrix.hazard_columns(run), matrix.worst_first(run)
    cells = [[matrix.cell(result, name) for name in hazards] for result in results]
    reasons = list(dict.fromkeys(each.why_not for row in cells for each in row if each.why_not))
    headings = (tag("th", tag("span", name), scope="col", title=_hazard_meaning(name)) for name in hazards)
    rows = [
        tag("tr", _row_heading(result), (_cell(each, reasons) for each in row))
        for result, row in zip(results, cells, strict=True)
    ]
    table = tag(
        "table.matrix.wide" if len(hazards) > _MOST_ROOMY_COLUMNS else "table.matrix",
        tag("thead", tag("tr", tag("th", "Target"), headings)),
        tag("tbody", rows),
    )
    return tag(
        "section",
        tag("div.scroll.tall", table),
        tag("ol.reasons", (tag("li", f"Not tried, because {reason}.") for reason in reasons)) if reasons else None,
        _legend(run, hazards),
        id="matrix",
    )


def _legend(run: Run, hazards: list[str]) -> Markup:
    findings = sorted((finding for result in run.targets for finding in result.findings), key=severity)
    sections = {
        "Labels": {f"{sign} {word}": meaning for word, (sign, meaning) in _OUTCOMES.items()} | _OTHER_WORDS,
        "Invariants that broke": {finding.invariant: meaning_of(finding.invariant) for finding in findings},
        "Hazards": {name: _hazard_meaning(name) for name in hazards},
    }
    parts = ([tag("h3", title), definitions(terms)] for title, terms in sections.items() if terms)
    return tag("details.legend", tag("summary", "What each label, invariant and hazard means"), parts, open="")


def _hazard_meaning(hazard: str) -> str:
    return HAZARDS[hazard].summary if hazard in HAZARDS else "schedules of plain calls, with no hazard"


def _row_heading(result: Result) -> Markup:
    link = tag("a", result.target, href=f"#target-{slug(result.target)}")
    fixed = f", {len(result.fixed)} fixed" if result.fixed else ""
    version = tag("small", f"version {result.subject.version}") if result.subject.version else None
    return tag("th", link, version, tag(f"small.verdict.{result.verdict}", result.verdict + fixed), scope="row")


def _cell(here: matrix.Cell, reasons: list[str]) -> Markup:
    name = f"td.{here.word.replace(' ', '-')}"
    if here.findings:
        by_invariant: dict[tuple[str, str], list[Finding]] = {}
        for finding in here.findings:
            by_invariant.setdefault((standing(finding), finding.invariant), []).append(finding)
        return tag(name, map(_link, by_invariant.values()))
    label = SIGNS[here.word], tag("span.word", f" {here.word}")
    if here.why_not:
        return tag(name, label, tag("sup", reasons.index(here.why_not) + 1), title=f"Not tried: {here.why_not}")
    return tag(
        name, label, (tag("small", each) for each in here.bounds.split(", ") if each), title=here.word.capitalize()
    )


def _link(findings: list[Finding]) -> Markup:
    """Returns one link for a cell's findings of one invariant and standing. It goes to a new one if it can."""
    first = min(findings, key=lambda each: each.status != "new")
    word = standing(first)
    number = f" ({len(findings)})" if len(findings) > 1 else ""
    status = tag(f"small.{first.status}", first.status) if first.status and not first.accepted else None
    text = SIGNS[word], tag("span.word", f" {word}"), " ", tag("span.invariant", first.invariant + number), status
    return tag("a", text, href=f"#{anchor(first)}", title=f"{word}: {full_name(first)}")
