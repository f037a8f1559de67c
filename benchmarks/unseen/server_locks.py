"""These locks keep their state in Redis or PostgreSQL."""

import uuid
from contextlib import suppress

import psycopg
import redis

_DELETE_IF_MINE = "if redis.call('get', KEYS[1]) == ARGV[1] then return redis.call('del', KEYS[1]) end return 0"


class QueueLock:
    """A key with no expiry is deleted as an orphan, although its owner may be about to give it one.

    A sets the key and is paused before EXPIRE. B sees a key with no expiry and is paused before DEL. A resumes, sets
    the expiry, confirms its token and holds. B resumes, deletes the key, sets its own and holds too.
    """

    needs = "redis"
    lease_seconds = 30
    key = "queue:lock"

    def __init__(self, path):
        self.client = redis.Redis.from_url(path, socket_timeout=None)
        self.token = None

    def acquire(self):
        token = uuid.uuid4().hex.encode()
        if self.client.ttl(self.key) == -1:
            self.client.delete(self.key)
        if not self.client.setnx(self.key, token):
            return False
        self.client.expire(self.key, self.lease_seconds)
        if self.client.get(self.key) != token:
            return False
        self.token = token
        return True

    def release(self):
        self.client.eval(_DELETE_IF_MINE, 1, self.key, self.token)


class ReportLock:
    """This lease is safe although its release reads the key and deletes it in separate round trips.

    One command sets the unique token together with its expiry, so a killed holder's key always runs out. Release
    watches the key before it reads, so the server drops the delete if a successor has set the key since.
    """

    needs = "redis"
    lease_seconds = 30
    key = "report:lock"

    def __init__(self, path):
        self.client = redis.Redis.from_url(path, socket_timeout=None)
        self.token = None

    def acquire(self):
        token = uuid.uuid4().hex.encode()
        if not self.client.set(self.key, token, nx=True, ex=self.lease_seconds):
            return False
        self.token = token
        return True

    def release(self):
        with self.client.pipeline() as pipe, suppress(redis.WatchError):
            pipe.watch(self.key)
            if pipe.get(self.key) == self.token:
                pipe.multi()
                pipe.delete(self.key)
                pipe.execute()


class MigrationLock:
    """The transaction takes its snapshot before it takes the advisory lock, so it can miss a new owner.

    A begins, reads its backend's pid and is paused before it asks for the advisory lock. B acquires and commits its
    row. A resumes and gets the advisory lock, but its repeatable-read snapshot shows no owner. A inserts its own row,
    so both hold.
    """

    needs = "postgres"

    def __init__(self, path):
        self.url = path
        self.db = None

    @staticmethod
    def prepare(url):
        with psycopg.connect(url) as db:
            db.execute("CREATE TABLE IF NOT EXISTS migration_owners (backend integer)")
            db.execute("DELETE FROM migration_owners")

    def acquire(self):
        if self.db is None:
            self.db = psycopg.connect(self.url, autocommit=True)
            self.db.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        with self.db.transaction():
            (backend,) = self.db.execute("SELECT pg_backend_pid()").fetchone()
            if not self.db.execute("SELECT pg_try_advisory_xact_lock(7041)").fetchone()[0]:
                return False
            if self.db.execute("SELECT 1 FROM migration_owners JOIN pg_stat_activity ON pid = backend").fetchone():
                return False
            self.db.execute("INSERT INTO migration_owners VALUES (%s)", (backend,))
        return True

    def release(self):
        self.db.execute("DELETE FROM migration_owners WHERE backend = pg_backend_pid()")


class TenantLock:
    """This lock is safe although it never writes or commits anything.

    The holder keeps a row lock in an open transaction, and a rival's query skips the locked row and finds nothing.
    The row is never changed or deleted. Release rolls back, and the server does the same when a kill closes the
    connection.
    """

    needs = "postgres"

    def __init__(self, path):
        self.url = path
        self.db = None

    @staticmethod
    def prepare(url):
        with psycopg.connect(url) as db:
            db.execute("CREATE TABLE IF NOT EXISTS tenants (id integer PRIMARY KEY)")
            db.execute("INSERT INTO tenants VALUES (1) ON CONFLICT DO NOTHING")

    def acquire(self):
        if self.db is None:
            self.db = psycopg.connect(self.url)
        if self.db.execute("SELECT id FROM tenants WHERE id = 1 FOR UPDATE SKIP LOCKED").fetchone():
            return True
        self.db.rollback()
        return False

    def release(self):
        self.db.rollback()
