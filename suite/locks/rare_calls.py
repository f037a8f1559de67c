"""These test locks use system calls and kernel features that few real locks use."""

import ctypes
import fcntl
import mmap
import os
import signal
import socket
import struct
import subprocess
import threading
import time
from contextlib import suppress

from lockfuzz.targets.broken import Flock
from lockfuzz.world.kernel.numbers import NUMBERS

libc = ctypes.CDLL(None, use_errno=True)


class SetsAnAttribute:
    flags = os.XATTR_CREATE

    def __init__(self, path):
        self.folder, self.name = os.path.dirname(path), f"user.{os.path.basename(path)}"

    def acquire(self):
        with suppress(OSError):
            if self.name not in os.listxattr(self.folder):
                os.setxattr(self.folder, self.name, b"mine", self.flags)
                return True
        return False

    def release(self):
        with suppress(OSError):
            os.removexattr(self.folder, self.name)


class OverwritesAnAttribute(SetsAnAttribute):
    flags = 0

    def acquire(self):
        os.path.exists(os.path.expanduser("~/.settings"))
        return super().acquire()


class GrowsAFile(Flock):
    """This lock is held while its file is not empty. It is racy: it checks with lseek, and then calls fallocate."""

    def acquire(self):
        self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT)
        if os.lseek(self.descriptor, 0, os.SEEK_END):
            super().release()
            return False
        os.posix_fallocate(self.descriptor, 0, 1)
        return True

    def release(self):
        os.ftruncate(self.descriptor, 0)
        super().release()


class LocksALog(Flock):
    """This lock is broken because it deletes its file on release. The file's `.log` name must not hide the bug."""

    def __init__(self, path):
        super().__init__(path)
        self.path = path + ".log"

    def release(self):
        with suppress(FileNotFoundError):
            os.unlink(self.path)
        super().release()


class KeepsAJournal(Flock):
    """This lock is broken: it reads the last line of a log, and appends its own line in a separate step."""

    def __init__(self, path):
        self.path = path + ".log"

    def note(self, word):
        with open(self.path, "a") as journal:
            journal.write(f"{word}\n")

    def acquire(self):
        with suppress(FileNotFoundError), open(self.path) as journal:
            if journal.read().endswith("taken\n"):
                return False
        self.note("taken")
        return True

    def release(self):
        self.note("freed")


class Checks(Flock):
    """This lock's `held` runs the method named by `check`, which raises if a system call defies its manual page."""

    def __init__(self, path, check):
        super().__init__(path)
        self.check = getattr(self, check)

    def held(self):
        self.check()
        return True

    def _is_touched_by(self, touch):
        time.sleep(30)
        touch()
        assert 0 <= time.time() - os.stat(self.path).st_mtime < 0.01

    def pwritev(self):
        self._is_touched_by(lambda: os.pwritev(self.descriptor, [b"a", b"b"], 0))

    def fallocate(self):
        self._is_touched_by(lambda: os.posix_fallocate(self.descriptor, 0, 9))

    def splice(self):
        reader, writer = os.pipe()
        os.write(writer, b"x")
        self._is_touched_by(lambda: os.splice(reader, self.descriptor, 1))

    def copy_file_range(self):
        with open(self.path + ".source", "w+b", buffering=0) as source:
            source.write(b"x")
            source.seek(0)
            # The call is made by its number, since not every build of Python has `os.copy_file_range`.
            number = NUMBERS[os.uname().machine]["copy_file_range"]
            arguments = [ctypes.c_long(each) for each in (number, source.fileno(), 0, self.descriptor, 0, 1, 0)]
            self._is_touched_by(lambda: libc.syscall(*arguments))

    def utimes(self):
        # On x86_64 the call is made by its number, since the C library would turn it into utimensat.
        by_number = os.uname().machine == "x86_64"
        path = os.fsencode(self.path)
        self._is_touched_by(lambda: libc.syscall(235, path, None) if by_number else libc.utimes(path, None))

    def birth_time(self):
        time.sleep(500)
        os.mkdir(self.path + ".d")
        born = int(subprocess.check_output(["stat", "-c", "%W", self.path + ".d"]))
        assert not born or 0 <= time.time() - born < 1  # Not every file system records a birth time.

    def start_time(self):
        time.sleep(500)
        line = subprocess.check_output(["cat", "/proc/self/stat"], text=True)
        started = int(line.rpartition(") ")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
        with open("/proc/stat") as machine, open("/proc/uptime") as uptime:
            [booted] = (int(row.split()[1]) for row in machine if row.startswith("btime"))
            assert 0 <= time.time() - booted - started < 0.1
            assert abs(float(uptime.read().split()[0]) - started) < 0.1

    def sigtimedwait(self):
        began = time.monotonic()
        assert signal.sigtimedwait([signal.SIGUSR2], 20) is None
        assert 20 <= time.monotonic() - began < 20.1

    def timerfd(self):
        began, timer = time.monotonic(), libc.timerfd_create(time.CLOCK_MONOTONIC, 0)
        libc.timerfd_settime(timer, 0, struct.pack("4q", 2, 0, 5, 0), None)
        assert struct.unpack("Q", os.read(timer, 8)) == (1,)
        assert 5 <= time.monotonic() - began < 5.1
        time.sleep(7)
        assert struct.unpack("Q", os.read(timer, 8)) == (3,)
        os.close(timer)

    def _posix_timer(self, seconds):
        timer = ctypes.c_void_p()
        assert not libc.timer_create(time.CLOCK_MONOTONIC, None, ctypes.byref(timer))
        assert not libc.timer_settime(timer, 0, struct.pack("4q", 0, 0, seconds, 0), None)
        return timer

    def timer_delete(self):
        libc.timer_delete(self._posix_timer(2))
        time.sleep(5)

    def _status_after_exec(self, set_a_timer):
        if not (child := os.fork()):
            set_a_timer(2)
            os.execvp("sleep", ["sleep", "5"])
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def execve(self):
        assert self._status_after_exec(self._posix_timer) == 0
        assert self._status_after_exec(signal.alarm) == -signal.SIGALRM

    def time_left(self):
        signal.alarm(30)
        time.sleep(10.25)
        assert 19 < signal.getitimer(signal.ITIMER_REAL)[0] < 20
        assert signal.alarm(5) == 20
        time.sleep(0.75)
        assert signal.alarm(0) == 4

    def ignored_signal(self):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.alarm(1)
        assert libc.nanosleep(struct.pack("2q", 3, 0), None) == 0

    def _flock_under_an_alarm(self, *, restarts):
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.siginterrupt(signal.SIGALRM, not restarts)
        second = os.open(self.path, os.O_RDWR)
        signal.alarm(1)
        threading.Timer(3, fcntl.flock, [self.descriptor, fcntl.LOCK_UN]).start()
        return libc.flock(second, fcntl.LOCK_EX)

    def sa_restart(self):
        assert self._flock_under_an_alarm(restarts=True) == 0

    def no_sa_restart(self):
        assert self._flock_under_an_alarm(restarts=False) == -1

    def zombie(self):
        if not (child := os.fork()):
            os._exit(0)
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        os.kill(child, signal.SIGTERM)
        os.waitpid(child, 0)

    def stop_signal(self):
        if not (child := os.fork()):
            os.kill(os.getpid(), signal.SIGSTOP)
            os._exit(7)
        assert os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1])
        time.sleep(1)
        assert os.waitpid(child, os.WNOHANG) == (0, 0)
        os.kill(child, signal.SIGCONT)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


