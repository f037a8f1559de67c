"""These test locks depend on a detail of Redis, of PostgreSQL, or of their protocols."""

import os
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from lockfuzz.services.redis.protocol import packed


class Telnet:
    """This sound lock sends its commands to Redis in the inline form, as a person would type them into telnet."""

    needs, lease_seconds, database = "redis", 10, 0

    def __init__(self, url):
        self.url, self.token = urlsplit(url), os.urandom(4).hex()
        self.link, self.lines = self.connect()

    def connect(self):
        link = socket.create_connection((self.url.hostname, self.url.port))
        lines = link.makefile("rb")
        both = packed("AUTH", self.url.password) + packed("SELECT", self.database)
        assert link.send(both) == len(both)
        assert [lines.readline(), lines.readline()] == [b"+OK\r\n"] * 2
        return link, lines

    def ask(self, line):
        self.link.send(f"{line}\r\n".encode())
        return self.lines.readline().strip()

    def acquire(self):
        return self.ask(f"SET job {self.token} NX EX 10") == b"+OK"

    def release(self):
        self.ask(f"""EVAL "return redis.call('get', 'job') == '{self.token}' and redis.call('del', 'job') or 0" 0""")


class TelnetThatLooksFirst(Telnet):
    def acquire(self):
        return self.ask("exists job") == b":0" and self.ask(f"set job {self.token} ex 10") == b"+OK"


class Stammers(Telnet):
    """This lock first sends Redis some bytes that are not a valid command."""

    def acquire(self):
        link, lines = self.connect()
        with link, lines:
            link.send(b"*x\r\n")
            lines.readline()
        return super().acquire()


class ListensInDatabase3(Telnet):
    """This sound lock has its waiters subscribe to keyspace events, which tell them when the key is gone."""

    database, commands, event = 3, ["SUBSCRIBE __keyspace@3__:job"], b"message\r\n"

    @staticmethod
    def prepare(url):
        Telnet(url).ask("CONFIG SET notify-keyspace-events Kgx")

    def acquire(self):
        link, lines = self.connect()
        with link, lines:
            while True:
                link.send("".join(f"{each}\r\n" for each in [*self.commands, "PING ready"]).encode())
                next(line for line in lines if line == b"ready\r\n")
                if super().acquire():
                    return True
                next(line for line in lines if line == self.event)


class TracksTheKey(ListensInDatabase3):
    commands, event = ("HELLO 3", "CLIENT TRACKING ON BCAST"), b"invalidate\r\n"


class ListensInTheWrongDatabase(ListensInDatabase3):
    commands = ("SUBSCRIBE __keyspace@0__:job",)


class KeyThatMissesAnOutage:
    """This lock keeps retrying while its renewals fail, and `held` says yes even after the lease has run out."""

    needs, lease_seconds = "redis", 10

    def __init__(self, url):
        import redis

        client = redis.Redis.from_url(url, retry=redis.retry.Retry(redis.backoff.NoBackoff(), 0))
        self.lock = client.lock("job", timeout=10, blocking=False, thread_local=False)

    def acquire(self):
        import threading
        import time

        self.renewed, self.done, self.is_lost = time.monotonic(), threading.Event(), False
        if won := self.lock.acquire():
            self.thread = threading.Thread(target=self.renew, args=(time.monotonic,), daemon=True)
            self.thread.start()
        return won

    def renew(self, now):
        import redis

        while not self.done.wait(2) and self.held():
            try:
                began = now()
                self.lock.reacquire()
                self.renewed = began
            except redis.ConnectionError:
                pass
            except redis.exceptions.LockError:
                self.is_lost = True

    def held(self):
        return not self.is_lost

    def release(self):
        self.done.set()
        self.thread.join()
        self.lock.release()


class KeyThatNoticesAnOutage(KeyThatMissesAnOutage):
    def held(self):
        import time

        self.is_lost |= time.monotonic() - self.renewed >= 10
        return not self.is_lost


