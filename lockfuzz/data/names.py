"""Normalizes file names, so that they stay the same from one run to the next."""

import os
import re
import time
from datetime import UTC, datetime
from functools import lru_cache

from lockfuzz.data.words import printable

_MAY_BE_RANDOM = re.compile(r"[\w*-]{6,}|[\w-]*\*[\w*-]*")
_WORKER_IN_PROC = re.compile(r"(?<=^/proc/)(dead )?[A-Z]\b")


@lru_cache(maxsize=4096)
def stable_name(file: str) -> str:
    """Returns one printable line, with `*` for each part that could differ between runs. Two files may get the same."""
    return _WORKER_IN_PROC.sub("*", file) if file.startswith("/proc/") else _MAY_BE_RANDOM.sub("*", printable(file))


def run_name(started: float = 0.0, chance: int = 0) -> str:
    """Names a run's folder so that it sorts by time. The random end separates two runs that start at one moment."""
    moment = datetime.fromtimestamp(started or time.time(), UTC)
    return f"{moment:%Y%m%d-%H%M%S-%f}-{(chance or int.from_bytes(os.urandom(2))) % 2**16:04x}"
