"""Handles the system calls on sockets. A socket's name or port can be a lock, and a connection can lead to a server."""

import errno
import time

from lockfuzz.data.exchange import Answer, Request, outcome
from lockfuzz.data.history import BlindSpot
from lockfuzz.world.confinement.network import Address, address_at
from lockfuzz.world.confinement.ruling import Ruling, run_as_ruled, script_for
from lockfuzz.world.host import Host
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import Spec, as_int
from lockfuzz.world.paths import Located, locate
from lockfuzz.world.port_mutex import acquire_port_mutex
from lockfuzz.world.recorder import Recorder
from lockfuzz.world.tasks import Entry, Script, Task
from lockfuzz.world.trace import Shown

_TAKEN_NAME = BlindSpot("a port or socket name that a process outside the run is using", outlasts=True)
_SECONDS_FOR_AN_ALLOWED_SERVER = 10


def socket_call(host: Host, recorder: Recorder, task: Task, spec: Spec, arguments: Entry) -> Script | None:
    """Returns the handler for a bind, connect or listen, or None if the call is to run as it is."""
    network, tid = host.guard.network, task.tid
    # With SO_REUSEADDR, several processes can bind one port, and the first to listen wins it.
    if spec.name == "listen":
        name = recorder.bound.get(socket_of(task, arguments))
        return None if name is None else recorder.as_point(task, spec.name, Shown("", name))
    address = address_at(tid, *arguments[1:3])
    if address is None:
        return None
    if network.service and network.is_the_service(address) and task.worker:
        if task.worker.has_an_outage:
            return _refuse_in_an_outage(recorder, task)
        recorder.sessions.add(socket_of(task, arguments))
        network.service.expect(task.worker.name)
        return None
    if spec.name == "connect" and network.allows(address):
        recorder.allowed_sockets.add(socket_of(task, arguments))
        recorder.lose(task.worker)
        task.awaits_server_until = time.monotonic() + _SECONDS_FOR_AN_ALLOWED_SERVER
        return None
    is_udp = spec.name == "connect" and procfs.protocol_of(tid, as_int(arguments[0])).startswith("UDP")
    if is_udp or network.is_no_part_of_a_lock(address):
        return script_for(tid, network.rule_on(tid, spec, arguments), arguments)
    if not address.name.startswith("/"):
        return _on_a_machine_wide_name(host, recorder, task, spec, arguments, address)
    # For a bind, `rule_on` may start redirecting the socket's path into the sandbox, so it must run before
    # `sandbox_path_of`.
    ruling = network.rule_on(tid, spec, arguments) or Ruling()
    path = network.sandbox_path_of(tid, address) or address.name
    if recorder.sandbox.contains(path):
        return _on_a_socket_file(recorder, task, spec, arguments, path, ruling)
    return script_for(tid, ruling, arguments)


def close_socket(recorder: Recorder, task: Task, what: str) -> Script | None:
    """Returns a handler that lets the schedule pause before a bound socket is closed, or None for other descriptors."""
    if what in recorder.sessions and recorder.trace and recorder.trace.is_whole:
        recorder.lose(task.worker)
    return recorder.as_point(task, "close", Shown("", recorder.bound[what])) if what in recorder.bound else None


def socket_of(task: Task, arguments: Entry) -> str:
    """Returns the name that /proc gives to the descriptor in the call's first argument, such as "socket:[123]"."""
    return locate(task.tid, (0, None), arguments).path


def note_who_waits_for_a_server(recorder: Recorder, task: Task, spec: Spec, arguments: Entry) -> None:
    """Notes whether the thread may be waiting for a reply from a server that the user has passed to --allow.

    Such a server replies in real time, not virtual time. So if a thread blocks just after using one, the supervisor
    must wait for it, and must not treat it as idle.
    """
    if spec.family == "send" or spec.name in ("write", "read"):
        if socket_of(task, arguments) in recorder.allowed_sockets:
            task.awaits_server_until = time.monotonic() + _SECONDS_FOR_AN_ALLOWED_SERVER
    elif spec.family in ("file", "sleep"):
        task.awaits_server_until = 0


def _refuse_in_an_outage(recorder: Recorder, task: Task) -> Script:
    request, shown = Request("connect"), Shown("")
    nth, _ = yield from recorder.before(task, request, shown, can_fail=False)
    ptrace.skip(task.tid, -errno.ECONNREFUSED)
    error = recorder.fail_in_an_outage(task, "ECONNREFUSED")
    recorder.record(task, request, Answer(error), shown, nth, error=error)


def _on_a_socket_file(
    recorder: Recorder, task: Task, spec: Spec, arguments: Entry, path: str, ruling: Ruling
) -> Script:
    """Runs and records a bind or connect on a socket file in the sandbox."""
    file = recorder.sandbox.name_of(path)
    recorder.lose(task.worker)
    nth, _ = yield from recorder.before(task, Request(spec.name), Shown(file))
    result = yield from run_as_ruled(task.tid, ruling, arguments)
    created, inode = spec.name == "bind" and result >= 0, Located(path, path).inode()
    if created:
        recorder.bound[socket_of(task, arguments)] = file
        recorder.clock.created(inode)
    label = recorder.label(inode, new=created)
    recorder.record(task, Request(spec.name), outcome(result), Shown(file, writes=created), nth, inode=label)


def _on_a_machine_wide_name(
    host: Host, recorder: Recorder, task: Task, spec: Spec, arguments: Entry, address: Address
) -> Script:
    """Runs and records a bind or connect on a port or an abstract socket name.

    Those names are shared by the whole machine, and so by schedules that run in parallel. This schedule therefore first
    waits until no other schedule is using any such name.
    """
    shown = recorder.sandbox.shorten(address.name)
    if recorder.turn is None:
        recorder.turn = acquire_port_mutex(host.wait)
    recorder.lose(task.worker)
    nth, _ = yield from recorder.before(task, Request(spec.name), Shown("", shown))
    ruling = host.guard.network.rule_on(task.tid, spec, arguments)
    result = yield from run_as_ruled(task.tid, ruling or Ruling(), arguments)
    if spec.name == "bind":
        host.machine_wide_names.add(address.name)
        if result >= 0:
            recorder.bound[socket_of(task, arguments)] = shown
        elif result == -errno.EADDRINUSE and shown not in recorder.bound.values():
            host.blind_spots.note(_TAKEN_NAME, shown, task.tid)
    recorder.record(task, Request(spec.name), outcome(result), Shown("", shown), nth)
