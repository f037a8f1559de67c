"""Describes a lock or a race under test: where its code is, how to call it, and which properties it has."""

from dataclasses import dataclass

# What a lock may ask the operating system, for `Traits.uses`.
WALL_CLOCK, IDENTITY, PROBES = "the wall clock", "its PID or host name", "whether a PID is alive"
SIGNALS = "to handle SIGTERM"
BY_EXITING = "exit"  # This value of `release` means that the lock is released by ending its process.
CALL_FLAGS = ("call", "acquire", "release", "busy")
TEXT_FLAGS = (*CALL_FLAGS, "ready", "setup", "argv")  # Fields of `Target` with the text of a flag of that name.


@dataclass(frozen=True, slots=True)
class Target:
    """Describes the lock or race to test, as the user gave it in flags, configuration or arguments."""

    name: str
    source: str = ""  # The name of a bundled lock, file.py:Name or package.module:Name.
    command: str = ""
    is_a_driver: bool = False  # `command` is started once for each worker, and reads one call per line.
    pickled: bytes = b""  # For a class or closure that cannot be imported.
    call: str = ""
    acquire: str = ""
    release: str = ""
    busy: str = ""
    lease: float = 0.0
    needs: str = ""  # The service that it needs, unless it declares that itself.
    ready: str = ""  # A command prints this text once it holds the lock.
    env: tuple[str, ...] = ()  # NAME=VALUE settings for the workers.
    setup: str = ""
    argv: str = ""  # Workers show this command line in /proc and in `sys.argv`.
    # At these absolute paths, workers find an empty folder or no file, whatever the machine really has there.
    private: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()  # Workers may really reach these absolute paths and addresses outside the sandbox.
    beside: "Target | None" = None  # A second lock that some workers use on the same resource.
    beside_path: str = ""  # This folder comes first on the import path when the second lock, `beside`, is imported.
    operations: tuple["Target", ...] = ()  # A race has these instead of a source or a command.
    prepare: "Target | None" = None
    observe: "Target | None" = None

    @property
    def command_flag(self) -> str:
        return "driver" if self.is_a_driver else "command"

    @property
    def routines(self) -> list["Target"]:
        return [*self.operations, *filter(None, (self.prepare, self.observe))]


@dataclass(frozen=True, slots=True)
class Recipe:
    """Says how to call a target, in Python expressions that may use `target`, `path`, `lock` and `handle`."""

    call: str = "target(path)"
    acquire: str = "lock.acquire()"  # Empty if `call` already acquires the lock.
    release: str = "lock.release()"
    reusable: bool = True  # One lock object serves many acquires. Otherwise each makes a new one.
    busy: tuple[str, ...] = ()  # An acquire that raises one of these exception classes counts as refused.
    none_is_busy: bool = False
    # What the lock expects at its path at the start: "missing", "file" or "folder". A race expects nothing.
    path_is: str = "missing"
    work: str = ""  # Changes the guarded data. If `release` is empty, it also takes and releases the lock.

    @property
    def release_after_an_error(self) -> str:
        """Exits a context manager with the exception in `raised`, and is empty for any other lock."""
        call, found, rest = self.release.partition("exit__(None, None, None)")
        return f"{call}exit__(*raised){rest}" if found else ""


@dataclass(frozen=True, slots=True)
class Medium:
    """Describes the storage that keeps a lock's state, such as a server. The defaults describe the sandbox's files."""

    clock: bool = True  # Its own clock follows the workers' virtual time.
    files: bool = True  # The state is in files in the sandbox, which may refer to processes, as by PID.
    sessions: bool = False  # Workers have connections to a server, which can end or stall.
    has_stores: bool = False  # A request can be paused inside the server, just before it writes.
    session_faults: tuple[str, ...] = ()  # The ways in which one worker's sessions can end or stall.


@dataclass(frozen=True, slots=True)
class Fate:
    """What a racing operation was seen to do with a file that it made: keep it, or remove or rename it."""

    made_by: str  # The name of a system call.
    name: str
    is_kept: bool


@dataclass(frozen=True, slots=True)
class Race:
    """What is known of a race, beyond the names of its operations."""

    has_observe: bool = False
    calls_alone: int = 0  # The most system calls in the sandbox that an operation has made with no rival.
    fates: frozenset[Fate] = frozenset()


@dataclass(frozen=True, slots=True)
class Lease:
    """How a hold expires. The defaults describe a lock that has no lease."""

    seconds: float = 0.0  # With a second lock, the shorter of their leases.
    is_declared: bool = False
    renews: bool = False  # A holder keeps it alive without any further call.
    longest: float = 0.0  # With a second lock, the longer of their leases. In a race, the longest that is waited out.

    @property
    def seconds_to_expire(self) -> float:
        return max(self.seconds, self.longest)


@dataclass(frozen=True, slots=True)
class PythonCalls:
    """What the acquire and release of a lock in Python were seen to run."""

    is_async: bool = False
    lines: tuple[tuple[str, int], ...] = ()  # For each kind of call, the number of Python lines that it runs.
    awaits: tuple[tuple[str, int], ...] = ()  # Likewise, how often it waits for its event loop.


@dataclass(frozen=True, slots=True)
class Traits:
    """What a target declares about itself, or lockfuzz has observed."""

    reentrant: bool = False
    lease: Lease = Lease()
    has_background: bool = False  # A held lock has a thread or a task that acts between calls.
    uses: frozenset[str] = frozenset()  # What it was seen to ask the operating system.
    timeout_seconds: float = 0.0  # A call that waits for the lock gives up after this many seconds.
    capacity: int = 1
    has_shared: bool = False
    has_held: bool = False
    has_work: bool = False
    is_durable: bool = False  # The changes of a `work` call that has returned must survive a power cut.
    # Workers run these instead of acquiring. A `work` method that does its own locking counts as the only one.
    operations: tuple[str, ...] = ()
    race: Race | None = None  # None for a lock. `oracle.model` says what follows from that.
    process_wide: bool = False  # All threads and lock objects of a process count as one holder.
    takes_path: bool = True
    is_prepared_for_one: bool = False  # --prepare has made ready only the first resource.
    held_until_exit: bool = False  # Each process tries the lock once, and ends when it releases or is refused.
    is_a_context: bool = False  # It is entered and exited as `with` or `async with` would do.
    has_beside: bool = False
    python: PythonCalls = PythonCalls()
    is_command: bool = False  # Each acquire or operation is a separate program.
    is_a_driver: bool = False  # Each worker is one driver program, which gets the lock's path when it starts.
    needs: str = ""  # A service, such as "redis".
    medium: Medium = Medium()
    promises: tuple[str, ...] = ()
    virtual_time: bool = True

    @property
    def entry(self) -> str:
        return "work" if self.operations else "acquire"

    @property
    def is_in_python(self) -> bool:
        """Only lockfuzz's own worker code can add threads, objects and forks."""
        return not (self.is_command or self.is_a_driver)

    @property
    def has_second_resource(self) -> bool:
        return self.takes_path and not (self.held_until_exit or self.is_a_driver or self.is_prepared_for_one)
