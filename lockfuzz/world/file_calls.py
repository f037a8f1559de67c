"""The seam between the tracer and the kinds of storage in `storage/`. Each call on a sandbox's file passes it."""

import os
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lockfuzz.data.history import Event, Syscall
from lockfuzz.world.confinement.ruling import Ruling
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import Spec, as_int
from lockfuzz.world.paths import Located
from lockfuzz.world.tasks import Entry, Step, Task

_AT_AN_OFFSET = ("pwrite64", "pwritev", "pwritev2")
_WITH_A_POINTER_TO_THE_OFFSET = ("copy_file_range", "splice")
_FLAGS_OF_ONE_WRITE = {os.RWF_DSYNC: os.O_DSYNC, os.RWF_SYNC: os.O_SYNC, os.RWF_APPEND: os.O_APPEND}

Running = Generator[Step, int, int]  # It returns the result of the system call.
Sign = Callable[[object], str]  # It gives a thing a short name, such that states which differ only in names are equal.


@dataclass(slots=True)
class FileCall:
    """One system call on a file of the sandbox. The last fields are filled in as it runs."""

    task: Task
    spec: Spec
    arguments: Entry
    name: str
    detail: str
    file: Located
    destination: str  # This is the second path of a rename or a link, and otherwise the file's own.
    ruling: Ruling | None  # It is given if the call is to run with other arguments.
    error: str  # This is the fault that the call is to meet, if any.
    inode: int = 0
    is_new: bool = False  # The call has created its file.
    writes: bool = False
    is_buffered: bool = False  # Its write has not reached the file yet, and so changes none of the file's times.
    truth: str = ""  # If the call got another answer than a local disk would give, this says what is really so.

    @property
    def descriptor(self) -> int:
        return as_int(self.arguments[self.spec.files[0][0] or 0])

    def flags(self) -> int:
        """The flags with which its file was opened, and those that pwritev2 adds for one write."""
        flags = procfs.flags_of(self.task.tid, self.descriptor)
        if self.spec.kernel_name == "pwritev2":
            for given, meaning in _FLAGS_OF_ONE_WRITE.items():
                flags |= meaning if self.arguments[5] & given else 0
        return flags

    def end_of_its_write(self, length: int, size: int) -> int:
        """The offset behind the bytes that the call has just written to a file that now has this size."""
        name, offset = self.spec.kernel_name, self.arguments[3]
        if self.flags() & os.O_APPEND:
            return size
        if name in _AT_AN_OFFSET and offset >= 0:
            return offset + length
        if name in _WITH_A_POINTER_TO_THE_OFFSET and offset:
            return int.from_bytes(ptrace.read(self.task.tid, offset, 8), "little")
        return procfs.position_of(self.task.tid, self.descriptor)


Perform = Callable[[FileCall], Running]  # It makes the call on the real file.


class Description(NamedTuple):
    """A storage's state in words, for a search that tells states apart."""

    setting: str = ""  # No schedule under one setting stands for a schedule under another.
    shared: str = ""


class Storage(Protocol):
    def run(self, call: FileCall, perform: Perform) -> Running: ...

    def note(self, syscall: Syscall) -> None:
        """Take in the record of the call that has just run."""

    def end_a_step(self) -> None:
        """All workers are at rest. Do what happens by itself, as time passes or processes end."""

    def complete(self, event: Event) -> None:
        """Add to the step's event what a search or a report needs to know of the storage."""

    def sync_everything(self) -> None:
        """Something outside the workers is about to change a file, or a worker has called sync."""

    def describe(self, sign: Sign) -> Description: ...

    def describe_machine(self, worker: str, sign: Sign) -> str:
        """What only this worker's machine knows."""

    def close(self) -> None: ...
