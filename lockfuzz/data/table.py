"""Turns a history into rows of short phrases, which all reports share, and lays them out as a table for a terminal."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from signal import Signals

from lockfuzz.data.history import (
    AWAIT,
    BACKGROUND,
    CANCEL,
    CTRL_C,
    LOST_REPLY,
    LOST_REQUEST,
    POWER_LOSS,
    SENT_TWICE,
    SHORT_WRITE,
    STORE,
    Action,
    Death,
    Event,
    History,
    Point,
    Reply,
    Syscall,
)
from lockfuzz.data.words import duration, joined, ordinal, printable, shortened

OUTSIDE = "outside"
WIDTH = 120  # Text that does not go to a terminal is laid out in this many columns.
_END_OF_A_REQUEST = 100  # A long request shows this much of each end, since a script's keys come after it.
_FAULTS = {
    LOST_REQUEST: "is lost",
    LOST_REPLY: "loses its reply",
    SENT_TWICE: "is sent twice",
    CTRL_C: "gets Ctrl-C",
    CANCEL: "is where it is cancelled",
}
_THREADS = {1: "thread 2", BACKGROUND: "background"}
_STARTS_A_CALL = ("acquire", "probe", "release", "check", "work", "beat", "resume", "wait")
_GOES_WITHOUT_SAYING = ("release", "released"), ("work", "worked"), ("beat", "rested")
_NUMBERS, _GAP, _NARROWEST_COLUMN = 5, 2, 19
_LONGEST_RESULT = 40
_MOST_SURPRISES = 4


@dataclass(frozen=True)
class Row:
    number: int
    cells: dict[str, str]  # By the name of their column.
    event: Event


def columns(history: History) -> list[str]:
    names = {name for event in history for name in (event.action.worker, event.action.child)}
    names |= {reply.worker for event in history for reply in event.replies}
    names |= {death.worker for event in history for death in event.deaths}
    workers = sorted(names - {""})
    return workers if all(event.action.worker for event in history) else [*workers, OUTSIDE]


def rows(labels: Sequence[str], history: History) -> list[Row]:
    result, before = [], 0.0
    errors: dict[str, str] = {}  # The latest fault that was set for each worker.
    for number, (label, event) in enumerate(zip(labels, history, strict=True), 1):
        if fault := event.action.fault:
            errors[event.action.worker] = fault.error
        result.append(Row(number, _cells(label, event, event.time - before, errors), event))
        before = event.time
    return result


def table(labels: Sequence[str], history: History, *, detailed: bool = False, width: int = WIDTH) -> str:
    names, steps = columns(history), rows(labels, history)
    widths = [max(_NARROWEST_COLUMN, *(len(row.cells.get(name, "")) for row in steps)) for name in names]
    while _NUMBERS + sum(widths) + _GAP * (len(widths) - 1) > width and max(widths) > 1:
        widths[widths.index(max(widths))] -= 1

    def lines_of(number: object, cells: list[str]) -> Iterator[str]:
        wrapped = (textwrap.wrap(cell, most, break_on_hyphens=False) for cell, most in zip(cells, widths, strict=True))
        for parts in list(zip_longest(*wrapped, fillvalue="")) or [()]:
            yield f"{number:>3}  {''.join(map(str.ljust, parts, (each + _GAP for each in widths)))}".rstrip()
            number = ""

    lines = list(lines_of("", names))
    for row in steps:
        lines += lines_of(row.number, [row.cells.get(name, "") for name in names])
        for syscall in row.event.syscalls if detailed else surprises(row.event):
            text = f"       {syscall.worker}  {syscall_text(syscall):<66}  {printable(syscall.line)}".rstrip()
            lines += textwrap.wrap(text, max(width, 20), subsequent_indent=" " * 12, break_on_hyphens=False)
    return "\n".join(lines)


def surprises(event: Event) -> list[Syscall]:
    """Returns the first few system calls of a step to which NFS gave another answer than a local disk would."""
    firsts = {(each.worker, each.name, each.file, each.truth): each for each in reversed(event.syscalls) if each.truth}
    return list(reversed(firsts.values()))[:_MOST_SURPRISES]


def _cells(label: str, event: Event, elapsed: float, errors: dict[str, str]) -> dict[str, str]:
    action = event.action
    cells = {action.worker or OUTSIDE: _in_full(label, action, elapsed)}
    for syscall in event.syscalls:
        if syscall.has_its_own_fault:
            fault = _fault_text(syscall, errors.get(syscall.worker, ""))
            cells[syscall.worker] = f"{cells.get(syscall.worker, '')} ({fault})".strip()
    for reply in event.replies:
        cells[reply.worker] = _with_reply(cells.get(reply.worker, ""), action, reply)
    if event.observed:
        cells[OUTSIDE] += f" -> {shortened(event.observed[0], _LONGEST_RESULT)}"
    # In a race, every worker exits when its operation ends, which is not worth showing.
    finished = {reply.worker for reply in event.replies if reply.result}
    for death in event.deaths:
        if (death.worker != action.worker or death.stray) and death.worker not in finished:
            fate = "dies" if action.kind == POWER_LOSS else _died(death)
            cells[death.worker] = f"{cells.get(death.worker, '...')} -> {fate}"
    return {column: printable(text) for column, text in cells.items()}


def _fault_text(injected: Syscall, error: str) -> str:
    if injected.name == AWAIT:
        return f"cancelled at its {ordinal(injected.nth)} await"
    failure = "is cut short" if (injected.name, error) == ("write", SHORT_WRITE) else f"fails with {injected.result}"
    # A request to a server is shown with its command, as in "send SET".
    call = f"send {injected.file}".strip() if injected.name == "send" else injected.name
    return f"{call} {_FAULTS.get(injected.fault, failure)}"


def _in_full(label: str, action: Action, elapsed: float) -> str:
    if action.container:
        label += f" in a container ({action.container})"
    if action.beside:
        label += " with the other lock"
    if action.slot:
        label = f"object 2: {label}"
    if action.thread:
        label = f"{_THREADS[action.thread]}: {label}"
    if action.kind == "probe" and elapsed >= 1:
        return f"{duration(elapsed)} later, {label}"
    if action.kind == "wait" and elapsed >= 1:
        return f"{label} for {duration(elapsed)}"
    return label


def _with_reply(cell: str, action: Action, reply: Reply) -> str:
    is_own = action.kind in _STARTS_A_CALL and action.is_by(reply)
    if not is_own:
        cell = joined("; ", (cell, f"{_THREADS[reply.thread]} ..." if reply.thread else "..."))
    elif (action.kind, reply.status) in _GOES_WITHOUT_SAYING and not reply.result:
        return cell
    return f"{cell} -> {_said(reply)}"


def _said(reply: Reply) -> str:
    if reply.at and reply.at.syscall == STORE:
        return f"paused inside {reply.at.file}, before {'it writes' if reply.at.nth == 1 else point_text(reply.at)}"
    if reply.at:
        return f"paused before {point_text(reply.at)}" + (f" {reply.at.file}" if reply.at.syscall == "send" else "")
    if reply.result:
        return ("refused: " if reply.status == "busy" else "") + shortened(reply.result, _LONGEST_RESULT)
    if reply.status == "raised":
        return f"raises {reply.error.rpartition('.')[2]}"
    return f"{reply.status}, names {reply.names}" if reply.names else reply.status


def _died(death: Death) -> str:
    known = {-each.value: each.name for each in Signals}
    return f"killed by {known[death.status]}" if death.status in known else f"exits with {death.status}"


def point_text(point: Point) -> str:
    return f"its {ordinal(point.nth)} {point.syscall}" if point.nth > 1 else point.syscall


def syscall_text(syscall: Syscall) -> str:
    file, detail = "" if syscall.name == "send" else syscall.file, syscall.detail
    if syscall.name == "send" and len(detail) > 2 * _END_OF_A_REQUEST:
        detail = f"{detail[:_END_OF_A_REQUEST]}...{detail[-_END_OF_A_REQUEST:]}"
    text = f"{syscall.name}({joined(', ', (file, detail))}) = {syscall.result}"
    if syscall.inode:
        text += f"  inode #{syscall.inode}"
    if syscall.injected:
        text += f"  ({syscall.fault or 'injected'})"
    return printable(f"{text}  [{syscall.truth}]" if syscall.truth else text)
