"""A lease that lets one backend process use a SQLite database. It needs only the standard library.

    lease = acquire("data/app.db")   # raises DataDirInUse if another process holds the lease
    ...
    lease.release()

A flock on a file next to the database decides who holds the lease. The holder writes its PID and host name to that
file, but only so that a refused process can say who the holder is.

The lease has a known limit. If someone deletes the file while the lease is held, the next process locks a new file,
and both processes hold the lease.
"""

import fcntl
import json
import os
import socket
import threading
import time

SUFFIX = ".backend-lease"

_leases: dict[str, "Lease"] = {}  # The leases of this process, by the real paths of their databases.
_guard = threading.Lock()


class DataDirInUse(RuntimeError):
    """Says that another process holds the lease. `pid` is the holder's PID, or None if that could not be read."""

    def __init__(self, database: str, pid: int | None, host: object = None) -> None:
        holder = f"process {pid} on {host}" if pid else "another process"
        super().__init__(f"{database} is in use by {holder}")
        self.pid = pid


class Lease:
    """Represents this process's hold on a database. The lease ends when `release` has been called once for each
    `acquire`.
    """

    def __init__(self, database: str, descriptor: int) -> None:
        self.database = database
        self._descriptor = descriptor
        self._count = 1

    def release(self) -> None:
        with _guard:
            if self._count == 0:
                raise RuntimeError("the lease was already released")
            self._count -= 1
            if self._count == 0:
                del _leases[self.database]
                try:
                    fcntl.flock(self._descriptor, fcntl.LOCK_UN)
                finally:
                    os.close(self._descriptor)


def acquire(database: str | os.PathLike[str]) -> Lease:
    """Takes the lease on a database without waiting, or raises `DataDirInUse` if another process holds it.

    If this process already holds the lease, the same `Lease` is returned, and it needs one more `release`.
    """
    path = os.path.realpath(database)
    with _guard:
        if path in _leases:
            _leases[path]._count += 1
            return _leases[path]
        descriptor = os.open(path + SUFFIX, os.O_RDWR | os.O_CREAT, 0o644)
        try:
            _lock(descriptor, path)
            _write_record(descriptor, path)
        except BaseException:
            os.close(descriptor)
            raise
        lease = _leases[path] = Lease(path, descriptor)
        return lease


def _lock(descriptor: int, path: str) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _refusal(descriptor, path) from None


def _write_record(descriptor: int, path: str) -> None:
    record = {"pid": os.getpid(), "host": socket.gethostname(), "started": time.time(), "database": path}
    os.ftruncate(descriptor, 0)
    os.pwrite(descriptor, json.dumps(record).encode(), 0)


def _refusal(descriptor: int, path: str) -> DataDirInUse:
    """Returns the exception for a refused acquire, which names the holder if the lease file has a valid record."""
    try:
        record = json.loads(os.pread(descriptor, 8192, 0))
        pid, host = record["pid"], record["host"]
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return DataDirInUse(path, None)
    return DataDirInUse(path, pid if type(pid) is int and pid > 0 else None, host)
