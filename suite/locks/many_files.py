"""Locks with many files, odd file names or long calls, for the tests that nothing is left out in silence."""

import fcntl
import os
from pathlib import Path


class Plain:
    """Sound while its file stays: a `flock` on a file that it never deletes."""

    suffix = ".lock"

    def __init__(self, path):
        self.path = path

    def acquire(self):
        self.file = open(self.path + self.suffix, "a")  # noqa: SIM115
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.file.close()
            return False
        return True

    def release(self):
        self.file.close()


class SortsLast(Plain):
    suffix = ".z"

    @staticmethod
    def prepare(path):
        for letter in "abcdefghijkl":
            Path(f"{path}.{letter}").touch()


class InALargeTree(Plain):
    """Its file is among many that `prepare` makes, and is never written."""

    @staticmethod
    def prepare(path):
        for suffix in (".lock", *(f".row{number}" for number in range(150))):
            Path(path + suffix).touch()


class HasANamesake(Plain):
    """Reports show its two files under one name, and only the second is locked."""

    suffix = ".200"

    def acquire(self):
        Path(self.path + ".100").touch()
        return super().acquire()


class OddlyNamed(Plain):
    suffix = ".a\nb|c;\U000f0030"


class SlowToDecide(Plain):
    """Broken: after 700 looks at an unrelated file, it checks for its marker and then creates it."""

    def acquire(self):
        for _ in range(700):
            os.access(self.path, os.F_OK)
        if os.path.exists(self.path + self.suffix):
            return False
        Path(self.path + self.suffix).touch()
        return True

    def release(self):
        Path(self.path + self.suffix).unlink(missing_ok=True)


class NestsByAccident(Plain):
    """Sound, and not reentrant. A nested acquire succeeds, and the release that goes with it raises."""

    def __init__(self, path):
        super().__init__(path)
        self.files = []

    def acquire(self):
        if not self.files:
            if not super().acquire():
                return False
            self.files.append(self.file)
        else:
            self.files.append(None)
        return True

    def release(self):
        file = self.files.pop()
        if file is None:
            self.files[0] = 0
        else:
            file.close()


class WritesALot(Plain):
    def acquire(self):
        if not super().acquire():
            return False
        draft = Path(self.path + ".draft")
        try:
            draft.write_bytes(bytes(2**21))
        finally:
            draft.unlink()
        return True


class LogsALot(Plain):
    """Its second acquire fills the disk with a write that lockfuzz does not follow."""

    holds = 0

    def acquire(self):
        if not super().acquire():
            return False
        self.holds += 1
        with open(self.path + ".log", "ab") as log:
            log.write(bytes(2**21 * (self.holds > 1)))
        return True
