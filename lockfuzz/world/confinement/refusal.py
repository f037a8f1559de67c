"""Ends the run when the target tries to change something that is not the run's, and says where it tried."""

import errno
import linecache
import os
import re
from pathlib import Path

from lockfuzz.data.errors import UsageError
from lockfuzz.worker import TRACEBACK_SIGNAL
from lockfuzz.worker.lines import is_targets
from lockfuzz.world.confinement.ruling import Ruling
from lockfuzz.world.kernel import procfs, ptrace

_FRAME = re.compile(r'File "(.+)", line (\d+)')


class Refusals:
    """Remembers the first refusal. The run ends on it as soon as the workers are at rest."""

    def __init__(self, traceback_file: str) -> None:
        self.traceback_file = traceback_file
        self._first: tuple[str, str, str] | None = None

    def refuse(self, tid: int, deed: str, advice: str) -> Ruling:
        """`deed` completes "it tried to". A Python worker is signalled to write its stack to the traceback file."""
        if not self._first:
            pid = procfs.process_of(tid)
            self._first = deed, os.path.basename(procfs.program_of(pid)), advice
            if procfs.program_of(pid) == procfs.program_of(os.getpid()) and procfs.catches(tid, TRACEBACK_SIGNAL):
                ptrace.send_signal(pid, tid, TRACEBACK_SIGNAL, None)
        return Ruling(-errno.EACCES)

    def end_the_run_if_any(self) -> None:
        if self._first:
            deed, program, advice = self._first
            place = self._source_line() or f"in the program {program}"
            raise UsageError(f"the target tried to {deed}. The call was not made.\n  {place}\n{advice}")

    def _source_line(self) -> str:
        for file, number in _FRAME.findall(Path(self.traceback_file).read_text(errors="replace")):
            if is_targets(file):
                return f"{file}:{number}  {linecache.getline(file, int(number)).strip()}"
        return ""
