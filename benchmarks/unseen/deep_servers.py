"""Locks kept in Redis or PostgreSQL."""

import time
import uuid

import psycopg
import redis

_DELETE_IF_MINE = "if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end return 0"
_EXPIRE_IF_MINE = """
if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('EXPIRE', KEYS[1], ARGV[2]) end
return 0
"""


class DigestLease:
    """Broken: the loser of a GETSET race still overwrites the deadline. A's lease runs out, B pauses before GETSET,
    time jumps, C takes over, B writes its stale deadline and is refused, and B's next try gets in beside C (7 steps).
    """

    needs = "redis"
    lease_seconds = 30

    def __init__(self, url):
        self.client = redis.Redis.from_url(url, decode_responses=True)
        self.value = None

    @staticmethod
    def _over(value):
        return value is None or float(value.partition(" ")[0]) <= time.time()

    def acquire(self):
        self.value = f"{time.time() + self.lease_seconds} {uuid.uuid4().hex}"
        if self.client.setnx("digest", self.value):
            return True
        current = self.client.get("digest")
        if current is None or not self._over(current):
            return False
        return self._over(self.client.getset("digest", self.value))

    def release(self):
        self.client.eval(_DELETE_IF_MINE, 1, "digest", self.value)


class WebhookLease:
    """Broken: a contender gives a key with no expiry a short one. A pauses before setting its expiry, B sees none and
    pauses, A resumes and holds, B cuts the lease to 5 s, and after a short jump B acquires beside A (6 steps).
    """

    needs = "redis"
    lease_seconds = 60
    orphan_seconds = 5

    def __init__(self, url):
        self.client = redis.Redis.from_url(url)
        self.token = None

    def acquire(self):
        self.token = uuid.uuid4().hex
        if self.client.setnx("webhooks", self.token):
            return bool(self.client.eval(_EXPIRE_IF_MINE, 1, "webhooks", self.token, self.lease_seconds))
        if self.client.ttl("webhooks") == -1:
            # Its owner must have died between the two commands.
            self.client.expire("webhooks", self.orphan_seconds)
        return False

    def release(self):
        self.client.eval(_DELETE_IF_MINE, 1, "webhooks", self.token)


class QuotaLease:
    """Sound: the key and its expiry are set in one command, with a fresh token that the release compares atomically.
    Work commits in a transaction that watches both the lease and the counter, so a former holder is refused.
    """

    needs = "redis"
    lease_seconds = 30

    def __init__(self, url):
        self.client = redis.Redis.from_url(url, decode_responses=True)
        self.token = None

    def acquire(self):
        self.token = uuid.uuid4().hex
        return bool(self.client.set("quota:lease", self.token, nx=True, ex=self.lease_seconds))

    def release(self):
        self.client.eval(_DELETE_IF_MINE, 1, "quota:lease", self.token)

    def work(self):
        with self.client.pipeline() as pipe:
            pipe.watch("quota:lease", "quota:used")
            if pipe.get("quota:lease") != self.token:
                return False
            used = int(pipe.get("quota:used") or 0)
            pipe.multi()
            pipe.set("quota:used", used + 1)
            try:
                pipe.execute()
            except redis.WatchError:
                return False
            return True

    @staticmethod
    def verify(url, done, begun):
        with redis.Redis.from_url(url) as client:
            used = int(client.get("quota:used") or 0)
        assert done <= used <= begun, f"the counter is {used} after {done} updates"


class DeployLock:
    """Broken: a worker refused the second advisory lock keeps the first. A pauses between its two unlocks, B gets the
    first and is refused the second, A resumes, and A is then refused although nobody holds (5 steps).
    """

    needs = "postgres"
    keys = (7101, 7102)  # The application, then its schema.

    def __init__(self, url):
        self.db = psycopg.connect(url, autocommit=True)

    def acquire(self):
        return all(
            self.db.execute("SELECT pg_try_advisory_lock(%s::bigint)", (key,)).fetchone()[0] for key in self.keys
        )

    def release(self):
        for key in self.keys:
            self.db.execute("SELECT pg_advisory_unlock(%s::bigint)", (key,))


class RolloutLease:
    """Broken: taking a vacant lease does not cancel a pending challenge. A's lease runs out, B challenges it and
    pauses, A releases and acquires afresh, and B completes its takeover beside A (6 steps).
    """

    needs = "postgres"
    lease_seconds = 30

    def __init__(self, url):
        self.db = psycopg.connect(url, autocommit=True)
        self.token = None

    @staticmethod
    def prepare(url):
        with psycopg.connect(url, autocommit=True) as db:
            db.execute("CREATE TABLE rollout (id int PRIMARY KEY, owner text, challenger text, until timestamptz)")
            db.execute("INSERT INTO rollout (id) VALUES (1)")

    def _update(self, sql):
        return self.db.execute(sql, {"me": self.token, "lease": self.lease_seconds}).rowcount == 1

    def acquire(self):
        self.token = uuid.uuid4().hex
        take = "UPDATE rollout SET owner = %(me)s, until = now() + %(lease)s * interval '1 second'"
        if self._update(take + " WHERE owner IS NULL"):
            return True
        if not self._update("UPDATE rollout SET challenger = %(me)s WHERE owner IS NOT NULL AND until <= now()"):
            return False
        return self._update(take + ", challenger = NULL WHERE challenger = %(me)s")

    def release(self):
        self._update("UPDATE rollout SET owner = NULL WHERE owner = %(me)s")


class LicenceSeats:
    """Sound: a seat is a row lock in an open transaction, and there are only two rows. A refused worker rolls back at
    once, and the server rolls back for one that dies.
    """

    needs = "postgres"
    capacity = 2

    def __init__(self, url):
        self.db = psycopg.connect(url)

    @staticmethod
    def prepare(url):
        with psycopg.connect(url, autocommit=True) as db:
            db.execute("CREATE TABLE licences (seat int PRIMARY KEY)")
            db.execute("INSERT INTO licences VALUES (1), (2)")

    def acquire(self):
        seat = self.db.execute("SELECT seat FROM licences ORDER BY seat LIMIT 1 FOR UPDATE SKIP LOCKED").fetchone()
        if seat is None:
            self.db.rollback()
            return False
        return True

    def release(self):
        self.db.rollback()
