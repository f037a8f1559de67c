"""These test locks are kept in Redis, or in PostgreSQL."""

import os
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

RELEASE = "if redis.call('get', KEYS[1]) == ARGV[1] then redis.call('del', KEYS[1]) end"


class Key:
    """This sound lock is a Redis key that has a random token and an expiry."""

    needs, lease_seconds = "redis", 10

    def __init__(self, url):
        import redis

        self.url, self.token = url, os.urandom(4).hex()
        self.redis = redis.Redis.from_url(url, retry=redis.retry.Retry(redis.backoff.NoBackoff(), 0))

    def acquire(self):
        return bool(self.redis.set("job", self.token, nx=True, ex=self.lease_seconds or None))

    def release(self):
        self.redis.eval(RELEASE, 1, "job", self.token)


class EndlessKey(Key):
    lease_seconds = 0


class ForgetsItsToken(EndlessKey):
    """This lock forgets its token before it sends its release, so a release that was lost cannot be repeated."""

    def release(self):
        token, self.token = self.token, None
        self.redis.eval(RELEASE, 1, "job", token)


class AsksFirst(Key):
    def acquire(self):
        return not self.redis.exists("job") and self.redis.set("job", self.token, ex=10)


class ComparesThenDeletes(Key):
    def release(self):
        if self.redis.get("job") == self.token.encode():
            self.redis.delete("job")


class ExpiresInAPipeline(Key):
    """This lock sets its key and the key's expiry in two commands, so a crash between them leaves the key for ever."""

    def acquire(self):
        if self.redis.exists("job"):
            return False
        return self.redis.pipeline(transaction=False).setnx("job", self.token).expire("job", 10, nx=True).execute()[0]


class SendsMuchInAPipeline(Key):
    def acquire(self):
        return self.redis.pipeline(transaction=False).echo(b"x" * 5000).set("job", self.token, nx=True).execute()[1]


class RemembersThatItHolds(Key):
    def held(self):
        return True


class TakesAPreparedToken(Key):
    """This lock needs both the token that `prepare` has stored and the script that `prepare` has loaded.

    A contender waits inside the server, in BLPOP.
    """

    lease_seconds = 0
    GIVE_BACK = "return redis.call('rpush', 'tokens', 1)"

    @staticmethod
    def prepare(url):
        import redis

        redis.Redis.from_url(url).eval(TakesAPreparedToken.GIVE_BACK, 0)

    def acquire(self):
        return self.redis.blpop("tokens", timeout=3) is not None

    def release(self):
        import hashlib

        self.redis.evalsha(hashlib.sha1(self.GIVE_BACK.encode()).hexdigest(), 0)


class AsyncKey(Key):
    def __init__(self, url):
        import redis.asyncio

        self.redis, self.token = redis.asyncio.Redis.from_url(url), os.urandom(4).hex()

    async def acquire(self):
        return bool(await self.redis.set("job", self.token, nx=True, ex=10))

    async def release(self):
        await self.redis.eval(RELEASE, 1, "job", self.token)


class SendsWithWritev(Key):
    """This lock sends two commands in one writev of three buffers, with a buffer boundary inside each command."""

    def acquire(self):
        from lockfuzz.services.redis.protocol import packed

        url = urlsplit(self.url)
        self.socket = socket.create_connection((url.hostname, url.port))
        left = packed("AUTH", url.password) + packed("SET", "job", self.token, "NX", "EX", 10)
        while left:
            left = left[os.writev(self.socket.fileno(), [left[:9], left[9:-9], left[-9:]]) :]
        replies = self.socket.makefile("rb")
        return [replies.readline(), replies.readline()] == [b"+OK\r\n"] * 2


class TellsItsAddress(Key):
    def release(self):
        raise ValueError(self.url)


class ThinksForLong(Key):
    def acquire(self):
        self.redis.eval("local sum = 0 for n = 1, 3e8 do sum = sum + n end", 0)
        return super().acquire()


class Renews(Key):
    """This sound lock has a background thread that renews the key's expiry."""

    renews, rounds, tick = True, 10**6, 3

    def acquire(self):
        if not super().acquire():
            return False
        self.done = threading.Event()
        threading.Thread(target=self.keep, args=[self.done], daemon=True).start()
        return True

    def keep(self, done):
        for _ in range(self.rounds):
            if done.wait(self.tick):
                return
            with suppress(Exception):
                self.renew()

    def renew(self):
        self.redis.eval(RELEASE.replace("'del', KEYS[1]", "'expire', KEYS[1], 10"), 1, "job", self.token)

    def release(self):
        self.done.set()
        super().release()


