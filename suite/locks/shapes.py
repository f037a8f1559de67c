"""These test locks have the varied interfaces that people write when they have never heard of lockfuzz."""

import asyncio
import fcntl
import os
import sys
import time
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path


class Taken(Exception):
    pass


def _try(path, flags=os.O_RDWR | os.O_CREAT):
    descriptor = os.open(path, flags)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def descriptor_or_none(path):
    return _try(path + ".lock")


def file_or_exit(path):
    descriptor = _try(path + ".lock")
    if descriptor is None:
        sys.exit("another instance is running")
    return os.fdopen(descriptor)


@contextmanager
def blocking_context(path):
    with open(path + ".lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


class AcquiresWhenMade:
    def __init__(self, path: Path):
        self.descriptor = _try(path.with_suffix(".lock"))
        if self.descriptor is None:
            raise Taken

    def close(self):
        os.close(self.descriptor)


class PollsThenGivesUp:
    def __init__(self, path):
        self.path = path

    def lock(self):
        give_up = time.monotonic() + 300
        while (descriptor := _try(self.path + ".lock")) is None:
            if time.monotonic() > give_up:
                raise TimeoutError
            time.sleep(0.25)
        self.descriptor = descriptor

    def unlock(self):
        os.close(self.descriptor)


@asynccontextmanager
async def async_context(path):
    while (descriptor := _try(path + ".lock")) is None:
        await asyncio.sleep(0.05)
    try:
        yield
    finally:
        os.close(descriptor)


def in_a_folder(folder):
    return _try(os.path.join(folder, "lock"))


def on_an_existing_file(path):
    return _try(path, os.O_RDONLY)


def in_the_home_folder():
    return _try(Path.home() / ".cache" / "app.lock")


class OddlyNamed:
    def __init__(self, path):
        self.path = path

    def begin(self, owner):
        self.descriptor = _try(self.path + ".lock")
        if self.descriptor is None:
            raise KeyError(owner)

    def end(self):
        os.close(self.descriptor)


@contextmanager
def locks_nothing(path):
    yield


def is_no_lock(path):
    return len(path)


def decorator(path):
    return lambda function: function


@contextmanager
def goes_ahead_after_many_tries(path):
    for _ in range(300):
        if (descriptor := _try(path + ".lock")) is not None:
            break
        time.sleep(1)
    yield
    if descriptor is not None:
        os.close(descriptor)
