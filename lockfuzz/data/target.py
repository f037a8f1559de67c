"""Describes a lock or a race under test: where its code is, how to call it, and which properties it has."""

from dataclasses import dataclass

# These are the things that a lock may ask the operating system about. `Traits.uses` records which of them a given lock
# was seen to ask about.
WALL_CLOCK, IDENTITY, PROBES = "the wall clock", "its PID or host name", "whether a PID is alive"
SIGNALS = "to handle SIGTERM"
BY_EXITING = "exit"  # This value of `release` means that the lock is released by ending its process.
CALL_FLAGS = ("call", "acquire", "release", "busy")  # These fields of `Target` say how to call the lock.
# Each of these fields of `Target` holds the unchanged text of the command-line flag of the same name.
TEXT_FLAGS = (*CALL_FLAGS, "ready", "setup", "argv")


@dataclass(frozen=True, slots=True)
class Target:
    """Describes the lock or race to test, as the user gave it in flags, configuration or arguments."""

    name: str
    source: str = ""  # The source is the name of a bundled lock, file.py:Name or package.module:Name.
    command: str = ""
    is_a_driver: bool = False  # If true, `command` is started once for each worker, and reads one call per line.
    pickled: bytes = b""  # This holds the pickled target, if it is a class or closure that cannot be imported.
    call: str = ""
    acquire: str = ""
    release: str = ""
    busy: str = ""
    lease: float = 0.0
    needs: str = ""  # This names the service that the target needs, if the target does not declare that itself.
    ready: str = ""  # A command prints this text once it holds the lock.
    env: tuple[str, ...] = ()  # Each item is a NAME=VALUE setting for the workers' environment.
    setup: str = ""
    argv: str = ""  # Workers show this command line in /proc and in `sys.argv`.
    # At these absolute paths, workers find an empty folder or no file, whatever the machine really has there.
    private: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()  # Workers may really reach these absolute paths and addresses outside the sandbox.
    beside: "Target | None" = None  # This is a second lock that some workers use on the same resource.
    beside_path: str = ""  # This folder comes first on the import path when the second lock, `beside`, is imported.
    # These are the functions or commands that a race runs side by side. A race has no source or command of its own.
    operations: tuple["Target", ...] = ()
    prepare: "Target | None" = None
    observe: "Target | None" = None

    @property
    def command_flag(self) -> str:
        """Returns the name of the option with which the user gave the target's command."""
        return "driver" if self.is_a_driver else "command"

    @property
    def routines(self) -> list["Target"]:
        """Returns all the functions or commands of a race: its operations, its `prepare` and its `observe`."""
        return [*self.operations, *filter(None, (self.prepare, self.observe))]


@dataclass(frozen=True, slots=True)
class Recipe:
    """Says how to call a target, in Python expressions that may use `target`, `path`, `lock` and `handle`."""

    call: str = "target(path)"
    acquire: str = "lock.acquire()"  # This is empty if the expression in `call` already acquires the lock.
    release: str = "lock.release()"
    reusable: bool = True  # If true, one lock object is used for many acquires. Otherwise each acquire makes a new one.
    busy: tuple[str, ...] = ()  # An acquire that raises one of these exception classes counts as refused.
    none_is_busy: bool = False  # If true, an acquire that returns None counts as refused.
    path_is: str = "missing"  # This says what the lock expects at its path at the start: "missing", "file" or "folder".
    # This expression changes the data that the lock guards. If `release` is empty, it must also take and release the
    # lock itself.
    work: str = ""

    @property
    def release_after_an_error(self) -> str:
        """Returns the expression that exits a context manager after its body has raised an exception.

        The expression takes the exception's type, value and traceback from the name `raised`. The result is empty if
        the lock is not a context manager.
        """
        call, found, rest = self.release.partition("exit__(None, None, None)")
        return f"{call}exit__(*raised){rest}" if found else ""