class Binds:
    """This sound lock binds the TCP port in NAME or, if NAME is not a number, the abstract socket of that name."""

    def __init__(self):
        name = os.environ["NAME"]
        self.address = ("127.0.0.1", int(name)) if name.isdecimal() else f"\0{name}"
        self.family = socket.AF_INET if name.isdecimal() else socket.AF_UNIX

    def acquire(self):
        attempt = socket.socket(self.family)
        try:
            attempt.bind(self.address)
        except OSError:
            attempt.close()
            return False
        self.socket = attempt
        return True

    def release(self):
        self.socket.close()


class OnlyTriesThePort(Binds):
    """This lock is broken: it binds to see whether the port is free, and ignores the result of binding it again."""

    def acquire(self):
        if not super().acquire():
            return False
        self.release()
        super().acquire()
        return True


class MapsAFlag(Flock):
    """This lock is broken: it tests and then sets a flag in a mapped file, with no system call in between."""

    def __init__(self, path):
        with open(path + ".flag", "a+b") as file:
            file.truncate(8)
            self.memory = mmap.mmap(file.fileno(), 8)

    def acquire(self):
        if any(self.memory[:]):
            return False
        self.memory[:1] = b"x"
        return True

    def release(self):
        self.memory[:1] = b"\0"


class WaitsInRealTime(Flock):
    """This sound lock waits between attempts on a socket's receive timeout, which the kernel keeps in real time."""

    def acquire(self):
        first, second = socket.socketpair()
        with first, second:
            first.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("2q", 30, 0))
            while not super().acquire():
                with suppress(BlockingIOError):
                    first.recv(1)
        return True


class AsksAServer(Flock):
    def acquire(self):
        with socket.socket(socket.AF_UNIX) as connection, suppress(FileNotFoundError, ConnectionError):
            connection.connect(os.environ["SERVER"])
        return super().acquire()


class MakesAnUnknownCall(Flock):
    def acquire(self):
        libc.syscall(999)
        return super().acquire()


class KeepsARing(Flock):
    """This sound lock leaves a file for each hold, but deletes all except the last dozen or so."""

    size = 12

    def release(self):
        notes = sorted(int(name) for name in os.listdir(os.path.dirname(self.path)) if name.isdecimal())
        os.close(os.open(os.path.join(os.path.dirname(self.path), str(max(notes, default=0) + 1)), os.O_CREAT))
        for old in notes[: -self.size]:
            os.unlink(os.path.join(os.path.dirname(self.path), str(old)))
        super().release()


class KeepsEverything(KeepsARing):
    size = 10**6
