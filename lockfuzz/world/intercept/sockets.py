"""Handles sockets: a name or a port can be a lock, and a connection can lead to a server."""

import errno
import os
import re
import select
import socket
import sys

from lockfuzz.data.history import BlindSpot
from lockfuzz.worker.pidfd import copy_descriptor
from lockfuzz.world.host import Host
from lockfuzz.world.intercept.paths import Located, locate
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import Spec, as_int
from lockfuzz.world.recorder import Recorder, outcome
from lockfuzz.world.service import Service
from lockfuzz.world.tasks import Entry, Script, Step, Task
from lockfuzz.world.turns import take_turn

FOREIGN_SERVER = BlindSpot(
    "a socket to a server that lockfuzz did not start",
    outlasts=True,
    advice='With needs = "redis" or "postgres", or --needs, lockfuzz starts one and gives the lock its address.',
)
_TAKEN_NAME = BlindSpot("a port or socket name that something outside the run has", outlasts=True)
# What the C library asks about users and hosts, and where logs go.
_SYSTEM_SOCKETS = re.compile(
    r"/dev/log|(/var)?/run/(nscd|systemd|avahi-daemon)/.*|/var/lib/sss/.*|/run/uuidd/.*|port 53"
)
_NOBODY_LISTENS = (-errno.ECONNREFUSED, -errno.ENOENT, -errno.ENETUNREACH)
_LONGEST_ADDRESS = 110


def socket_call(
    host: Host, recorder: Recorder, service: Service | None, task: Task, spec: Spec, arguments: Entry
) -> Script | None:
    if spec.name == "listen":  # with SO_REUSEADDR, this is where a port is won
        name = recorder.bound.get(socket_of(task, arguments))
        return None if name is None else recorder.as_point(task, spec.name, "", name)
    name, sandbox = address_in(task, arguments), recorder.sandbox
    if name and service and service.is_at(name) and task.worker:
        recorder.sessions.add(socket_of(task, arguments))
        service.expect(task.worker.name)
        return None
    if not name:
        return None
    if sandbox.contains(name):
        return _on_file(recorder, task, spec, arguments, name)
    if name.startswith("/") and spec.name == "bind":
        recorder.outside = recorder.outside or name
        host.tracer.note(_TAKEN_NAME)
        return None
    if spec.name == "connect" and not may_be_a_server(task, arguments, name):
        return None
    return _on_the_machine(host, recorder, task, spec, arguments, name)


def close_socket(recorder: Recorder, task: Task, what: str) -> Script | None:
    return recorder.as_point(task, "close", "", recorder.bound[what]) if what in recorder.bound else None


def address_in(task: Task, arguments: Entry) -> str:
    """A path, `@name` for an abstract socket, or `port N`. Empty for one that the kernel is to choose."""
    address = ptrace.read(task.tid, arguments[1], min(arguments[2] & 0xFFFF, _LONGEST_ADDRESS))
    family, rest = int.from_bytes(address[:2], sys.byteorder), address[2:]
    if family in (socket.AF_INET, socket.AF_INET6):
        return f"port {port}" if (port := int.from_bytes(rest[:2])) else ""
    if family != socket.AF_UNIX or not rest:
        return ""
    if rest[0] == 0:
        return "@" + os.fsdecode(rest.strip(b"\0"))
    return os.path.normpath(os.path.join(os.readlink(f"/proc/{task.tid}/cwd"), os.fsdecode(rest.partition(b"\0")[0])))


def may_be_a_server(task: Task, arguments: Entry, name: str) -> bool:
    """To connect a UDP socket sends nothing, and is how programs learn their own address."""
    is_udp = procfs.protocol_of(task.tid, as_int(arguments[0])).startswith("UDP")
    return not is_udp and not _SYSTEM_SOCKETS.fullmatch(name)


def socket_of(task: Task, arguments: Entry) -> str:
    return locate(task.tid, (0, None), arguments).path


def _on_file(recorder: Recorder, task: Task, spec: Spec, arguments: Entry, path: str) -> Script:
    file = recorder.sandbox.name_of(path)
    nth, _ = yield from recorder.before(task, spec.name, file)
    result = yield Step.RUN
    created, inode = spec.name == "bind" and result >= 0, Located(path, path).inode()
    if created:
        recorder.bound[socket_of(task, arguments)] = file
        recorder.clock.created(inode)
    recorder.record(
        task, spec.name, file, outcome(result), nth, inode=recorder.label(inode, new=created), writes=created
    )


def _on_the_machine(host: Host, recorder: Recorder, task: Task, spec: Spec, arguments: Entry, name: str) -> Script:
    shown = recorder.sandbox.shorten(name)
    if recorder.turn is None and not name.startswith("/"):
        recorder.turn = take_turn(host.wait)
    nth, _ = yield from recorder.before(task, spec.name, "")
    result = yield Step.RUN
    is_ours = shown in recorder.bound.values()
    if spec.name == "bind":
        host.machine_wide_names.add(name)
        if result >= 0:
            recorder.bound[socket_of(task, arguments)] = shown
        elif result == -errno.EADDRINUSE and not is_ours:
            host.tracer.note(_TAKEN_NAME)
    elif not is_ours and result not in _NOBODY_LISTENS and not _is_refused(task, arguments, result):
        host.tracer.note(FOREIGN_SERVER)
    else:
        host.has_missed_a_server |= not is_ours
    recorder.record(task, spec.name, "", outcome(result), nth, detail=shown)


def _is_refused(task: Task, arguments: Entry, result: int) -> bool:
    """A socket that does not block learns later that nobody listens. On this machine, it is already known."""
    if result != -errno.EINPROGRESS:
        return False
    try:
        copy = copy_descriptor(task.pid, as_int(arguments[0]))
    except OSError:
        return False
    poll = select.poll()
    poll.register(copy, select.POLLERR)
    events = poll.poll(0)
    os.close(copy)
    return bool(events)
