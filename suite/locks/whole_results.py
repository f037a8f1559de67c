"""Operations and observers whose results differ only in a part that a report would not show."""

import os
import sqlite3
import tempfile
import time
from contextlib import suppress
from pathlib import Path


def count(path):
    file = Path(path, "count")
    return int(file.read_text()) if file.exists() else 0


def bump(path, worker):
    Path(path, worker).write_text(str(count(path) + 1))
    os.replace(f"{path}/{worker}", f"{path}/count")


def as_a_secret(path):
    return os.environ[f"TOKEN_{count(path)}"]


def after_a_long_text(path):
    return "x" * 300_000, count(path), time.time()


class Summary:
    def __init__(self, *numbers):
        self.numbers = numbers

    def __repr__(self):
        return f"<Summary of {len(self.numbers)} numbers>"


def as_a_summary(path):
    return Summary(count(path), time.time())


def nothing(path):
    count(path)


def only_asserts(path):
    assert count(path) < 100


def a_connection_later(path):
    return sqlite3.connect(":memory:") if count(path) > 1 else 0


def open_the_shop(path):
    Path(path, "open").touch()


def take_an_order(path):
    """Can make the folder after the shop has closed."""
    if Path(path, "open").exists():
        with suppress(FileExistsError):
            os.mkdir(f"{path}/orders")
        Path(path, "open").exists()


def close_the_shop(path):
    os.rmdir(tempfile.mkdtemp(dir=path))
    Path(path, "open").unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        os.rmdir(f"{path}/orders")


def publish_by_link(path):
    with tempfile.NamedTemporaryFile(dir=path) as draft, suppress(FileExistsError):
        os.link(draft.name, f"{path}/published")


def listing(path):
    return sorted(os.listdir(path))


def lists_in_several_batches(path):
    names = [f"{number:03}{'x' * 240}" for number in range(300)]
    for name in reversed(names):
        os.mkdir(f"{path}/{name}")
    descriptor = os.open(path, os.O_RDONLY)
    return os.listdir(descriptor) == os.listdir(descriptor) == names
