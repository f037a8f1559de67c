"""A user's lock. The files beside it were written for it by a release."""

import fcntl
import os
from contextlib import suppress


class Taken(Exception):
    pass


class UnlinksOnClose:
    """Broken: a contender may lock the file that has just been deleted."""

    def __init__(self, path):
        self.path = path + ".lock"
        self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self.descriptor)
            raise Taken from None

    def close(self):
        with suppress(FileNotFoundError):
            os.unlink(self.path)
        os.close(self.descriptor)
