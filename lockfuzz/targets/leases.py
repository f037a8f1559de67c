"""Defines the adapters for `lease.py` and `lease_anchored.py`. Each lease guards a real SQLite database."""

from collections import defaultdict
from functools import cache
from threading import get_ident
from types import ModuleType
from typing import Any, ClassVar

from . import lease, lease_anchored


@cache
def _empty_database() -> bytes:
    """Returns the bytes of a SQLite database file that has one empty table."""
    import sqlite3

    database = sqlite3.connect(":memory:")
    database.execute("create table jobs (name text)")
    content = database.serialize()
    database.close()
    return content


class Lease:
    implementation: ClassVar[ModuleType] = lease
    reentrant = True
    holder_is = "process"

    @staticmethod
    def prepare(path: str) -> None:
        with open(path, "wb") as file:
            file.write(_empty_database())

    def __init__(self, path: str) -> None:
        self.path = path
        # The acquired leases are kept by thread ID, so that each thread releases only what it acquired.
        self.leases: defaultdict[int, list[Any]] = defaultdict(list)
        self.refused_by: int | None = None

    def acquire(self) -> bool:
        try:
            self.leases[get_ident()].append(self.implementation.acquire(self.path))
        except self.implementation.DataDirInUse as refusal:
            self.refused_by = refusal.pid
            return False
        return True

    def release(self) -> None:
        self.leases[get_ident()].pop().release()

    def holder(self) -> int | None:
        return self.refused_by


class AnchoredLease(Lease):
    """Adapts `lease_anchored.py`, which promises to survive every hazard of a local disk."""

    implementation: ClassVar[ModuleType] = lease_anchored
    promises = (
        "crash, corrupt, unlink, reenter, alias, pause, errno, clock, clock-skew, container, pid-probe, interrupt,"
        " preempt, fork, thread, same-process, pid-reuse"
    )
