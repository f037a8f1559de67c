"""These functions are operations for the tests of `lockfuzz.race`.

Some are broken, and stand beside a sound twin. Others are sound, but give results that differ from run to run.
"""

import asyncio
import atexit
import fcntl
import json
import os
import random
import shutil
import sqlite3
import tempfile
import time
import uuid
from contextlib import closing, contextmanager, suppress
from pathlib import Path


class Busy(Exception):
    pass


@contextmanager
def locked(path, name="lock"):
    with open(f"{path}/{name}", "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def store(path, name, text):
    with tempfile.NamedTemporaryFile("w", dir=path, delete=False) as file:
        file.write(text)
    os.replace(file.name, f"{path}/{name}")


def names(path):
    try:
        return json.loads(Path(path, "names").read_text())
    except FileNotFoundError:
        return []


def enroll(path, worker):
    Path(path, f"{worker}.new").write_text(json.dumps([*names(path), worker]))
    os.replace(f"{path}/{worker}.new", f"{path}/names")


def enroll_under_a_lock(path, worker):
    with locked(path):
        store(path, "names", json.dumps([*names(path), worker]))


def enroll_in_place(path, worker):
    with locked(path):
        Path(path, "names").write_text(json.dumps([*names(path), worker]))


def the_list(path):
    return Path(path, "list").read_text() if Path(path, "list").exists() else ""


def append_in_place(path, worker):
    with locked(path):
        Path(path, "list").write_text(the_list(path) + worker)


def forget(path):
    """Deletes the list. After `append_in_place` was killed, this removes the evidence that the list was lost."""
    with locked(path):
        Path(path, "list").unlink(missing_ok=True)


def enroll_behind_a_marker(path, worker):
    try:
        os.close(os.open(f"{path}/marker", os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        raise Busy("another enrolment is under way") from None
    enroll(path, worker)
    os.unlink(f"{path}/marker")


def enroll_once_a_marker_has_gone(path, worker):
    while True:
        with suppress(Busy):
            return enroll_behind_a_marker(path, worker)
        time.sleep(5)


async def enroll_later(path, worker):
    before = names(path)
    await asyncio.sleep(0)
    store(path, "names", json.dumps([*before, worker]))


def enroll_at_exit(path, worker):
    atexit.register(enroll, path, worker)


def download(path):
    if not Path(path, "copy").exists():
        Path(path, "copy").write_text("all of it")
    return Path(path, "copy").read_text()


def download_then_rename(path):
    if not Path(path, "copy").exists():
        store(path, "copy", "all of it")
    return Path(path, "copy").read_text()


def everything(path):
    return sorted(os.listdir(path))


def upload(path, worker):
    Path(path, f"{worker}.part").touch()
    enroll_under_a_lock(path, worker)


def upload_under_a_lock(path, worker):
    with locked(path):
        Path(path, f"{worker}.part").touch()
        enroll(path, worker)


def sweep(path):
    """Deletes each `.part` file whose worker is not enrolled, which races with `upload`."""
    with locked(path):
        for file in Path(path).glob("*.part"):
            if file.stem not in names(path):
                file.unlink()


def missing_parts(path):
    return [name for name in names(path) if not Path(path, f"{name}.part").exists()]


def one_way(path):
    with locked(path, "first"), locked(path, "second"):
        pass


def the_other_way(path):
    with locked(path, "second"), locked(path, "first"):
        pass


def chatter(path):
    """Returns the downloaded content, followed by several values that differ from one run to the next."""
    began = time.time()
    content = download_then_rename(path)
    noise = os.getpid(), time.ctime(), time.time() - began, uuid.uuid4(), os.urandom(3), random.randrange(2), object()
    return content, *noise


def chatter_about_a_part(path):
    """Returns what the racy `download` gives, followed by values that differ from one run to the next."""
    return download(path), os.getpid(), time.ctime()


def log_with_a_time(path, worker):
    with locked(path), open(f"{path}/journal", "a") as file:
        file.write(f"{worker} {time.time():.3f} {os.getpid()}\n")


def print_the_journal(path):
    print(Path(path, "journal").read_text())


def the_time(path):
    return time.time_ns()


def a_handle(path):
    return object()


def take_a_number(path):
    """Returns the next number. The result depends on the order of taking the lock, not on the order of starting."""
    with locked(path):
        enroll(path, "x")
        return len(names(path))


def take_two_numbers(path):
    with locked(path):
        enroll(path, "x")
        enroll(path, "x")
        return len(names(path))


def first_name(path):
    return names(path)[0]


def wants_a_variable(path):
    print("looking for the database")
    return os.environ["DATABASE_URL"], os.environ["APP_MODE"]


def wants_three(path, worker, more):
    pass


def stays_at_home(path):
    return 1


def clear(path):
    shutil.rmtree(path, ignore_errors=True)


def plant_a_forest(path):
    """Creates many files and one hard link, and counts its own runs in the file that PLANTINGS names."""
    with open(os.environ["PLANTINGS"], "a") as tally:
        tally.write("x")
    for number in range(int(os.environ.get("TREES", "1500"))):
        folder = Path(path, f"grove-{number % 30}")
        folder.mkdir(exist_ok=True)
        (folder / f"tree-{number}").write_text("standing")
    os.link(f"{path}/grove-0/tree-0", f"{path}/twin")


def fell(path):
    """Changes and deletes files that `plant_a_forest` made. It fails if changes of an earlier schedule remain."""
    with locked(path):
        if not Path(path, "felled").exists():
            assert Path(path, "twin").read_text() == "standing"
            assert Path(path, "twin").stat().st_nlink == 2
            Path(path, "grove-0/tree-0").write_text("a stump!")
            shutil.rmtree(f"{path}/grove-1")
            Path(path, "felled").touch()
        return Path(path, "twin").read_text()


def _sqlite(path):
    return closing(sqlite3.connect(f"{path}/store.db", timeout=600, isolation_level=None))


def open_an_account(path):
    with _sqlite(path) as database:
        database.execute("create table account as select 0 as balance")


def balance(path):
    with _sqlite(path) as database:
        return database.execute("select balance from account").fetchone()[0]


def deposit(path):
    with _sqlite(path) as database:
        database.execute("update account set balance = balance + 1")


def deposit_from_memory(path):
    new = balance(path) + 1
    with _sqlite(path) as database:
        database.execute("update account set balance = ?", (new,))


def _postgres(url, *statement):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(*statement)
        return cursor.fetchone()[0] if cursor.description else None


def open_in_postgres(url):
    _postgres(url, "create table account as select 0 as balance")


def balance_in_postgres(url):
    return _postgres(url, "select balance from account")


def deposit_in_postgres(url):
    _postgres(url, "update account set balance = balance + 1")


def deposit_from_memory_in_postgres(url):
    _postgres(url, "update account set balance = %s", (balance_in_postgres(url) + 1,))


def _redis(url):
    import redis

    return redis.Redis.from_url(url)


def open_in_redis(url):
    _redis(url).set("balance", 0)


def balance_in_redis(url):
    return int(_redis(url).get("balance"))


def deposit_in_redis(url):
    _redis(url).incr("balance")


def deposit_from_memory_in_redis(url):
    _redis(url).set("balance", balance_in_redis(url) + 1)


def lists_many_files(path):
    """Returns whether a listing of about 9 kB is complete and in order."""
    expected = [f"{number:03}-{'x' * 200}" for number in range(40)]
    for name in reversed(expected):
        Path(path, name).touch()
    return os.listdir(path) == expected
