"""A lease that lets one backend process use a SQLite database. Standard library only.

    lease = acquire("data/app.db")   # raises DataDirInUse if another process has it
    ...
    lease.release()

The kernel's flock decides who holds. The record in the file only makes the refusal helpful.
Known limit: if someone deletes the file under a holder, the next process locks a new file and holds too.
"""

import fcntl
import json
import os
import socket
import threading
import time

SUFFIX = ".backend-lease"

_leases: dict[str, "Lease"] = {}
_guard = threading.Lock()


class DataDirInUse(RuntimeError):
    """Another process holds the lease. `pid` is None if its record cannot be read."""

    def __init__(self, database: str, pid: int | None, host: object = None) -> None:
        holder = f"process {pid} on {host}" if pid else "another process"
        super().__init__(f"{database} is in use by {holder}")
        self.pid = pid


class Lease:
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
    """Take the lease, or count one more hold of it if this process has it."""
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
    try:
        record = json.loads(os.pread(descriptor, 8192, 0))
        pid, host = record["pid"], record["host"]
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return DataDirInUse(path, None)
    return DataDirInUse(path, pid if type(pid) is int and pid > 0 else None, host)
