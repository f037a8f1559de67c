"""Renders a run as one HTML page, which needs no network and no script."""

from importlib import resources

from lockfuzz.data.finding import Finding, as_a_symptom, by_cause, full_name, standing
from lockfuzz.data.results import Result, Run, doubtful_timelines, reasons_to_doubt, remarks, tally
from lockfuzz.data.verdict import verdict_of
from lockfuzz.data.words import count, joined, one_line
from lockfuzz.report.files import slug
from lockfuzz.report.headline import bugs_to_act_on, headline
from lockfuzz.report.markup import Content, Markup, definitions, preformatted, tag
from lockfuzz.report.matrix import never_tried, worst_first
from lockfuzz.report.matrix_html import SIGNS, matrix_html
from lockfuzz.report.timeline import BACK, anchor, finding_html, status_mark

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
"""


def page_html(run: Run) -> str:
    style = Markup(resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    body = tag("body", _header(run), tag("main", matrix_html(run), map(_target, worst_first(run))))
    return f"{_HEAD}{tag('title', f'lockfuzz: {verdict_of(run)}')}{tag('style', style)}</head>{body}</html>\n"


def _header(run: Run) -> Markup:
    verdict, bugs = verdict_of(run), bugs_to_act_on(run)
    facts = [f"seed {run.seed}", f"{run.profile} profile", run.started, run.kernel]
    facts += [f"Python {run.python}" if run.python else "", f"shards {', '.join(run.shards)}" if run.shards else ""]
    doubts = list(run.doubts)
    for result in (each for each in run.targets if each.verdict == "inconclusive"):
        doubts += [f"{result.target}: {doubt}" for doubt in reasons_to_doubt(result) if doubt not in run.doubts]
    fixed = [tag("li", f"Fixed in {result.target}: {name}") for result in run.targets for name in result.fixed]
    return tag(
        "header",
        tag("p.facts", "lockfuzz ", tag(f"span.badge.{verdict}", verdict)),
        tag("h1", headline(run)),
        tag("ul.to-do", map(_to_do, bugs)) if bugs else None,
        (tag("p.doubt", one_line(doubt)) for doubt in doubts),
        tag("ul.fixed", fixed) if fixed else None,
        tag("p.facts", joined(" · ", facts)),
    )


def _to_do(bug: Finding) -> Markup:
    link = tag("a", f"{bug.target}: {full_name(bug)}", href=f"#{anchor(bug)}")
    fix = tag("small", f"Fix: {bug.fix}") if bug.fix else None
    return tag("li", link, status_mark(bug), tag("small", one_line(bug.message)), fix)


def _target(result: Result) -> Markup:
    groups = by_cause(result.findings)
    untried = [name + " (promised)" * (name in result.promises) for name in never_tried(result)]
    index = [
        tag(
            "li",
            tag("a", f"{SIGNS[standing(each)]} {standing(each)}: {full_name(each)}", href=f"#{anchor(each)}"),
            f" {count(len(each.schedule), 'step')}",
        )
        for each, *_ in groups
    ]
    return tag(
        "section",
        tag("h2", f"{result.target} ", tag(f"span.badge.{result.verdict}", result.verdict)),
        tag("p", tally(result)),
        (tag("p.doubt" if result.verdict == "inconclusive" else "p", line) for line in remarks(result)),
        tag("p.untried", f"Never tried on this target: {', '.join(untried)}.") if untried else None,
        map(preformatted, doubtful_timelines(result)),
        _exercised(result),
        tag("ul.index", index) if len(index) > 1 else None,
        BACK,
        map(_cause, groups),
        id=f"target-{slug(result.target)}",
    )


def _cause(findings: list[Finding]) -> Content:
    """A link to a finding opens the `details` that hide it."""
    worst, *others = findings
    hidden = (tag("details.symptom", tag("summary", as_a_symptom(each)), finding_html(each)) for each in others)
    return finding_html(worst), hidden


def _exercised(result: Result) -> Content:
    exercised = result.exercised
    facts = {
        "How it is called": result.subject.learned,
        "Promises": ", ".join(result.promises) or "none",
        "Actions": f"{result.actions:,}",
        "Acquires that won": f"{exercised.wins:,}",
        "Refusals and waits": f"{exercised.refusals:,}",
        "Pause points reached": joined(": ", (str(len(exercised.pause_points)), ", ".join(exercised.pause_points))),
        "File system": result.subject.file_system,
    }
    return tag("details", tag("summary", "What was exercised"), definitions(facts))
