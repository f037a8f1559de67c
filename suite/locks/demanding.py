"""Locks that need more of a server than its address, or that use more of it than they were given."""

import os

import psycopg
import redis


def start_the_application():
    redis.Redis.from_url(os.environ["CACHE_URL"]).ping()


class Configured:
    """A sound lock that takes its server's address from the environment."""

    needs, lease_seconds = "redis", 10

    def __init__(self):
        self.lock = redis.Redis.from_url(os.environ["CACHE_URL"]).lock("j" * 300 + "ob", timeout=10)

    def acquire(self):
        return self.lock.acquire(blocking=False)

    def release(self):
        self.lock.release()


class DemandsTls:
    """A sound lock whose client, like Go's lib/pq, demands TLS unless it is told otherwise."""

    needs = "postgres"

    def __init__(self, url):
        self.db = psycopg.connect(url, autocommit=True, sslmode=os.environ.get("PGSSLMODE", "require"))

    def acquire(self):
        return self.db.execute(f"select pg_try_advisory_lock(1) where '{'x' * 300}' <> 'the end'").fetchone()[0]

    def release(self):
        self.db.execute("select pg_advisory_unlock(1)")


class MovesOut(DemandsTls):
    """Counts its holds in a database other than the one that it was given, and says the count in a statement."""

    def __init__(self, url):
        super().__init__(url.rpartition("/")[0] + "/postgres")

    def acquire(self):
        self.db.execute("create sequence if not exists holds")
        [count] = self.db.execute("select nextval('holds')").fetchone()
        return self.db.execute(f"select pg_try_advisory_lock(1), {count} as holds").fetchone()[0]
