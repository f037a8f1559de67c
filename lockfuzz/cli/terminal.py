"""Shows a check as it goes: a line that redraws itself on a terminal, plain lines anywhere else."""

import os
import shutil
import sys
import time
from typing import TextIO

from lockfuzz.data.finding import Finding, finding_text, heading
from lockfuzz.data.results import Result, tally, verdict_text
from lockfuzz.data.words import printable
from lockfuzz.report.files import file_of
from lockfuzz.report.folder import RunFolder

_BAR_WIDTH = 20
_SECONDS_BETWEEN_LINES = 30
_COLOURS = {"bug": 31, "failed": 31, "limit": 33, "inconclusive": 33, "passed": 32}


def is_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def complain(error: object) -> None:
    _write_to(sys.stderr, "lockfuzz: " + "\n".join(map(printable, str(error).splitlines())) + "\n")


def open_closed_streams() -> None:
    """Otherwise the next file to be opened would get a standard stream's number, and what is printed."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            nowhere = os.open(os.devnull, os.O_RDWR)
            if nowhere == number:
                os.set_inheritable(nowhere, True)
            setattr(sys, name, os.fdopen(nowhere, "w" if number else "r"))


def say(text: str, status: str = "") -> None:
    """`status` is a verdict or a kind of finding, and gives the first word its colour."""
    if is_terminal():
        if status and not os.environ.get("NO_COLOR"):
            word, space, rest = text.partition(" ")
            text = f"\x1b[1;{_COLOURS[status]}m{word}\x1b[0m{space}{rest}"
        text = f"\r\x1b[K{text}"
    _write(text + "\n")


def _write(text: str) -> None:
    error = _write_to(sys.stdout, text)
    if error and not isinstance(error, BrokenPipeError):  # that only means that the reader has seen enough
        complain(f"cannot write to standard output: {error.strerror}.")


def _write_to(stream: TextIO, text: str) -> OSError | None:
    """After an error the rest goes nowhere, and the run and its reports go on."""
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return error
    return None


class ProgressLine:
    def __init__(self, budget: float) -> None:
        self.budget = budget
        self._has_said_how = False
        self._last_line = time.monotonic()

    def show(self, result: Result) -> None:
        target = printable(result.target)
        if result.learned and not self._has_said_how:
            self._has_said_how = True
            say(f"{target}: {printable(result.learned)}")
        if is_terminal():
            done = min(_BAR_WIDTH, round(_BAR_WIDTH * result.seconds / self.budget))
            line = f"[{'#' * done:-<{_BAR_WIDTH}}] {tally(result)}  {target}"
            _write(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}")
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(f"{target}: {tally(result)}")


def show_result(result: Result, folder: RunFolder, flags: tuple[str, ...] = ()) -> None:
    """The bugs come last, where the eye is. `flags` are for the replay commands, in place of the stored ones."""

    def is_variation(finding: Finding) -> bool:
        same = (other for other in result.findings if other.invariant == finding.invariant)
        return not finding.fails and (
            bool(finding.accepted) or any(set(o.hazards) < set(finding.hazards) for o in same)
        )

    brief = [finding for finding in result.findings if is_variation(finding)]
    in_full = sorted((finding for finding in result.findings if finding not in brief), key=lambda each: each.fails)
    say("")
    for finding in brief:
        say(heading(finding), finding.kind)
    if brief:
        say("")
    for finding in in_full:
        say(finding_text(finding, folder.shown(file_of(finding)), flags=flags) + "\n", finding.kind)
    say(verdict_text(result), result.verdict)
