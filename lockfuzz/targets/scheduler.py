"""Chooses one scheduler among several backends, by a session-level advisory lock on a connection that it keeps."""

from typing import Any

import psycopg

KEY = 0x5C4ED


class Scheduler:
    """Call `ensure()` on every tick, and schedule only while it is true.

    It needs a direct connection. Behind a pooler in transaction mode, a session is not ours to keep.
    It is for one thread, in a process that ends at Ctrl-C: an interrupted call may leave the lock with its session.
    """

    def __init__(self, dsn: str) -> None:
        self._dsn = dsn
        self._connection: psycopg.Connection[Any] | None = None
        self.is_leader = False

    def ensure(self) -> bool:
        if self.still_leads():
            return True
        for _ in range(2):  # the kept connection may have died while we stood by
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
        """The lock lives exactly as long as the session, so a session that answers still has it."""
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
    needs = "postgres"
    promises = frozenset(["disconnect"])

    def __init__(self, dsn: str) -> None:
        self.scheduler = Scheduler(dsn)

    def acquire(self) -> bool:
        # For a leader, ensure() is a check and not one more hold.
        return not self.scheduler.is_leader and self.scheduler.ensure()

    def held(self) -> bool:
        return self.scheduler.still_leads()

    def release(self) -> None:
        self.scheduler.resign()
