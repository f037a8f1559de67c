"""Defines a finding, and renders it as text for a terminal."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from lockfuzz.data.history import History, Schedule, Syscall
from lockfuzz.data.table import WIDTH, syscall_text, table
from lockfuzz.data.words import count, for_a_shell, joined, one_line, printable

FORMAT = 1
A_COMMAND = "(a command)"  # Stands for a shell command in `Finding.operations`.
_STANDINGS = ("bug", "accepted", "limit")
_WORST_FIRST = ("one-holder", "one-holder-per-inode", "last-release", "guarded-data", "serializable", "frees-up")
Key = tuple[str, frozenset[str]]  # An invariant and a set of hazards.


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """Holds a broken invariant, the shrunk schedule that breaks it, and the hazards that this schedule needs."""

    target: str
    invariant: str
    hazards: tuple[str, ...] = ()
    kind: str = "bug"  # Or "limit", if it needs a hazard that the lock does not promise to survive.
    place: str = ""  # Where the schedule pauses or fails, such as "acquire paused before flock".
    nth: int = 1  # Numbers the findings that differ only in their place.
    message: str = ""
    evidence: str = ""
    why: str = ""
    fix: str = ""
    causes: tuple[str, ...] = ()  # Findings of a target that need the same causes are shown as one.
    source: str = ""  # Replay loads the target from this source. If it is empty, the user must name the target.
    operations: tuple[str, ...] = ()  # For a race, replay loads the operations from these sources.
    comparison: tuple[str, ...] = ()  # For a race, these lines show its results beside those of each serial order.
    flags: tuple[str, ...] = ()  # The replay command shows these flags. Replay itself never runs them from here.
    lease_seconds: float = 0.0
    pooler: bool = False
    service: str = ""  # From --needs.
    accepted: str = ""  # The reason for which the configuration accepts it.
    status: str = ""  # "known" if an earlier run had it, and "new" if none did.
    minimal: bool = True  # False if the budget ended while the schedule was being shrunk.
    schedule: Schedule
    labels: tuple[str, ...] = ()
    history: History = ()

    @property
    def key(self) -> Key:
        return self.invariant, frozenset(self.hazards)

    @property
    def fails(self) -> bool:
        return self.kind == "bug" and not self.accepted

    def stands_for(self, later: "Finding") -> bool:
        return self.key == later.key and self.place in ("", later.place)

    def __str__(self) -> str:
        return finding_text(self)


@dataclass(frozen=True, slots=True)
class Accepted:
    """A known finding that the user has decided must not fail a run."""

    invariant: str
    hazards: Sequence[str]
    reason: str
    target: str = ""  # Empty for every target.
    place: str = ""  # Empty for every place.

    @property
    def key(self) -> Key:
        return self.invariant, frozenset(self.hazards)


def standing(finding: Finding) -> str:
    return "accepted" if finding.kind == "bug" and finding.accepted else finding.kind


def severity(finding: Finding) -> tuple[int, int, int]:
    rank = (*_WORST_FIRST, finding.invariant).index(finding.invariant)
    return _STANDINGS.index(standing(finding)), rank, len(finding.hazards)


def by_cause(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Groups the findings that one fix would mend. The worst come first, within each group and among the groups."""
    groups: list[list[Finding]] = []
    for each in sorted(findings, key=lambda each: len(each.causes)):
        alike = (group for group in groups if group[0].causes and standing(group[0]) == standing(each))
        if group := next((group for group in alike if set(group[0].causes) <= set(each.causes)), None):
            group.append(each)
        else:
            groups.append([each])
    return sorted((sorted(group, key=severity) for group in groups), key=lambda group: severity(group[0]))


def name_of(key: Key) -> str:
    invariant, hazards = key
    return f"{invariant} ({needs(sorted(hazards))})"


def full_name(finding: Finding) -> str:
    """Returns a name that tells a finding from all the others of its target."""
    return joined(", ", (name_of(finding.key), finding.place))


def needs(hazards: Iterable[str]) -> str:
    return f"needs: {', '.join(hazards) or 'no hazard'}"


def heading(finding: Finding) -> str:
    text = f"{finding.kind.upper()}  {finding.invariant}  {finding.target}  ({needs(finding.hazards)})"
    if finding.status == "known":
        text += "  [known]"
    if finding.accepted:
        text += "  [accepted]"
    return printable(text)


def in_one_line(finding: Finding) -> str:
    return joined("  ", (heading(finding), printable(finding.place)))


