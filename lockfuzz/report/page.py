"""A run as one page that needs no network and no script."""

from importlib import resources

from lockfuzz.data.finding import name_of
from lockfuzz.data.results import Result, Run, remarks, tally
from lockfuzz.data.verdict import verdict_of
from lockfuzz.data.words import count
from lockfuzz.report.files import slug
from lockfuzz.report.markup import Content, Markup, tag
from lockfuzz.report.matrix import cell, hazard_columns
from lockfuzz.report.timeline import anchor, finding_html

# Each outcome has a sign of its own, for readers and printers without colour.
_SIGNS = {"held": "✓", "limit": "△", "bug": "✕", "not tried": "·"}
_LEGEND = {
    "held": "nothing broke in so many schedules",
    "limit": "breaks under a hazard that the lock does not promise to survive",
    "bug": "breaks although it promises not to",
    "not tried": "says nothing",
}
_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
"""


def page_html(run: Run, folder: str) -> str:
    verdict = verdict_of(run)
    style = Markup(resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    facts = [
        f"seed {run.seed}",
        f"{run.profile} profile",
        run.started,
        run.kernel,
        run.python and f"Python {run.python}",
    ]
    if run.shards:
        facts.append(f"shards {', '.join(run.shards)}")
    body = tag(
        "body",
        tag(
            "header",
            tag("h1", "lockfuzz ", tag(f"span.badge.{verdict}", verdict)),
            tag("p.facts", " · ".join(filter(None, facts))),
        ),
        (tag("p.doubt", doubt) for doubt in run.doubts),
        tag("main", _matrix(run), (_target(result, folder) for result in run.targets)),
    )
    return f"{_HEAD}{tag('title', f'lockfuzz: {verdict}')}{tag('style', style)}</head>{body}</html>\n"


def _matrix(run: Run) -> Markup:
    hazards = hazard_columns(run)
    head = tag("tr", tag("th", "Target"), (tag("th", name, scope="col") for name in hazards))
    lines = [
        tag(
            "tr",
            tag(
                "th",
                tag("a", result.target, href=f"#target-{slug(result.target)}"),
                tag("small", f"{result.version} {result.verdict}"),
                scope="row",
            ),
            (_cell(result, name) for name in hazards),
        )
        for result in run.targets
    ]
    legend = tag(
        "ul.legend", (tag("li", tag("b", f"{_SIGNS[word]} {word}"), f": {text}") for word, text in _LEGEND.items())
    )
    return tag(
        "section", tag("div.scroll", tag("table.matrix", tag("thead", head), tag("tbody", lines))), legend, id="matrix"
    )


def _cell(result: Result, hazard: str) -> Markup:
    here = cell(result, hazard)
    word, classes = f"{_SIGNS[here.word]} {here.word}", f"td.{here.word.replace(' ', '-')}"
    if here.findings:
        first, more = here.findings[0], len(here.findings) - 1
        note = tag("small", f"{first.invariant} +{more}" if more else first.invariant)
        return tag(classes, tag("a", word, note, href=f"#{anchor(first)}", title=name_of(first.key)))
    note = tag("small", f"{here.schedules:,}" if here.word == "held" else "")
    return tag(classes, word, note, title=result.not_tried.get(hazard, count(here.schedules, "schedule")))


def _target(result: Result, folder: str) -> Markup:
    index = [
        tag(
            "li",
            tag("a", f"{_SIGNS[each.kind]} {each.kind}: {name_of(each.key)}", href=f"#{anchor(each)}"),
            f" {len(each.schedule)} steps",
        )
        for each in result.findings
    ]
    return tag(
        "section",
        tag("h2", f"{result.target} ", tag(f"span.badge.{result.verdict}", result.verdict)),
        tag("p", tally(result)),
        (tag("p.doubt" if result.verdict == "inconclusive" else "p", line) for line in remarks(result)),
        _exercised(result),
        tag("ul.index", index) if len(index) > 1 else None,
        (finding_html(finding, folder) for finding in result.findings),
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
    listing = tag("dl", ([tag("dt", name), tag("dd", value)] for name, value in facts.items() if value))
    return tag("details", tag("summary", "What was exercised"), listing)
