"""Ends the run when the target tries to change something outside the run, and says at which source line it tried."""

import errno
from collections.abc import Callable

from lockfuzz.data.errors import UsageError
from lockfuzz.world.confinement.ruling import Ruling
from lockfuzz.world.watching.source_lines import SourceLines


class Refusals:
    """Remembers the first system call that was refused, so that the run can end with an error after that step."""

    def __init__(self, lines: SourceLines) -> None:
        self._lines = lines
        self._first: tuple[str, Callable[[], str], str] | None = None

    def refuse(self, tid: int, attempt: str, advice: str) -> Ruling:
        """`attempt`, such as "delete /etc/hosts", follows "the target tried to" in the error."""
        if not self._first:
            self._first = attempt, self._lines.ask(tid), advice
        return Ruling(-errno.EACCES)

    def end_the_run_if_any(self) -> None:
        if self._first:
            attempt, source_line, advice = self._first
            raise UsageError(f"the target tried to {attempt}. The call was not made.\n  {source_line()}\n{advice}")