@dataclass(frozen=True, slots=True)
class Medium:
    """Describes the storage that keeps a lock's state, such as a server. The defaults describe the sandbox's files."""

    clock: bool = True  # If true, the storage's own clock follows the workers' virtual time.
    # If true, the lock keeps its state in files in the sandbox, which may refer to processes, for example by PID.
    files: bool = True
    sessions: bool = False  # If true, workers have connections to a server, which can end or stall.
    has_stores: bool = False  # If true, lockfuzz can pause a request inside the server, just before the request writes.
    session_faults: tuple[str, ...] = ()  # These are the ways in which one worker's sessions can end or stall.


@dataclass(frozen=True, slots=True)
class Fate:
    """What a racing operation was seen to do with a file that it made: keep it, or remove or rename it."""

    made_by: str  # The name of a system call.
    name: str
    is_kept: bool


@dataclass(frozen=True, slots=True)
class Traits:
    """Lists the properties of a target, which the target declares or which lockfuzz has observed."""

    reentrant: bool = False
    lease_seconds: float = 0.0
    lease_is_declared: bool = False
    renews: bool = False  # If true, a holder keeps its lease alive without any further call.
    # If true, a held lock has a thread or an async task that acts between calls, for example to renew a lease.
    has_background: bool = False
    # The lock was seen to ask the operating system about these things, such as the wall clock or its PID.
    uses: frozenset[str] = frozenset()
    timeout_seconds: float = 0.0  # A call that waits for the lock gives up after this many seconds.
    capacity: int = 1
    has_shared: bool = False
    has_held: bool = False
    has_work: bool = False
    is_durable: bool = False  # If true, the changes of a `work` call that has returned must survive a power cut.
    # These are the names of the target's operations, which are functions or commands that workers run side by side. If
    # there are any, workers run them instead of acquiring, and nobody holds the lock between calls. A target's `work`
    # method counts as its only operation if that method does its own locking.
    operations: tuple[str, ...] = ()
    is_race: bool = False
    has_observe: bool = False
    calls_alone: int = 0  # The most system calls in the sandbox that an operation of a race has made with no rival.
    fates: frozenset[Fate] = frozenset()
    process_wide: bool = False  # If true, all threads and lock objects of a process count as one holder.
    takes_path: bool = True
    is_prepared_for_one: bool = False  # If true, --prepare has made ready only the first resource.
    # If true, each process tries the lock once, and the process ends when it releases or is refused.
    held_until_exit: bool = False
    is_async: bool = False
    is_a_context: bool = False  # If true, the lock is entered and exited as `with` or `async with` would do.
    has_beside: bool = False
    # If two different locks are tested together on one resource, this is the longer of their leases, and
    # `lease_seconds` is the shorter.
    longest_lease: float = 0.0
    lines: tuple[tuple[str, int], ...] = ()  # Each pair is a kind of call and the number of Python lines that it runs.
    # Each pair is a kind of call and the number of times that it waits for its event loop.
    awaits: tuple[tuple[str, int], ...] = ()
    # If true, each acquire or operation runs as a separate program, to which lockfuzz cannot add threads or objects.
    is_command: bool = False
    is_a_driver: bool = False  # If true, each worker is one driver program, which gets the lock's path when it starts.
    needs: str = ""  # This names the service that the lock needs, such as "redis".
    medium: Medium = Medium()
    promises: tuple[str, ...] = ()
    virtual_time: bool = True  # This is false when lockfuzz cannot control the workers' clock.

    @property
    def entry(self) -> str:
        """Returns the kind of call with which a worker starts to compete with the others: "acquire" or "work"."""
        return "work" if self.operations else "acquire"

    @property
    def is_in_python(self) -> bool:
        """Returns whether lockfuzz's own worker code calls the lock, and so can add threads, objects and forks."""
        return not (self.is_command or self.is_a_driver)

    @property
    def has_second_resource(self) -> bool:
        """Returns whether a schedule can also lock a second file name, such as `other.db` as well as `app.db`."""
        return self.takes_path and not (self.held_until_exit or self.is_a_driver or self.is_prepared_for_one)

    @property
    def seconds_to_expire(self) -> float:
        """Returns the number of seconds after which every lease is sure to have run out."""
        return max(self.lease_seconds, self.longest_lease)
