"""Passes each system call on the sandbox's files through the NFS client of the calling worker's machine."""

import stat
from collections.abc import Iterator
from typing import NamedTuple

from lockfuzz.data.history import SENT_TWICE, SHORT_WRITE, BlindSpot, Event, Syscall
from lockfuzz.world.file_calls import FileCall, Perform, Running
from lockfuzz.world.kernel import procfs
from lockfuzz.world.scene import Scene
from lockfuzz.world.state.containers import PidNamespace
from lockfuzz.world.state.tasks import Step, Worker
from lockfuzz.world.storage.nfs.client import Client
from lockfuzz.world.storage.nfs.descriptors import DescriptorCall
from lockfuzz.world.storage.nfs.locks import LockManager
from lockfuzz.world.storage.nfs.names import NamedCall
from lockfuzz.world.storage.nfs.server import Handle, Server

_ONLY_ON_ONE_MACHINE = BlindSpot(
    "a socket, pipe, watch or mapped file under nfs", advice="None of those reaches another machine."
)
_IN_A_LOCAL_FOLDER = BlindSpot(
    "a file in a temporary or runtime folder under nfs",
    advice="Each machine has such a folder of its own, so keep the lock's files in the shared folder.",
)


class MountOptions(NamedTuple):
    version: int
    has_locks: bool = True  # False for the mount option nolock, with which each machine grants locks by itself.


class Mount:
    def __init__(self, scene: Scene, options: MountOptions) -> None:
        self._scene = scene
        self._server = Server(scene.sandbox.box, scene.clock, options.version)
        self._clients: dict[PidNamespace | None, Client] = {}
        self._locks = LockManager(self._openers, has_locks=options.has_locks)
        # The first machine to use each file in a folder that machines do not share, such as /tmp.
        self._local_files: dict[str, Client] = {}

    def run(self, call: FileCall, perform: Perform) -> Running:
        assert call.task.worker
        while self._server.is_showing:
            yield Step.GIVE_WAY
        self.end_a_step()
        client = self._client_of(call.task.worker)
        client.is_cut_off = False
        self._note_a_local_file(call, client)
        if call.error not in ("", SHORT_WRITE, SENT_TWICE) and call.name != "close":
            return (yield from perform(call))
        if call.file.is_by_name:
            return (yield from NamedCall(call, perform, client).run())
        file = self._server.look(call.file.handle)
        if file and (file.is_a_folder or stat.S_ISREG(file.status.st_mode)):
            rivals = [each for each in self._clients.values() if each is not client]
            return (yield from DescriptorCall(call, perform, client, file).run(self._locks, rivals))
        return (yield from perform(call))

    def note(self, syscall: Syscall) -> None:
        if syscall.name in ("bind", "watch", "mknod") and not syscall.error:
            self._scene.blind_spots.note(_ONLY_ON_ONE_MACHINE, syscall.file or syscall.other)

    def end_a_step(self) -> None:
        self._locks.forget_the_closed()
        for client in self._clients.values():
            client.end_a_step()

    def complete(self, event: Event) -> None:
        if self._scene.mapped or any(file.name.endswith("-shm") for file in event.files):
            self._scene.blind_spots.note(_ONLY_ON_ONE_MACHINE, "a mapped file")

    def sync_everything(self) -> None:
        for client in self._clients.values():
            for handle in list(client.unsent):
                client.send_writes(handle)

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
        """Each real machine has its own /tmp, so a lock file there would exclude no other machine."""
        path, sandbox = call.file.path, self._scene.sandbox
        if path.startswith(sandbox.local_folders) and self._local_files.setdefault(path, client) is not client:
            self._scene.blind_spots.note(_IN_A_LOCAL_FOLDER, sandbox.name_of(path), call.task.tid)

    def _client_of(self, worker: Worker) -> Client:
        if worker.container not in self._clients:
            self._clients[worker.container] = Client(self._server, self._openers)
        return self._clients[worker.container]

    def _processes_of(self, client: Client) -> set[int]:
        workers = (each for each in self._scene.pids.workers.values() if self._clients.get(each.container) is client)
        return {task.pid for worker in workers for task in worker.tasks.values()}

    def _openers(self, handle: Handle) -> Iterator[tuple[Client, int, int]]:
        for client in self._clients.values():
            for pid in sorted(self._processes_of(client)):
                for descriptor, path in procfs.open_files(pid).items():
                    file = self._scene.sandbox.contains(path) and self._server.look(f"/proc/{pid}/fd/{descriptor}")
                    if file and file.handle == handle:
                        yield client, pid, descriptor
