"""A finding, and a whole run, as Markdown."""

import re

from lockfuzz.data.finding import Finding, explanation, needs, replay_command, timeline
from lockfuzz.data.results import Run, doubtful_timelines, remarks, tally
from lockfuzz.data.verdict import verdict_of
from lockfuzz.data.words import joined, printable
from lockfuzz.report.files import file_of
from lockfuzz.report.headline import headline
from lockfuzz.report.matrix import cell, hazard_columns


def escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#!~$@])", r"\\\1", printable(text))


def _block(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _finding(finding: Finding, level: str) -> list[str]:
    title = f"{finding.invariant} in {escaped(finding.target)} ({needs(finding.hazards)})"
    return [
        f"{level} {finding.kind.capitalize()}: {title}",
        escaped(finding.message),
        _block(timeline(finding)),
        *map(escaped, explanation(finding)),
        "To replay it, in the run's folder:",
        _block(replay_command(finding, file_of(finding)), "sh"),
    ]


def finding_markdown(finding: Finding) -> str:
    parts = _finding(finding, "#")
    if any(event.syscalls for event in finding.history):
        parts += ["## System calls", _block(timeline(finding, detailed=True))]
    return "\n\n".join(parts) + "\n"


def _in_brief(finding: Finding) -> str:
    about = f"{finding.kind}: {finding.invariant} ({needs(finding.hazards)}), {len(finding.schedule)} steps"
    return joined(", ", (about, "accepted" if finding.accepted else escaped(finding.status)))


def matrix_markdown(run: Run) -> str:
    hazards = hazard_columns(run)
    lines = [["Target", "Verdict", *hazards], ["---"] * (len(hazards) + 2)]
    for result in run.targets:
        cells = (cell(result, hazard).word for hazard in hazards)
        marked = ["**bug**" if word == "bug" else word for word in cells]
        lines.append([escaped(f"{result.target} {result.version}".strip()), result.verdict, *marked])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def run_markdown(run: Run) -> str:
    parts = [
        f"# lockfuzz: {verdict_of(run)}",
        headline(run),
        f"Seed {run.seed}, {escaped(run.profile)} profile.",
        *map(escaped, run.doubts),
    ]
    parts.append(matrix_markdown(run))
    for result in run.targets:
        parts += [f"## {escaped(result.target)}: {result.verdict}", tally(result) + "."]
        listed = map(_in_brief, result.findings)
        parts.append("\n".join(f"- {line}" for line in [*listed, *map(escaped, remarks(result))]))
        parts += map(_block, doubtful_timelines(result))
        for finding in (each for each in result.findings if each.fails):
            parts += _finding(finding, "###")
    return "\n\n".join(filter(None, parts)) + "\n"
