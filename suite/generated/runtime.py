"""Runs the instructions of a generated lock with real system calls."""

import atexit
import fcntl
import os
import time

from generated.grammar import BUSY, WAIT

_OPENS = {"open": 0, "create": os.O_CREAT, "exclusive": os.O_CREAT | os.O_EXCL}
_FLOCKS = {"lock": fcntl.LOCK_EX, "trylock": fcntl.LOCK_EX | fcntl.LOCK_NB, "unlock": fcntl.LOCK_UN}


class Runtime:
    def __init__(self, path):
        self.path = path
        self.descriptors = {}
        self.has_held = self.was_refused = False
        self.times = self.size = 0
        if any(name == "size" for name, _, _ in (*self.acquire_code, *self.refusal_code, *self.release_code)):
            os.close(os.open(f"{path}.c", os.O_CREAT))
        atexit.register(self._run, self.at_exit_code)

    def acquire(self):
        won = self._run(self.acquire_code)
        if not won:
            self._run(self.refusal_code)
        self.has_held |= won
        self.was_refused |= not won
        return won

    def release(self):
        self._run(self.release_code)

    def _run(self, code):
        self.pid = self.inode = None
        at = 0
        while at < len(code):
            name, file, on_failure = code[at]
            try:
                succeeded = self._do(name, file, f"{self.path}.{file}") is not False
            except OSError:
                succeeded = False
            if succeeded:
                at += 1
            elif on_failure == BUSY:
                return False
            elif on_failure == WAIT:
                time.sleep(0.1)
            else:
                at += 1 + on_failure
        return True

    def _do(self, name, file, path):
        if name in _OPENS:
            if file not in self.descriptors:
                self.descriptors[file] = os.open(path, os.O_RDWR | _OPENS[name])
        elif name in ("mkdir", "rmdir", "unlink"):
            getattr(os, name)(path)
        elif name == "rename":
            os.rename(path, path + "x")
        elif name == "symlink":
            os.symlink(str(os.getpid()), path)
        elif name == "readlink":
            self.pid = int(os.readlink(path))
        elif name == "absent":
            return not os.path.lexists(path)
        elif name == "same":
            return os.lstat(path).st_ino == self.inode
        elif name in ("first", "unrefused"):
            return not (self.has_held if name == "first" else self.was_refused)
        elif name == "third":
            self.times = (self.times + 1) % 3
            return not self.times
        elif name == "size":
            self.size = os.stat(path).st_size
        elif name == "grow":
            os.truncate(path, min(self.size + 1, 2))
        elif name == "worn":
            return self.size == 2
        elif name == "mine":
            return self.pid == os.getpid()
        elif name == "dead":
            return self.pid is None or (self.pid != os.getpid() and not _is_alive(self.pid))
        else:
            return file in self.descriptors and self._do_with(name, file, self.descriptors[file])
        return True

    def _do_with(self, name, file, descriptor):
        if name == "close":
            os.close(self.descriptors.pop(file))
        elif name in _FLOCKS:
            fcntl.flock(descriptor, _FLOCKS[name])
        elif name == "fstat":
            self.inode = os.fstat(descriptor).st_ino
        elif name == "sign":
            os.pwrite(descriptor, b"%-10d" % os.getpid(), 0)
        elif name == "clear":
            os.ftruncate(descriptor, 0)
        else:
            self.pid = int(os.pread(descriptor, 10, 0) or 0) or None
            return self.pid is not None
        return True


def _is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
