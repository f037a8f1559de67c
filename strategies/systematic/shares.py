"""Splits the systematic search between jobs.

Every job walks the states that need no pause or fault, and so meets the same pieces of work in the same order. A piece
is described by something that reads the same in every job, and all that follows from it stays with its job.
"""

import zlib
from collections import Counter
from pathlib import Path

from lockfuzz.data.settings import Settings


class Shares:
    def __init__(self, settings: Settings) -> None:
        self._part = settings.sweep_part
        self._claims = Path(settings.shared_claims)
        self._owners: dict[int, int] = {}
        self._loads: Counter[int] = Counter()

    def is_mine(self, what: object, *, is_promised: bool = True, weight: int = 0) -> bool:
        """A small piece goes by its checksum. A large one has a weight, and goes to the job with the least so far."""
        if self._part is None:
            return not is_promised
        (job, jobs), checksum = self._part, zlib.crc32(repr(what).encode())
        if jobs == 1 or not weight:
            return checksum % jobs == job
        if checksum not in self._owners:
            self._owners[checksum] = owner = self._agree_on(checksum, min(range(jobs), key=self._loads.__getitem__))
            self._loads[owner] += weight
        return self._owners[checksum] == job

    def _agree_on(self, checksum: int, owner: int) -> int:
        """With a lock that acts by chance, jobs could each leave a piece to the other. So the first claim stands."""
        with self._claims.open("a") as file:
            file.write(f"{checksum} {owner}\n")
        claims = (line.split() for line in self._claims.read_text().splitlines())
        return next(int(claim[1]) for claim in claims if claim[0] == str(checksum))
