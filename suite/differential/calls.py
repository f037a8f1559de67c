"""Defines the calls that a generated sequence is made of. No call's result depends on the time or on the process."""

import ctypes
import errno
import fcntl
import os
import signal
import socket
import stat
import struct
import time

# A timer of FAR seconds never fires during a sequence. A timer of NEAR seconds is short enough to wait for.
FAR, NEAR = 1000, 0.002
_RECENT = 300  # A file time within this many seconds of the clock is reported as "now".
_FLOCK = struct.Struct("hhqqi4x")
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")
    return result


def _moment(seconds):
    return "now" if abs(seconds - time.time()) < _RECENT else round(seconds)


def _described(status):
    """Returns the fields of a stat result that should be the same in a plain process and in a worker."""
    size = status.st_size if stat.S_ISREG(status.st_mode) else 0
    times = _moment(status.st_atime) if stat.S_ISREG(status.st_mode) else "", _moment(status.st_mtime)
    return stat.filemode(status.st_mode), size, status.st_nlink, *times


def _pair(seconds, unit):
    """Splits seconds into whole seconds and a fraction in 1/`unit` seconds, as a timespec or timeval has them."""
    return int(seconds), round(seconds % 1 * unit)


class Process:
    """Holds the files, sockets and timers of one process. A sequence can call each public method through `perform`.

    A `slot` is a small number that stands for a file descriptor. A `name` is a path relative to the shared folder.
    """

    def __init__(self, folder):
        self._folder, self._files, self._sockets, self._alarms = folder, {}, {}, 0
        self._pipe, self._timer = os.pipe(), _libc.timerfd_create(time.CLOCK_MONOTONIC, 0)
        signal.signal(signal.SIGALRM, self._count_an_alarm)

    def perform(self, name, *arguments):
        try:
            return repr(getattr(self, name)(*arguments))
        except OSError as error:
            return errno.errorcode[error.errno]

    def _count_an_alarm(self, *_):
        self._alarms += 1

    def _path(self, name):
        return os.path.join(self._folder, name)

    def _file(self, slot):
        if slot not in self._files:
            raise OSError(errno.EBADF, "")
        return self._files[slot]

    def _socket(self, slot):
        if slot not in self._sockets:
            self._sockets[slot] = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        return self._sockets[slot]

    def open(self, slot, name, flags):
        descriptor = os.open(self._path(name), flags, 0o644)
        if slot in self._files:
            self.close(slot)
        self._files[slot] = descriptor

    def close(self, slot):
        os.close(self._file(slot))
        del self._files[slot]

    def duplicate(self, slot, onto):
        self._files[onto] = (
            os.dup2(self._file(slot), self._files[onto]) if onto in self._files else os.dup(self._file(slot))
        )

    def read(self, slot, size):
        return os.read(self._file(slot), size)

    def write(self, slot, *pieces):
        return os.writev(self._file(slot), pieces) if len(pieces) > 1 else os.write(self._file(slot), pieces[0])

    def seek(self, slot, offset, whence):
        # An offset in a folder is a hash that differs between runs, so folders are skipped.
        is_a_folder = stat.S_ISDIR(os.fstat(self._file(slot)).st_mode)
        return None if is_a_folder else os.lseek(self._file(slot), offset, whence)

    def truncate(self, slot, size):
        os.ftruncate(self._file(slot), size)

    def sync(self, slot):
        os.fsync(self._file(slot))

    def fstat(self, slot):
        return _described(os.fstat(self._file(slot)))

    def stat(self, name, follow):
        return _described(os.stat(self._path(name), follow_symlinks=follow))

    def on_name(self, function, name):
        return getattr(os, function)(self._path(name))

    def on_two_names(self, function, name, other):
        getattr(os, function)(name if function == "symlink" else self._path(name), self._path(other))

    def rename_with(self, flags, name, other):
        _checked(_libc.renameat2(-100, os.fsencode(self._path(name)), -100, os.fsencode(self._path(other)), flags))

    def listing(self, name=None):
        return sorted(os.listdir(self._path(name) if name else self._folder))

    def chmod(self, name, mode):
        os.chmod(self._path(name), mode)

    def utime(self, name, accessed, modified):
        """Sets a file's access and modification times. Each time is a number of seconds, "now" or "omit"."""
        special = {"now": (0, 2**30 - 1), "omit": (0, 2**30 - 2)}
        times = struct.pack("4q", *(part for each in (accessed, modified) for part in special.get(each, (each, 0))))
        _checked(_libc.utimensat(-100, os.fsencode(self._path(name)), times, 0))

    def flock(self, slot, operation):
        fcntl.flock(self._file(slot), operation)

    def record_lock(self, slot, command, kind, whence, start, length):
        answer = fcntl.fcntl(self._file(slot), command, _FLOCK.pack(kind, whence, start, length, 0))
        *found, pid = _FLOCK.unpack(answer)
        if pid == os.getpid():
            return *found, "own"
        return *found, "other" if pid > 0 else pid

    def alarm(self, seconds):
        return round(signal.alarm(seconds), -2)

    def set_interval_timer(self, seconds, interval):
        return [round(each, -2) for each in signal.setitimer(signal.ITIMER_REAL, seconds, interval)]

    def get_interval_timer(self):
        return [round(each, -2) for each in signal.getitimer(signal.ITIMER_REAL)]

    def sleep_through_an_alarm(self):
        signal.setitimer(signal.ITIMER_REAL, NEAR)
        began, before = time.monotonic(), self._alarms
        time.sleep(3 * NEAR)
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            time.sleep(NEAR)
        return self._alarms - before <= 1, time.monotonic() - began >= 3 * NEAR

    def set_timerfd(self, seconds):
        old = ctypes.create_string_buffer(32)
        _checked(_libc.timerfd_settime(self._timer, 0, struct.pack("4q", 0, 0, *_pair(seconds, 10**9)), old))
        return round(struct.unpack("4q", old)[2], -2), os.read(self._timer, 8) if seconds == NEAR else b""

    def select(self, is_ready):
        """Calls select on a pipe. The result includes the remaining timeout, which Linux writes back."""
        reading, writing = self._pipe
        if is_ready:
            os.write(writing, b".")
        descriptors = ctypes.create_string_buffer((1 << reading).to_bytes(128, "little"))
        timeout = (ctypes.c_long * 2)(*_pair(FAR if is_ready else NEAR, 10**6))
        count = _checked(_libc.select(reading + 1, descriptors, None, None, timeout))
        if is_ready:
            os.read(reading, 1)
        return count, any(descriptors.raw), round(timeout[0], -2), 0 if is_ready else timeout[1]

    def serve(self, slot, name):
        self._socket(slot).bind(self._path(name))
        self._socket(slot).listen()

    def connect(self, slot, name):
        self._socket(slot).connect(self._path(name))

    def accept(self, slot, into):
        connection = self._socket(slot).accept()[0]
        connection.setblocking(False)
        self.hang_up(into)
        self._sockets[into] = connection

    def send(self, slot, data):
        return self._socket(slot).send(data)

    def receive(self, slot):
        return self._socket(slot).recv(100)

    def hang_up(self, slot):
        self._socket(slot).close()
        del self._sockets[slot]


class Result(Exception):
    pass


class Interpreter:
    """This target lets a worker make the calls of a sequence. It acts as a flock until it is given a call.

    From then on, its acquire makes the given call and raises the call's result as an exception.
    """

    def __init__(self, path):
        self.path, self.process, self.call = path, None, None

    def prepare_a_call(self, *call):
        if not self.process:
            os.makedirs(f"{self.path}.d", exist_ok=True)
            self.process = Process(f"{self.path}.d")
        self.call = call

    def acquire(self):
        if self.call:
            raise Result(self.process.perform(*self.call))
        self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            return False
        return True

    def release(self):
        os.close(self.descriptor)
