"""Passes what has been learned between the jobs of one check, through a file to which each of them appends."""

import os
import pickle
import struct
from typing import Generic, TypeVar

News = TypeVar("News")

_HEADER = struct.Struct("II")  # The sender's PID, and the length of the news that follows.
_MOST_BYTES = 256 * 2**20  # Once the file has this size, each job goes on by itself.


class Exchange(Generic[News]):
    def __init__(self, path: str, kind: type[News]) -> None:
        """With no `path`, there is no other job. Only news of this `kind` is received."""
        self._path, self._kind, self._bytes_read = path, kind, 0

    def send(self, news: News) -> None:
        if self._path and os.path.getsize(self._path) < _MOST_BYTES:
            data = pickle.dumps(news)
            with open(self._path, "ab", buffering=0) as file:
                file.write(_HEADER.pack(os.getpid(), len(data)) + data)

    def receive(self) -> list[News]:
        if not self._path or os.path.getsize(self._path) == self._bytes_read:
            return []
        received = []
        with open(self._path, "rb") as file:
            file.seek(self._bytes_read)
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                sender, size = _HEADER.unpack(header)
                if len(data := file.read(size)) < size:
                    break
                self._bytes_read = file.tell()
                if sender != os.getpid() and isinstance(news := pickle.loads(data), self._kind):
                    received.append(news)
        return received
