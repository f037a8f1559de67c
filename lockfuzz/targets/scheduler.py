"""Elects one scheduler among several backend processes, with a session-level advisory lock in PostgreSQL."""

from typing import Any

import psycopg

KEY = 0x5C4ED


class Scheduler:
    """Competes to be the leader. Call `ensure()` on every tick, and schedule jobs only while it returns True.

    The class keeps one connection, which must go directly to the server. Behind a pooler in transaction mode, the
    session that holds the lock is shared with other clients.

    Use it from one thread, in a process that exits on Ctrl-C. After an interrupted call, the session may still hold the
    lock although this object does not know it.
    """

    def __init__(self, dsn: str) -> None:
        self._dsn = dsn
        self._connection: psycopg.Connection[Any] | None = None
        self.is_leader = False

    def ensure(self) -> bool:
        """Returns whether this process is the leader, after trying to take the lock if it did not lead already."""
        if self.still_leads():
            return True
        for _ in range(2):  # A second try is needed if the kept connection died while it was idle.
            try:
                self._connection = self._connection or psycopg.connect(
                    self._dsn, autocommit=True, prepare_threshold=None
                )
                answer = self._connection.execute("select pg_try_advisory_lock(%s)", [KEY]).fetchone()
            except psycopg.Error:
                self._drop()
            else:
                self.is_leader = answer == (True,)
                break
        return self.is_leader

    def still_leads(self) -> bool:
        """Returns whether this process is still the leader.

        The advisory lock lasts as long as the session, so a session that answers a query still holds the lock.
        """
        if self.is_leader and self._connection:
            try:
                self._connection.execute("select 1")
            except psycopg.Error:
                self._drop()
        return self.is_leader

    def resign(self) -> None:
        if self.is_leader and self._connection:
            self.is_leader = False
            try:
                self._connection.execute("select pg_advisory_unlock(%s)", [KEY])
            except psycopg.Error:
                self._drop()

    def _drop(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self.is_leader = None, False


class SchedulerLock:
    """Adapts `Scheduler` for lockfuzz. The leader counts as the holder of the lock."""

    needs = "postgres"
    promises = frozenset(["disconnect"])

    def __init__(self, dsn: str) -> None:
        self.scheduler = Scheduler(dsn)

    def acquire(self) -> bool:
        # If this process already leads, the acquire is refused. `ensure()` would return True without locking again,
        # which would look like a nested acquire.
        return not self.scheduler.is_leader and self.scheduler.ensure()

    def held(self) -> bool:
        return self.scheduler.still_leads()

    def release(self) -> None:
        self.scheduler.resign()
