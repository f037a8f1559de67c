"""Handles what a worker sends to the service, by whichever system call. Each request is a pause point.

One system call may carry several requests. The thread then makes it again for each of them, and gets the sum of their
lengths as its result, so that it sees what one plain send would have given.
"""

import errno
import struct
import sys
from collections.abc import Generator
from itertools import accumulate

from lockfuzz.world.confinement.ruling import Ruling, run_as_ruled
from lockfuzz.world.intercept.stores import StorePoints
from lockfuzz.world.kernel import ptrace
from lockfuzz.world.kernel.syscalls import Spec
from lockfuzz.world.recorder import Recorder, outcome
from lockfuzz.world.service import ServerRequest, Service
from lockfuzz.world.tasks import Entry, Script, Step, Task

SENDS = ("write", "writev", "sendto", "sendmsg")
_MOST_BYTES = 4096  # that are looked at. What follows a longer request goes with it
_MOST_PIECES = 64
_PIECE = 16  # bytes: where it starts, and its length
_PIECES_IN_A_MESSAGE = 16  # the offset of where they are. Their number follows

Pieces = list[tuple[int, int]]  # Each has an address and a length.
Sending = Generator[Step, int, int]


def request_call(recorder: Recorder, service: Service, task: Task, spec: Spec, entry: Entry, socket: str) -> Script:
    tid, arguments = task.tid, entry[1:]
    (earlier, sent), task.partly_sent = task.partly_sent, ((), 0)
    sent = sent if earlier == entry else 0
    pieces = _pieces(tid, spec, arguments)
    text = b"".join(ptrace.read(tid, *piece) for piece in _part(pieces, sent, _MOST_BYTES) if piece[1])
    if service.medium.has_stores and service.busy():  # In a pipeline, the server may still be at the last request.
        yield Step.GIVE_WAY
    request = service.request_in(socket, text)
    if request is None and not sent:
        return
    length = request.length if request and len(pieces) < _MOST_PIECES else 0
    sending = _send_part(tid, spec, arguments, pieces, _part(pieces, sent, length or sys.maxsize))
    result = yield from _as_a_point(recorder, service, task, request, sending) if request else sending
    if result is None:
        ptrace.skip(tid, sent or -errno.EINTR)
    elif length and result == length:
        task.partly_sent = entry, sent + length
        ptrace.rewind(tid, entry[0], arguments[0])
    elif sent:
        ptrace.set_result(tid, sent + max(0, result))


def _as_a_point(
    recorder: Recorder, service: Service, task: Task, request: ServerRequest, sending: Sending
) -> Generator[Step, int, int | None]:
    """Return the result of sending, or None if the call is interrupted before that."""
    nth, error = yield from recorder.before(task, "send", request.command)
    assert task.worker
    if error == "EINTR":
        recorder.record(task, "send", request.command, error, nth, detail=request.text, error=error)
        return None
    recorder.settle_request(service)
    may_renew = task.worker.holds and not request.is_private and not (task.call and task.call.kind == "release")
    revision = service.revision() if may_renew else None
    if error:
        service.spoil(task.worker.name, error)
    stores = StorePoints(recorder, task, request.command)
    service.follow_stores(task.worker.name, stores.pause_at, stores.reach)
    result = yield from sending
    if revision is not None:
        recorder.watch_request(task, revision)
    said, is_private = outcome(result), request.is_private
    recorder.record(task, "send", request.command, said, nth, detail=request.text, error=error, is_private=is_private)
    stores.begin()
    return result


def _pieces(tid: int, spec: Spec, arguments: Entry) -> Pieces:
    if spec.kernel_name in ("write", "sendto"):
        return [(arguments[1], arguments[2])]
    table, count = _table(tid, spec, arguments)
    return [ptrace.read_pair(tid, table + _PIECE * number) for number in range(min(count, _MOST_PIECES))]


def _table(tid: int, spec: Spec, arguments: Entry) -> tuple[int, int]:
    if spec.kernel_name == "writev":
        return arguments[1], arguments[2]
    return ptrace.read_pair(tid, arguments[1] + _PIECES_IN_A_MESSAGE)


def _part(pieces: Pieces, offset: int, length: int) -> Pieces:
    """The same pieces, cut down to so many bytes from this offset."""
    part = []
    for (address, size), start in zip(pieces, accumulate((size for _, size in pieces), initial=0), strict=False):
        first, end = (max(0, min(size, each - start)) for each in (offset, offset + length))
        part.append((address + first, end - first))
    return part


def _send_part(tid: int, spec: Spec, arguments: Entry, pieces: Pieces, part: Pieces) -> Sending:
    if part == pieces:
        return (yield Step.RUN)
    if spec.kernel_name in ("write", "sendto"):
        return (yield from run_as_ruled(tid, Ruling(arguments=tuple(enumerate(part[0], 1))), arguments))
    table = _table(tid, spec, arguments)[0]
    ptrace.write(tid, table, _packed(part))
    result = yield Step.RUN
    ptrace.write(tid, table, _packed(pieces))
    return result


def _packed(pieces: Pieces) -> bytes:
    return b"".join(struct.pack("qq", *piece) for piece in pieces)
