"""Handles the system calls that name their file by a path, which an NFS client first looks up in its cache of names."""

import errno
import os
import stat

from lockfuzz.data.constants import O_TMPFILE
from lockfuzz.data.exchange import MAKE_A_FILE, ONLY_LOOK, REMOVE_A_NAME
from lockfuzz.data.history import SENT_TWICE
from lockfuzz.world.confinement.effects import follows_last_link
from lockfuzz.world.confinement.ruling import on_another_path
from lockfuzz.world.file_calls import FileCall, Perform, Running
from lockfuzz.world.kernel import ptrace
from lockfuzz.world.state.paths import Located
from lockfuzz.world.storage.nfs.client import CachedFile, Client
from lockfuzz.world.storage.nfs.server import Handle

_RENAME_NOREPLACE = 1
_FORCE_SYNC = 0x2000  # AT_STATX_FORCE_SYNC, with which statx bypasses the cache and asks the server.


def answer(call: FileCall, result: int, truth: str = "") -> int:
    """Gives the call this result without making it. `truth` says why a local disk would give another."""
    ptrace.skip(call.task.tid, result)
    call.truth = truth
    return result


def answer_a_stat(call: FileCall, cached: CachedFile, truth: str) -> int:
    for_stat, for_statx = cached.answers
    buffer = call.arguments[call.spec.argument]
    ptrace.write(call.task.tid, buffer, for_statx if call.spec.kernel_name == "statx" else for_stat)
    call.inode = cached.attributes.handle.inode
    return answer(call, 0, truth)


def is_forced_to_ask(call: FileCall) -> bool:
    return call.spec.kernel_name == "statx" and bool(call.arguments[2] & _FORCE_SYNC)


