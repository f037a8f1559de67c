"""An adapter for lockfuzz. Edit it freely: only acquire and release are required."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "."))

import their_lock as module


class Adapter:
    promises = []  # beside pause and crash, such as "fork" or "unlink"

    def __init__(self, path):
        self.path = path
        self.holds = []

    def acquire(self):
        try:
            lock = module.UnlinksOnClose(self.path)
            handle = lock
        except module.Taken:
            return False
        if handle is False:
            return False
        self.holds.append((lock, handle))
        return True

    def release(self):
        lock, handle = self.holds[-1]
        lock.close()
        self.holds.pop()
