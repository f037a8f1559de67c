"""The decision on one system call: answer it without making it, or make it with other arguments."""

import os
from collections.abc import Generator
from typing import NamedTuple

from lockfuzz.world.kernel import ptrace
from lockfuzz.world.kernel.syscalls import Spec
from lockfuzz.world.tasks import Entry, Script, Step

_RED_ZONE = 128  # bytes below the stack pointer that a function may be using


class Ruling(NamedTuple):
    result: int | None = None  # the call's answer, if it is not to be made
    arguments: tuple[tuple[int, bytes | int], ...] = ()  # by position; bytes are passed as a pointer to them


def on_another_path(spec: Spec, path: str, earlier: Ruling | None = None) -> Ruling:
    """The call is made with this path in the place of its first. What an `earlier` ruling changes besides stays."""
    changes = dict(earlier.arguments if earlier else ()) | {spec.files[0][1] or 0: os.fsencode(path) + b"\0"}
    return Ruling(arguments=tuple(changes.items()))


def run_as_ruled(tid: int, ruling: Ruling, arguments: Entry, *, is_exec: bool = False) -> Generator[Step, int, int]:
    """Carry out a ruling in a thread that the tracer has stopped. Returns the result of the system call."""
    if ruling.result is not None:
        ptrace.skip(tid, ruling.result)
        return ruling.result
    spare = ptrace.stack_pointer(tid) - _RED_ZONE if ruling.arguments else 0
    for position, value in ruling.arguments:
        if isinstance(value, bytes):
            spare = (spare - len(value)) & ~7
            ptrace.write(tid, spare, value)
            value = spare
        ptrace.set_argument(tid, position, value)
    result = yield Step.RUN
    if not (is_exec and result == 0):  # After an exec, the registers belong to another program.
        for position, _ in ruling.arguments:
            ptrace.restore_argument(tid, position, arguments[position])
    return result


def script_for(tid: int, ruling: Ruling | None, arguments: Entry, *, is_exec: bool = False) -> Script:
    """Carry out a ruling on a system call that no history records."""
    if ruling:
        yield from run_as_ruled(tid, ruling, arguments, is_exec=is_exec)
