"""Sorts every system call into one of four groups: handled by the supervisor, harmless, denied, or a blind spot.

A blind spot is something that lockfuzz cannot pause, time or reset, such as a System V semaphore. A system call that
these tables do not list at all counts as one.
"""

from dataclasses import dataclass

from lockfuzz.data.history import BlindSpot
from lockfuzz.world.kernel.numbers import NUMBERS
from lockfuzz.world.kernel.ptrace import FOREIGN_CALL, MACHINE

# The positions of the descriptor and of the path by which a call names a file. None stands for no such argument.
FileArguments = tuple[int | None, int | None]
_FD: tuple[FileArguments, ...] = ((0, None),)
_PATH: tuple[FileArguments, ...] = ((None, 0),)
_AT: tuple[FileArguments, ...] = ((0, 1),)
_TWO_PATHS: tuple[FileArguments, ...] = ((None, 0), (None, 1))
_TWO_AT: tuple[FileArguments, ...] = ((0, 1), (2, 3))


@dataclass(frozen=True, slots=True)
class Spec:
    """A system call that the supervisor handles."""

    kernel_name: str
    # Variants such as openat and creat share this name, so that "before open" means the same on every machine.
    name: str
    family: str  # Such as "file" or "clock". `intercept/dispatch.py` chooses the handler by it.
    files: tuple[FileArguments, ...] = ()
    argument: int = -1  # The position of the one other argument that matters, such as open's flags, or -1.


def _file(kernel_names: str, name: str, files: tuple[FileArguments, ...], argument: int = -1) -> list[Spec]:
    return [Spec(each, name, "file", files, argument) for each in kernel_names.split()]


def _copy(kernel_name: str, source: int, destination: int, length: int) -> list[Spec]:
    return [Spec(kernel_name, "copy", "copy", ((source, None), (destination, None)), length)]


def _other(family: str, kernel_names: str, argument: int = -1) -> list[Spec]:
    return [Spec(each, each, family, (), argument) for each in kernel_names.split()]


