"""A finding's history as rows of short phrases, for every report to lay out its own way."""

import shlex
from dataclasses import dataclass
from signal import Signals

from ..history import Death, Event, Point, Reply, Syscall
from ..results import Finding

OUTSIDE = "outside"
_STARTS_A_CALL = ("acquire", "probe", "release", "check", "resume", "wait")


@dataclass(frozen=True)
class Row:
    number: int
    cells: dict[str, str]  # by column
    event: Event


def printable(text: str) -> str:
    """A target's words, on one line, with nothing that a terminal or an XML parser would act on."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def columns(finding: Finding) -> list[str]:
    names = {name for event in finding.history for name in (event.action.worker, event.action.child)}
    names |= {each.worker for event in finding.history for each in (*event.replies, *event.deaths)}  # type: ignore[attr-defined]
    return sorted(names - {""}) + [OUTSIDE] * any(not event.action.worker for event in finding.history)


def rows(finding: Finding) -> list[Row]:
    result, before = [], 0.0
    for number, (label, event) in enumerate(zip(finding.labels, finding.history, strict=True), 1):
        result.append(Row(number, _cells(label, event, event.time - before), event))
        before = event.time
    return result


def _cells(label: str, event: Event, elapsed: float) -> dict[str, str]:
    action = event.action
    label = "thread 2: " * bool(action.thread) + "object 2: " * bool(action.slot) + label
    if action.kind == "probe" and elapsed >= 1:
        label = f"{elapsed:.0f} s later, {label}"
    if action.kind == "wait" and elapsed >= 1:
        label += f" for {elapsed:.0f} s"
    cells = {action.worker or OUTSIDE: label}
    for syscall in event.syscalls:
        if syscall.injected:
            failure = "is cut short" if syscall.result[0].isdigit() else f"fails with {syscall.result}"
            cells[syscall.worker] = f"{cells.get(syscall.worker, '')} ({syscall.name} {failure})".strip()
    for reply in event.replies:
        is_own = action.kind in _STARTS_A_CALL and (reply.worker, reply.thread) == (action.worker, action.thread)
        start = cells.get(reply.worker, "")
        start += "" if is_own else "; " * bool(start) + "thread 2 " * bool(reply.thread) + "..."
        cells[reply.worker] = (
            start
            if is_own and reply.status == "released" and action.kind == "release"
            else f"{start} -> {_said(reply)}"
        )
    for death in event.deaths:
        if death.worker != action.worker or death.stray:
            cells[death.worker] = f"{cells.get(death.worker, '...')} -> {_died(death)}"
    return {column: printable(text) for column, text in cells.items()}


def _said(reply: Reply) -> str:
    if reply.at:
        return f"paused before {point_text(reply.at)}"
    if reply.status == "raised":
        return f"raises {reply.detail.partition(':')[0]}"
    return reply.status + f", names {reply.names}" * bool(reply.names)


def _died(death: Death) -> str:
    known = {-signal.value: signal.name for signal in Signals}
    return f"killed by {known[death.status]}" if death.status in known else f"exits with {death.status}"


def point_text(point: Point) -> str:
    return point.syscall + f" #{point.nth}" * (point.nth > 1)


def syscall_text(syscall: Syscall) -> str:
    arguments = ", ".join(filter(None, (syscall.file, syscall.detail)))
    extras = f"  inode #{syscall.inode}" * bool(syscall.inode) + "  (injected)" * syscall.injected
    return printable(f"{syscall.name}({arguments}) = {syscall.result}{extras}")


def pause_places(finding: Finding) -> list[str]:
    return [
        printable(f"Step {number}: {reply.worker} pauses at {reply.line}")
        for number, event in enumerate(finding.history, 1)
        for reply in event.replies
        if reply.line
    ]


def explanation(finding: Finding) -> list[str]:
    labelled = {"Why": finding.why, "Fix": finding.fix, "Accepted": finding.accepted}
    lines = [finding.evidence, *(f"{label}: {text}" for label, text in labelled.items() if text)]
    lines += ["The budget ended before this schedule was fully shrunk."] * (not finding.minimal)
    return [*pause_places(finding), *(printable(line) for line in lines if line)]


def needs(finding: Finding) -> str:
    return f"needs: {', '.join(finding.hazards) or 'no hazard'}"


def replay_command(finding: Finding, path: str) -> str:
    has_target = finding.source or "--command" in finding.flags
    return printable(
        shlex.join(["lockfuzz", "replay", path, *finding.flags]) + " --target FILE.py:NAME" * (not has_target)
    )
