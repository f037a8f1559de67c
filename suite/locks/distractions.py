"""Broken operations whose explanations could blame something innocent."""

import os


def build_with_a_log(path):
    def log(text):
        with open(f"{path}/log", "a") as file:
            file.write(text)

    if not os.path.exists(f"{path}/db"):
        log("building")
        try:
            os.mkdir(f"{path}/db")
        finally:
            log("done")


def add_a_host(path, worker):
    """Takes any error for a missing file."""
    try:
        with open(f"{path}/hosts") as file:
            hosts = file.read()
    except OSError:
        hosts = ""
    with open(f"{path}/hosts", "w") as file:
        file.write(hosts + worker)
    return hosts


def _connect(url):
    import psycopg

    return psycopg.connect(url, autocommit=True)


def make_tables(url):
    with _connect(url) as db:
        db.execute("create table applied (step text); create table guard as select 0 as taken")


def applied(url):
    with _connect(url) as db:
        return db.execute("select step from applied").fetchall()


def migrate(url):
    """Decides what to apply before it has the guard."""
    with _connect(url) as db:
        is_applied = db.execute("select step from applied").fetchall()
        db.execute("select taken from guard")
        db.execute("update guard set taken = 1 where taken = 0")
        if not is_applied:
            db.execute("insert into applied values ('one')")
        db.execute("update guard set taken = 0")
