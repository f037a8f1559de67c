"""Reads what /proc says about processes and sockets. For a process that has ended, the answers are empty."""

import os
import re
import signal
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

TICKS_IN_A_SECOND = os.sysconf("SC_CLK_TCK")
STOP_SIGNALS = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_HARMLESS_BY_DEFAULT = (signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH, *STOP_SIGNALS)
_LISTENS, _NOT_CONNECTED = "0A", "01"  # Socket states in /proc/net.


def read(path: str) -> str:
    """Returns the first 64 KiB of a file as text, or "" if the file cannot be read."""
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


def link_at(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def _listing(path: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(path)]
    except OSError:
        return []


def _stat(tid: int) -> list[str]:
    return read(f"/proc/{tid}/task/{tid}/stat").rpartition(") ")[2].split()


def activity(tid: int, earlier: tuple[str, str] | None = None) -> tuple[str, str]:
    """Returns the thread's state, and its counts of context switches as text that changes whenever the thread has run.

    The state is the kernel's letter: R means runnable, S sleeping, and X that the thread has ended. Passing the
    `earlier` result for the same thread saves a read if nothing has changed since.
    """
    status = read(f"/proc/{tid}/task/{tid}/status")
    state, switches = status.partition("\nState:\t")[2][:1] or "X", status[status.find("\nvoluntary_ctxt") :]
    # The kernel marks a thread S before it checks whether the thread needs to sleep at all, and the thread may be
    # preempted in between. Only the `syscall` file in /proc shows whether the thread has really left the run queue.
    if state == "S" and (state, switches) != earlier and read(f"/proc/{tid}/task/{tid}/syscall").startswith("running"):
        state = "R"
    return state, switches


def count_sleeps(tid: int) -> int:
    """Returns how often the thread has given up the processor voluntarily."""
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
    """Returns the PIDs of the process and of all its descendants."""
    return [pid, *(member for child in children(pid) for member in family(child))]


def descends_from(tid: int, ancestor: int) -> bool:
    parent = int("".join(_stat(tid)[1:2]) or 0)
    return parent == ancestor or (parent > 0 and descends_from(parent, ancestor))


def pseudo_terminals(pid: int) -> set[str]:
    """Returns the path of each pseudo-terminal whose master side the process has open."""
    masters = (number for number, what in open_files(pid).items() if what.endswith("/ptmx"))
    infos = "".join(read(f"/proc/{pid}/fdinfo/{number}") for number in masters)
    return {f"/dev/pts/{index}" for index in re.findall(r"tty-index:\s*(\d+)", infos)}


def descriptor_count(pid: int) -> int:
    try:
        # From Linux 6.2 on, the size of this folder is the number of open descriptors.
        return os.stat(f"/proc/{pid}/fd").st_size or len(os.listdir(f"/proc/{pid}/fd"))
    except OSError:
        return 0


def locks(pid: int, only_through: int | None = None) -> list[tuple[str, int, str]]:
    """Returns the kind, inode and extent, such as "WRITE 0 EOF", of each file lock that is held by a descriptor."""
    found = []
    for descriptor in _listing(f"/proc/{pid}/fd") if only_through is None else [only_through]:
        for line in read(f"/proc/{pid}/fdinfo/{descriptor}").splitlines():
            if line.startswith("lock:"):
                fields = line.split()
                found.append((fields[2], int(fields[6].rpartition(":")[2]), " ".join((fields[4], *fields[7:]))))
    return found


def pidfd_target(tid: int, descriptor: int) -> int:
    """Returns the PID of the process that a pidfd refers to, or -1 if there is no such process."""
    info = read(f"/proc/{tid}/fdinfo/{descriptor}")
    return int(info.partition("\nPid:")[2].partition("\n")[0] or -1)


class TimerSettings(NamedTuple):
    number: int  # The signal that the timer sends, or 0.
    value: int
    tid: int  # The thread that gets the signal, or 0 for any.
    clock_id: int


def timer(pid: int, number: int) -> TimerSettings | None:
    """Returns a POSIX timer's settings, or None if there is no such timer or the kernel does not list timers."""
    pattern = rf"ID: {number}\nsignal: (\d+)/(\w+)\nnotify: (\w+)/(\w+)\.(\d+)\nClockID: (-?\d+)"
    found = re.search(pattern, read(f"/proc/{pid}/timers"))
    if not found:
        return None
    sent = 0 if found[3] == "none" else int(found[1])
    return TimerSettings(sent, int(found[2], 16), int(found[5]) if found[4] == "tid" else 0, int(found[6]))


def _signal_masks(tid: int, number: int) -> dict[str, int]:
    """Returns the signal's bit in the thread's masks of blocked (Blk), ignored (Ign) and caught (Cgt) signals."""
    status = read(f"/proc/{tid}/task/{tid}/status")
    return {name: int(mask, 16) >> (number - 1) & 1 for name, mask in re.findall(r"Sig(Blk|Ign|Cgt):\t(\w+)", status)}


def megabytes_in_memory() -> float:
    return int(read("/proc/self/statm").split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def catches(tid: int, number: int) -> bool:
    return bool(_signal_masks(tid, number).get("Cgt"))


def heeds(tid: int, number: int) -> bool:
    """Returns whether the signal would run a handler in the thread, or would terminate the thread."""
    masks = _signal_masks(tid, number)
    if not masks or masks["Blk"] or masks["Ign"]:
        return False
    return bool(masks["Cgt"]) or number not in _HARMLESS_BY_DEFAULT


def open_files(pid: int) -> dict[int, str]:
    """Maps each open descriptor of the process to its path, or to a name such as "socket:[123]"."""
    return {number: what for number in _listing(f"/proc/{pid}/fd") if (what := link_at(f"/proc/{pid}/fd/{number}"))}


def shared_mappings(pid: int) -> list[str]:
    with open(f"/proc/{pid}/maps", errors="replace") as maps:
        rows = [line.rstrip("\n").split(maxsplit=5) for line in maps]
    return [row[5] for row in rows if row[1][3] == "s" and len(row) > 5]


def protocol_of(tid: int, descriptor: int) -> str:
    """Returns a socket's protocol, such as TCP, UDPv6 or UNIX-STREAM, or "" if the descriptor is not a socket."""
    try:
        return os.getxattr(f"/proc/{tid}/fd/{descriptor}", "system.sockprotoname").rstrip(b"\0").decode()
    except OSError:
        return ""


def program_of(pid: int) -> str:
    return link_at(f"/proc/{pid}/exe")


def position_of(tid: int, descriptor: int) -> int:
    return int(read(f"/proc/{tid}/fdinfo/{descriptor}").partition("pos:")[2].partition("\n")[0] or 0)


def flags_of(tid: int, descriptor: int) -> int:
    return int(read(f"/proc/{tid}/fdinfo/{descriptor}").partition("flags:")[2].partition("\n")[0] or "0", 8)


def sockets_on_port(port: int) -> set[str]:
    """Returns the sockets that listen on a TCP port or are bound to a UDP port, named as `open_files` names them."""
    found = set()
    for table in ("tcp", "tcp6", "udp", "udp6"):
        with suppress(FileNotFoundError), open(f"/proc/net/{table}") as lines:
            for fields in map(str.split, islice(lines, 1, None)):
                # The kernel lists the listening TCP sockets first, so the rest of the table can be skipped.
                if table.startswith("tcp") and fields[3] != _LISTENS:
                    break
                if int(fields[1].partition(":")[2], 16) == port:
                    found.add(f"socket:[{fields[9]}]")
    return found


def abstract_sockets_named(name: str) -> set[str]:
    """Returns the unconnected Unix sockets that have this abstract name, each named as `open_files` names it."""
    with open("/proc/net/unix", errors="surrogateescape") as lines:
        rows = [line.rstrip("@\n").split(maxsplit=7) for line in lines]
    return {f"socket:[{row[6]}]" for row in rows if row[7:] == [name] and row[5] == _NOT_CONNECTED}
