"""Shows a check as it goes: a line that redraws itself on a terminal, plain lines anywhere else."""

import os
import shutil
import sys
import time

from .report.files import file_of
from .report.folder import RunFolder
from .report.steps import printable
from .report.text import finding_text, heading, tally, verdict_text
from .results import Finding, Result

_BAR_WIDTH = 20
_SECONDS_BETWEEN_LINES = 30
_COLOURS = {"BUG": 31, "FAILED": 31, "LIMIT": 33, "INCONCLUSIVE": 33, "PASSED": 32}


def is_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def say(text: str) -> None:
    word = text.partition(" ")[0]
    if is_terminal():
        if word in _COLOURS and not os.environ.get("NO_COLOR"):
            text = f"\x1b[1;{_COLOURS[word]}m{word}\x1b[0m{text.removeprefix(word)}"
        text = f"\r\x1b[K{text}"
    _write(text + "\n")


def _write(text: str) -> None:
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, and the run and its reports go on
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class Progress:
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


def show_result(result: Result, folder: RunFolder) -> None:
    """The bugs come last, where the eye is."""

    def is_variation(finding: Finding) -> bool:
        same = (other for other in result.findings if other.invariant == finding.invariant)
        return not finding.fails and (
            bool(finding.accepted) or any(set(o.hazards) < set(finding.hazards) for o in same)
        )

    brief = [finding for finding in result.findings if is_variation(finding)]
    in_full = sorted((finding for finding in result.findings if finding not in brief), key=lambda each: each.fails)
    say("")
    for finding in brief:
        say(heading(finding))
    if brief:
        say("")
    for finding in in_full:
        say(finding_text(finding, folder.shown(file_of(finding))) + "\n")
    say(verdict_text(result))
