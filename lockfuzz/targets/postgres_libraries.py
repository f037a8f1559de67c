"""Defines the adapters for published locks that use PostgreSQL."""

from typing import Any

import sqlalchemy


def _url(dsn: str) -> str:
    """Returns the server's URL in the form that makes SQLAlchemy use psycopg 3."""
    return dsn.replace("postgresql://", "postgresql+psycopg://", 1)


class SadLock:
    needs = "postgres"

    def __init__(self, dsn: str) -> None:
        from sqlalchemy_dlock.factory import create_sadlock

        connection = sqlalchemy.create_engine(_url(dsn), poolclass=sqlalchemy.NullPool).connect()
        self.lock: Any = create_sadlock(connection, "scheduler")

    def acquire(self) -> bool:
        return bool(self.lock.acquire(block=False))

    def release(self) -> None:
        self.lock.release()


class PalsLock:
    needs = "postgres"

    def __init__(self, dsn: str) -> None:
        import pals

        self.locker = pals.Locker("lockfuzz", _url(dsn))
        self.lock: Any = None

    def acquire(self) -> bool:
        lock = self.locker.lock("scheduler")
        if not lock.acquire(blocking=False):
            lock.release()  # This returns the failed attempt's connection to the pool.
            return False
        self.lock = lock
        return True

    def release(self) -> None:
        self.lock.release()
