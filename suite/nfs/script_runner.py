"""Runs one machine's lines of a script, either as the target of a lockfuzz worker or as a program on a real client.

The lines can use the functions of this module and of `os` by their bare names.
"""

import ctypes
import errno
import fcntl
import os
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

_renameat2 = ctypes.CDLL(None, use_errno=True).renameat2
_FLAGS = {"r": os.O_RDONLY, "w": os.O_WRONLY, "+": os.O_RDWR, "c": os.O_CREAT, "x": os.O_CREAT | os.O_EXCL}
_FLAGS |= {"a": os.O_APPEND, "t": os.O_TRUNC, "s": os.O_SYNC, "T": os.O_TMPFILE}


def opened(name, flags):
    return os.open(name, sum(_FLAGS[each] for each in flags), 0o644)


def put(name, text=""):
    os.write(descriptor := opened(name, "wct"), text.encode())
    os.close(descriptor)


def read(descriptor):
    return os.pread(descriptor, 100, 0).decode()


def get(name):
    try:
        return read(descriptor := opened(name, "r"))
    finally:
        if "descriptor" in locals():
            os.close(descriptor)


def write(descriptor, text):
    os.write(descriptor, text.encode())


def flock(descriptor, how="EX"):
    fcntl.flock(descriptor, getattr(fcntl, f"LOCK_{how}") | fcntl.LOCK_NB)


def lockf(descriptor, how="EX", length=0, start=0):
    fcntl.lockf(descriptor, getattr(fcntl, f"LOCK_{how}") | (how != "UN" and fcntl.LOCK_NB), length, start)


def is_locked(descriptor):
    answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
    return struct.unpack_from("h", answer)[0] != fcntl.F_UNLCK


def listing(name="."):
    return sorted(".nfs*" if each.startswith(".nfs") else each for each in os.listdir(name))


def rename_without_replacing(old, new):
    if _renameat2(-100, old.encode(), -100, new.encode(), 1):
        raise OSError(ctypes.get_errno(), "")


def bundled(name):
    """Returns a new object of the bundled lock with this name, for the path `app.db` in the current folder."""
    module, _, inside = import_module("lockfuzz.targets").BUNDLED[name].source.partition(":")
    return getattr(import_module(module), inside)(os.path.abspath("app.db"))


def paused_before(event, call):
    """Starts the call on a thread that stops at the given audit event. Returns a function that finishes the call."""
    has_stopped, may_go_on = threading.Event(), threading.Event()

    def stop_once(name, arguments):
        if name == event and not has_stopped.is_set():
            has_stopped.set()
            may_go_on.wait()

    def resume():
        may_go_on.set()
        return running.result()

    sys.addaudithook(stop_once)
    running = ThreadPoolExecutor().submit(call)
    has_stopped.wait()
    return resume


class Answer(Exception):
    pass


class Machine:
    """Evaluates the lines of one machine, and keeps the variables that they assign."""

    def __init__(self, path):
        self.line = ""
        self.names = {**vars(os), **globals(), "exists": os.path.lexists, "now": time.time}

    def run(self, line):
        """Runs one line, and returns its value or the name of its error as text. A line with no value gives "ok"."""
        try:
            if " = " in line:
                exec(line, self.names)
                return "ok"
            value = eval(line, self.names)
        except OSError as error:
            return errno.errorcode.get(error.errno, type(error).__name__)
        except Exception as error:
            return type(error).__name__
        return "ok" if value is None else repr(value)

    def next_time(self, line):
        self.line = line

    def acquire(self):
        """Runs the pending line and raises its answer, so that under lockfuzz each line runs as a call of a lock."""
        if self.line:
            raise Answer(self.run(self.line))
        return True

    def release(self):
        pass


def serve(folder):
    os.chdir(folder)
    machine = Machine("")
    while line := _next_line():
        print(machine.run(line), flush=True)


def _next_line():
    """Reads one line from standard input. It reads byte by byte, since a parent and its child share that input."""
    return b"".join(iter(lambda: os.read(0, 1).strip(b"\n"), b"")).decode()


if __name__ == "__main__":
    # Python starts slowly under emulation, so each script runs in a fork of this process. An empty line ends a script.
    while folder := _next_line():
        if not os.fork():
            serve(folder)
            os._exit(0)
        os.wait()
        print("ended", flush=True)
