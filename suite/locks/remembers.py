"""Sound locks that leave something in their process, each in another place, and a few that leave nothing."""

import atexit
import functools
import itertools
import os
import signal
import tempfile
import threading
import weakref

from lockfuzz.targets.broken import Flock


def _rebind(lock):
    global _is_warm
    _is_warm = True


def _closure():
    calls = [0]
    return lambda lock: calls.__setitem__(0, 1)


_is_warm, _paths, _mutex = False, {}, threading.Lock()
_cached = functools.cache(str)

MARKS = {
    "nothing": lambda lock: None,
    "only its own object": lambda lock: setattr(lock, "is_warm", True),
    "a global": _rebind,
    "a key": lambda lock: _paths.setdefault("last", None),
    "its class": lambda lock: setattr(type(lock), "is_warm", True),
    "a closure": _closure(),
    "a cache": lambda lock: _cached(1),
    "a mutex": lambda lock: _mutex.acquire(blocking=False),
    "a counter in C": lambda lock: next(lock.numbers),
    "the environment": lambda lock: os.environ.__setitem__("IS_WARM", "1"),
    "a standard module": lambda lock: tempfile.gettempdir(),
    "a signal handler": lambda lock: signal.signal(signal.SIGTERM, signal.SIG_IGN),
    "an exit handler": lambda lock: atexit.register(int),
    "the umask": lambda lock: os.umask(0o177),
    "a descriptor": lambda lock: os.open(os.devnull, os.O_RDONLY),
    "a thread": lambda lock: threading.Thread(target=threading.Event().wait, daemon=True).start(),
}


class Marks(Flock):
    if os.environ.get("MARK") == "a counter in C":
        numbers = itertools.count()

    def acquire(self):
        MARKS[os.environ["MARK"]](self)
        return super().acquire()


class _Farewell:
    def __init__(self, path):
        self.path, self.make = path, os.mkdir

    def __del__(self):
        self.make(self.path)


def _buffer(lock, path):
    lock.file = open(path, "w")  # noqa: SIM115
    lock.file.write("bye")


def _suspend(path, make=os.mkdir):
    try:
        yield
    finally:
        make(path)


def _generator(lock, path):
    lock.generator = _suspend(path)
    next(lock.generator)


FAREWELLS = {
    "a finalizer": lambda lock, path: setattr(lock, "farewell", _Farewell(path)),
    "an exit handler": lambda lock, path: atexit.register(os.mkdir, path),
    "weakref.finalize": lambda lock, path: weakref.finalize(lock, os.mkdir, path),
    "a buffered file": _buffer,
    "a generator": _generator,
}


class ActsAtExit(Flock):
    """It makes or fills `farewell` only as its process exits."""

    def __init__(self, path):
        super().__init__(path)
        FAREWELLS[os.environ["MARK"]](self, os.path.join(os.path.dirname(path), "farewell"))
