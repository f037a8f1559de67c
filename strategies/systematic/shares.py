"""Splits the systematic search between the jobs that run in parallel.

Every job explores the states that need no pause or fault, and so meets the same pieces of work in the same order. A
piece of work is a fault to inject, or a call to pause at its various system calls. Each piece has a description that is
the same in every job, and the checksum of that description decides which job does it. Large pieces instead go to the
job with the least work so far. Everything that follows from a piece stays with the same job, so the jobs need to agree
only on who takes the large pieces.
"""

import zlib
from collections import Counter
from pathlib import Path

from lockfuzz.data.settings import Settings


class Shares:
    """Decides which pieces of the systematic search this job does, and which it leaves to the other parallel jobs."""

    def __init__(self, settings: Settings) -> None:
        self._part = settings.sweep_part
        self._claims = Path(settings.shared_claims)
        self._owners: dict[int, int] = {}
        self._loads: Counter[int] = Counter()

    def is_mine(self, what: object, *, is_promised: bool = True, weight: int = 0) -> bool:
        """Returns whether this job, of those that run in parallel, is to do the work that `what` describes.

        Work with no `weight` is assigned by the checksum of `what`. Work with a weight goes to the job with the least
        total weight so far. A job whose `sweep_part` setting is None instead takes all the work with hazards that the
        lock need not survive, and nothing else.
        """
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
        """Proposes an owner for a piece of work in the file that the jobs share, and returns the first owner proposed.

        If the lock is not deterministic, jobs can choose different owners, and each could leave the piece to another.
        """
        with self._claims.open("a") as file:
            file.write(f"{checksum} {owner}\n")
        claims = (line.split() for line in self._claims.read_text().splitlines())
        return next(int(claim[1]) for claim in claims if claim[0] == str(checksum))
