"""Prints the progress and the results of a check. On a terminal, the progress is one line that redraws itself."""

import os
import shutil
import sys
import time
from typing import TextIO

from lockfuzz.data.finding import by_cause, finding_text, full_name, in_one_line
from lockfuzz.data.results import Result, shared_text, tally, verdict_text
from lockfuzz.data.settings import USUAL_SECONDS, Settings
from lockfuzz.data.table import WIDTH
from lockfuzz.data.words import one_line, printable
from lockfuzz.report.files import file_of
from lockfuzz.report.folder import RunFolder, from_here

_BAR = "[{bar:20}] {desc}"
_SECONDS_BETWEEN_LINES = 30
_COLOURS = {"bug": 31, "failed": 31, "limit": 33, "inconclusive": 33, "passed": 32}


def is_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def complain(error: object) -> None:
    _write_to(sys.stderr, "lockfuzz: " + "\n".join(map(printable, str(error).splitlines())) + "\n")


def open_closed_streams() -> None:
    """Opens /dev/null for each closed standard stream, or the next file to be opened would get the output."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            nowhere = os.open(os.devnull, os.O_RDWR)
            if nowhere == number:
                os.set_inheritable(nowhere, True)
            setattr(sys, name, os.fdopen(nowhere, "w" if number else "r"))


def say(text: str, status: str = "") -> None:
    """Prints a line. On a terminal, `status` (a verdict or a kind of finding) sets the colour of the first word."""
    if is_terminal():
        if status and not os.environ.get("NO_COLOR"):
            word, space, rest = text.partition(" ")
            text = f"\x1b[1;{_COLOURS[status]}m{word}\x1b[0m{space}{rest}"
        text = f"\r\x1b[K{text}"
    _write(text + "\n")


def _write(text: str) -> None:
    error = _write_to(sys.stdout, text)
    if error and not isinstance(error, BrokenPipeError):  # A broken pipe means only that the reader has stopped.
        complain(f"cannot write to standard output: {error.strerror}.")


def _write_to(stream: TextIO, text: str) -> OSError | None:
    """Writes to a stream, and returns any error. After an error the stream is discarded, so that the run can go on."""
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return error
    return None


class ProgressLine:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._has_said_how = self._has_said_what_is_shared = False
        self._last_line = time.monotonic()

    def show(self, result: Result) -> None:
        target = printable(result.target)
        if result.subject.learned and not self._has_said_how:
            self._has_said_how = True
            say(f"{target}: {printable(result.subject.learned)}")
        if result.survey and not self._has_said_what_is_shared:
            self._has_said_what_is_shared = True
            say(shared_text(result.survey))
        seconds, outlook = self._outlook(result)
        if is_terminal():
            from tqdm import tqdm  # It takes a while to import, and only a terminal needs it.

            text = f"{outlook}; {tally(result)}  {target}"
            line = tqdm.format_meter(
                result.seconds, result.seconds + seconds, 0, prefix=text, bar_format=_BAR, ascii=True
            )
            _write(f"\r\x1b[K{line[: width() - 1]}")
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(f"{target}: {tally(result)}; {outlook}")

    def _outlook(self, result: Result) -> tuple[float, str]:
        """Returns how many seconds the check is expected to go on, and that in words."""
        settings, floor = self._settings, result.sweep
        is_usual = settings.ends_when_done and settings.search != "exhaustive"
        left = max(1.0, (USUAL_SECONDS if is_usual else settings.budget) - result.seconds)
        if floor and floor.seconds_left and not floor.is_complete:
            return max(left, floor.seconds_left * is_usual), f"about {floor.seconds_left:,.0f} s to the floor"
        may_end_early = settings.ends_when_done or settings.until_bug or settings.schedules is not None
        return left, f"{'up to ' * may_end_early}{left:,.0f} s left"


def width() -> int:
    return shutil.get_terminal_size().columns if is_terminal() else WIDTH


def show_result(result: Result, folder: RunFolder, flags: tuple[str, ...] = (), *, verbose: bool = False) -> None:
    """Prints a target's findings and its verdict. The worst come last, so that they are still on the screen at the end.

    The worst finding of each cause that fails the run is printed in full, and so is the shortest limit. Each other
    finding gets one line, unless `verbose` is set. The replay commands show `flags`, and not those that are stored.
    """
    groups = [[each] for each in result.findings] if verbose else by_cause(result.findings)
    limits = [group for group in groups if group[0].kind == "limit" and not group[0].accepted]
    shortest = min(limits, key=lambda group: (len(group[0].schedule), len(group[0].hazards)), default=None)
    brief = [group for group in groups if not (verbose or group[0].fails or group is shortest)]
    say("")
    for worst, *others in brief:
        say("\n  ".join([in_one_line(worst), *(f"Same cause: {one_line(full_name(e))}" for e in others)]), worst.kind)
    if brief:
        say("  The report has these in full, and so does the output of -v.\n")
    for worst, *others in reversed([group for group in groups if group not in brief]):
        path = from_here(folder.path / file_of(worst))
        say(finding_text(worst, path, flags=flags, symptoms=others, width=width()) + "\n", worst.kind)
    say(verdict_text(result), result.verdict)
