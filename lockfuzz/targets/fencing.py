"""Shows why a lease needs a fencing token, with one lease that lacks a token and one that has it.

A holder can be paused until its lease has expired, and then write. The lease cannot prevent that write. Only the store
that keeps the data can, by refusing a token that is older than the latest one.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .broken import TimedLease


def _load(path: str) -> dict[str, int]:
    with suppress(FileNotFoundError), open(path) as file:
        return dict(json.load(file))
    return {"count": 0, "fence": 0}


@contextmanager
def _store(path: str) -> Iterator[dict[str, int]]:
    """Runs one atomic update of the shared data. Yields the data under a flock, and saves it afterwards."""
    with open(path + ".store", "a") as mutex:
        fcntl.flock(mutex, fcntl.LOCK_EX)
        data = _load(path)
        yield data
        with open(path + ".new", "w") as file:
            json.dump(data, file)
        os.replace(path + ".new", path)


class Unfenced(TimedLease):
    """Breaks `guarded-data`. A holder reads the count, loses its lease, and then overwrites the next holder's work."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.data = os.path.realpath(path)

    def work(self) -> bool:
        count = _load(self.data)["count"]
        with _store(self.data) as data:
            data["count"] = count + 1
        return True

    @staticmethod
    def verify(path: str, done: int, begun: int) -> None:
        count = _load(path)["count"]
        assert done <= count <= begun, f"the count is {count}, after {done} done and {begun} begun"


class Fenced(Unfenced):
    """A correct lease. Each holder gets a higher token than the last, and the store accepts only the latest token."""

    def acquire(self) -> bool:
        if not super().acquire():
            return False
        with _store(self.data) as data:
            self.fence = data["fence"] = data["fence"] + 1
        return True

    def work(self) -> bool:
        count = _load(self.data)["count"]
        with _store(self.data) as data:
            if data["fence"] == self.fence:
                data["count"] = count + 1
            return data["fence"] == self.fence
