"""The interface between the tracer and the storage models in `storage/`, such as NFS.

Each system call on a file in the sandbox is described by a `FileCall`, which a storage model may run in its own way.
"""

import os
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Protocol

from lockfuzz.data.constants import RWF_APPEND, RWF_DSYNC, RWF_SYNC
from lockfuzz.data.exchange import Request
from lockfuzz.data.history import Event, Syscall
from lockfuzz.world.confinement.ruling import Ruling
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import Spec, as_int
from lockfuzz.world.state.paths import Located
from lockfuzz.world.state.tasks import Entry, Step, Task

_AT_AN_OFFSET = ("pwrite64", "pwritev", "pwritev2")
_WITH_A_POINTER_TO_THE_OFFSET = ("copy_file_range", "splice")
_FLAGS_OF_ONE_WRITE = {RWF_DSYNC: os.O_DSYNC, RWF_SYNC: os.O_SYNC, RWF_APPEND: os.O_APPEND}

Running = Generator[Step, int, int]  # Runs one system call and returns its result.


@dataclass(slots=True)
class FileCall:
    """One system call on a file in the sandbox. The fields with defaults are filled in as the call runs."""

    task: Task
    spec: Spec
    arguments: Entry
    request: Request
    file: Located
    destination: str  # The second path of a rename or a link, and otherwise the path of `file`.
    ruling: Ruling | None  # Set if the call must run with other arguments, such as a path redirected into the sandbox.
    error: str  # The fault to inject, if any.
    inode: int = 0
    status: os.stat_result | None = None  # Of the file that an open has opened.
    is_new: bool = False  # True if the call created the file.
    writes: bool = False
    is_buffered: bool = False  # The written data has not reached the file yet, so the file's times stay unchanged.
    truth: str = ""  # What really happened, if unlike on a local disk, such as "another machine has deleted the file".

    @property
    def name(self) -> str:
        return self.request.name

    @property
    def descriptor(self) -> int:
        return as_int(self.arguments[self.spec.files[0][0] or 0])

    def flags(self) -> int:
        """Returns the flags with which the file was opened, plus any flags that `pwritev2` adds for this one write."""
        flags = procfs.flags_of(self.task.tid, self.descriptor)
        if self.spec.kernel_name == "pwritev2":
            for given, meaning in _FLAGS_OF_ONE_WRITE.items():
                if self.arguments[5] & given:
                    flags |= meaning
        return flags

    def end_of_its_write(self, length: int, size: int) -> int:
        """Returns the offset just past the `length` bytes that the call wrote. `size` is the file's size afterwards."""
        name, offset = self.spec.kernel_name, self.arguments[3]
        if self.flags() & os.O_APPEND:
            return size
        if name in _AT_AN_OFFSET and offset >= 0:
            return offset + length
        if name in _WITH_A_POINTER_TO_THE_OFFSET and offset:
            return int.from_bytes(ptrace.read(self.task.tid, offset, 8), "little")
        return procfs.position_of(self.task.tid, self.descriptor)


Perform = Callable[[FileCall], Running]  # Makes the system call on the real file.


class Storage(Protocol):
    """A model of a file system that behaves differently from a local disk with the power on."""

    def run(self, call: FileCall, perform: Perform) -> Running: ...

    def note(self, syscall: Syscall) -> None:
        """Hears how the system call that has just run was recorded."""

    def end_a_step(self) -> None:
        """Does the storage's background work at the end of a step, such as writing back data that is old enough."""

    def complete(self, event: Event) -> None:
        """Adds to a step's event what a search or a report needs to know about the storage."""

    def sync_everything(self) -> None:
        """Writes out all pending changes. It is called on `sync`, and before anything but a worker changes a file."""

    def close(self) -> None: ...