def as_a_symptom(finding: Finding) -> str:
    return one_line(f"Same cause: {full_name(finding)}: {finding.message}")


def timeline(finding: Finding, *, detailed: bool = False, width: int = WIDTH) -> str:
    return table(finding.labels, finding.history, detailed=detailed, width=width) if finding.history else ""


def citations(finding: Finding) -> list[str]:
    steps = enumerate(finding.history, 1)
    cited = [(number, each) for number, event in steps for each in event.syscalls if each.is_cited]
    width = max((len(each.name) for _, each in cited), default=0)
    lines = []
    for number, each in cited:
        has_source = each.line and not each.line.startswith("the program ")
        what = f"{each.name:<{width}}  {each.line}" if has_source else joined("  in ", (syscall_text(each), each.line))
        lines.append(printable(f"step {number}, {each.worker}: {what}"))
    return lines


def _loss(step: int, lost: Syscall) -> str:
    call = f"{lost.name}({joined(', ', (lost.file, lost.detail))})"
    # An open can make a name or empty a file.
    syncs = {"open": "that file and of its folder", **dict.fromkeys(("write", "truncate", "allocate"), "that file")}
    sync = syncs.get(lost.name, "its folder")
    text = f"Step {step} loses {lost.worker}'s {call}, which an fsync of {sync} would have kept."
    return f"{text} It is at {lost.line}" if lost.line else text


def details(finding: Finding) -> list[str]:
    cited_lines = {each.line for event in finding.history for each in event.syscalls if each.is_cited}
    lines = [
        f"Step {number}: {reply.worker} pauses at {reply.line}"
        for number, event in enumerate(finding.history, 1)
        for reply in event.replies
        if reply.line and reply.line not in cited_lines
    ]
    lines += [_loss(number, each) for number, event in enumerate(finding.history, 1) for each in event.lost_writes]
    lines += [
        f"Step {number} makes {count(event.left_out, 'more system call')} than this finding lists."
        for number, event in enumerate(finding.history, 1)
        if event.left_out
    ]
    labelled = {"Place": finding.place, "Accepted": finding.accepted}
    lines += [finding.evidence, *(f"{label}: {text}" for label, text in labelled.items() if text)]
    if not finding.minimal:
        lines.append("The budget ended before this schedule was fully shrunk.")
    return [one_line(line) for line in lines if line]


def _paragraph(label: str, text: str, width: int) -> list[str]:
    if not text:
        return []
    indent = " " * len(f"{label}: ")
    return textwrap.wrap(
        f"{label}: {one_line(text)}", width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def explanation(finding: Finding, width: int = WIDTH) -> list[str]:
    return [
        *map(printable, finding.comparison),
        *_paragraph("Why", finding.why, width),
        *(f"       {line}" for line in citations(finding)),
        *details(finding),
        *_paragraph("Fix", finding.fix, width),
    ]


def other_lock(finding: Finding) -> str:
    flags = dict(zip(finding.flags[::2], finding.flags[1::2], strict=True))
    return joined(" from ", (flags.get("--beside", ""), flags.get("--beside-path", "")))


def program_flag(finding: Finding) -> str:
    return next((flag for flag in finding.flags[::2] if flag in ("--command", "--driver")), "")


def replay_command(finding: Finding, path: str) -> str:
    # A line break at the end of a command means nothing, and not every shell has a way to write it in one line.
    flags = (word if flag == "--env" else word.rstrip("\n") for flag, word in pairwise(("", *finding.flags)))
    command = for_a_shell("lockfuzz", "replay", path, *flags)
    missing = finding.operations.count("") if finding.operations else not (finding.source or program_flag(finding))
    return command + " --target FILE.py:NAME" * missing


def finding_text(
    finding: Finding,
    path: str = "",
    *,
    detailed: bool = False,
    flags: tuple[str, ...] = (),
    symptoms: Iterable[Finding] = (),
    width: int = WIDTH,
) -> str:
    """With the `path` of the finding's file, the text ends with the command to replay it.

    `symptoms` are other findings with the same cause. `flags` replace the finding's own, whose secrets are masked.
    """
    parts = [
        f"{heading(finding)}\n{one_line(finding.message)}",
        timeline(finding, detailed=detailed, width=width),
        "\n".join(f"  {line}" for line in (*explanation(finding, width - 2), *map(as_a_symptom, symptoms))),
        f"  {replay_command(replace(finding, flags=flags or finding.flags), path)}" if path else "",
    ]
    return joined("\n\n", parts)
