"""Models the NFS mount as a whole, and handles the system calls that name their file by a descriptor."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from lockfuzz.data.history import SENT_TWICE, SHORT_WRITE, BlindSpot, Event, Syscall
from lockfuzz.data.names import stable_name
from lockfuzz.world.clock import SECOND
from lockfuzz.world.containers import PidNamespace
from lockfuzz.world.file_calls import Description, FileCall, Perform, Running, Sign
from lockfuzz.world.host import Host
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.recorder import Recorder
from lockfuzz.world.storage.nfs.client import CachedFile, Client, UnsentWrites
from lockfuzz.world.storage.nfs.locks import LockManager
from lockfuzz.world.storage.nfs.names import NamedCall, answer, answer_a_stat, is_forced_to_ask
from lockfuzz.world.storage.nfs.server import Attributes, Handle, Server
from lockfuzz.world.storage.real_file import RealFile
from lockfuzz.world.tasks import Step, Worker

_WRITE_BACK = 30 * SECOND  # The client's kernel sends written data to the server by itself once the data is this old.
_WRITES_AT_ONCE = os.O_DSYNC | os.O_DIRECT
ONLY_ON_ONE_MACHINE = BlindSpot(
    "a socket, pipe, watch or mapped file under nfs", advice="None of those reaches another machine."
)
IN_A_LOCAL_FOLDER = BlindSpot(
    "a file in a temporary or runtime folder under nfs",
    advice="Each machine has such a folder of its own, so keep the lock's files in the shared folder.",
)


class MountOptions(NamedTuple):
    version: int
    # This is False for the mount option nolock, with which each machine grants locks by itself.
    has_locks: bool = True


class Mount:
    """Passes each system call on the sandbox's files through the NFS client of the calling worker's machine."""

    def __init__(self, host: Host, recorder: Recorder, options: MountOptions) -> None:
        self._host, self._recorder, self._clock, self._options = host, recorder, recorder.clock, options
        self._server = Server(host.sandbox.box, recorder.clock)
        self._clients: dict[PidNamespace | None, Client] = {}
        self._locks = LockManager(self._openers, has_locks=options.has_locks)
        # This maps each file in a folder that machines do not share, such as /tmp, to the first machine that used it.
        self._local_files: dict[str, Client] = {}
        # This is True during a system call for which a real file's content is swapped for one machine's cached view.
        self._is_showing = False

    def run(self, call: FileCall, perform: Perform) -> Running:
        assert call.task.worker
        while self._is_showing:
            yield Step.GIVE_WAY
        self.end_a_step()
        client = self._client_of(call.task.worker)
        client.is_cut_off = False
        self._note_a_local_file(call, client)
        if call.error not in ("", SHORT_WRITE, SENT_TWICE) and call.name != "close":
            return (yield from perform(call))
        if call.file.is_by_name:
            named = NamedCall(
                call, client, self._server, self._options.version, lambda file: self._is_open(client, file)
            )
            return (yield from named.run(perform))
        file = self._server.look(call.file.handle)
        if file and (file.is_a_folder or stat.S_ISREG(file.status.st_mode)):
            return (yield from self._on_a_descriptor(call, perform, client, file))
        return (yield from perform(call))

    def note(self, syscall: Syscall) -> None:
        if syscall.name in ("bind", "watch", "mknod") and not syscall.error:
            self._host.blind_spots.note(ONLY_ON_ONE_MACHINE, syscall.file or syscall.other)

    def end_a_step(self) -> None:
        """Flushes each NFS client's old buffered writes to the server, and cleans up after files that it has closed.

        This looks for closed files itself because an exec or the death of a process also closes descriptors, with no
        call to `close`.
        """
        self._locks.forget_the_closed()
        for client in self._clients.values():
            for handle, unsent in list(client.unsent.items()):
                is_due = self._clock.now - unsent.since > _WRITE_BACK and not client.is_cut_off
                if is_due or not self._is_open(client, handle):
                    client.send_writes(handle)
            client.lost_locks = {handle for handle in client.lost_locks if self._is_open(client, handle)}
            for handle in [each for each in client.silly_renamed if not self._is_open(client, each)]:
                self._server.remove(client.silly_renamed.pop(handle))

    def complete(self, event: Event) -> None:
        if self._recorder.mapped or any(file.name.endswith("-shm") for file in event.files):
            self._host.blind_spots.note(ONLY_ON_ONE_MACHINE, "a mapped file")

    def sync_everything(self) -> None:
        for client in self._clients.values():
            for handle in list(client.unsent):
                client.send_writes(handle)

    def describe(self, sign: Sign) -> Description:
        files = (self._server.look(path) for path, _ in sorted(self._host.sandbox.files()))
        folder = self._server.look(self._host.sandbox.locks)
        versions = "".join(sign(each.handle_and_version) for each in (folder, *files) if each)
        return Description(f"nfs {self._options}", versions)

    def describe_machine(self, worker: str, sign: Sign) -> str:
        owner = next((each for each in reversed(self._recorder.workers.values()) if each.name == worker), None)
        client = owner and self._clients.get(owner.container)
        if not client:
            return ""
        parts = [f"{client.is_cut_off:d}{len(client.lost_locks)}{len(client.unsent)}"]
        parts += [each.kind for each in self._locks.unknown_to_the_kernel if each.client is client]
        for folder in client.files.values():
            names = {stable_name(self._host.sandbox.name_of(f"/{name}")): each for name, each in folder.names.items()}
            if names:
                parts.append(sign(folder.attributes.handle_and_version))
                parts += sorted(
                    name + (sign(client.files[handle].attributes.handle_and_version) if handle else "")
                    for name, handle in names.items()
                )
        return " ".join(parts)

    def close(self) -> None:
        for client in self._clients.values():
            for unsent in client.unsent.values():
                unsent.file.close()

    def cut_off(self, worker: Worker) -> bool:
        """Disconnects the worker's machine from the NFS server, so that other machines can take over its locks.

        The machine reconnects at its next system call on a file. Returns False, and leaves the machine connected, if it
        holds no lock on the server.
        """
        client = self._client_of(worker)
        inodes = {inode for pid in self._processes_of(client) for _, inode, _ in procfs.locks(pid)}
        files = (each.attributes for each in client.files.values() if each.attributes.handle.inode in inodes)
        client.is_cut_off = not all(map(self._locks.is_local, files))
        return client.is_cut_off

    def _note_a_local_file(self, call: FileCall, client: Client) -> None:
        """Reports that NFS cannot be checked if two simulated machines use the same file in a folder such as /tmp.

        Each real machine has its own /tmp, so a lock file there would exclude no other machine.
        """
        path, sandbox = call.file.path, self._host.sandbox
        if path.startswith(sandbox.local_folders) and self._local_files.setdefault(path, client) is not client:
            self._host.blind_spots.note(IN_A_LOCAL_FOLDER, sandbox.name_of(path), call.task.tid)

    def _client_of(self, worker: Worker) -> Client:
        if worker.container not in self._clients:
            self._clients[worker.container] = Client(self._server, self._clock, self._options.version, self._kept_open)
        return self._clients[worker.container]

    def _processes_of(self, client: Client) -> set[int]:
        workers = (each for each in self._recorder.workers.values() if self._clients.get(each.container) is client)
        return {task.pid for worker in workers for task in worker.tasks.values()}

    def _openers(self, handle: Handle) -> Iterator[tuple[Client, int, int]]:
        """Yields the client, the PID and the descriptor for each descriptor that any worker has open on the file."""
        for client in self._clients.values():
            for pid in sorted(self._processes_of(client)):
                for descriptor, path in procfs.open_files(pid).items():
                    file = self._host.sandbox.contains(path) and self._server.look(f"/proc/{pid}/fd/{descriptor}")
                    if file and file.handle == handle:
                        yield client, pid, descriptor

    def _kept_open(self, handle: Handle) -> str:
        return next((f"/proc/{pid}/fd/{descriptor}" for _, pid, descriptor in self._openers(handle)), "")

    def _is_open(self, client: Client, handle: Handle) -> bool:
        return any(each is client for each, _, _ in self._openers(handle))

    def _on_a_descriptor(self, call: FileCall, perform: Perform, client: Client, file: Attributes) -> Running:
        """Runs or answers a system call on an open file or folder as an NFS client would, and returns its result."""
        if call.request.is_about_a_lock:
            return (yield from self._lock(call, perform, client, file))
        if file.is_a_folder and call.name != "stat":
            if call.name == "listdir":
                client.note_a_listing(call.file.handle)
            return (yield from perform(call))
        if call.name in ("read", "write", "seek"):
            return (yield from self._on_the_cached_data(call, perform, client, file))
        is_a_close = call.name in ("close", "dup")
        error = 0 if is_a_close and not call.flags() & os.O_ACCMODE else self._send_writes(call, client, file.handle)
        if is_a_close:
            if call.name == "close" and error:
                yield Step.RUN
                ptrace.set_result(call.task.tid, -error)
                return -error
            if call.name == "close" and (self._options.version == 4 or call.flags() & os.O_ACCMODE):
                client.check(call.file.handle)
            return (yield from perform(call))
        if error and call.name == "fsync":
            return answer(call, -error, call.truth)
        if call.name == "stat":
            cached = self._unexpired(client, file)
            cached = None if is_forced_to_ask(call) or (cached and cached.lacks_an_attribute) else cached
            if cached and cached.attributes.version != self._version_now(call):
                return answer_a_stat(call, cached, "from its cache; on the server it has changed")
            if cached:
                return (yield from perform(call))
        if client.is_stale(file) and call.name != "fsync":
            return answer(call, -errno.ESTALE, "another machine has deleted the file")
        result = yield from perform(call)
        client.check(call.file.handle)
        return result

    def _version_now(self, call: FileCall) -> object:
        return (file := self._server.look(call.file.handle)) and file.version

    def _unexpired(self, client: Client, file: Attributes) -> CachedFile | None:
        cached = client.files.get(file.handle)
        return cached if cached and self._clock.now - cached.checked_at < cached.lasts else None

    def _send_writes(self, call: FileCall, client: Client, handle: Handle) -> int:
        """Flushes the NFS client's buffered writes for a file to the server, and notes the outcome in `call`.

        Returns an errno, or 0 for success.
        """
        unsent = client.unsent.get(handle)
        is_over_newer_data = unsent is not None and unsent.version != self._version_now(call)
        error = client.send_writes(handle)
        if error:
            call.truth = "its lock was lost" if error == errno.EIO else "another machine has deleted the file"
        elif unsent:
            call.writes, call.inode = True, handle.inode
            call.truth = (
                "its write reaches the server only now, and can overwrite another machine's"
                if is_over_newer_data
                else ""
            )
        return error

    def _lock(self, call: FileCall, perform: Perform, client: Client, file: Attributes) -> Running:
        """Handles flock or a record lock. Locking and unlocking send unsent writes, and locking expires the cache."""
        is_local, is_a_request = self._locks.is_local(file), call.request.takes_a_lock
        if not is_local and is_a_request:
            wrong_access = os.O_RDONLY if call.request.is_exclusive else os.O_WRONLY
            if call.name == "flock" and self._options.version == 4 and call.flags() & os.O_ACCMODE == wrong_access:
                return answer(call, -errno.EBADF, "on NFS 4, LOCK_EX needs a file open to write, and LOCK_SH to read")
            if client.is_stale(file):
                return answer(call, -errno.ESTALE, "another machine has deleted the file")
        if not call.request.tests_a_lock:
            self._send_writes(call, client, file.handle)
        result = yield from self._locks.run(call, perform, client, file)
        if result >= 0 and is_a_request and not file.is_a_folder:
            client.expire(file.handle)
        return result

    def _on_the_cached_data(self, call: FileCall, perform: Perform, client: Client, file: Attributes) -> Running:
        """Runs a read, write or seek on the file's content as this NFS client has cached it, and returns the result.

        For the duration of the system call, the real file's content is replaced with the cached content. Anything that
        the call writes is buffered in the client, to be sent to the server later.
        """
        cached = self._unexpired(client, file)
        if call.name != "write" and client.is_stale(file) and (not cached or cached.content is None):
            return answer(call, -errno.ESTALE, "another machine has deleted the file")
        if not cached or (call.name == "read" and cached.content is None):
            cached = client.check(call.file.handle)
        assert cached
        with closing(RealFile(call.file.handle)) as real:
            true, size = real.content(), cached.attributes.status.st_size
            if call.name == "read" and cached.content is None:
                cached.content, cached.lacks_an_attribute = true, self._options.version == 4
            view = client.view_of(cached, true[:size].ljust(size, b"\0"))
            if call.name == "read":
                call.truth = self._what_a_read_misses(client, cached, true)
            if view == true and call.name != "write":
                return (yield from perform(call))
            call.is_buffered, self._is_showing = call.name == "write", True
            try:
                with real.showing(view):
                    result = yield from perform(call)
                    piece = real.written_by(call, result) if call.is_buffered and result > 0 else None
            finally:
                self._is_showing = False
        if piece:
            if file.handle not in client.unsent:
                client.unsent[file.handle] = UnsentWrites(
                    RealFile(call.file.handle), self._clock.now, cached.attributes.version
                )
            client.unsent[file.handle].pieces.append(piece)
            if call.flags() & _WRITES_AT_ONCE and (error := self._send_writes(call, client, file.handle)):
                ptrace.set_result(call.task.tid, result := -error)
        return result

    def _what_a_read_misses(self, client: Client, cached: CachedFile, true: bytes) -> str:
        """Returns a note for the history on why a read does not see the latest data, or "" if it does."""
        if cached.content != true:
            return f"from its cache; the server has {len(true)} other bytes"
        writers = (each for each in self._clients.values() if each is not client)
        is_unsent = any(cached.attributes.handle in each.unsent for each in writers)
        return "another machine has written to it, and has not sent that yet" if is_unsent else ""
