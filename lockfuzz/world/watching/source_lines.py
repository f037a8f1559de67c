"""Finds the line of the target's source at which a thread of a Python worker makes a system call."""

import linecache
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from lockfuzz.worker import TRACEBACK_SIGNAL
from lockfuzz.worker.lines import is_target_source
from lockfuzz.world.kernel import procfs, ptrace

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_START_OF_A_STACK = "Stack (most recent call first)"


class SourceLines:
    def __init__(self, traceback_file: str) -> None:
        self.traceback_file = Path(traceback_file)

    def ask(self, tid: int) -> Callable[[], str]:
        """Signals the thread to write its stack. The returned function gives its line once the thread has run again."""
        pid = procfs.process_of(tid)
        program = procfs.program_of(pid)
        in_the_program = f"in the program {os.path.basename(program)}"
        if program != procfs.program_of(os.getpid()) or not procfs.catches(tid, TRACEBACK_SIGNAL):
            return lambda: in_the_program
        offset = self.traceback_file.stat().st_size
        ptrace.send_signal(pid, tid, TRACEBACK_SIGNAL, None)
        return partial(self._line_after, offset, in_the_program)

    def _line_after(self, offset: int, default: str) -> str:
        """Returns the innermost line of the target's code in the first stack that was written after byte `offset`."""
        stacks = self.traceback_file.read_bytes()[offset:].decode(errors="replace").split(_START_OF_A_STACK)
        for file, number in _FRAME.findall("".join(stacks[1:2])):
            if is_target_source(file):
                return f"{file}:{number}  {linecache.getline(file, int(number)).strip()}"
        return default
