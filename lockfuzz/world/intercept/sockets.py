"""Handles the system calls on sockets. A socket's name or port can be a lock, and a connection can lead to a server."""

import errno
import time

from lockfuzz.data.exchange import Answer, Request, outcome
from lockfuzz.data.history import OUTAGE, BlindSpot
from lockfuzz.world.confinement.network import Address, address_at
from lockfuzz.world.confinement.ruling import Ruling, run_as_ruled, script_for
from lockfuzz.world.intercept.port_mutex import acquire_port_mutex
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import Spec, as_int
from lockfuzz.world.record.trace import Shown
from lockfuzz.world.scene import Scene
from lockfuzz.world.state.paths import Located, locate
from lockfuzz.world.state.tasks import Entry, Script, Task

_TAKEN_NAME = BlindSpot("a port or socket name that a process outside the run is using", outlasts=True)
_SECONDS_FOR_AN_ALLOWED_SERVER = 10


def socket_call(scene: Scene, task: Task, spec: Spec, arguments: Entry) -> Script | None:
    network, tid = scene.guard.network, task.tid
    # With SO_REUSEADDR, several processes can bind one port, and the first to listen wins it.
    if spec.name == "listen":
        name = scene.sockets.bound.get(socket_of(task, arguments))
        return None if name is None else scene.recorder.as_point(task, spec.name, Shown("", name))
    address = address_at(tid, *arguments[1:3])
    if address is None:
        return None
    if network.service and network.is_the_service(address) and task.worker:
        if task.worker.has_an_outage:
            return _refuse_in_an_outage(scene, task)
        scene.sockets.sessions.add(socket_of(task, arguments))
        network.service.expect(task.worker.name)
        return None
    if spec.name == "connect" and network.allows(address):
        scene.sockets.allowed.add(socket_of(task, arguments))
        scene.recorder.lose(task.worker)
        task.awaits_server_until = time.monotonic() + _SECONDS_FOR_AN_ALLOWED_SERVER
        return None
    is_udp = spec.name == "connect" and procfs.protocol_of(tid, as_int(arguments[0])).startswith("UDP")
    if is_udp or network.is_no_part_of_a_lock(address):
        return script_for(tid, network.rule_on(tid, spec, arguments), arguments)
    if not address.name.startswith("/"):
        return _on_a_machine_wide_name(scene, task, spec, arguments, address)
    # For a bind, `rule_on` may start redirecting the path into the sandbox, so it must come before `sandbox_path_of`.
    ruling = network.rule_on(tid, spec, arguments) or Ruling()
    path = network.sandbox_path_of(tid, address) or address.name
    if scene.sandbox.contains(path):
        return _on_a_socket_file(scene, task, spec, arguments, path, ruling)
    return script_for(tid, ruling, arguments)


def close_socket(scene: Scene, task: Task, what: str) -> Script | None:
    """Makes the closing of a bound socket a pause point."""
    recorder, bound = scene.recorder, scene.sockets.bound
    if what in scene.sockets.sessions and recorder.trace and recorder.trace.is_whole:
        recorder.lose(task.worker)
    return recorder.as_point(task, "close", Shown("", bound[what])) if what in bound else None


def socket_of(task: Task, arguments: Entry) -> str:
    return locate(task.tid, (0, None), arguments).path


def note_who_waits_for_a_server(scene: Scene, task: Task, spec: Spec, arguments: Entry) -> None:
    """A server given to --allow replies in real time, so a thread that blocks just after using one is not idle."""
    if spec.family == "send" or spec.name in ("write", "read"):
        if socket_of(task, arguments) in scene.sockets.allowed:
            task.awaits_server_until = time.monotonic() + _SECONDS_FOR_AN_ALLOWED_SERVER
    elif spec.family in ("file", "sleep"):
        task.awaits_server_until = 0


def _refuse_in_an_outage(scene: Scene, task: Task) -> Script:
    request, shown = Request("connect"), Shown("")
    nth, _ = yield from scene.recorder.before(task, request, shown, can_fail=False)
    ptrace.skip(task.tid, -errno.ECONNREFUSED)
    error = task.fail_with("ECONNREFUSED", OUTAGE)
    scene.recorder.record(task, request, Answer(error), shown, nth, error=error)


def _on_a_socket_file(scene: Scene, task: Task, spec: Spec, arguments: Entry, path: str, ruling: Ruling) -> Script:
    file = scene.sandbox.name_of(path)
    scene.recorder.lose(task.worker)
    nth, _ = yield from scene.recorder.before(task, Request(spec.name), Shown(file))
    result = yield from run_as_ruled(task.tid, ruling, arguments)
    created, inode = spec.name == "bind" and result >= 0, Located(path, path).inode()
    if created:
        scene.sockets.bound[socket_of(task, arguments)] = file
        scene.clock.files.created(inode)
    label = scene.recorder.label(inode, new=created)
    scene.recorder.record(task, Request(spec.name), outcome(result), Shown(file, writes=created), nth, inode=label)


def _on_a_machine_wide_name(scene: Scene, task: Task, spec: Spec, arguments: Entry, address: Address) -> Script:
    """Runs and records a bind or connect on a port or an abstract socket, with which parallel schedules take turns."""
    shown = scene.sandbox.shorten(address.name)
    if scene.sockets.turn is None:
        scene.sockets.turn = acquire_port_mutex(scene.host.wait)
    scene.recorder.lose(task.worker)
    nth, _ = yield from scene.recorder.before(task, Request(spec.name), Shown("", shown))
    ruling = scene.guard.network.rule_on(task.tid, spec, arguments)
    result = yield from run_as_ruled(task.tid, ruling or Ruling(), arguments)
    if spec.name == "bind":
        if result >= 0:
            scene.sockets.bound[socket_of(task, arguments)] = shown
        elif result == -errno.EADDRINUSE and shown not in scene.sockets.bound.values():
            scene.blind_spots.note(_TAKEN_NAME, shown, task.tid)
    scene.recorder.record(task, Request(spec.name), outcome(result), Shown("", shown), nth)
