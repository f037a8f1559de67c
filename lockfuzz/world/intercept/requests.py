"""Handles what a worker sends to the service, by whichever system call. Each request is a pause point."""

import errno
import struct
from collections.abc import Generator
from itertools import accumulate

from lockfuzz.world.kernel import ptrace
from lockfuzz.world.kernel.syscalls import Spec
from lockfuzz.world.recorder import Recorder, outcome
from lockfuzz.world.service import Service
from lockfuzz.world.tasks import Entry, Script, Step, Task, run_with

SENDS = ("write", "writev", "sendto", "sendmsg")
_MOST_BYTES = 4096  # that are looked at. The rest of a longer pipeline goes as one
_MOST_PIECES = 64
_PIECE = 16  # bytes: where it starts, and its length
_PIECES_IN_A_MESSAGE = 16  # the offset of where they are. Their number follows


def request_call(recorder: Recorder, service: Service, task: Task, spec: Spec, arguments: Entry, socket: str) -> Script:
    pieces = _pieces(task.tid, spec, arguments)
    sent = b""
    for start, length in pieces:
        if length > 0 and len(sent) < _MOST_BYTES:
            sent += ptrace.read(task.tid, start, min(length, _MOST_BYTES - len(sent)))
    request = service.request_in(socket, sent)
    if request is None:
        return
    nth, error = yield from recorder.before(task, "send", request.command)
    assert task.worker
    if error == "EINTR":
        ptrace.skip(task.tid, -errno.EINTR)
        recorder.record(task, "send", request.command, error, nth, detail=request.text, error=error)
        return
    recorder.settle_request(service)
    may_renew = task.worker.holds and not request.is_private and not (task.call and task.call.kind == "release")
    revision = service.revision() if may_renew else None
    if error:
        service.spoil(task.worker.name, error)
    length = request.length if len(pieces) < _MOST_PIECES else 0
    result = yield from _send_only(task.tid, spec, arguments, pieces, length)
    if revision is not None:
        recorder.watch_request(task, revision)
    recorder.record(
        task,
        "send",
        request.command,
        outcome(result),
        nth,
        detail=request.text,
        error=error,
        is_private=request.is_private,
    )


def _pieces(tid: int, spec: Spec, arguments: Entry) -> list[tuple[int, int]]:
    if spec.kernel_name in ("write", "sendto"):
        return [(arguments[1], arguments[2])]
    table, count = _table(tid, spec, arguments)
    return [ptrace.read_pair(tid, table + _PIECE * number) for number in range(min(count, _MOST_PIECES))]


def _table(tid: int, spec: Spec, arguments: Entry) -> tuple[int, int]:
    if spec.kernel_name == "writev":
        return arguments[1], arguments[2]
    return ptrace.read_pair(tid, arguments[1] + _PIECES_IN_A_MESSAGE)


def _send_only(
    tid: int, spec: Spec, arguments: Entry, pieces: list[tuple[int, int]], length: int
) -> Generator[Step, int, int]:
    """A socket may always take less than it is given. The client then sends the rest, which is its next request."""
    if not length:
        return (yield Step.RUN)
    if spec.kernel_name in ("write", "sendto"):
        return (yield from run_with(tid, 2, length, arguments))
    table, starts = _table(tid, spec, arguments)[0], accumulate((size for _, size in pieces), initial=0)
    shortened = [(at, max(0, min(size, length - start))) for (at, size), start in zip(pieces, starts, strict=False)]
    ptrace.write(tid, table, _packed(shortened))
    result = yield Step.RUN
    ptrace.write(tid, table, _packed(pieces))
    return result


def _packed(pieces: list[tuple[int, int]]) -> bytes:
    return b"".join(struct.pack("qq", *piece) for piece in pieces)
