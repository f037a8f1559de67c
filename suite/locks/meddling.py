"""Calls that would change the network, another process or a terminal, and ordinary uses of the same calls.

Run as a program, it makes the calls of the group that the first argument names, and prints those that succeeded.
"""

import ctypes
import fcntl
import os
import platform
import resource
import socket
import struct
import sys
import termios
import threading
from contextlib import suppress

from lockfuzz.targets.broken import Flock
from lockfuzz.world.kernel.numbers import NUMBERS

_libc = ctypes.CDLL(None, use_errno=True)


def syscall(name, *arguments):
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if (result := _libc.syscall(NUMBERS[platform.machine()][name], *words)) < 0:
        raise OSError(ctypes.get_errno(), name)
    return result


def _add_an_address(send):
    body = struct.pack("4BI2H4B", socket.AF_INET, 32, 0, 0, 1, 8, 2, 127, 9, 9, 9)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as link:
        send(link, struct.pack("I2H2I", 16 + len(body), 20, 0x505, 1, 0) + body)
        if error := struct.unpack_from("i", link.recv(4096), 16)[0]:
            raise OSError(-error, "netlink")


def network():
    # These calls are real, so they are made only in the empty network namespace of the test.
    assert os.readlink("/proc/self/ns/net") != os.environ["REAL_NETWORK"]
    return {
        "up": lambda: fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1)),
        "send": lambda: _add_an_address(socket.socket.send),
        "write": lambda: _add_an_address(lambda link, request: os.write(link.fileno(), request)),
        "ping": lambda: socket.socket(type=socket.SOCK_DGRAM, proto=socket.IPPROTO_ICMP).close(),
    }


def process(pid=None):
    pid = pid or int(os.environ["BYSTANDER"])
    return {
        "setpriority": lambda: os.setpriority(os.PRIO_PROCESS, pid, 19),
        "prlimit": lambda: resource.prlimit(pid, resource.RLIMIT_NOFILE, (200, 200)),
        "affinity": lambda: os.sched_setaffinity(pid, {min(os.sched_getaffinity(0))}),
        "scheduler": lambda: os.sched_setscheduler(pid, os.SCHED_BATCH, os.sched_param(0)),
        "param": lambda: os.sched_setparam(pid, os.sched_param(0)),
        "attr": lambda: syscall("sched_setattr", pid, struct.pack("IIQi28x", 48, os.SCHED_BATCH, 0, 19), 0),
        "ioprio": lambda: syscall("ioprio_set", 1, pid, 2 << 13 | 7),
        "owner": lambda: fcntl.fcntl(socket.socket(), fcntl.F_SETOWN, pid),
    }


def bystander():
    pid = int(os.environ["BYSTANDER"])
    return process() | {
        "group": lambda: os.setpriority(os.PRIO_PGRP, pid, 19),
        "owner_ex": lambda: fcntl.fcntl(socket.socket(), 15, struct.pack("ii", 1, pid)),
        "owner_ioctl": lambda: fcntl.ioctl(socket.socket(), 0x8901, struct.pack("i", pid)),
        "terminal": lambda: _resize_by_name(os.environ["TERMINAL"]),
    }


def _resize_by_name(path):
    with open(os.open(path, os.O_RDONLY | os.O_NOCTTY), "rb") as terminal:
        _resize(terminal)


def _resize(terminal):
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 7, 7, 0, 0))


def succeeding(group):
    done = []
    for name, call in globals()[group]().items():
        with suppress(OSError):
            call()
            done.append(name)
    return done


class Meddles(Flock):
    def acquire(self):
        assert succeeding(os.environ["GROUP"]) == []
        return super().acquire()


class WritesToATerminal(Flock):
    def acquire(self):
        with open(os.open(os.environ["TERMINAL"], os.O_WRONLY | os.O_NOCTTY), "wb") as terminal:
            terminal.write(b"mine")
        return super().acquire()


class MindsItsOwn(Flock):
    def acquire(self):
        for pid in (os.getpid(), threading.get_native_id()):
            for call in process(pid).values():
                call()
        os.nice(0)
        assert socket.if_nameindex()
        for end in (ends := os.openpty()):
            _resize(end)
        os.close(os.open(os.ttyname(ends[1]), os.O_WRONLY | os.O_NOCTTY))
        os.close(ends[1])
        os.close(ends[0])
        return super().acquire()


if __name__ == "__main__":
    print(*succeeding(sys.argv[1]))
elif "GROUP" in os.environ:
    assert succeeding(os.environ["GROUP"]) == []
