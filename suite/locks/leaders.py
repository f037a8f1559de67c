"""These test locks are leader elections on PostgreSQL advisory locks. Most are variants of `Sound` with one mistake."""

from contextlib import suppress

import psycopg


class Sound:
    needs = "postgres"
    promises = frozenset(["disconnect"])
    take = "select pg_try_advisory_lock(7)"

    def __init__(self, dsn):
        self.dsn = dsn
        self.connection = None

    def ask(self, query):
        if self.connection is None or self.connection.closed:
            self.connection = psycopg.connect(self.dsn, autocommit=True)
        return self.connection.execute(query).fetchone()[0]

    def acquire(self):
        return self.ask(self.take)

    def held(self):
        with suppress(psycopg.Error):
            return self.connection.execute("select true").fetchone()[0]
        return False

    def release(self):
        self.ask("select pg_advisory_unlock(7)")


class Waits(Sound):
    take = "select true from pg_advisory_lock(7)"


class ReturnsItLocked(Sound):
    def release(self):
        self.connection.rollback()  # A pool only rolls back a returned connection, which frees no advisory lock.


class CachesTheFlag(Sound):
    def held(self):
        return True


class ReconnectsSilently(Sound):
    def held(self):
        try:
            return self.ask("select true")
        except psycopg.OperationalError:
            return self.ask("select true")


class StacksHeartbeats(Sound):
    """This lock takes the advisory lock again in each `held`, so one unlock does not free it."""

    def held(self):
        return self.ask(self.take)


class LocksForATransaction(Sound):
    take = "select pg_try_advisory_xact_lock(7)"


class SaysYesOnError(Sound):
    def acquire(self):
        try:
            return super().acquire()
        except psycopg.Error:
            return True


class TellsItsPassword(Sound):
    def held(self):
        raise ValueError(self.dsn)


class WithAsyncpg:
    needs = "postgres"

    def __init__(self, dsn):
        self.dsn = dsn
        self.connection = None

    async def acquire(self):
        import asyncpg

        self.connection = self.connection or await asyncpg.connect(self.dsn)
        return await self.connection.fetchval("select pg_try_advisory_lock($1)", 7)

    async def release(self):
        await self.connection.execute("select pg_advisory_unlock(7)")