class TiresOfRenewing(Renews):
    rounds = 6


class RenewsSeldom(Renews):
    """This lock is sound, but renews so seldom that two failed renewals in a row let the lease run out."""

    tick = 4


class OnlyTicks(Renews):
    """This lock has a background thread that wakes very often, and never renews the key."""

    renews, tick = None, 0.02

    def renew(self):
        pass


class SendsMuch(Key):
    def acquire(self):
        return self.redis.echo(b"x" * 20_000_000).count(b"x") == 20_000_000 and super().acquire()


class Row:
    """This sound lock is a lease in a row of PostgreSQL. The lock creates its own table."""

    needs, lease_seconds = "postgres", 10

    def __init__(self, dsn):
        import psycopg

        self.dsn = dsn
        self.database, self.token = psycopg.connect(dsn, autocommit=True), os.urandom(4).hex()
        self.database.execute(
            "-- its own\ncreate table if not exists jobs (id int primary key, owner text, until timestamptz)"
        )

    def acquire(self):
        take = "insert into jobs values (1, %s, now() + '10 s') on conflict (id) do update"
        take += " set owner = excluded.owner, until = excluded.until where jobs.until < now()"
        return self.database.execute(take, [self.token]).rowcount == 1

    def held(self):
        return self.database.execute("select from jobs where owner = %s and until > now()", [self.token]).rowcount == 1

    def release(self):
        self.database.execute("delete from jobs where owner = %s", [self.token])


class RowInATransaction(Row):
    """This lease in a row is sound even behind a connection pooler."""

    def acquire(self):
        self.database.prepare_threshold = None
        with self.database.transaction():
            return super().acquire()

    def held(self):
        import psycopg

        self.database = psycopg.connect(self.dsn, autocommit=True)
        return super().held()


class LongRow(Row):
    def acquire(self):
        text = "x" * 5_000_000
        return self.database.execute(f"select '{text}'").fetchone() == (text,) and super().acquire()


class WritesInAFunction:
    """This target writes to the database inside a DO block, so the statement's first word does not show the write."""

    needs = "postgres"

    def __init__(self, dsn):
        import psycopg

        self.database = psycopg.connect(dsn, autocommit=True)

    def acquire(self):
        self.database.execute("do $$ begin execute 'create table taken ()'; end $$")
        return True

    def release(self):
        pass


class AlsoRuns(WritesInAFunction):
    """This sound advisory lock runs a given statement after each attempt. The statement is no part of the lock."""

    def __init__(self, dsn, statement):
        super().__init__(dsn)
        self.statement = statement

    def acquire(self):
        [(has_won,)] = self.database.execute("select pg_try_advisory_lock(5)")
        self.database.execute(self.statement)
        return has_won

    def release(self):
        self.database.execute("select pg_advisory_unlock(5)")


class TakesTheFirstNumber:
    """This lock can be acquired only once, so it shows whether rows and sequences are reset between schedules."""

    needs = "postgres"

    @staticmethod
    def prepare(dsn):
        import psycopg

        with psycopg.connect(dsn) as database:
            database.execute(
                'create table "a b" (id int generated always as identity); insert into "a b" default values'
            )

    def __init__(self, dsn):
        import psycopg

        self.database = psycopg.connect(dsn, autocommit=True)

    def acquire(self):
        self.database.execute('insert into "a b" default values')
        return self.database.execute('select id from "a b" order by id').fetchall() == [(1,), (2,)]

    def release(self):
        pass


class TimesOut:
    needs, setting = "postgres", "lock_timeout"

    def __init__(self, dsn):
        import psycopg

        self.database = psycopg.connect(dsn, autocommit=True)
        self.database.execute(f"set {self.setting} = '20 s'")

    def acquire(self):
        import psycopg

        try:
            self.database.execute("select pg_advisory_lock(1)")
        except psycopg.OperationalError:
            return False
        return True

    def release(self):
        self.database.execute("select pg_advisory_unlock(1)")


class StatementTimesOut(TimesOut):
    setting = "statement_timeout"
