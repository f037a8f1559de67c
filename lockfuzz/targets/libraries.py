"""Defines the adapters for published file locks.

Each adapter class is built when its name is looked up in this module, and only then imports its library. So checking
one library does not need the others to be installed.
"""

import errno
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar


class _Library:
    """The base class of the adapters, which turns a library's way of saying busy into a result of False.

    `take` tries to acquire the library's lock. The lock is busy if `take` returns False or raises an exception in
    `busy`.
    """

    busy: ClassVar[tuple[type[BaseException], ...]] = ()
    lock: Any

    def take(self) -> object:
        return self.lock.acquire()

    def acquire(self) -> bool:
        return self.attempt(self.take)

    def attempt(self, take: Callable[[], object]) -> bool:
        try:
            return take() is not False
        except self.busy:
            return False

    def release(self) -> None:
        self.lock.release()


def _resolved(path: str) -> str:
    """Returns the path that a symlink finally points to, so that every name of a resource gets the same lock file.

    A relative path stays relative, so that the library's own handling of it is tested.
    """
    try:
        return _resolved(os.path.join(os.path.dirname(path), os.readlink(path)))
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOENT):
            raise
    return path


def _filelock(name: str) -> type:
    import filelock

    class Lock(_Library):
        busy = (filelock.Timeout,)

        def __init__(self, path: str) -> None:
            self.lock = getattr(filelock, name)(_resolved(path) + ".lock", timeout=0)

    return Lock


def _filelock_read_write() -> type:
    import filelock

    class Lock(_Library):
        busy = (filelock.Timeout,)

        def __init__(self, path: str) -> None:
            self.lock = filelock.ReadWriteLock(_resolved(path) + ".lock", blocking=False, is_singleton=False)

        def take(self) -> object:
            return self.lock.acquire_write(blocking=False)

        def acquire_shared(self) -> bool:
            return self.attempt(lambda: self.lock.acquire_read(blocking=False))

    return Lock


def _portalocker(name: str) -> type:
    import portalocker

    class Lock(_Library):
        busy = (portalocker.AlreadyLocked,)

        def __init__(self, path: str) -> None:
            self.lock = getattr(portalocker, name)(_resolved(path) + ".lock", timeout=0, fail_when_locked=True)

    return Lock


def _portalocker_semaphore() -> type:
    import portalocker

    class Lock(_Library):
        busy = (portalocker.AlreadyLocked,)
        capacity = 2

        def __init__(self, path: str) -> None:
            folder, name = os.path.split(_resolved(path))
            self.lock = portalocker.BoundedSemaphore(self.capacity, name, directory=folder or ".", timeout=0)

    return Lock


def _fasteners() -> type:
    import fasteners

    class Lock(_Library):
        def __init__(self, path: str) -> None:
            self.lock = fasteners.InterProcessLock(_resolved(path) + ".lock")

        def take(self) -> object:
            return self.lock.acquire(blocking=False)

    return Lock


def _fasteners_read_write() -> type:
    import fasteners

    class Lock(_Library):
        def __init__(self, path: str) -> None:
            self.lock = fasteners.InterProcessReaderWriterLock(_resolved(path) + ".lock")

        def take(self) -> object:
            return self.lock.acquire_write_lock(blocking=False)

        def release(self) -> None:
            self.lock.release_write_lock()

        def acquire_shared(self) -> bool:
            return bool(self.lock.acquire_read_lock(blocking=False))

        def release_shared(self) -> None:
            self.lock.release_read_lock()

    return Lock


def _zc_lockfile() -> type:
    import zc.lockfile

    class Lock(_Library):
        busy = (zc.lockfile.LockError,)

        def __init__(self, path: str) -> None:
            self.path = _resolved(path) + ".lock"

        def take(self) -> object:
            self.lock = zc.lockfile.LockFile(self.path)
            return True

        def release(self) -> None:
            self.lock.close()

    return Lock


def _locket() -> type:
    import locket

    class Lock(_Library):
        busy = (locket.LockError,)

        def __init__(self, path: str) -> None:
            self.lock = locket.lock_file(_resolved(path) + ".lock", timeout=0)

    return Lock


def _flufl() -> type:
    import flufl.lock

    class Lock(_Library):
        busy = (flufl.lock.TimeOutError,)
        lease_seconds = 15

        def __init__(self, path: str) -> None:
            self.lock = flufl.lock.Lock(_resolved(path) + ".lock", lifetime=self.lease_seconds)

        def take(self) -> object:
            # flufl.lock checks its timeout before it looks for a stale lock, so with a timeout of zero it would never
            # remove one.
            return self.lock.lock(timeout=timedelta(milliseconds=5))

        def release(self) -> None:
            self.lock.unlock()

        def held(self) -> bool:
            return bool(self.lock.is_locked)

    return Lock


def _pid() -> type:
    import pid

    class Lock(_Library):
        busy = (pid.PidFileAlreadyLockedError, pid.PidFileAlreadyRunningError)

        def __init__(self, path: str) -> None:
            folder, name = os.path.split(_resolved(path))
            # The SIGTERM handler is switched off, because only a main thread may install a signal handler.
            self.lock = pid.PidFile(name, folder or ".", register_term_signal_handler=False)

        def take(self) -> object:
            return self.lock.create()

        def release(self) -> None:
            self.lock.close()

    return Lock


_BUILDERS: dict[str, Callable[[], type]] = {
    "FileLock": lambda: _filelock("FileLock"),
    "SoftFileLock": lambda: _filelock("SoftFileLock"),
    "ReadWriteLock": _filelock_read_write,
    "PortalockerLock": lambda: _portalocker("Lock"),
    "RLock": lambda: _portalocker("RLock"),
    "TemporaryFileLock": lambda: _portalocker("TemporaryFileLock"),
    "BoundedSemaphore": _portalocker_semaphore,
    "InterProcessLock": _fasteners,
    "InterProcessReaderWriterLock": _fasteners_read_write,
    "LockFile": _zc_lockfile,
    "Locket": _locket,
    "FluflLock": _flufl,
    "PidFile": _pid,
}


def __getattr__(name: str) -> type:
    if name not in _BUILDERS:
        raise AttributeError(name)
    return _BUILDERS[name]()
