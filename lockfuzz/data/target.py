"""What is known about a lock or a race under test: where it is, how to call it, and what it claims."""

from dataclasses import dataclass

WALL_CLOCK, IDENTITY, PROBES = "the wall clock", "its PID or host name", "whether a PID is alive"
BY_EXITING = "exit"  # in the place of a release
CALL_FLAGS = ("call", "acquire", "release", "busy")  # the fields of a target that say how to call it
TEXT_FLAGS = (*CALL_FLAGS, "ready", "setup", "argv")  # each has its value from the flag of that name, as it is


@dataclass(frozen=True, slots=True)
class Target:
    """What the user asked for."""

    name: str
    source: str = ""  # a bundled name, file.py:Name or package.module:Name
    command: str = ""
    is_a_driver: bool = False  # Its command is started once for each worker, and takes one call a line.
    pickled: bytes = b""  # a class or closure that no import can reach
    call: str = ""
    acquire: str = ""
    release: str = ""
    busy: str = ""
    lease: float = 0.0
    needs: str = ""  # a service, for a target that does not declare it
    ready: str = ""  # for a command: what it prints once it holds
    env: tuple[str, ...] = ()  # each NAME=VALUE
    setup: str = ""
    argv: str = ""  # the command line that workers show
    private: tuple[str, ...] = ()  # absolute paths at which the workers find nothing
    allow: tuple[str, ...] = ()  # absolute paths, and addresses, that they really reach
    beside: "Target | None" = None  # a second lock on the same resource
    beside_path: str = ""  # a folder that comes first on that one's import path
    # A race has no source or command of its own, but these functions or commands.
    operations: tuple["Target", ...] = ()
    prepare: "Target | None" = None
    observe: "Target | None" = None

    @property
    def command_flag(self) -> str:
        """The name of the option that gives its command."""
        return "driver" if self.is_a_driver else "command"

    @property
    def routines(self) -> list["Target"]:
        return [*self.operations, *filter(None, (self.prepare, self.observe))]


@dataclass(frozen=True, slots=True)
class Recipe:
    """How to call a target, as Python expressions over `target`, `path`, `lock` and `handle`."""

    call: str = "target(path)"
    acquire: str = "lock.acquire()"  # empty if the call itself acquires
    release: str = "lock.release()"
    reusable: bool = True  # one lock object serves many acquires
    busy: tuple[str, ...] = ()  # exception classes that mean a refusal
    none_is_busy: bool = False
    path_is: str = "missing"  # or file, or folder
    work: str = ""  # changes what the lock guards. With no release, it locks for itself

    @property
    def release_after_an_error(self) -> str:
        """For a context manager, this is its exit with the name `raised` for what its body has raised."""
        call, found, rest = self.release.partition("exit__(None, None, None)")
        return f"{call}exit__(*raised){rest}" if found else ""


@dataclass(frozen=True, slots=True)
class Medium:
    """What the place where a lock is kept offers to a schedule. The default is the sandbox."""

    clock: bool = True  # it keeps the workers' virtual time
    files: bool = True  # the lock is files of the sandbox, and processes that they name
    sessions: bool = False  # workers have connections to it, which can end or stall
    has_stores: bool = False  # a request can be paused inside the server, before it writes
    session_faults: tuple[str, ...] = ()  # the ways in which one worker's sessions can


@dataclass(frozen=True, slots=True)
class Traits:
    """What a target declares, or was seen to do."""

    reentrant: bool = False
    lease_seconds: float = 0.0
    lease_is_declared: bool = False
    renews: bool = False  # a holder keeps its lease by itself
    has_background: bool = False  # a holder has a thread or a task that acts between calls
    uses: frozenset[str] = frozenset()  # what it was seen to ask the machine, such as WALL_CLOCK
    timeout_seconds: float = 0.0  # after which a call that waits ends by itself
    capacity: int = 1
    has_shared: bool = False
    has_held: bool = False
    has_work: bool = False
    is_durable: bool = False  # Work that is done must survive a power cut.
    # With any operations, a worker contends by running one of them, and nobody holds between calls. A `work` that
    # locks for itself is the one operation of its target.
    operations: tuple[str, ...] = ()
    is_race: bool = False
    has_observe: bool = False
    temporary_names: frozenset[str] = frozenset()  # Its operations were seen to make such files and remove them again.
    process_wide: bool = False  # all threads and objects of a process are one holder
    takes_path: bool = True
    held_until_exit: bool = False  # one for each process, which ends when it releases or is refused
    is_async: bool = False
    is_a_context: bool = False  # it is driven as `with` or `async with` would
    has_beside: bool = False
    longest_lease: float = 0.0  # of two locks that differ. `lease_seconds` is then the shorter
    lines: tuple[tuple[str, int], ...] = ()  # of Python, that each kind of call runs
    awaits: tuple[tuple[str, int], ...] = ()  # how often each kind of call waits for its event loop
    is_command: bool = False  # Each acquire or operation is a program of its own, which nothing else can run inside.
    is_a_driver: bool = False  # Each worker is one program, which is given its path as it starts.
    needs: str = ""  # the name of a service
    medium: Medium = Medium()
    promises: tuple[str, ...] = ()
    virtual_time: bool = True  # false where the workers' clock cannot be controlled

    @property
    def entry(self) -> str:
        """The kind of call with which a worker begins to contend."""
        return "work" if self.operations else "acquire"

    @property
    def is_in_python(self) -> bool:
        """Whether the lock's calls are made by our own code, which can add threads, objects and forks."""
        return not (self.is_command or self.is_a_driver)

    @property
    def has_second_resource(self) -> bool:
        return self.takes_path and not (self.held_until_exit or self.is_a_driver)

    @property
    def seconds_to_expire(self) -> float:
        """After which any lease is sure to have run out."""
        return max(self.lease_seconds, self.longest_lease)
