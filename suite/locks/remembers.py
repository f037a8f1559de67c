"""These test locks are flocks that do something when their process exits, or only in the process's first call."""

import atexit
import functools
import logging
import os
import weakref
from contextlib import suppress

from lockfuzz.targets.broken import Flock

_kept = []


class _Farewell:
    def __init__(self, path):
        self.path = path

    def __del__(self):
        os.mkdir(self.path)


def _buffer(lock, path):
    lock.file = open(path, "w")  # noqa: SIM115
    lock.file.write("bye")


def _suspend(path):
    try:
        yield
    finally:
        os.mkdir(path)


def _generator(lock, path):
    lock.generator = _suspend(path)
    next(lock.generator)


def _call_back(path, reference):
    os.mkdir(path)


# Each function uses a different mechanism of Python to create or write the given path when the process exits.
FAREWELLS = {
    "a finalizer": lambda lock, path: setattr(lock, "farewell", _Farewell(path)),
    "an exit handler": lambda lock, path: atexit.register(os.mkdir, path),
    "weakref.finalize": lambda lock, path: weakref.finalize(lock, os.mkdir, path),
    "a finalizer in a global": lambda lock, path: _kept.append(_Farewell(path)),
    "a weak reference": lambda lock, path: _kept.append(weakref.ref(lock, functools.partial(_call_back, path))),
    "a buffered file": _buffer,
    "a generator": _generator,
}


class ActsAtExit(Flock):
    """This lock creates or writes `farewell` only when its process exits, by the mechanism that MARK names."""

    def __init__(self, path):
        super().__init__(path)
        FAREWELLS[os.environ["MARK"]](self, os.path.join(os.path.dirname(path), "farewell"))


class TidiesOnce(Flock):
    """This lock deletes an empty lock file, but only in the first acquire of a process.

    The only record of that first acquire is a handler on a logger, and not a field of the lock object.
    """

    def acquire(self):
        if not logging.getLogger("lock").handlers:
            logging.getLogger("lock").addHandler(logging.NullHandler())
            with suppress(FileNotFoundError):
                if not os.path.getsize(self.path):
                    os.unlink(self.path)
        if not super().acquire():
            return False
        os.write(self.descriptor, b"held")
        return True
