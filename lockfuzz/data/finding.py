"""A finding, and how it reads in a terminal."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from lockfuzz.data.history import History, Schedule, Syscall
from lockfuzz.data.table import table
from lockfuzz.data.words import joined, printable

FORMAT = 1
A_COMMAND = "(a command)"  # This stands among the operations of a finding for one that is a shell command.
Key = tuple[str, frozenset[str]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """A broken invariant, a shrunk schedule, and the hazards that this schedule needs."""

    target: str
    invariant: str
    hazards: tuple[str, ...] = ()
    kind: str = "bug"  # or limit
    place: str = ""  # where in a call it pauses or fails, which tells it from others with its invariant and hazards
    nth: int = 1  # among those others
    message: str = ""
    evidence: str = ""
    why: str = ""
    fix: str = ""
    source: str = ""  # where replay finds the target; empty if it has to be told
    operations: tuple[str, ...] = ()  # A race has such a source for each of its operations.
    comparison: tuple[str, ...] = ()  # These lines show a race's results, those of each serial order, and what raced.
    flags: tuple[str, ...] = ()  # shown in the replay command, and never taken from here
    lease_seconds: float = 0.0
    pooler: bool = False
    service: str = ""  # that --needs named
    accepted: str = ""  # the reason, if the configuration accepts it
    status: str = ""  # new or known, against an earlier run
    minimal: bool = True  # false if the budget ended while it was shrinking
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
        """One that names no place stands for every place."""
        return self.key == later.key and self.place in ("", later.place)

    def __str__(self) -> str:
        return finding_text(self)


@dataclass(frozen=True, slots=True)
class Accepted:
    """A finding that is known, and is not to fail a run."""

    invariant: str
    hazards: Sequence[str]
    reason: str
    target: str = ""  # empty for every target
    place: str = ""  # empty for every place

    @property
    def key(self) -> Key:
        return self.invariant, frozenset(self.hazards)


def name_of(key: Key) -> str:
    invariant, hazards = key
    return f"{invariant} ({needs(sorted(hazards))})"


def needs(hazards: Iterable[str]) -> str:
    return f"needs: {', '.join(hazards) or 'no hazard'}"


def heading(finding: Finding) -> str:
    text = f"{finding.kind.upper()}  {finding.invariant}  {finding.target}  ({needs(finding.hazards)})"
    if finding.status == "known":
        text += "  [known]"
    if finding.accepted:
        text += "  [accepted]"
    return printable(text)


def timeline(finding: Finding, *, detailed: bool = False) -> str:
    return table(finding.labels, finding.history, detailed=detailed) if finding.history else ""


def _loss(step: int, lost: Syscall) -> str:
    """Say which system call a power cut has undone, and which sync would have kept it."""
    call = f"{lost.name}({joined(', ', (lost.file, lost.detail))})"
    is_to_the_content = lost.name in ("write", "truncate", "allocate") or "O_TRUNC" in lost.detail
    sync = "that file" if is_to_the_content else "its folder"
    story = f"Step {step} loses {lost.worker}'s {call}, which an fsync of {sync} would have kept."
    return printable(f"{story} It is at {lost.line}" if lost.line else story)


def explanation(finding: Finding) -> list[str]:
    lines = list(finding.comparison)
    lines += [
        f"Step {number}: {reply.worker} pauses at {reply.line}"
        for number, event in enumerate(finding.history, 1)
        for reply in event.replies
        if reply.line
    ]
    lines += [_loss(number, each) for number, event in enumerate(finding.history, 1) for each in event.lost_writes]
    labelled = {"Place": finding.place, "Why": finding.why, "Fix": finding.fix, "Accepted": finding.accepted}
    lines += [finding.evidence, *(f"{label}: {text}" for label, text in labelled.items() if text)]
    if not finding.minimal:
        lines.append("The budget ended before this schedule was fully shrunk.")
    return [printable(line) for line in lines if line]


def other_lock(finding: Finding) -> str:
    """The one that ran beside its target."""
    flags = dict(zip(finding.flags[::2], finding.flags[1::2], strict=True))
    return joined(" from ", (flags.get("--beside", ""), flags.get("--beside-path", "")))


def program_flag(finding: Finding) -> str:
    """The flag that gave its lock, if that is a program."""
    return next((flag for flag in finding.flags[::2] if flag in ("--command", "--driver")), "")


def replay_command(finding: Finding, path: str) -> str:
    command = shlex.join(["lockfuzz", "replay", path, *finding.flags])
    missing = finding.operations.count("") if finding.operations else not (finding.source or program_flag(finding))
    return printable(command + " --target FILE.py:NAME" * missing)


def finding_text(finding: Finding, path: str = "", *, detailed: bool = False, flags: tuple[str, ...] = ()) -> str:
    """With a path, it ends in the replay command. `flags` stand there in place of the stored ones, which are masked."""
    parts = [
        f"{heading(finding)}\n{printable(finding.message)}",
        timeline(finding, detailed=detailed),
        "\n".join(f"  {line}" for line in explanation(finding)),
        f"  {replay_command(replace(finding, flags=flags or finding.flags), path)}" if path else "",
    ]
    return joined("\n\n", parts)
