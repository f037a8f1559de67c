"""Finds the warnings and tracebacks that operations write only when they race. They are worth a look, but no bug."""

import re
from collections.abc import Callable, Iterator

from lockfuzz.data.words import shortened
from lockfuzz.trial.trial import Trial

# The line that names the exception of a traceback has `Error` or `Exception` in it, as a rule.
_WARNS = re.compile(r"(?im)^(?![ \t]).*(?:warn|error|exception|fatal|failed).*")
# Words with a digit or a slash, and the workers' letters, may differ between two runs that say the same.
_VARIES = re.compile(r"\S*[\d/]\S*|\b[A-Z]\b")
_LONGEST_LINE, _MOST_SHOWN = 200, 3


class Warnings:
    def __init__(self, mask: Callable[[str], str]) -> None:
        self._mask = mask
        self._serial: set[str] = set()
        self._racing: dict[str, str] = {}

    def add(self, trial: Trial) -> None:
        """A fault gives an operation good reason to warn, so only a schedule with no fault counts."""
        texts = map(self._mask, trial.world.replies.error_outputs)
        lines = (shortened(line, _LONGEST_LINE) for text in texts for line in _WARNS.findall(text))
        found = {_VARIES.sub("", line): line for line in lines}
        if trial.state.journal.is_serial:
            self._serial.update(found)
        elif trial.hazards <= {"pause"}:
            self._racing = found | self._racing

    def notes(self) -> Iterator[str]:
        lines = sorted(line for gist, line in self._racing.items() if gist not in self._serial)
        for line in lines[:_MOST_SHOWN]:
            yield f"A racing operation succeeded, but wrote what no serial run wrote: {line}"
        if more := len(lines[_MOST_SHOWN:]):
            yield f"There were {more} more such warnings."