class NamedCall:
    def __init__(self, call: FileCall, perform: Perform, client: Client) -> None:
        self._call, self._perform, self._client, self._server = call, perform, client, client.server
        follows = follows_last_link(call.task.tid, call.spec, call.arguments)
        self._path = os.path.realpath(call.file.path) if follows else _in_its_real_folder(call.file.path)
        self._destination = _in_its_real_folder(call.destination) if call.name in ("rename", "link") else self._path

    def run(self) -> Running:
        call, client = self._call, self._client
        if call.request.opens_with(O_TMPFILE):
            return answer(call, -errno.EOPNOTSUPP, "NFS has no O_TMPFILE")
        if call.spec.kernel_name == "renameat2" and call.arguments[4]:
            # The kernel looks up both names before it asks the file system, which is what rejects the flag.
            if client.look_up(self._path) is None and self._path.startswith(self._server.root + "/"):
                return answer(call, -errno.ENOENT, "from its cache" if self._server.look(self._path) else "")
            if call.arguments[4] == _RENAME_NOREPLACE and os.path.lexists(self._destination):
                return answer(call, -errno.EEXIST)
            return answer(call, -errno.EINVAL, "on NFS, renameat2 takes no flag")
        if call.name.endswith("xattr") and self._server.version == 3:
            return answer(call, -errno.EOPNOTSUPP, "NFS 3 has no extended attributes")
        if not all(path.startswith(self._server.root + "/") for path in (self._path, self._destination)):
            return (yield from self._perform(call))
        if call.name in MAKE_A_FILE or (call.name == "open" and call.request.insists_on_creating):
            return (yield from self._change_names())
        if call.request.creates and not self._has_a_cached_file():
            return (yield from self._change_names())
        handle, true = client.look_up(self._path), self._server.look(self._path)
        if handle is None and true:
            return answer(call, -errno.ENOENT, "from its cache; on the server it is there")
        if handle is None:
            return (yield from self._perform(call))
        if call.name in REMOVE_A_NAME:
            return (yield from self._remove(handle))
        if call.name in ONLY_LOOK:
            return (yield from self._look(handle))
        return (yield from self._use(handle))

    def _has_a_cached_file(self) -> bool:
        folder_path, name = os.path.split(self._path)
        handle = self._client.look_up(folder_path)
        folder = handle and self._client.believed(handle, folder_path)
        return bool(folder and folder.names.get(name))

    def _look(self, handle: Handle) -> Running:
        """Handles stat, access or readlink. If the cached attributes are stale, the answer comes from the cache."""
        call, client = self._call, self._client
        call.writes = call.name == "stat" and handle in client.unsent and not client.send_writes(handle)
        real_path, true = self._server.find(handle, self._path), self._server.look(self._path)
        cached = client.believed(handle, self._path)
        if cached and call.name == "stat" and (cached.lacks_an_attribute or is_forced_to_ask(call)):
            cached = client.check_by_handle(handle, self._path)
        if cached and call.name == "readlink" and cached.content is None and real_path:
            cached.content = os.fsencode(os.readlink(real_path)) if os.path.islink(real_path) else None
        is_a_link = cached is not None and stat.S_ISLNK(cached.attributes.status.st_mode)
        if cached is None or (call.name == "readlink" and is_a_link and cached.content is None):
            return (yield from self._retry_without_cached_names())
        if true and true.handle_and_version == cached.attributes.handle_and_version:
            return (yield from self._perform(call))
        if true is None:
            change = "is gone"
        elif true.handle == handle:
            change = "has changed"
        else:
            change = "is another file"
        truth = f"from its cache; on the server it {change}"
        if call.name == "stat":
            return answer_a_stat(call, cached, truth)
        if call.name == "access":
            return answer(call, 0, truth if true is None else "")
        if not is_a_link:
            return answer(call, -errno.EINVAL, truth)
        path_at = call.spec.files[0][1] or 0
        buffer, room = call.arguments[path_at + 1], call.arguments[path_at + 2]
        ptrace.write(call.task.tid, buffer, target := (cached.content or b"")[:room])
        return answer(call, len(target), truth)

    def _use(self, handle: Handle) -> Running:
        """Runs the call on the file that the cached name leads to, even if that file has since been renamed."""
        call, client = self._call, self._client
        real_path = self._server.find(handle, self._path)
        if not real_path:
            return (yield from self._retry_without_cached_names())
        if call.name != "open" or call.request.empties:
            call.writes = handle in client.unsent and not client.send_writes(handle)
        if real_path != self._path:
            call.ruling, call.file = (
                on_another_path(call.task.tid, call.spec, call.arguments, real_path, call.ruling),
                Located(real_path, real_path, real_path),
            )
            call.truth = "its cached name leads to a file that has another name now"
        result = yield from self._change_names() if call.name == "link" else self._perform(call)
        client.check(real_path)
        return result

    def _retry_without_cached_names(self) -> Running:
        """Handles the call again with a fresh lookup, as the kernel does when a cached name leads to a deleted file."""
        self._client.forget_the_way_to(self._path)
        return (yield from self.run())

    def _remove(self, handle: Handle) -> Running:
        call = self._call
        if self._client.silly_renamed.get(handle) == self._path:
            return answer(call, -errno.EBUSY, "it is a deleted file that is still open on this machine")
        if call.name == "rename":
            replaced = self._client.look_up(self._destination)
            if replaced and replaced != handle and self._needs_a_silly_rename(replaced, self._destination):
                self._silly_rename(replaced, self._destination)
        if call.name == "unlink" and self._needs_a_silly_rename(handle, self._path):
            return (yield from self._change_names(self._silly_rename_instead_of_unlink(handle)))
        result = yield from self._change_names()
        self._client.expire(handle)
        return result

    def _needs_a_silly_rename(self, handle: Handle, path: str) -> bool:
        true = self._server.look(path)
        is_that_file = true is not None and true.handle == handle and not true.is_a_folder
        return is_that_file and handle not in self._client.silly_renamed and self._client.has_open(handle)

    def _silly_rename(self, handle: Handle, path: str) -> None:
        """Renames a file to .nfs*, which is how an NFS client keeps a file that is deleted while it is open there."""
        folder = os.path.dirname(path)
        aside = self._client.silly_renamed[handle] = f"{folder}/.nfs{handle.inode:016x}{handle.born % 2**32:08x}"
        self._server.rename(path, aside)

    def _silly_rename_instead_of_unlink(self, handle: Handle) -> Running:
        self._silly_rename(handle, self._path)
        self._call.inode, self._call.writes = handle.inode, True
        yield from ()
        return answer(self._call, 0, "it is still open on this machine, so it is only renamed to .nfs*")

    def _change_names(self, instead: Running | None = None) -> Running:
        """The server decides a call that adds or removes a name. Its reply also shows if the folder has changed."""
        call, client = self._call, self._client
        paths = [self._destination] if call.name == "link" else list(dict.fromkeys((self._path, self._destination)))
        folders = {os.path.dirname(path): None for path in paths}
        if any(client.look_up(folder) is None and self._server.look(folder) for folder in folders):
            return answer(call, -errno.ENOENT, "from its cache; on the server its folder is there")
        earlier = {folder: self._unchanged(folder) for folder in folders}
        result = yield from instead or self._perform(call)
        for folder in folders:
            if result >= 0 or self._server.version == 3:
                client.note_own_change(folder, earlier[folder], *(p for p in paths if os.path.dirname(p) == folder))
        # The client forgets each path of a call that failed, and the old path of a rename that worked.
        forgotten = paths if result < 0 else paths[:-1]
        for path in forgotten:
            client.forget(path)
        if result == -errno.EEXIST and call.name == "open":
            client.look_up(self._path)
        if result >= 0 and call.error == SENT_TWICE:
            call.truth = "the server ran it twice, and the first time it worked"
            ptrace.set_result(call.task.tid, result := -errno.ENOENT if call.name in REMOVE_A_NAME else -errno.EEXIST)
        return result

    def _unchanged(self, folder: str) -> CachedFile | None:
        true = self._server.look(folder)
        cached = true and self._client.files.get(true.handle)
        return cached if true and cached and cached.attributes.version == true.version else None


def _in_its_real_folder(path: str) -> str:
    folder, name = os.path.split(path)
    return f"{os.path.realpath(folder)}/{name}"
