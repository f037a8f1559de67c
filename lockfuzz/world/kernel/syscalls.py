"""The system calls that the tracer sees, and where each keeps its arguments."""

from dataclasses import dataclass

from lockfuzz.world.kernel.ptrace import MACHINE

MACHINES = ("x86_64", "aarch64")

# A file is named by (the argument with a descriptor, the argument with a path). Either may be missing.
FileArguments = tuple[int | None, int | None]
_FD: tuple[FileArguments, ...] = ((0, None),)
_PATH: tuple[FileArguments, ...] = ((None, 0),)
_AT: tuple[FileArguments, ...] = ((0, 1),)
_TWO_PATHS: tuple[FileArguments, ...] = ((None, 0), (None, 1))
_TWO_AT: tuple[FileArguments, ...] = ((0, 1), (2, 3))


@dataclass(frozen=True, slots=True)
class Spec:
    kernel_name: str
    numbers: tuple[int | None, int | None]
    name: str  # the same for every variant, so that a pause point means the same on any machine
    family: str
    places: tuple[FileArguments, ...] = ()
    argument: int = -1  # the one that matters to its handler: flags, a buffer, a signal or a timeout


def _file(
    kernel_name: str, x86: int, arm: int | None, name: str, places: tuple[FileArguments, ...], argument: int = -1
) -> Spec:
    return Spec(kernel_name, (x86, arm), name, "file", places, argument)


def _other(family: str, kernel_name: str, x86: int, arm: int | None, argument: int = -1) -> Spec:
    return Spec(kernel_name, (x86, arm), kernel_name, family, (), argument)


SPECS = (
    _file("open", 2, None, "open", _PATH, 1),
    _file("creat", 85, None, "open", _PATH),
    _file("openat", 257, 56, "open", _AT, 2),
    _file("openat2", 437, 437, "open", _AT, 2),
    _file("close", 3, 57, "close", _FD),
    _file("read", 0, 63, "read", _FD),
    _file("pread64", 17, 67, "read", _FD),
    _file("readv", 19, 65, "read", _FD),
    _file("write", 1, 64, "write", _FD, 2),
    _file("pwrite64", 18, 68, "write", _FD, 2),
    _file("writev", 20, 66, "write", _FD),
    _file("sendfile", 40, 71, "write", _FD, 3),
    _file("stat", 4, None, "stat", _PATH, 1),
    _file("lstat", 6, None, "stat", _PATH, 1),
    _file("fstat", 5, 80, "stat", _FD, 1),
    _file("newfstatat", 262, 79, "stat", _AT, 2),
    _file("statx", 332, 291, "stat", _AT, 4),
    _file("access", 21, None, "access", _PATH),
    _file("faccessat", 269, 48, "access", _AT),
    _file("faccessat2", 439, 439, "access", _AT),
    _file("readlink", 89, None, "readlink", _PATH),
    _file("readlinkat", 267, 78, "readlink", _AT),
    _file("getdents64", 217, 61, "listdir", _FD),
    _file("flock", 73, 32, "flock", _FD, 1),
    _file("fcntl", 72, 25, "fcntl", _FD, 1),
    _file("fsync", 74, 82, "fsync", _FD),
    _file("fdatasync", 75, 83, "fsync", _FD),
    _file("truncate", 76, 45, "truncate", _PATH),
    _file("ftruncate", 77, 46, "truncate", _FD),
    _file("unlink", 87, None, "unlink", _PATH),
    _file("unlinkat", 263, 35, "unlink", _AT, 2),
    _file("rmdir", 84, None, "rmdir", _PATH),
    _file("mkdir", 83, None, "mkdir", _PATH),
    _file("mkdirat", 258, 34, "mkdir", _AT),
    _file("rename", 82, None, "rename", _TWO_PATHS),
    _file("renameat", 264, 38, "rename", _TWO_AT),
    _file("renameat2", 316, 276, "rename", _TWO_AT),
    _file("link", 86, None, "link", _TWO_PATHS),
    _file("linkat", 265, 37, "link", _TWO_AT),
    _file("symlink", 88, None, "symlink", ((None, 1),)),
    _file("symlinkat", 266, 36, "symlink", ((1, 2),)),
    _file("mknod", 133, None, "mknod", _PATH),
    _file("mknodat", 259, 33, "mknod", _AT),
    _file("chmod", 90, None, "chmod", _PATH),
    _file("fchmod", 91, 52, "chmod", _FD),
    _file("fchmodat", 268, 53, "chmod", _AT),
    _file("utimensat", 280, 88, "utime", _AT, 2),
    _other("socket", "bind", 49, 200),
    _other("socket", "connect", 42, 203),
    _other("send", "sendto", 44, 206),
    _other("send", "sendmsg", 46, 211),
    _other("process", "kill", 62, 129, 1),
    _other("process", "tkill", 200, 130, 1),
    _other("process", "tgkill", 234, 131, 2),
    _other("process", "rt_sigqueueinfo", 129, 138, 1),
    _other("process", "rt_tgsigqueueinfo", 297, 240, 2),
    _other("process", "pidfd_send_signal", 424, 424, 1),
    _other("process", "pidfd_open", 434, 434),
    _other("process", "getpgid", 121, 155),
    _other("process", "getsid", 124, 156),
    _other("clock", "clock_gettime", 228, 113),
    _other("clock", "gettimeofday", 96, 169),
    _other("clock", "time", 201, None),
    _other("sleep", "nanosleep", 35, 101, 0),
    _other("sleep", "clock_nanosleep", 230, 115, 2),
    _other("alarm", "alarm", 37, None),
    _other("alarm", "setitimer", 38, 103, 1),
    _other("alarm", "timer_settime", 223, 110, 2),
    _other("timeout", "futex", 202, 98, 3),
    _other("timeout", "poll", 7, None, 2),
    _other("timeout", "ppoll", 271, 73, 2),
    _other("timeout", "select", 23, None, 4),
    _other("timeout", "pselect6", 270, 72, 4),
    _other("timeout", "epoll_wait", 232, None, 3),
    _other("timeout", "epoll_pwait", 281, 22, 3),
    _other("timeout", "epoll_pwait2", 441, 441, 3),
    _other("unseen", "io_uring_setup", 425, 425),
)

MILLISECOND_TIMEOUTS = ("poll", "epoll_wait", "epoll_pwait")
FCNTL_COMMANDS = {5: "F_GETLK", 6: "F_SETLK", 7: "F_SETLKW", 36: "F_OFD_GETLK", 37: "F_OFD_SETLK", 38: "F_OFD_SETLKW"}
FUTEX_WAIT, FUTEX_WAIT_BITSET, FUTEX_COMMAND = 0, 9, 0x7F


def numbered(machine: str) -> dict[int, Spec]:
    if machine not in MACHINES:
        return {}
    numbers = ((spec.numbers[MACHINES.index(machine)], spec) for spec in SPECS)
    return {number: spec for number, spec in numbers if number is not None}


BY_NUMBER = numbered(MACHINE)


def as_int(argument: int) -> int:
    """A C int from its 64-bit register, whose upper half is not defined."""
    return (argument + 2**31) % 2**32 - 2**31