_HANDLED = (
    _file("open", "open", _PATH, 1),
    _file("creat", "open", _PATH),
    _file("openat openat2", "open", _AT, 2),
    _file("close", "close", _FD),
    _file("dup2 dup3", "dup", ((1, None),)),  # These calls close the file that had the new descriptor's number.
    _file("read pread64 readv preadv preadv2", "read", _FD),
    _file("write pwrite64", "write", _FD, 2),
    _file("writev pwritev pwritev2 vmsplice", "write", _FD),
    _file("lseek", "seek", _FD),
    _file("fallocate", "allocate", _FD),
    _file("stat lstat", "stat", _PATH, 1),
    _file("fstat", "stat", _FD, 1),
    _file("newfstatat", "stat", _AT, 2),
    _file("statx", "stat", _AT, 4),
    _file("access", "access", _PATH),
    _file("faccessat faccessat2", "access", _AT),
    _file("readlink", "readlink", _PATH),
    _file("readlinkat", "readlink", _AT),
    _file("getdents getdents64", "listdir", _FD),
    _file("flock", "flock", _FD, 1),
    _file("fcntl", "fcntl", _FD, 1),
    _file("ioctl", "ioctl", _FD, 1),
    _file("fsync fdatasync", "fsync", _FD),
    _file("truncate", "truncate", _PATH),
    _file("ftruncate", "truncate", _FD),
    _file("unlink", "unlink", _PATH),
    _file("unlinkat", "unlink", _AT, 2),
    _file("rmdir", "rmdir", _PATH),
    _file("mkdir", "mkdir", _PATH),
    _file("mkdirat", "mkdir", _AT),
    _file("rename", "rename", _TWO_PATHS),
    _file("renameat renameat2", "rename", _TWO_AT),
    _file("link", "link", _TWO_PATHS),
    _file("linkat", "link", _TWO_AT),
    _file("symlink", "symlink", ((None, 1),)),
    _file("symlinkat", "symlink", ((1, 2),)),
    _file("mknod", "mknod", _PATH),
    _file("mknodat", "mknod", _AT),
    _file("chmod", "chmod", _PATH),
    _file("fchmod", "chmod", _FD),
    _file("fchmodat fchmodat2", "chmod", _AT),
    _file("chown lchown", "chown", _PATH),
    _file("fchown", "chown", _FD),
    _file("fchownat", "chown", _AT),
    _file("utime utimes", "utime", _PATH, 1),
    _file("futimesat utimensat", "utime", _AT, 2),
    *(
        specs
        for name in ("getxattr", "listxattr", "setxattr", "removexattr")
        for specs in (
            _file(f"{name} l{name}", name, _PATH),
            _file(f"f{name}", name, _FD),
            _file(f"{name}at", name, _AT),
        )
    ),
    _file("inotify_add_watch", "watch", ((None, 1),)),
    # A worker is never paused at these, but their path may have been redirected into the sandbox.
    [Spec(name, name, "path", _PATH) for name in ("chdir", "statfs", "execve")],
    [Spec("execveat", "execve", "path", _AT)],
    _copy("sendfile", 1, 0, 3),
    _copy("copy_file_range", 0, 2, 4),
    _copy("splice", 0, 2, 4),
    _copy("tee", 0, 1, 2),
    _other("sync", "sync syncfs"),
    _other("mapping", "mmap", 3),
    _other("socket", "bind connect listen"),
    _other("send", "sendto sendmsg sendmmsg"),
    _other("process", "kill tkill rt_sigqueueinfo pidfd_send_signal", 1),
    _other("process", "tgkill rt_tgsigqueueinfo", 2),
    _other("process", "pidfd_open getpgid getsid"),
    # These calls change a setting of the process that `argument` names, or attach a counter to it.
    _other("setting", "prlimit64 sched_setaffinity sched_setattr sched_setparam sched_setscheduler", 0),
    _other("setting", "migrate_pages move_pages", 0),
    _other("setting", "setpriority ioprio_set perf_event_open", 1),
    _other("own", "dup close_range umask getrandom"),  # They change nothing shared, but decide what later calls mean.
    _other("clone", "clone clone3"),
    _other("handler", "rt_sigaction", 1),  # Only a call about SIGTERM is stopped.
    _other("identity", "getpid uname"),  # Only a worker in a container, or one started after a reboot, stops at these.
    _other("clock", "clock_gettime gettimeofday time"),
    _other("uptime", "sysinfo times"),
    _other("sleep", "nanosleep", 0),
    _other("sleep", "clock_nanosleep", 2),
    _other("timer", "alarm setitimer getitimer timer_settime timer_gettime timer_delete"),
    _other("timer", "timerfd_settime timerfd_gettime"),
    _other("timeout", "poll ppoll rt_sigtimedwait", 2),
    _other("timeout", "futex epoll_wait epoll_pwait epoll_pwait2", 3),
    _other("timeout", "select pselect6", 4),
    _other("refused", "io_uring_setup"),  # When io_uring is refused, programs fall back to calls that can be traced.
)
HANDLED = {spec.kernel_name: spec for specs in _HANDLED for spec in specs}

# The tracer never stops a worker at these system calls. Each is harmless for one of three reasons: it affects only the
# process and its children, it reads only things that no lock changes, or it depends on an earlier call that the tracer
# did check, as recvfrom depends on bind or connect. Some are harmless only without the capabilities that
# `capabilities.py` gives up.
_HARMLESS = {
    "memory": """
        brk mprotect munmap mremap msync mincore madvise mlock mlock2 munlock mlockall munlockall mbind set_mempolicy
        get_mempolicy set_mempolicy_home_node remap_file_pages membarrier memfd_create
        memfd_secret userfaultfd pkey_mprotect pkey_alloc pkey_free mseal map_shadow_stack""",
    "its own signals": """
        rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend sigaltstack pause signalfd signalfd4
        restart_syscall timer_create timer_getoverrun timerfd_create""",
    "threads and children": """
        fork vfork exit exit_group wait4 waitid set_tid_address set_robust_list
        get_robust_list set_thread_area get_thread_area arch_prctl modify_ldt rseq futex_wake futex_requeue""",
    "its own settings": """
        getppid gettid getpgrp setpgid setsid getuid geteuid getgid getegid getresuid getresgid getgroups setuid
        setgid setreuid setregid setresuid setresgid setfsuid setfsgid setgroups capget capset getcwd fchdir
        getrlimit setrlimit getrusage getpriority ioprio_get personality prctl seccomp sched_yield sched_getparam
        sched_getscheduler sched_get_priority_max sched_get_priority_min sched_rr_get_interval sched_getaffinity
        sched_getattr landlock_create_ruleset landlock_add_rule landlock_restrict_self lsm_get_self_attr
        lsm_set_self_attr""",
    "descriptors": """
        pipe pipe2 eventfd eventfd2 epoll_create epoll_create1 epoll_ctl inotify_init inotify_init1
        inotify_rm_watch io_uring_enter io_uring_register""",
    "sockets that are bound or connected": """
        socket socketpair accept accept4 recvfrom recvmsg shutdown getsockname getpeername getsockopt""",
    "the machine": """
        getcpu clock_getres fstatfs ustat sysfs statmount listmount lsm_list_modules
        name_to_handle_at sync_file_range readahead fadvise64 cachestat uretprobe uprobe""",
    "not implemented by any kernel": """
        _sysctl afs_syscall create_module epoll_ctl_old epoll_wait_old get_kernel_syms getpmsg lookup_dcookie nfsservctl
        putpmsg query_module security tuxcall uselib vserver""",
}
HARMLESS = frozenset(name for names in _HARMLESS.values() for name in names.split())

