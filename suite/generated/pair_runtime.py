"""Runs the instructions of a generated operation with real system calls."""

import fcntl
import os
import time
from pathlib import Path

from generated.grammar import BUSY, WAIT
from generated.pairs import DATA

_OPENS = {
    "open": os.O_RDONLY,
    "create": os.O_WRONLY | os.O_CREAT | os.O_TRUNC,
    "extend": os.O_WRONLY | os.O_CREAT | os.O_APPEND,
}


class Refused(Exception):
    pass


class _Operation:
    def __init__(self, folder, worker):
        self.folder, self.worker = folder, worker
        self.descriptors, self.value, self.told = {}, "", []

    def path(self, file):
        return f"{self.folder}/{file}{self.worker if file == 't' else ''}"

    def do(self, name, file):
        if name in _OPENS:
            self.descriptors[file] = os.open(self.path(file), _OPENS[name])
        elif name in ("mkdir", "rmdir", "unlink"):
            getattr(os, name)(self.path(file))
        elif name == "absent" and os.path.lexists(self.path(file)):
            raise FileExistsError
        elif name == "rename":
            os.rename(self.path("t"), self.path(file))
        elif name == "read":
            self.value = os.pread(self.descriptors[file], 1000, 0).decode()
        elif name in ("write", "append"):
            os.write(self.descriptors[file], (self.value if name == "write" else self.worker).encode())
        elif name in ("lock", "unlock"):
            fcntl.flock(self.descriptors[file], fcntl.LOCK_EX if name == "lock" else fcntl.LOCK_UN)
        elif name in ("mark", "fill", "forget"):
            self.value = {"mark": self.value + self.worker, "fill": "x", "forget": ""}[name]
        elif name == "tell":
            self.told.append(self.value)


def run(code, path, worker):
    operation, at = _Operation(path, worker), 0
    while at < len(code):
        name, file, on_failure = code[at]
        try:
            operation.do(name, file)
            at += 1
        except (FileNotFoundError, FileExistsError):
            if on_failure == BUSY:
                raise Refused from None
            if on_failure == WAIT:
                time.sleep(0.1)
            else:
                at += 1 + on_failure
    return operation.told


def observe(path):
    return [file.read_text() if file.exists() else None for file in (Path(path, name) for name in DATA)]
