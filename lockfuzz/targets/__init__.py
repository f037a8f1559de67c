"""Lists the bundled targets, which are the locks that a user can check by name.

Each is an adapter such as a user could write, and no other part of lockfuzz treats any of them specially.
"""

# Every worker that runs a bundled target imports this file, so the file itself imports next to nothing.
from collections import namedtuple

# `source` names the adapter as `module:Name`, and `summary` is its line in `lockfuzz list`. `distribution` is its
# PyPI package, `extra` is the NAME in the `pip install lockfuzz[NAME]` that it requires, and `needs` is its server.
Bundled = namedtuple("Bundled", "source summary distribution extra needs", defaults=("", "", ""))


def _own(location: str, summary: str, needs: str = "") -> Bundled:
    # `needs` doubles as the name of the pip extra: a lock that needs "postgres" requires `lockfuzz[postgres]`.
    return Bundled(f"{__name__}.{location}", summary, "", needs, needs)


def _library(name: str, distribution: str, what: str, needs: str = "") -> Bundled:
    # Each extra has the module of the same name, which has the adapters for its libraries.
    extra = f"{needs}-libraries" if needs else "libraries"
    summary = f"{what} from the {distribution} package" + (", kept in Redis" if needs == "redis" else "")
    return Bundled(f"{__name__}.{extra.replace('-', '_')}:{name}", summary, distribution, extra, needs)


BUNDLED = {
    "lease": _own("leases:Lease", "a flock on a file next to a SQLite database"),
    "lease-anchored": _own(
        "leases:AnchoredLease", "a lock on a SQLite database's folder, which survives a deleted file"
    ),
    "flock": _own("broken:Flock", "a plain non-blocking flock"),
    "timed-lease": _own("broken:TimedLease", "a lease in a file, which expires after 30 s"),
    "counter": _own("broken:Counter", "a flock that guards a number in a file"),
    "fenced-lease": _own("fencing:Fenced", "a lease whose data refuses writes with an old fencing token"),
    "nfs-lock": _own("storage:NfsLock", "a flock that also works on a default NFS mount"),
    "durable-counter": _own("storage:DurableCounter", "a flock that guards a counter that survives a power cut"),
    "filelock": _library("FileLock", "filelock", "FileLock"),
    "filelock-soft": _library("SoftFileLock", "filelock", "SoftFileLock"),
    "filelock-rw": _library("ReadWriteLock", "filelock", "ReadWriteLock"),
    "portalocker": _library("PortalockerLock", "portalocker", "Lock"),
    "portalocker-rlock": _library("RLock", "portalocker", "RLock"),
    "portalocker-temporary": _library("TemporaryFileLock", "portalocker", "TemporaryFileLock"),
    "portalocker-semaphore": _library("BoundedSemaphore", "portalocker", "BoundedSemaphore"),
    "fasteners": _library("InterProcessLock", "fasteners", "InterProcessLock"),
    "fasteners-rw": _library("InterProcessReaderWriterLock", "fasteners", "InterProcessReaderWriterLock"),
    "zc-lockfile": _library("LockFile", "zc.lockfile", "LockFile"),
    "locket": _library("Locket", "locket", "lock_file"),
    "flufl-lock": _library("FluflLock", "flufl.lock", "Lock"),
    "pid": _library("PidFile", "pid", "PidFile"),
    "scheduler-lock": _own("scheduler:SchedulerLock", "leader election by a PostgreSQL advisory lock", "postgres"),
    "sqlalchemy-dlock": _library("SadLock", "sqlalchemy-dlock", "a PostgreSQL lock", "postgres"),
    "pals": _library("PalsLock", "pals", "a PostgreSQL lock", "postgres"),
    "lease-row": _own("lease_row:LeaseRow", "a lease in a PostgreSQL row, with a fencing token", "postgres"),
    "redis-py": _library("RedisPyLock", "redis", "Lock", "redis"),
    "python-redis-lock": _library("PythonRedisLock", "python-redis-lock", "a self-renewing Lock", "redis"),
    "pottery": _library("PotteryRedlock", "pottery", "Redlock", "redis"),
    "broken-one-holder": _own("broken:UnlinksOnRelease", "a flock that deletes its file on release"),
    "broken-one-holder-per-inode": _own("broken:Shared", "a flock that is shared where it should be exclusive"),
    "broken-last-release": _own("broken:Uncounted", "a reentrant lock that does not count nested acquires"),
    "broken-frees-up": _own("broken:Marker", "a mkdir lock that stays locked for ever if its holder dies"),
    "broken-independent": _own("broken:WholeFolder", "a flock that uses one file for all resources in a folder"),
    "broken-readers-share": _own("broken:OneReaderAtATime", "a read-write lock that admits only one reader at a time"),
    "broken-clean-calls": _own("broken:TrustsRecord", "a flock that raises if the holder has not yet written its PID"),
    "broken-names-holder": _own("broken:SignsFirst", "a flock that writes its PID before it has the lock"),
    "broken-no-leak": _own("broken:Leaky", "a flock that leaks a file descriptor whenever the lock is busy"),
    "broken-knows-loss": _own("broken:Oblivious", "a lease whose holder never notices that it has lost the lease"),
    "broken-guarded-data": _own(
        "broken:WritesInPlace", "a counter that empties its file before it writes the new value"
    ),
    "broken-nfs": _own("storage:OnTheFolder", "a flock on a folder, which on NFS keeps no other machine out"),
    "broken-power-loss": _own("storage:UnsyncedCounter", "a counter that renames its new file without syncing it"),
    "broken-unfenced": _own("fencing:Unfenced", "a lease whose holder can still write after the lease has expired"),
}
