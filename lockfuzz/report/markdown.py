"""Renders a finding, and a whole run, as Markdown."""

import re

from lockfuzz.data.finding import (
    Finding,
    as_a_symptom,
    by_cause,
    citations,
    details,
    full_name,
    name_of,
    needs,
    replay_command,
    severity,
    timeline,
)
from lockfuzz.data.results import Result, Run, doubtful_timelines, remarks, tally
from lockfuzz.data.verdict import verdict_of
from lockfuzz.data.words import count, joined, one_line, printable
from lockfuzz.report import matrix
from lockfuzz.report.files import file_of
from lockfuzz.report.headline import headline
from lockfuzz.report.timeline import meaning_of


def escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#!~$@])", r"\\\1", one_line(text))


def _block(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _finding(finding: Finding, level: str) -> list[str]:
    title = f"{finding.invariant} in {escaped(finding.target)} ({needs(finding.hazards)})"
    cited = citations(finding)
    parts = [
        f"{level} {finding.kind.capitalize()}: {title}",
        f"The invariant {finding.invariant} says that {escaped(meaning_of(finding.invariant))}.",
        escaped(finding.message),
        _block(timeline(finding)),
        _block("\n".join(map(printable, finding.comparison))) if finding.comparison else "",
        f"**Why:** {escaped(finding.why)}" if finding.why else "",
        _block("\n".join(cited)) if cited else "",
        *map(escaped, details(finding)),
        f"**Fix:** {escaped(finding.fix)}" if finding.fix else "",
        "To replay it, run this in the folder that has summary.md:",
        _block(replay_command(finding, file_of(finding)), "sh"),
    ]
    return list(filter(None, parts))


def finding_markdown(finding: Finding) -> str:
    parts = _finding(finding, "#")
    if any(event.syscalls for event in finding.history):
        parts += ["## System calls", _block(timeline(finding, detailed=True))]
    return "\n\n".join(parts) + "\n"


def _in_brief(finding: Finding) -> str:
    about = f"{finding.kind}: {escaped(full_name(finding))}, {count(len(finding.schedule), 'step')}"
    return joined(", ", (about, "accepted" if finding.accepted else escaped(finding.status)))


def matrix_markdown(run: Run) -> str:
    """Returns a table with a row for each target. Hazards are grouped by outcome, so the table stays narrow."""
    lines = [
        ["Target", "Verdict", "Bugs", "Limits under", "No break found under", "Not tried"],
        ["---"] * 6,
    ]
    lines += [_row(result, matrix.hazard_columns(run)) for result in matrix.worst_first(run)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _row(result: Result, hazards: list[str]) -> list[str]:
    cells = {"no hazard" if hazard == matrix.NO_HAZARD else hazard: matrix.cell(result, hazard) for hazard in hazards}
    bugs = []
    for bug in sorted(result.bugs, key=severity):
        status = "accepted" if bug.accepted else bug.status
        bugs.append(joined(" ", (name_of(bug.key), f"**{escaped(status)}**" if status else "")))
    limits = [name for name, each in cells.items() if any(finding.kind == "limit" for finding in each.findings)]
    unbroken = {
        name: each for name, each in cells.items() if each.word in (matrix.HELD, matrix.SAMPLED, matrix.IN_DOUBT)
    }
    held = [f"{name} ({escaped(each.bounds) or matrix.SAMPLED})" for name, each in unbroken.items()]
    untried = [name for name, each in cells.items() if each.word in (matrix.NOT_TRIED, matrix.NOT_ASKED_FOR)]
    groups = ("; ".join(dict.fromkeys(bugs)), *map(", ".join, (limits, held, untried)))
    verdict = result.verdict + (f", {len(result.fixed)} fixed" if result.fixed else "")
    name = result.target + f" (version {result.subject.version})" * bool(result.subject.version)
    return [escaped(name), verdict, *(group or "-" for group in groups)]


def run_markdown(run: Run) -> str:
    parts = [
        f"# lockfuzz: {verdict_of(run)}",
        headline(run),
        f"Seed {run.seed}, {escaped(run.profile)} profile.",
        *map(escaped, run.doubts),
    ]
    parts.append(table := matrix_markdown(run))
    if "\\*" in table:
        parts.append("\\* If a process remembers nothing from one try to the next.")
    for result in matrix.worst_first(run):
        parts += [f"## {escaped(result.target)}: {result.verdict}", tally(result) + "."]
        listed = map(_in_brief, result.findings)
        parts.append("\n".join(f"- {line}" for line in [*listed, *map(escaped, remarks(result))]))
        parts += map(_block, doubtful_timelines(result))
        for worst, *others in by_cause(each for each in result.findings if each.fails):
            parts += [*_finding(worst, "###"), *(escaped(as_a_symptom(each)) for each in others)]
    return "\n\n".join(filter(None, parts)) + "\n"
