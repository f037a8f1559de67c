"""One finding as a timeline: a lane for each worker, with a bar while it holds."""

from lockfuzz.data.finding import Finding, explanation, needs, replay_command
from lockfuzz.data.history import Event
from lockfuzz.data.table import OUTSIDE, Row, columns, rows, syscall_text
from lockfuzz.oracle.invariants import INVARIANTS
from lockfuzz.report.files import file_of
from lockfuzz.report.markup import Content, Markup, tag


def anchor(finding: Finding) -> str:
    return file_of(finding).removeprefix("findings/").removesuffix(".json")


def finding_html(finding: Finding, folder: str) -> Markup:
    names, steps = columns(finding.history), rows(finding.labels, finding.history)
    marks = [tag("span.mark", mark) for mark in (finding.status, "accepted" if finding.accepted else "") if mark]
    heading = tag(
        "h3",
        tag(f"span.badge.{finding.kind}", finding.kind),
        f" {finding.invariant} ",
        tag("small", f"{finding.target} ({needs(finding.hazards)})"),
        marks,
    )
    has_files = any(row.event.files for row in steps)
    head = tag(
        "tr", tag("th", "Step"), (tag("th", name) for name in names), tag("th", "The path names") if has_files else None
    )
    body = [_step(row, names, has_files, is_last=row is steps[-1], finding=finding) for row in steps]
    return tag(
        "article",
        heading,
        tag("p.message", finding.message),
        tag("div.scroll", tag("table.timeline", tag("thead", head), tag("tbody", body))),
        (tag("p", line) for line in explanation(finding)),
        _syscalls(steps),
        tag("pre.command", replay_command(finding, f"{folder}/{file_of(finding)}")),
        tag("a.back", "Back to the matrix", href="#matrix"),
        id=anchor(finding),
    )


def _step(row: Row, names: list[str], has_files: bool, *, is_last: bool, finding: Finding) -> Markup:
    event = row.event
    overlaps = is_last and INVARIANTS[finding.invariant].is_overlap and bool(event.holders)
    lanes = [_lane(name, row, overlaps) for name in names]
    number = tag(
        "th", row.number, tag("span.breaks", "overlap" if overlaps else "breaks") if is_last else None, scope="row"
    )
    return tag("tr.last" if is_last else "tr", number, lanes, tag("td.files", _files(event)) if has_files else None)


def _lane(name: str, row: Row, overlaps: bool) -> Markup:
    event, text = row.event, row.cells.get(name, "")
    state = "holds" if name in event.holders else "may-hold" if name in event.doubtful else ""
    inodes = [f"#{lock.inode}" for lock in event.locks if lock.worker == name]
    words = state.replace("-", " ")
    if state and inodes:
        words += f", lock on {' '.join(dict.fromkeys(inodes))}"
    classes = f"td.lane.{state}"
    if overlaps and state == "holds":
        classes += ".overlap"
    if name == OUTSIDE:
        classes += ".outside"
    return tag(
        classes, tag("span.act", text.replace("->", "→")) if text else None, tag("span.state", words) if words else None
    )


def _files(event: Event) -> Content:
    return [tag("span.file", f"{file.name} ", tag("b", f"#{file.inode}")) for file in event.files[:6]] or tag(
        "span.file", "nothing"
    )


def _syscalls(steps: list[Row]) -> Content:
    lines = [
        tag("tr", tag("td", row.number), tag("td", each.worker), tag("td", syscall_text(each)), tag("td", each.line))
        for row in steps
        for each in row.event.syscalls
    ]
    head = tag("tr", (tag("th", name) for name in ("Step", "Worker", "System call", "Source line")))
    table = tag("div.scroll", tag("table.syscalls", tag("thead", head), tag("tbody", lines)))
    return tag("details", tag("summary", f"System calls and source lines ({len(lines)})"), table) if lines else None
