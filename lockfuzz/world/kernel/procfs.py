"""What the kernel says about a process. One that has gone gives empty answers."""

import os
import re
import signal
import time

TICK = 1 / os.sysconf("SC_CLK_TCK")


def read(path: str) -> str:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return ""
    try:
        return os.read(descriptor, 65536).decode(errors="replace")
    except OSError:
        return ""
    finally:
        os.close(descriptor)


def _listing(path: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(path)]
    except OSError:
        return []


def _stat(tid: int) -> list[str]:
    return read(f"/proc/{tid}/task/{tid}/stat").rpartition(") ")[2].split()


def activity(tid: int) -> tuple[str, str]:
    """The thread's state (R can run, S sleeps, X has gone), and text that changes whenever it has run."""
    status = read(f"/proc/{tid}/task/{tid}/status")
    state = status.partition("\nState:\t")[2][:1] or "X"
    # A thread is marked S before it checks whether it need sleep at all, and may be preempted in between.
    # Only this file waits until it has really left the run queue.
    if state == "S" and read(f"/proc/{tid}/task/{tid}/syscall").startswith("running"):
        state = "R"
    return state, status[status.find("\nvoluntary_ctxt") :]


def cpu_seconds(tid: int) -> float:
    return sum(map(int, _stat(tid)[11:13])) * TICK


def process_of(tid: int) -> int:
    return int(read(f"/proc/{tid}/status").partition("Tgid:")[2].partition("\n")[0] or tid)


def threads(pid: int) -> list[int]:
    return _listing(f"/proc/{pid}/task")


def children(pid: int) -> list[int]:
    return [int(child) for tid in threads(pid) for child in read(f"/proc/{pid}/task/{tid}/children").split()]


def family(pid: int) -> list[int]:
    return [pid, *(member for child in children(pid) for member in family(child))]


def descriptor_count(pid: int) -> int:
    try:
        return os.stat(f"/proc/{pid}/fd").st_size or len(os.listdir(f"/proc/{pid}/fd"))  # size: Linux 6.2
    except OSError:
        return 0


def locks(pid: int) -> list[tuple[str, int, str]]:
    """The kind, inode and extent of each lock that the process has through one of its descriptors."""
    found = []
    for descriptor in _listing(f"/proc/{pid}/fd"):
        for line in read(f"/proc/{pid}/fdinfo/{descriptor}").splitlines():
            if line.startswith("lock:"):
                fields = line.split()
                found.append((fields[2], int(fields[6].rpartition(":")[2]), " ".join((fields[4], *fields[7:]))))
    return found


def pidfd_target(tid: int, descriptor: int) -> int:
    info = read(f"/proc/{tid}/fdinfo/{descriptor}")
    return int(info.partition("\nPid:")[2].partition("\n")[0] or -1)


def timer(pid: int, number: int) -> tuple[int, int]:
    """The signal and the clock of a POSIX timer. Where the kernel does not list them, the usual ones."""
    found = re.search(rf"ID: {number}\nsignal: (\d+)/.*\n.*\nClockID: (-?\d+)", read(f"/proc/{pid}/timers"))
    return (int(found[1]), int(found[2])) if found else (signal.SIGALRM, time.CLOCK_MONOTONIC)
