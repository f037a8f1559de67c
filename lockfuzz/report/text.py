"""Findings and results for a terminal: a column for each worker."""

from collections import defaultdict

from ..results import Finding, Replay, Result
from ..verdict import reasons_to_doubt
from .steps import columns, explanation, needs, printable, replay_command, rows, syscall_text

_NARROWEST = 19


def table(finding: Finding, *, detailed: bool = False) -> str:
    names, steps = columns(finding), rows(finding)
    widths = [max(_NARROWEST, *(len(row.cells.get(name, "")) for row in steps)) + 2 for name in names]

    def line(number: object, cells: list[str]) -> str:
        return f"{number:>3}  {''.join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True))}".rstrip()

    lines = [line("", names)]
    for row in steps:
        lines.append(line(row.number, [row.cells.get(name, "") for name in names]))
        for syscall in row.event.syscalls if detailed else ():
            lines.append(f"       {syscall.worker}  {syscall_text(syscall):<66}  {printable(syscall.line)}".rstrip())
    return "\n".join(lines)


def heading(finding: Finding) -> str:
    marks = "".join(
        f"  [{mark}]" for mark in ("known" * (finding.status == "known"), "accepted" * bool(finding.accepted)) if mark
    )
    return printable(f"{finding.kind.upper()}  {finding.invariant}  {finding.target}  ({needs(finding)}){marks}")


def finding_text(finding: Finding, path: str = "", *, detailed: bool = False) -> str:
    parts = [
        f"{heading(finding)}\n{printable(finding.message)}",
        table(finding, detailed=detailed) if finding.history else "",
        "\n".join(f"  {line}" for line in explanation(finding)),
        f"  {replay_command(finding, path)}" if path else "",
    ]
    return "\n\n".join(filter(None, parts))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def tally(result: Result) -> str:
    accepted = sum(bool(finding.accepted) for finding in result.bugs)
    bugs = count(len(result.bugs), "bug") + f" ({accepted} accepted)" * bool(accepted)
    return (
        f"{bugs}, {count(len(result.limits), 'limit')}; {count(result.schedules, 'schedule')} in {result.seconds:.1f} s"
    )


def remarks(result: Result) -> list[str]:
    by_reason = defaultdict(list)
    for name, reason in result.not_tried.items():
        by_reason[reason].append(name)
    lines = [f"Not tried: {', '.join(sorted(names))}, because {reason}." for reason, names in by_reason.items()]
    lines += reasons_to_doubt(result) if result.verdict == "inconclusive" else result.doubts
    lines += [f"Fixed: {name}." for name in result.fixed]
    lines += [f"Exhausted: {result.covered}"] * result.exhausted
    return [printable(line) for line in (*lines, *result.notes)]


def verdict_text(result: Result) -> str:
    first = f"{result.verdict.upper()}  {printable(result.target)}  {tally(result)}"
    return "\n  ".join([first, *remarks(result)])


def result_text(result: Result) -> str:
    shown = [finding_text(each) if each.fails else heading(each) for each in result.findings]
    return "\n\n".join([*shown, verdict_text(result)])


def replay_text(replay: Replay, *, detailed: bool = False) -> str:
    finding = replay.finding
    if replay.verdict == "failed":
        body = finding_text(finding, detailed=detailed)
    else:
        title = printable(f"{finding.invariant}  {finding.target}  ({needs(finding)})")
        body = "\n\n".join([title, table(finding, detailed=detailed)] if finding.history else [title])
    return f"{body}\n\n{replay.verdict.upper()}  {printable(replay.reason)}"
