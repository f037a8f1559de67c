"""Defines a ruling, which is the decision on one system call, and carries rulings out in traced threads."""

import os
from collections.abc import Generator
from typing import NamedTuple

from lockfuzz.world.kernel import ptrace
from lockfuzz.world.kernel.syscalls import Spec
from lockfuzz.world.state.tasks import Entry, Script, Step

_RED_ZONE = 128  # A function may be using this many bytes below the stack pointer, so they must not be overwritten.


class Ruling(NamedTuple):
    """Says that a system call is to be answered without being made, or is to be made with other arguments."""

    result: int | None = None  # Unless it is None, the call is not made.
    # Positions and new values. Bytes are copied to the thread's stack, and passed as a pointer.
    arguments: tuple[tuple[int, bytes | int], ...] = ()


def on_another_path(tid: int, spec: Spec, arguments: Entry, path: str, earlier: Ruling | None = None) -> Ruling:
    """Replaces the call's first path by `path`. Other arguments that `earlier` has changed stay changed."""
    changes = dict(earlier.arguments if earlier else ()) | {spec.files[0][1] or 0: os.fsencode(path) + b"\0"}
    if spec.kernel_name == "openat2":  # Its RESOLVE_ flags were about the old path, and could refuse the new one.
        changes |= {2: ptrace.read(tid, arguments[2], 16) + bytes(8), 3: 24}
    return Ruling(arguments=tuple(changes.items()))


def run_as_ruled(tid: int, ruling: Ruling, arguments: Entry, *, is_exec: bool = False) -> Generator[Step, int, int]:
    """Skips a stopped thread's system call or changes its arguments, as `ruling` says, and returns its result."""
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
    # After a successful exec, the registers belong to another program and must not be restored.
    if not (is_exec and result == 0):
        for position, _ in ruling.arguments:
            ptrace.restore_argument(tid, position, arguments[position])
    return result


def script_for(tid: int, ruling: Ruling | None, arguments: Entry, *, is_exec: bool = False) -> Script:
    """Returns a generator by which the tracer skips a system call or changes its arguments, without recording it."""
    if ruling:
        yield from run_as_ruled(tid, ruling, arguments, is_exec=is_exec)
