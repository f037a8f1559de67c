"""Handles the system calls that name their file by a descriptor."""

import errno
import os
from contextlib import closing

from lockfuzz.world.file_calls import FileCall, Perform, Running
from lockfuzz.world.kernel import ptrace
from lockfuzz.world.state.tasks import Step
from lockfuzz.world.storage.nfs.client import CachedFile, Client, UnsentWrites
from lockfuzz.world.storage.nfs.locks import LockManager
from lockfuzz.world.storage.nfs.names import answer, answer_a_stat, is_forced_to_ask
from lockfuzz.world.storage.nfs.server import Attributes
from lockfuzz.world.storage.real_file import RealFile

_WRITES_AT_ONCE = os.O_DSYNC | os.O_DIRECT
_DELETED = "another machine has deleted the file"


class DescriptorCall:
    def __init__(self, call: FileCall, perform: Perform, client: Client, file: Attributes) -> None:
        self._call, self._perform, self._client, self._file = call, perform, client, file
        self._server = client.server

    def run(self, locks: LockManager, rivals: list[Client]) -> Running:
        call, client = self._call, self._client
        if call.request.is_about_a_lock:
            return self._lock(locks)
        if self._file.is_a_folder and call.name != "stat":
            if call.name == "listdir":
                client.note_a_listing(call.file.handle)
            return self._perform(call)
        if call.name in ("read", "write", "seek"):
            return self._on_the_cached_data(rivals)
        return self._close() if call.name in ("close", "dup") else self._on_the_server()

    def _close(self) -> Running:
        call = self._call
        error = self._send_writes() if call.flags() & os.O_ACCMODE else 0
        if call.name == "close" and error:
            yield Step.RUN
            ptrace.set_result(call.task.tid, -error)
            return -error
        if call.name == "close" and (self._server.version == 4 or call.flags() & os.O_ACCMODE):
            self._client.check(call.file.handle)
        return (yield from self._perform(call))

    def _on_the_server(self) -> Running:
        call, client = self._call, self._client
        if (error := self._send_writes()) and call.name == "fsync":
            return answer(call, -error, call.truth)
        cached = client.unexpired(self._file.handle)
        if call.name == "stat" and cached and not (cached.lacks_an_attribute or is_forced_to_ask(call)):
            if cached.attributes.version != self._version_now():
                return answer_a_stat(call, cached, "from its cache; on the server it has changed")
            return (yield from self._perform(call))
        if self._server.is_stale(self._file) and call.name != "fsync":
            return answer(call, -errno.ESTALE, _DELETED)
        result = yield from self._perform(call)
        client.check(call.file.handle)
        return result

    def _version_now(self) -> object:
        return (file := self._server.look(self._call.file.handle)) and file.version

    def _send_writes(self) -> int:
        """Notes the outcome in the call, and returns an errno, or 0 for success."""
        call, handle = self._call, self._file.handle
        if handle not in self._client.unsent:
            return 0
        is_late = self._client.unsent[handle].version != self._version_now()
        if error := self._client.send_writes(handle):
            call.truth = "its lock was lost" if error == errno.EIO else _DELETED
        else:
            call.writes, call.inode = True, handle.inode
            call.truth = "its write reaches the server only now, and can overwrite another machine's" if is_late else ""
        return error

    def _lock(self, locks: LockManager) -> Running:
        """Locking and unlocking send unsent writes, and locking expires the cache."""
        call, file = self._call, self._file
        if call.request.takes_a_lock and not locks.is_local(file):
            wrong_access = os.O_RDONLY if call.request.is_exclusive else os.O_WRONLY
            if call.name == "flock" and self._server.version == 4 and call.flags() & os.O_ACCMODE == wrong_access:
                return answer(call, -errno.EBADF, "on NFS 4, LOCK_EX needs a file open to write, and LOCK_SH to read")
            if self._server.is_stale(file):
                return answer(call, -errno.ESTALE, _DELETED)
        if not call.request.tests_a_lock:
            self._send_writes()
        result = yield from locks.run(call, self._perform, self._client, file)
        if result >= 0 and call.request.takes_a_lock and not file.is_a_folder:
            self._client.expire(file.handle)
        return result

    def _on_the_cached_data(self, rivals: list[Client]) -> Running:
        """During the call, the real file has the content that the client has cached. A write stays in the client."""
        call, client, handle = self._call, self._client, self._file.handle
        cached = client.unexpired(handle)
        if call.name != "write" and self._server.is_stale(self._file) and (not cached or cached.content is None):
            return answer(call, -errno.ESTALE, _DELETED)
        if not cached or (call.name == "read" and cached.content is None):
            cached = client.check(call.file.handle)
        assert cached
        with closing(RealFile(call.file.handle)) as real:
            true, size = real.content(), cached.attributes.status.st_size
            if call.name == "read":
                if cached.content is None:
                    cached.content, cached.lacks_an_attribute = true, self._server.version == 4
                call.truth = _what_a_read_misses(cached, true, rivals)
            view = client.view_of(cached, true[:size].ljust(size, b"\0"))
            if view == true and call.name != "write":
                return (yield from self._perform(call))
            call.is_buffered = call.name == "write"
            with self._server.showing(real, view):
                result = yield from self._perform(call)
                piece = real.written_by(call, result) if call.is_buffered and result > 0 else None
        if piece:
            if handle not in client.unsent:
                file, now = RealFile(call.file.handle), self._server.clock.now
                client.unsent[handle] = UnsentWrites(file, now, cached.attributes.version)
            client.unsent[handle].pieces.append(piece)
            if call.flags() & _WRITES_AT_ONCE and (error := self._send_writes()):
                ptrace.set_result(call.task.tid, result := -error)
        return result


def _what_a_read_misses(cached: CachedFile, true: bytes, rivals: list[Client]) -> str:
    if cached.content != true:
        return f"from its cache; the server has {len(true)} other bytes"
    is_unsent = any(cached.attributes.handle in each.unsent for each in rivals)
    return "another machine has written to it, and has not sent that yet" if is_unsent else ""