class UniqueRow:
    """This lock is a row, and a unique index refuses a second row. It is sound as long as no holder dies."""

    needs, table = "postgres", "create table if not exists jobs (name text unique, owner text)"
    claim = "insert into jobs select 'job', %s where not exists (select from jobs)"

    def __init__(self, url):
        import psycopg

        self.server, self.name = psycopg.connect(url, autocommit=True), os.urandom(4).hex()

    @classmethod
    def prepare(cls, url):
        cls(url).server.execute(cls.table)

    def acquire(self):
        with suppress(self.server.IntegrityError):
            return self.insert()
        return False

    def insert(self):
        return self.server.execute(self.claim, [self.name]).rowcount == 1

    def release(self):
        self.server.execute("delete from jobs where owner = %s", [self.name])


class RowWithNoIndex(UniqueRow):
    table = "create table if not exists jobs (name text, owner text)"


class MakesItsTableLate(RowWithNoIndex):
    prepare = None

    def insert(self):
        self.server.execute(self.table)
        return super().insert()


class ChecksInAFunction(UniqueRow):
    """This lock's SQL function deletes, checks, and then inserts. Only a pause at its second write shows the race."""

    table = f"""{RowWithNoIndex.table};
        create function claim(me text) returns boolean language plpgsql as $$ begin
            delete from jobs where owner is null;
            if exists (select from jobs) then return false; end if;
            insert into jobs values ('job', me);
            return true;
        end $$"""

    def insert(self):
        return self.server.execute("select claim(%s)", [self.name]).fetchone()[0]


class FailsInAPipeline(UniqueRow):
    """This sound lock inserts three rows in a pipeline. When the first insert fails, the server skips the others."""

    def insert(self):
        rows = [(name, self.name) for name in ("first", "second", "third")]
        self.server.cursor().executemany("insert into jobs values (%s, %s)", rows)
        return True


class CopiesItsRow(UniqueRow):
    """This sound lock inserts its row with COPY, which it starts in the extended query protocol."""

    def insert(self):
        connection = self.server.pgconn
        connection.nonblocking = 0
        connection.exec_params(b"copy jobs from stdin", [])
        connection.put_copy_data(f"job\t{self.name}\n".encode())
        connection.put_copy_end()
        results = list(iter(connection.get_result, None))
        connection.nonblocking = 1
        return results[0].command_tuples == 1


class NeedsASettingOfItsDatabase(UniqueRow):
    """This sound lock depends on a setting of its database, which must survive when the database is made anew.

    Each acquire changes the catalogue, which forces lockfuzz to make the database anew for the next schedule.
    """

    table = f"""create schema locks; alter database app set search_path = locks;
        set search_path = locks; {UniqueRow.table}"""

    def insert(self):
        self.server.execute(f"create table scratch_{self.name}_{os.urandom(4).hex()} ()")
        return super().insert()


class KnowsOnlyHostAndPort(UniqueRow):
    """This sound lock can connect only over TCP, as a JDBC client does."""

    def __init__(self, url):
        parts = urlsplit(url)
        super().__init__(
            f"hostaddr={parts.hostname} port={parts.port} user={parts.username} dbname={parts.path[1:]}"
            f" password={self.password(parts)}"
        )

    def password(self, parts):
        return parts.password


class GuessesThePassword(KnowsOnlyHostAndPort):
    def password(self, parts):
        return "postgres"


class SessionThatTimesOut:
    """This lock is sound: the server ends the session of an idle holder, and `held` asks the server."""

    needs, lease_seconds, setting = "postgres", 15, "set idle_session_timeout = '15s'"

    def __init__(self, url):
        self.url = url

    def acquire(self):
        import psycopg

        self.server = psycopg.connect(self.url, autocommit=True)
        self.server.execute(self.setting)
        return self.server.execute("select pg_try_advisory_lock(7)").fetchone()[0] or bool(self.release())

    def held(self):
        with suppress(self.server.Error):
            return bool(self.server.execute("select 1"))
        return False

    def release(self):
        self.server.close()


class TransactionThatTimesOutUnnoticed(SessionThatTimesOut):
    setting = "set idle_in_transaction_session_timeout = '15s'; begin"

    def held(self):
        return True


class SendsUntilItIsEnded(Telnet):
    """This lock's release deletes the key whoever owns it, so a release that is sent late frees a successor's lock."""

    def release(self):
        self.ask("DEL job")