UNTIMED_WAIT = BlindSpot("a timeout that the kernel keeps in real time")
_ASYNCHRONOUS_IO = BlindSpot("asynchronous file I/O")
_SWITCH_IT_OFF = "The call was made to fail. If it has no part in the locking, switch off the feature that makes it."
_BLIND = {
    BlindSpot("a System V semaphore", True, _SWITCH_IT_OFF): "semget semop semtimedop semctl",
    BlindSpot("System V shared memory", True, _SWITCH_IT_OFF): "shmget shmat shmdt shmctl",
    BlindSpot("a message queue", True, _SWITCH_IT_OFF): """
        msgget msgsnd msgrcv msgctl mq_open mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr""",
    BlindSpot("a kernel keyring", True, _SWITCH_IT_OFF): "add_key request_key keyctl",
    BlindSpot("another process's memory or descriptors"): """
        kcmp pidfd_getfd process_madvise process_mrelease process_vm_readv process_vm_writev ptrace""",
    _ASYNCHRONOUS_IO: "io_setup io_destroy io_submit io_cancel io_getevents io_pgetevents",
    BlindSpot("a file reached without its path"): "open_by_handle_at fanotify_init fanotify_mark",
    BlindSpot("a file's flags"): "file_getattr file_setattr",
    BlindSpot("the kernel's own clock"): "adjtimex clock_adjtime",
    # The seccomp filter lets recvmmsg and setsockopt through unless they set a timeout, so only then do they count.
    UNTIMED_WAIT: "futex_wait futex_waitv recvmmsg setsockopt",
}
# These calls fail with EPERM, as they do in a container. None of them can keep another process out, so a program that
# goes on without one can still be judged.
_PRIVILEGED = """
    acct bpf clock_settime delete_module finit_module init_module ioperm iopl kexec_file_load kexec_load quotactl
    quotactl_fd reboot setdomainname sethostname settimeofday swapoff swapon syslog vhangup chroot fsconfig fsmount
    fsopen fspick mount mount_setattr move_mount open_tree open_tree_attr pivot_root setns umount2 unshare"""
DENIED = frozenset(_PRIVILEGED.split())
BLIND = {name: spot for spot, names in _BLIND.items() for name in names.split()}
# lockfuzz cannot control these system calls, but lets them run because they affect only the target's own processes and
# files. The other calls in `BLIND` could change something else on the machine, so they are made to fail.
KEEP_TO_THE_RUN = frozenset(name for name, spot in BLIND.items() if spot in (UNTIMED_WAIT, _ASYNCHRONOUS_IO))

MILLISECOND_TIMEOUTS = ("poll", "epoll_wait", "epoll_pwait")
DUPLICATING_COMMANDS = (0, 1030)  # F_DUPFD and F_DUPFD_CLOEXEC.
F_SETOWN, F_SETOWN_EX = 8, 15
OWNER_IOCTLS = (0x8901, 0x8902)  # FIOSETOWN and SIOCSPGRP do what F_SETOWN does.
# With this first argument the call is about one process. The next value means a process group, and the third a user.
ONE_PROCESS = {"setpriority": 0, "ioprio_set": 1}
FUTEX_WAIT, FUTEX_WAIT_BITSET, FUTEX_COMMAND = 0, 9, 0x7F

NAMES = {number: name for name, number in NUMBERS.get(MACHINE, {}).items()}
BY_NUMBER = {number: HANDLED[name] for number, name in NAMES.items() if name in HANDLED}


def blind_spot_of(number: int) -> BlindSpot:
    if number in NAMES:
        return BLIND[NAMES[number]]
    return BlindSpot("32-bit system calls" if number == FOREIGN_CALL else f"system call {number}", outlasts=True)


def as_int(argument: int) -> int:
    """Returns the C int that a 64-bit register holds. The upper half of the register is undefined, and is ignored."""
    return (argument + 2**31) % 2**32 - 2**31
