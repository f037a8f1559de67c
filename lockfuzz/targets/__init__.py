"""The bundled targets. They use only the public form, and the engine knows none of them by name."""

# Every worker of a bundled target imports this file, so it imports next to nothing itself.
from collections import namedtuple

Bundled = namedtuple("Bundled", "source summary distribution extra needs", defaults=("", "", ""))


def _own(place: str, summary: str, needs: str = "") -> Bundled:
    return Bundled(f"{__name__}.{place}", summary, "", needs, needs)  # a service's extra has its name


def _library(name: str, distribution: str, what: str) -> Bundled:
    return Bundled(f"{__name__}.libraries:{name}", f"{distribution} {what}", distribution, "libraries")


def _postgres_library(name: str, distribution: str) -> Bundled:
    source = f"{__name__}.postgres_libraries:{name}"
    return Bundled(source, f"{distribution}, on PostgreSQL", distribution, "postgres-libraries", "postgres")


def _redis_library(name: str, distribution: str, what: str) -> Bundled:
    source = f"{__name__}.redis_libraries:{name}"
    return Bundled(source, f"{distribution} {what}, on Redis", distribution, "redis-libraries", "redis")


BUNDLED = {
    "lease": _own("leases:Lease", "a flock lease beside a SQLite database"),
    "lease-anchored": _own("leases:AnchoredLease", "the same, on a lock that cannot be deleted"),
    "flock": _own("broken:Flock", "a plain non-blocking flock"),
    "timed-lease": _own("broken:TimedLease", "a lease that runs out after 30 s"),
    "counter": _own("broken:Counter", "a flock that guards a number in a file"),
    "fenced-lease": _own("fencing:Fenced", "a lease whose store refuses an old fencing token"),
    "nfs-lock": _own("storage:NfsLock", "a flock that holds on a default NFS mount"),
    "durable-counter": _own("storage:DurableCounter", "a counter in a file that survives a power cut"),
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
    "sqlalchemy-dlock": _postgres_library("SadLock", "sqlalchemy-dlock"),
    "pals": _postgres_library("PalsLock", "pals"),
    "lease-row": _own("lease_row:LeaseRow", "a lease in a PostgreSQL row, with a fencing token", "postgres"),
    "redis-py": _redis_library("RedisPyLock", "redis", "Lock"),
    "python-redis-lock": _redis_library("PythonRedisLock", "python-redis-lock", "Lock, renewing"),
    "pottery": _redis_library("PotteryRedlock", "pottery", "Redlock"),
    "broken-one-holder": _own("broken:UnlinksOnRelease", "deletes its file on release"),
    "broken-one-holder-per-inode": _own("broken:Shared", "takes a shared lock"),
    "broken-last-release": _own("broken:Uncounted", "does not count nested holds"),
    "broken-frees-up": _own("broken:Marker", "leaves a dead holder's marker for ever"),
    "broken-independent": _own("broken:WholeFolder", "has one lock for the whole folder"),
    "broken-readers-share": _own("broken:OneReaderAtATime", "takes an exclusive lock for a reader"),
    "broken-clean-calls": _own("broken:TrustsRecord", "raises on a record that is still empty"),
    "broken-names-holder": _own("broken:SignsFirst", "writes its PID before it has won"),
    "broken-no-leak": _own("broken:Leaky", "leaks a descriptor at each refusal"),
    "broken-knows-loss": _own("broken:Oblivious", "never notices that its lease was taken over"),
    "broken-guarded-data": _own("broken:WritesInPlace", "empties its data file before it writes"),
    "broken-nfs": _own("storage:OnTheFolder", "locks a folder, which NFS does on one machine only"),
    "broken-power-loss": _own("storage:UnsyncedCounter", "renames a file into place before it is on the disk"),
    "broken-unfenced": _own("fencing:Unfenced", "writes after its lease has run out"),
}
