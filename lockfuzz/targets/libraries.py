"""Defines the adapters for published file locks, each as a row of `_LIBRARIES`.

Each adapter class is built when its name is looked up in this module, and only then imports its library. So checking
one library does not need the others to be installed.
"""

import errno
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from importlib import import_module
from os.path import basename, dirname
from typing import Any, NamedTuple


class _Library(NamedTuple):
    """Says how to call a library's lock. It is busy if `take` returns False, or raises an exception named in `busy`."""

    module: str
    make: Callable[[Any, str], object]  # Makes the lock, given the module and the resource's path.
    busy: tuple[str, ...] = ()
    take: Callable[[Any], object] = lambda lock: lock.acquire()
    release: Callable[[Any], object] = lambda lock: lock.release()
    members: Mapping[str, object] = {}  # Further methods and declarations of the adapter class.


class _HeldOnceMade:
    """Gives `acquire` and `release` to a class that locks in its constructor, and unlocks in `close`."""

    def __init__(self, kind: type, path: str) -> None:
        self.kind, self.path = kind, path

    def acquire(self) -> None:
        self.lock = self.kind(self.path)

    def release(self) -> None:
        self.lock.close()


def _filelock(name: str) -> _Library:
    return _Library("filelock", lambda module, path: getattr(module, name)(path + ".lock", timeout=0), ("Timeout",))


def _portalocker(name: str) -> _Library:
    return _Library(
        "portalocker",
        lambda module, path: getattr(module, name)(path + ".lock", timeout=0, fail_when_locked=True),
        busy=("AlreadyLocked",),
    )


_CAPACITY, _LEASE_SECONDS = 2, 15
_LIBRARIES = {
    "FileLock": _filelock("FileLock"),
    "SoftFileLock": _filelock("SoftFileLock"),
    "ReadWriteLock": _Library(
        "filelock",
        lambda module, path: module.ReadWriteLock(path + ".lock", blocking=False, is_singleton=False),
        busy=("Timeout",),
        take=lambda lock: lock.acquire_write(blocking=False),
        members={"acquire_shared": lambda self: self.attempt(lambda lock: lock.acquire_read(blocking=False))},
    ),
    "PortalockerLock": _portalocker("Lock"),
    "RLock": _portalocker("RLock"),
    "TemporaryFileLock": _portalocker("TemporaryFileLock"),
    "BoundedSemaphore": _Library(
        "portalocker",
        lambda module, path: module.BoundedSemaphore(_CAPACITY, basename(path), directory=_folder(path), timeout=0),
        busy=("AlreadyLocked",),
        members={"capacity": _CAPACITY},
    ),
    "InterProcessLock": _Library(
        "fasteners",
        lambda module, path: module.InterProcessLock(path + ".lock"),
        take=lambda lock: lock.acquire(blocking=False),
    ),
    "InterProcessReaderWriterLock": _Library(
        "fasteners",
        lambda module, path: module.InterProcessReaderWriterLock(path + ".lock"),
        take=lambda lock: lock.acquire_write_lock(blocking=False),
        release=lambda lock: lock.release_write_lock(),
        members={
            "acquire_shared": lambda self: self.lock.acquire_read_lock(blocking=False),
            "release_shared": lambda self: self.lock.release_read_lock(),
        },
    ),
    "LockFile": _Library(
        "zc.lockfile", lambda module, path: _HeldOnceMade(module.LockFile, path + ".lock"), busy=("LockError",)
    ),
    "Locket": _Library("locket", lambda module, path: module.lock_file(path + ".lock", timeout=0), busy=("LockError",)),
    "FluflLock": _Library(
        "flufl.lock",
        lambda module, path: module.Lock(path + ".lock", lifetime=_LEASE_SECONDS),
        busy=("TimeOutError",),
        # It checks its timeout before it looks for a stale lock, so with a timeout of zero it would never remove one.
        take=lambda lock: lock.lock(timeout=timedelta(milliseconds=5)),
        release=lambda lock: lock.unlock(),
        members={"lease_seconds": _LEASE_SECONDS, "held": lambda self: self.lock.is_locked},
    ),
    "PidFile": _Library(
        "pid",
        # The SIGTERM handler is switched off, because only a main thread may install a signal handler.
        lambda module, path: module.PidFile(basename(path), _folder(path), register_term_signal_handler=False),
        busy=("PidFileAlreadyLockedError", "PidFileAlreadyRunningError"),
        take=lambda lock: lock.create(),
        release=lambda lock: lock.close(),
    ),
}


def _folder(path: str) -> str:
    return dirname(path) or "."


def _resolved(path: str) -> str:
    """Returns the path that a symlink finally points to, so that every name of a resource gets the same lock file.

    A relative path stays relative, so that the library's own handling of it is tested.
    """
    try:
        return _resolved(os.path.join(dirname(path), os.readlink(path)))
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOENT):
            raise
    return path


def __getattr__(name: str) -> type:
    if name not in _LIBRARIES:
        raise AttributeError(name)
    library = _LIBRARIES[name]
    module = import_module(library.module)
    busy = tuple(getattr(module, each) for each in library.busy)

    class Lock:
        def __init__(self, path: str) -> None:
            self.lock = library.make(module, _resolved(path))

        def attempt(self, take: Callable[[Any], object]) -> bool:
            try:
                return take(self.lock) is not False
            except busy:
                return False

        def acquire(self) -> bool:
            return self.attempt(library.take)

        def release(self) -> None:
            library.release(self.lock)

    for member, value in library.members.items():
        setattr(Lock, member, value)
    return Lock
