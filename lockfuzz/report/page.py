"""A run as one page that needs no network and no script."""

from importlib import resources

from lockfuzz.data.finding import Finding, name_of
from lockfuzz.data.results import Result, Run, doubtful_timelines, reasons_to_doubt, remarks, tally
from lockfuzz.data.verdict import verdict_of
from lockfuzz.data.words import count, joined
from lockfuzz.hazards import HAZARDS
from lockfuzz.report.files import slug
from lockfuzz.report.headline import bugs_to_act_on, headline
from lockfuzz.report.markup import Content, Markup, tag
from lockfuzz.report.matrix import Cell, cell, hazard_columns, standing
from lockfuzz.report.timeline import anchor, finding_html

# Each outcome has a sign of its own, for readers and printers without colour.
_SIGNS = {"bug": "✕", "accepted": "○", "limit": "△", "held": "✓", "not tried": "·"}
_LABELS = {
    "✕ bug": "it breaks under hazards that it promises to survive. This fails the run",
    "○ accepted": "a bug that the configuration accepts, with a reason. It fails nothing",
    "△ limit": "it breaks only under a hazard that it does not promise to survive. It fails nothing",
    "✓ held": "nothing broke in so many schedules with that hazard",
    "· not tried": "this run says nothing about it",
    "new, known": "whether an earlier run in the same reports folder had this finding",
    "passed, failed": "whether there is a bug that is not accepted",
    "inconclusive": "there is no such bug, but lockfuzz has a doubt, which it names",
    "sweep": "the fixed schedules, one for each pause point and rival, that a pass starts with",
}
_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
"""


def page_html(run: Run) -> str:
    style = Markup(resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    body = tag("body", _header(run), tag("main", _matrix(run), map(_target, run.targets)))
    return f"{_HEAD}{tag('title', f'lockfuzz: {verdict_of(run)}')}{tag('style', style)}</head>{body}</html>\n"


def _header(run: Run) -> Markup:
    verdict, bugs = verdict_of(run), bugs_to_act_on(run)
    facts = [f"seed {run.seed}", f"{run.profile} profile", run.started, run.kernel]
    facts += [f"Python {run.python}" if run.python else "", f"shards {', '.join(run.shards)}" if run.shards else ""]
    doubts = list(run.doubts)
    for result in (each for each in run.targets if each.verdict == "inconclusive"):
        doubts += [f"{result.target}: {doubt}" for doubt in reasons_to_doubt(result) if doubt not in run.doubts]
    return tag(
        "header",
        tag("p.facts", "lockfuzz ", tag(f"span.badge.{verdict}", verdict)),
        tag("h1", headline(run)),
        tag("ul.to-do", map(_to_do, bugs)) if bugs else None,
        (tag("p.doubt", doubt) for doubt in doubts),
        tag("p.facts", joined(" · ", facts)),
    )


def _to_do(bug: Finding) -> Markup:
    link = tag("a", f"{bug.target}: {name_of(bug.key)}", href=f"#{anchor(bug)}")
    return tag("li", link, " ", bug.message, tag("small", f"Fix: {bug.fix}") if bug.fix else None)


def _matrix(run: Run) -> Markup:
    hazards = hazard_columns(run)
    cells = [[cell(result, name) for name in hazards] for result in run.targets]
    reasons = list(dict.fromkeys(each.why_not for row in cells for each in row if each.why_not))
    head = tag("tr", tag("th", "Target"), (tag("th", name, scope="col", title=_meaning(name)) for name in hazards))
    lines = [
        tag("tr", _row_heading(result), (_cell(each, reasons) for each in row))
        for result, row in zip(run.targets, cells, strict=True)
    ]
    meanings = _LABELS | {name: _meaning(name) for name in hazards}
    return tag(
        "section",
        tag("div.scroll.tall", tag("table.matrix", tag("thead", head), tag("tbody", lines))),
        tag("ol.reasons", (tag("li", f"Not tried, because {reason}.") for reason in reasons)) if reasons else None,
        tag("details", tag("summary", "What each label and hazard means"), _listing(meanings), open=""),
        id="matrix",
    )


def _meaning(hazard: str) -> str:
    return HAZARDS[hazard].summary if hazard in HAZARDS else "schedules of plain calls, with no hazard"


def _row_heading(result: Result) -> Markup:
    link = tag("a", result.target, href=f"#target-{slug(result.target)}")
    return tag("th", link, tag("small", f"{result.version} {result.verdict}"), scope="row")


def _cell(here: Cell, reasons: list[str]) -> Markup:
    word, classes = f"{_SIGNS[here.word]} {here.word}", f"td.{here.word.replace(' ', '-')}"
    if here.findings:
        first, more = here.findings[0], len(here.findings) - 1
        note = tag("small", f"{first.invariant} +{more}" if more else first.invariant)
        return tag(classes, tag("a", word, note, href=f"#{anchor(first)}", title=name_of(first.key)))
    if here.why_not:
        return tag(classes, word, tag("sup", reasons.index(here.why_not) + 1), title=here.why_not)
    return tag(classes, word, tag("small", f"{here.schedules:,}"), title=count(here.schedules, "schedule"))


def _target(result: Result) -> Markup:
    findings = sorted(result.findings, key=lambda each: not each.fails)
    index = [
        tag(
            "li",
            tag("a", f"{_SIGNS[standing(each)]} {standing(each)}: {name_of(each.key)}", href=f"#{anchor(each)}"),
            f" {len(each.schedule)} steps",
        )
        for each in findings
    ]
    return tag(
        "section",
        tag("h2", f"{result.target} ", tag(f"span.badge.{result.verdict}", result.verdict)),
        tag("p", tally(result)),
        (tag("p.doubt" if result.verdict == "inconclusive" else "p", line) for line in remarks(result)),
        (tag("pre.command", text) for text in doubtful_timelines(result)),
        _exercised(result),
        tag("ul.index", index) if len(index) > 1 else None,
        map(finding_html, findings),
        id=f"target-{slug(result.target)}",
    )


def _exercised(result: Result) -> Content:
    facts = {
        "How it is called": result.learned,
        "Promises": ", ".join(result.promises) or "none",
        "Actions": f"{result.actions:,}",
        "Acquires that won": f"{result.wins:,}",
        "Refusals and waits": f"{result.refusals:,}",
        "Pause points reached": f"{len(result.pause_points)}: {', '.join(result.pause_points)}".removesuffix(": "),
        "File system": result.file_system,
    }
    return tag("details", tag("summary", "What was exercised"), _listing(facts))


def _listing(facts: dict[str, str]) -> Markup:
    return tag("dl", ([tag("dt", name), tag("dd", value)] for name, value in facts.items() if value))
