"""What the kernel says about a process. One that has gone gives empty answers."""

import os
import re
import signal
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

TICKS_IN_A_SECOND = os.sysconf("SC_CLK_TCK")
STOP_SIGNALS = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_HARMLESS_BY_DEFAULT = (signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH, *STOP_SIGNALS)
_LISTENS, _NOT_CONNECTED = "0A", "01"  # /proc/net gives a socket's state as such a code.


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


def activity(tid: int, earlier: tuple[str, str] | None = None) -> tuple[str, str]:
    """The thread's state (R can run, S sleeps, X has gone), and text that changes whenever it has run.

    An `earlier` answer saves time if it still holds.
    """
    status = read(f"/proc/{tid}/task/{tid}/status")
    state, switches = status.partition("\nState:\t")[2][:1] or "X", status[status.find("\nvoluntary_ctxt") :]
    # A thread is marked S before it checks whether it need sleep at all, and may be preempted in between.
    # Only this file waits until it has really left the run queue.
    if state == "S" and (state, switches) != earlier and read(f"/proc/{tid}/task/{tid}/syscall").startswith("running"):
        state = "R"
    return state, switches


def count_sleeps(tid: int) -> int:
    """How often the thread has given up the processor by itself."""
    words = activity(tid)[1].split()
    return int(words[1]) if len(words) > 1 else 0


def cpu_seconds(tid: int) -> float:
    return sum(map(int, _stat(tid)[11:13])) / TICKS_IN_A_SECOND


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


def locks(pid: int, only_through: int | None = None) -> list[tuple[str, int, str]]:
    """The kind, inode and extent of each lock that the process has through one of its descriptors."""
    found = []
    for descriptor in _listing(f"/proc/{pid}/fd") if only_through is None else [only_through]:
        for line in read(f"/proc/{pid}/fdinfo/{descriptor}").splitlines():
            if line.startswith("lock:"):
                fields = line.split()
                found.append((fields[2], int(fields[6].rpartition(":")[2]), " ".join((fields[4], *fields[7:]))))
    return found


def pidfd_target(tid: int, descriptor: int) -> int:
    info = read(f"/proc/{tid}/fdinfo/{descriptor}")
    return int(info.partition("\nPid:")[2].partition("\n")[0] or -1)


class TimerSettings(NamedTuple):
    number: int  # of its signal; 0 if it sends none
    value: int
    tid: int  # 0 if the signal is for any thread
    clock_id: int


def timer(pid: int, number: int) -> TimerSettings | None:
    """Of a POSIX timer. None if there is no such timer, or the kernel does not list them."""
    pattern = rf"ID: {number}\nsignal: (\d+)/(\w+)\nnotify: (\w+)/(\w+)\.(\d+)\nClockID: (-?\d+)"
    found = re.search(pattern, read(f"/proc/{pid}/timers"))
    if not found:
        return None
    sent = 0 if found[3] == "none" else int(found[1])
    return TimerSettings(sent, int(found[2], 16), int(found[5]) if found[4] == "tid" else 0, int(found[6]))


def _signal_masks(tid: int, number: int) -> dict[str, int]:
    status = read(f"/proc/{tid}/task/{tid}/status")
    return {name: int(mask, 16) >> (number - 1) & 1 for name, mask in re.findall(r"Sig(Blk|Ign|Cgt):\t(\w+)", status)}


def catches(tid: int, number: int) -> bool:
    return bool(_signal_masks(tid, number).get("Cgt"))


def heeds(tid: int, number: int) -> bool:
    """Whether this signal would run a handler in the thread, or end it."""
    masks = _signal_masks(tid, number)
    if not masks or masks["Blk"] or masks["Ign"]:
        return False
    return bool(masks["Cgt"]) or number not in _HARMLESS_BY_DEFAULT


def open_files(pid: int) -> dict[int, str]:
    """What each descriptor of the process leads to."""
    found = {}
    for descriptor in _listing(f"/proc/{pid}/fd"):
        with suppress(OSError):
            found[descriptor] = os.readlink(f"/proc/{pid}/fd/{descriptor}")
    return found


def shared_mappings(pid: int) -> list[str]:
    """The path of each file that the process shares through memory."""
    with open(f"/proc/{pid}/maps", errors="replace") as maps:
        rows = [line.rstrip("\n").split(maxsplit=5) for line in maps]
    return [row[5] for row in rows if row[1][3] == "s" and len(row) > 5]


def protocol_of(tid: int, descriptor: int) -> str:
    """Of a socket, such as TCP, UDPv6 or UNIX-STREAM."""
    try:
        return os.getxattr(f"/proc/{tid}/fd/{descriptor}", "system.sockprotoname").rstrip(b"\0").decode()
    except OSError:
        return ""


def program_of(pid: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/exe")
    except OSError:
        return ""


def position_of(tid: int, descriptor: int) -> int:
    return int(read(f"/proc/{tid}/fdinfo/{descriptor}").partition("pos:")[2].partition("\n")[0] or 0)


def flags_of(tid: int, descriptor: int) -> int:
    """Those with which the file was opened."""
    return int(read(f"/proc/{tid}/fdinfo/{descriptor}").partition("flags:")[2].partition("\n")[0] or "0", 8)


def sockets_on_port(port: int) -> set[str]:
    """The sockets of the machine that listen on this port or take its datagrams, named as `open_files` names them."""
    found = set()
    for table in ("tcp", "tcp6", "udp", "udp6"):
        with suppress(FileNotFoundError), open(f"/proc/net/{table}") as lines:
            for fields in map(str.split, islice(lines, 1, None)):
                if table.startswith("tcp") and fields[3] != _LISTENS:  # The kernel lists the listeners first.
                    break
                if int(fields[1].partition(":")[2], 16) == port:
                    found.add(f"socket:[{fields[9]}]")
    return found


def abstract_sockets_named(name: str) -> set[str]:
    with open("/proc/net/unix", errors="surrogateescape") as lines:
        rows = [line.rstrip("@\n").split(maxsplit=7) for line in lines]
    return {f"socket:[{row[6]}]" for row in rows if row[7:] == [name] and row[5] == _NOT_CONNECTED}
