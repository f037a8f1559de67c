"""A lease that is a row in PostgreSQL, has a fencing token, and expires by the server's clock.

Each holder's token is higher than the last. A holder stamps the data with its token when it reads, and writes only if
the stamp is still its own. So if a holder is paused past its lease and a later holder reads the data, the late write is
refused.
"""

import psycopg

SECONDS = 30


class LeaseRow:
    needs = "postgres"
    lease_seconds = SECONDS

    @staticmethod
    def prepare(dsn: str) -> None:
        with psycopg.connect(dsn) as database:
            database.execute("create table lease as select 0 as token, '-infinity'::timestamptz as until")
            database.execute("create table counter as select 0 as value, 0 as fence")

    def __init__(self, dsn: str) -> None:
        self.database = psycopg.connect(dsn, autocommit=True)
        self.token = 0

    def acquire(self) -> bool:
        row = self.database.execute(
            "update lease set token = token + 1, until = now() + make_interval(secs => %s)"
            " where until < now() returning token",
            [SECONDS],
        ).fetchone()
        if row:
            [self.token] = row
        return row is not None

    def held(self) -> bool:
        return self.database.execute("select from lease where token = %s and until > now()", [self.token]).rowcount == 1

    def release(self) -> None:
        self.database.execute("update lease set until = '-infinity' where token = %s", [self.token])

    def work(self) -> bool:
        read = "update counter set fence = %s where fence <= %s returning value"
        row = self.database.execute(read, [self.token, self.token]).fetchone()
        write = "update counter set value = %s where fence = %s"
        return row is not None and self.database.execute(write, [row[0] + 1, self.token]).rowcount == 1

    @staticmethod
    def verify(dsn: str, done: int, begun: int) -> None:
        with psycopg.connect(dsn) as database:
            [(count,)] = database.execute("select value from counter").fetchall()
        assert done <= count <= begun, f"the count is {count}, after {done} done and {begun} begun"
