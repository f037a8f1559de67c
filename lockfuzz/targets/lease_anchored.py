"""A lease on a SQLite database that survives the deletion of its own file. It needs Linux and the standard library.

    lease = acquire("data/app.db")   # raises DataDirInUse if another process holds the lease
    ...
    lease.release()

The lock is on the database's *folder*, which cannot be deleted while the database is in it. The open descriptor of that
folder is called the anchor. The lock is a read lock (an open file description lock) on one byte, which is chosen by the
database's name. A folder cannot be opened for writing, so no write lock can be had. Instead each contender takes the
read lock, and then asks the kernel whether a write lock would conflict with anyone else's lock. A contender that is
alone holds the lease. Taking comes before asking, so two can never both find themselves alone.

The lease does not cover:
- two contenders at the very same moment, who may both be refused and should try again
- a folder that is renamed, or deleted and made anew, while the lease is held
- a hard link to the database, which is another name and so gets another lease
- network file systems, or a folder that the process may not read
- a process that uses a plain flock on the lease file, because this lease ignores that flock
- a child forked by C code that neither runs Python's fork hooks nor calls exec
"""

import errno
import fcntl
import hashlib
import json
import os
import socket
import struct
import threading
import time
from contextlib import suppress

SUFFIX = ".backend-lease"
_FLOCK = struct.Struct("hhqqi4x")  # C's `struct flock`: type, whence, start, length and PID.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # Some builds of Python lack these names.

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

    def __init__(self, database: str, anchor: int) -> None:
        self.database = database
        self._anchor = anchor
        self._count = 1

    def release(self) -> None:
        with _guard:
            if self._count == 0:
                raise RuntimeError("this process does not hold the lease")
            self._count -= 1
            if self._count == 0:
                del _leases[self.database]
                os.close(self._anchor)


def acquire(database: str | os.PathLike[str]) -> Lease:
    """Takes the lease on a database without waiting, or raises `DataDirInUse` if another process holds it.

    If this process already holds the lease, the same `Lease` is returned, and it needs one more `release`.
    """
    path = _resolve(os.fspath(database))
    with _guard:
        if path in _leases:
            _leases[path]._count += 1
            return _leases[path]
        anchor = os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)
        try:
            if not _is_alone(anchor, os.path.basename(path)):
                raise _refusal(path)
            _write_record(path)
        except BaseException:
            os.close(anchor)
            raise
        lease = _leases[path] = Lease(path, anchor)
        return lease


def _resolve(path: str) -> str:
    """Returns the real path of a database, which need not exist yet.

    `realpath` is called in strict mode. Otherwise it would take any I/O error to mean that a path is not a symlink, and
    two names for one database could get different leases.
    """
    try:
        return os.path.realpath(path, strict=True)
    except FileNotFoundError:  # The database does not exist yet, but the path may be a symlink to it.
        folder = os.path.realpath(os.path.dirname(path), strict=True)
    try:
        return _resolve(os.path.join(folder, os.readlink(path)))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EINVAL):
            raise
    return os.path.join(folder, os.path.basename(path))


def _is_alone(anchor: int, name: str) -> bool:
    """Takes the read lock on the folder's byte for this database name, and returns whether nobody else has one."""
    byte = int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:7], "big")
    fcntl.fcntl(anchor, _F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, byte, 1, 0))
    rival = fcntl.fcntl(anchor, _F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
    return bool(_FLOCK.unpack(rival)[0] == fcntl.F_UNLCK)


def _write_record(path: str) -> None:
    record = {"pid": os.getpid(), "host": socket.gethostname(), "started": time.time(), "database": path}
    with open(path + SUFFIX, "wb") as file:
        file.write(json.dumps(record).encode())


def _refusal(path: str) -> DataDirInUse:
    """Returns the exception for a refused acquire, which names the holder if the lease file has a valid record."""
    with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        with open(path + SUFFIX, "rb") as file:
            record = json.loads(file.read(8192))
        if type(record["pid"]) is int and record["pid"] > 0:
            return DataDirInUse(path, record["pid"], record["host"])
    return DataDirInUse(path, None)


def _forget_in_child() -> None:
    """Drops the parent's leases in a forked child.

    The child's copy of a descriptor would keep the lock alive, and its copy of the count would make it act as a holder.
    """
    for lease in _leases.values():
        lease._count = 0
        with suppress(OSError):
            os.close(lease._anchor)
    _leases.clear()
    _guard.release()


os.register_at_fork(before=_guard.acquire, after_in_parent=_guard.release, after_in_child=_forget_in_child)
