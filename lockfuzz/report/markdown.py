"""A finding, and a whole run, as Markdown."""

import re

from ..results import Finding, Run
from ..verdict import verdict_of
from .files import file_of
from .matrix import cell, hazard_columns
from .steps import explanation, needs, printable, replay_command
from .text import remarks, table, tally


def escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#!~$@])", r"\\\1", printable(text))


def _block(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _finding(finding: Finding, path: str, level: str) -> list[str]:
    return [
        f"{level} {finding.kind.capitalize()}: {finding.invariant} in {escaped(finding.target)} ({needs(finding)})",
        escaped(finding.message),
        _block(table(finding)),
        *map(escaped, explanation(finding)),
        _block(replay_command(finding, path), "sh"),
    ]


def finding_markdown(finding: Finding, path: str) -> str:
    details = ["## System calls", _block(table(finding, detailed=True))]
    has_details = any(event.syscalls for event in finding.history)
    return "\n\n".join(_finding(finding, path, "#") + details * has_details) + "\n"


def matrix_markdown(run: Run) -> str:
    hazards = hazard_columns(run)
    lines = [["Target", "Verdict", *hazards], ["---"] * (len(hazards) + 2)]
    for result in run.targets:
        cells = (cell(result, hazard).word for hazard in hazards)
        marked = ["**bug**" if word == "bug" else word for word in cells]
        lines.append([escaped(f"{result.target} {result.version}".strip()), result.verdict, *marked])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def run_markdown(run: Run, folder: str) -> str:
    parts = [
        f"# lockfuzz: {verdict_of(run)}",
        f"Seed {run.seed}, {escaped(run.profile)} profile.",
        *map(escaped, run.doubts),
    ]
    parts.append(matrix_markdown(run))
    for result in run.targets:
        parts += [f"## {escaped(result.target)}: {result.verdict}", tally(result) + "."]
        listed = [
            f"{each.kind}: {each.invariant} ({needs(each)}), {len(each.schedule)} steps"
            + f", {escaped(each.status)}" * bool(each.status)
            + ", accepted" * bool(each.accepted)
            for each in result.findings
        ]
        parts.append("\n".join(f"- {line}" for line in [*listed, *map(escaped, remarks(result))]))
        for finding in (each for each in result.findings if each.fails):
            parts += _finding(finding, f"{folder}/{file_of(finding)}", "###")
    return "\n\n".join(filter(None, parts)) + "\n"
