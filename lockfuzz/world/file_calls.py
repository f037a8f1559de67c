"""The seam between the tracer and the kinds of storage in `storage/`. Each call on a sandbox's file passes it."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lockfuzz.data.history import Event, Syscall
from lockfuzz.world.confinement.ruling import Ruling
from lockfuzz.world.kernel.syscalls import Spec
from lockfuzz.world.paths import Located
from lockfuzz.world.tasks import Entry, Step, Task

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
