"""Handles the requests that a worker sends to the lock's server, such as Redis. It can be paused before each one.

A single write or send may carry several requests. The tracer then makes the thread repeat the system call, sending one
request each time. In the end the call returns the total length, as if it had sent everything at once.
"""

import errno
import struct
import sys
from collections.abc import Generator
from functools import partial
from itertools import accumulate

from lockfuzz.data.exchange import Answer, Request, outcome
from lockfuzz.data.history import Syscall
from lockfuzz.world.confinement.ruling import Ruling, run_as_ruled
from lockfuzz.world.file_calls import Running
from lockfuzz.world.intercept.stores import StorePoints
from lockfuzz.world.intercept.table import MOST_BUFFERS
from lockfuzz.world.kernel import ptrace
from lockfuzz.world.kernel.syscalls import Spec
from lockfuzz.world.record.trace import Shown
from lockfuzz.world.scene import Scene
from lockfuzz.world.service import ServerRequest, Service
from lockfuzz.world.state.tasks import Entry, Script, Step, Task

SENDS = ("write", "writev", "sendto", "sendmsg")
# Most requests end within this many bytes, so a long pipeline need not be read whole for each of them.
_FIRST_BYTES = 4096
_IOVEC_BYTES = 16  # A struct iovec has this size. It holds the address and the length of one buffer.
_MSG_IOV_OFFSET = 16  # At this offset, a struct msghdr has the address of its iovecs, and then their number.

Buffers = list[tuple[int, int]]  # Each pair is the address and the length of a buffer in the worker's memory.


def request_call(scene: Scene, service: Service, task: Task, spec: Spec, entry: Entry, socket: str) -> Script:
    """Sends the next request in a write or send to the lock's server. If more follow, the thread repeats the call."""
    tid, arguments = task.tid, entry[1:]
    (earlier, sent), task.partly_sent = task.partly_sent, ((), 0)
    sent = sent if earlier == entry else 0
    buffers = _buffers_of(tid, spec, arguments)
    # A client may send a request without awaiting the last reply, so let the database server finish its work first.
    if service.medium.has_stores and service.busy():
        yield Step.GIVE_WAY
    for most in (_FIRST_BYTES, sys.maxsize):
        text = b"".join(ptrace.read(tid, address, size) for address, size in _slice(buffers, sent, most) if size)
        request = service.request_in(socket, text)
        if len(text) < most or not request or request.length:
            break
    if request is None and not sent:
        return
    length = request.length if request else 0
    part = _slice(buffers, sent, length or sys.maxsize)
    sending = _send_part(tid, spec, arguments, buffers, part)
    result = yield from _send_as_a_pause_point(scene, service, task, request, sending) if request else sending
    if result is None:
        ptrace.skip(tid, sent or -errno.EINTR)
    elif length and result == length:
        task.partly_sent = entry, sent + length
        ptrace.rewind(tid, entry[0], arguments[0])
    elif sent:
        ptrace.set_result(tid, sent + max(0, result))


def _send_as_a_pause_point(
    scene: Scene, service: Service, task: Task, request: ServerRequest, sending: Running
) -> Generator[Step, int, int | None]:
    """Returns the result of the system call, or None if the call is interrupted before it sends anything."""
    typed = Request("send", flags=request.only_reads, process=task.process.number)
    shown = Shown(request.command, request.text)
    nth, error = yield from scene.recorder.before(task, typed, shown)
    assert task.worker
    if error == "EINTR":
        scene.recorder.record(task, typed, Answer(error), shown, nth, error=error)
        return None
    scene.sockets.settle_request(service)
    may_renew = task.worker.holds and not request.is_private and not (task.call and task.call.kind == "release")
    revision = service.revision() if may_renew else None
    if error:
        service.lose_next_message(task.worker.name, error)
    if scene.hears_the_server:
        service.busy()  # This passes on the reply to the last request.
    stores = StorePoints(scene.recorder, task, request)
    service.follow_stores(task.worker.name, stores.pause_at, stores.reach)
    result = yield from sending
    scene.recorder.record(
        task, typed, outcome(result), shown, nth, error=error, is_private=request.is_private, subject=request.subject
    )
    if revision is not None:
        scene.sockets.watch(scene.recorder.syscalls[-1], revision, task.woke)
    if scene.hears_the_server:
        service.listen(task.worker.name, partial(_hear, scene.recorder.syscalls[-1]))
    stores.begin()
    return result


def _hear(request: Syscall, reply: Answer) -> None:
    request.answer, request.result = reply, reply.data


def _buffers_of(tid: int, spec: Spec, arguments: Entry) -> Buffers:
    if spec.kernel_name in ("write", "sendto"):
        return [(arguments[1], arguments[2])]
    table, count = _iovec_array(tid, spec, arguments)
    return [ptrace.read_pair(tid, table + _IOVEC_BYTES * number) for number in range(min(count, MOST_BUFFERS))]


def _iovec_array(tid: int, spec: Spec, arguments: Entry) -> tuple[int, int]:
    if spec.kernel_name == "writev":
        return arguments[1], arguments[2]
    return ptrace.read_pair(tid, arguments[1] + _MSG_IOV_OFFSET)


def _slice(buffers: Buffers, offset: int, length: int) -> Buffers:
    """Returns the buffers, cut down so that together they cover `length` bytes of their data from `offset` on."""
    part = []
    for (address, size), start in zip(buffers, accumulate((size for _, size in buffers), initial=0), strict=False):
        first, end = (max(0, min(size, each - start)) for each in (offset, offset + length))
        part.append((address + first, end - first))
    return part


def _send_part(tid: int, spec: Spec, arguments: Entry, buffers: Buffers, part: Buffers) -> Running:
    if part == buffers:
        return (yield Step.RUN)
    if spec.kernel_name in ("write", "sendto"):
        return (yield from run_as_ruled(tid, Ruling(arguments=tuple(enumerate(part[0], 1))), arguments))
    table = _iovec_array(tid, spec, arguments)[0]
    ptrace.write(tid, table, _packed(part))
    result = yield Step.RUN
    ptrace.write(tid, table, _packed(buffers))
    return result


def _packed(buffers: Buffers) -> bytes:
    return b"".join(struct.pack("qq", *buffer) for buffer in buffers)
