"""Renders one finding for the HTML page. Its timeline has a column for each worker, with a bar while it holds."""

from lockfuzz.data.finding import Finding, citations, details, needs, replay_command, standing
from lockfuzz.data.history import Event
from lockfuzz.data.table import OUTSIDE, Row, columns, rows, surprises, syscall_text
from lockfuzz.data.words import one_line
from lockfuzz.oracle.invariants import INVARIANTS
from lockfuzz.report.files import file_of
from lockfuzz.report.markup import Content, Markup, preformatted, tag

BACK = tag("a.back", "Back to the matrix", href="#matrix")
_FILES_SHOWN_AT_ONCE = 6


def anchor(finding: Finding) -> str:
    return file_of(finding).removeprefix("findings/").removesuffix(".json")


def meaning_of(invariant: str) -> str:
    return INVARIANTS[invariant].summary if invariant in INVARIANTS else ""


def status_mark(finding: Finding) -> Content:
    return tag(f"span.mark.{finding.status}", finding.status) if finding.status and not finding.accepted else None


def finding_html(finding: Finding) -> Markup:
    names, steps = columns(finding.history), rows(finding.labels, finding.history)
    word = standing(finding)
    heading = tag(
        "h3",
        tag(f"span.badge.{word}", "accepted bug" if word == "accepted" else word),
        f" {finding.invariant} ",
        tag("small", f"{finding.target} ({needs(finding.hazards)})"),
        status_mark(finding),
    )
    has_files = any(row.event.files for row in steps)
    head = tag(
        "tr", tag("th", "Step"), (tag("th", name) for name in names), tag("th.files", "Files") if has_files else None
    )
    body = [_step(row, names, has_files, is_last=row is steps[-1], finding=finding) for row in steps]
    return tag(
        "article",
        heading,
        tag("p.facts", f"The invariant {finding.invariant} says that {meaning_of(finding.invariant)}."),
        tag("p.message", one_line(finding.message)),
        tag("table.timeline", tag("thead", head), tag("tbody", body)),
        preformatted("\n".join(finding.comparison)) if finding.comparison else None,
        tag("p", tag("b", "Why: "), one_line(finding.why)) if finding.why else None,
        preformatted("\n".join(cited)) if (cited := citations(finding)) else None,
        (tag("p.facts", line) for line in details(finding)),
        tag("p", tag("b", "Fix: "), finding.fix) if finding.fix else None,
        _syscalls(steps),
        tag(
            "p.facts",
            "To replay it, run this in the folder of this page. For your own lock, that must be inside your project.",
        ),
        tag("pre.command", replay_command(finding, file_of(finding)), tabindex=0),
        BACK,
        id=anchor(finding),
    )


def _step(row: Row, names: list[str], has_files: bool, *, is_last: bool, finding: Finding) -> Markup:
    event = row.event
    overlaps = is_last and INVARIANTS[finding.invariant].is_overlap and bool(event.holders)
    cells = [_worker_cell(name, row, overlaps) for name in names]
    number = tag(
        "th", row.number, tag("span.breaks", "overlap" if overlaps else "breaks") if is_last else None, scope="row"
    )
    return tag("tr.last" if is_last else "tr", number, cells, tag("td.files", _files(event)) if has_files else None)


def _worker_cell(name: str, row: Row, overlaps: bool) -> Markup:
    event, text = row.event, row.cells.get(name, "")
    state = "holds" if name in event.holders else "may-hold" if name in event.doubtful else ""
    inodes = [f"#{lock.inode}" for lock in event.locks if lock.worker == name]
    words = state.replace("-", " ")
    if state and inodes:
        words += f", lock on inode {' '.join(dict.fromkeys(inodes))}"
    classes = f"td.worker.{state}"
    if overlaps and state == "holds":
        classes += ".overlap"
    if name == OUTSIDE:
        classes += ".outside"
    return tag(
        classes,
        tag("span.act", text.replace("->", "→")) if text else None,
        (tag("span.state", syscall_text(each)) for each in surprises(event) if each.worker == name),
        tag("span.state", words) if words else None,
    )


def _files(event: Event) -> Content:
    files = [tag("span.file", f"{file.name} ", tag("b", f"inode #{file.inode}")) for file in event.files]
    if rest := files[_FILES_SHOWN_AT_ONCE:]:
        return [*files[:_FILES_SHOWN_AT_ONCE], tag("details", tag("summary", f"{len(rest)} more"), rest)]
    return files or tag("span.file", "no files")


def _syscalls(steps: list[Row]) -> Content:
    lines = [
        tag("tr", tag("td", row.number), tag("td", each.worker), tag("td", syscall_text(each)), tag("td", each.line))
        for row in steps
        for each in row.event.syscalls
    ]
    head = tag("tr", (tag("th", name) for name in ("Step", "Worker", "System call", "Source line")))
    table = tag("div.scroll", tag("table.syscalls", tag("thead", head), tag("tbody", lines)))
    return tag("details", tag("summary", f"System calls and source lines ({len(lines)})"), table) if lines else None
