"""Passes real runs between the jobs of one check, through a file to which each of them appends."""

import os
import pickle
import struct

from lockfuzz.strategies.explorer.learn import Run

_HEADER = struct.Struct("II")  # The sender's PID, and the length of the run that follows.
_MOST_BYTES = 256 * 2**20  # Once the file has this size, each job goes on by itself.


class Exchange:
    def __init__(self, path: str) -> None:
        """With no `path`, there is no other job."""
        self._path, self._bytes_read = path, 0

    def send(self, run: Run) -> None:
        if self._path and os.path.getsize(self._path) < _MOST_BYTES:
            data = pickle.dumps(run)
            with open(self._path, "ab", buffering=0) as file:
                file.write(_HEADER.pack(os.getpid(), len(data)) + data)

    def receive(self) -> list[Run]:
        if not self._path or os.path.getsize(self._path) == self._bytes_read:
            return []
        runs = []
        with open(self._path, "rb") as file:
            file.seek(self._bytes_read)
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                sender, size = _HEADER.unpack(header)
                if len(data := file.read(size)) < size:
                    break
                self._bytes_read = file.tell()
                if sender != os.getpid():
                    runs.append(pickle.loads(data))
        return runs
