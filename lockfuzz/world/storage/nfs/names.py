"""Handles the system calls that give a path, which a machine looks up in its own cache of names first."""

import errno
import os
import stat
from collections.abc import Callable

from lockfuzz.data.history import SENT_TWICE
from lockfuzz.world.confinement.effects import follows_last_link
from lockfuzz.world.confinement.ruling import on_another_path
from lockfuzz.world.file_calls import FileCall, Perform, Running
from lockfuzz.world.kernel import ptrace
from lockfuzz.world.paths import Located
from lockfuzz.world.storage.nfs.client import CachedFile, Client
from lockfuzz.world.storage.nfs.server import Handle, Server

_MAKE_A_NAME = ("mkdir", "symlink", "mknod")
_REMOVE_A_NAME = ("unlink", "rmdir", "rename")
_ONLY_LOOK = ("stat", "access", "readlink")
_FORCE_SYNC = 0x2000  # With this flag, statx asks the server.


def answer(call: FileCall, result: int, truth: str = "") -> int:
    """Give the call this result without making it."""
    ptrace.skip(call.task.tid, result)
    call.truth = truth
    return result


def answer_a_stat(call: FileCall, cached: CachedFile, truth: str) -> int:
    ptrace.write(call.task.tid, call.arguments[call.spec.argument], cached.answers[call.spec.kernel_name == "statx"])
    call.inode = cached.attributes.handle.inode
    return answer(call, 0, truth)


def is_forced_to_ask(call: FileCall) -> bool:
    return call.spec.kernel_name == "statx" and bool(call.arguments[2] & _FORCE_SYNC)


class NamedCall:
    """One such call, on one machine."""

    def __init__(
        self, call: FileCall, client: Client, server: Server, version: int, is_open: Callable[[Handle], bool]
    ) -> None:
        """`is_open` says whether any process of that machine has a file open."""
        self._call, self._client, self._server, self._version, self._is_open = call, client, server, version, is_open
        follows = follows_last_link(call.task.tid, call.spec, call.arguments)
        self._path = os.path.realpath(call.file.path) if follows else _in_its_real_folder(call.file.path)
        self._destination = _in_its_real_folder(call.destination) if call.name in ("rename", "link") else self._path

    def run(self, perform: Perform) -> Running:
        call, client = self._call, self._client
        if "O_TMPFILE" in call.detail:
            return answer(call, -errno.EOPNOTSUPP, "NFS has no O_TMPFILE")
        if call.spec.kernel_name == "renameat2" and call.arguments[4]:
            return answer(call, -errno.EINVAL, "on NFS, renameat2 takes no flag")
        if call.name.endswith("xattr") and self._version == 3:
            return answer(call, -errno.EOPNOTSUPP, "NFS 3 has no extended attributes")
        if not all(path.startswith(self._server.root + "/") for path in (self._path, self._destination)):
            return (yield from perform(call))
        if call.name in _MAKE_A_NAME or (call.name == "open" and "O_EXCL" in call.detail):
            return (yield from self._change_names(perform))
        if "O_CREAT" in call.detail and not self._has_a_cached_file():
            return (yield from self._change_names(perform))
        handle, true = client.look_up(self._path), self._server.look(self._path)
        if handle is None and true:
            return answer(call, -errno.ENOENT, "from its cache; on the server it is there")
        if handle is None:
            return (yield from perform(call))
        if call.name in _REMOVE_A_NAME:
            return (yield from self._remove(handle, perform))
        if call.name in _ONLY_LOOK:
            return (yield from self._look(handle, perform))
        return (yield from self._use(handle, perform))

    def _has_a_cached_file(self) -> bool:
        folder_path, name = os.path.split(self._path)
        handle = self._client.look_up(folder_path)
        folder = handle and self._client.believed(handle, folder_path)
        return bool(folder and folder.names.get(name))

    def _look(self, handle: Handle, perform: Perform) -> Running:
        call, client = self._call, self._client
        call.writes = call.name == "stat" and handle in client.unsent and not client.send_writes(handle)
        place, true = self._server.find(handle, self._path), self._server.look(self._path)
        cached = client.believed(handle, self._path)
        if cached and call.name == "stat" and (cached.lacks_an_attribute or is_forced_to_ask(call)):
            cached = client.check_by_handle(handle, self._path)
        if cached and call.name == "readlink" and cached.content is None and place:
            cached.content = os.fsencode(os.readlink(place)) if os.path.islink(place) else None
        is_a_link = cached is not None and stat.S_ISLNK(cached.attributes.status.st_mode)
        if cached is None or (call.name == "readlink" and is_a_link and cached.content is None):
            return (yield from self._again(perform))
        if true and true[:2] == cached.attributes[:2]:
            return (yield from perform(call))
        change = "is gone" if true is None else "has changed" if true.handle == handle else "is another file"
        truth = f"from its cache; on the server it {change}"
        if call.name == "stat":
            return answer_a_stat(call, cached, truth)
        if call.name == "access":
            return answer(call, 0, truth if true is None else "")
        if not is_a_link:
            return answer(call, -errno.EINVAL, truth)
        buffer, room = call.arguments[(call.spec.files[0][1] or 0) + 1 :][:2]
        ptrace.write(call.task.tid, buffer, target := (cached.content or b"")[:room])
        return answer(call, len(target), truth)

    def _use(self, handle: Handle, perform: Perform) -> Running:
        """The server is asked about the file that the cached name leads to, whatever its name is now."""
        call, client = self._call, self._client
        place = self._server.find(handle, self._path)
        if not place:
            return (yield from self._again(perform))
        if call.name != "open" or "O_TRUNC" in call.detail:
            call.writes = handle in client.unsent and not client.send_writes(handle)
        if place != self._path:
            call.ruling, call.file = on_another_path(call.spec, place, call.ruling), Located(place, place, place)
            call.truth = "its cached name leads to a file that has another name now"
        result = yield from self._change_names(perform) if call.name == "link" else perform(call)
        client.check(place)
        return result

    def _again(self, perform: Perform) -> Running:
        """The file that the cached name led to is gone. The kernel then looks the path up once more."""
        self._client.forget_the_way_to(self._path)
        return (yield from self.run(perform))

    def _remove(self, handle: Handle, perform: Perform) -> Running:
        call = self._call
        if handle in self._client.set_aside and self._client.set_aside[handle] == self._path:
            return answer(call, -errno.EBUSY, "it is a deleted file that is still open on this machine")
        if call.name == "rename":
            replaced = self._client.look_up(self._destination)
            if replaced and replaced != handle and self._must_stay(replaced, self._destination):
                self._set_aside(replaced, self._destination)
        if call.name == "unlink" and self._must_stay(handle, self._path):
            return (yield from self._change_names(lambda _: self._set_aside_for_the_call(handle)))
        result = yield from self._change_names(perform)
        self._client.expire(handle)
        return result

    def _must_stay(self, handle: Handle, path: str) -> bool:
        true = self._server.look(path)
        is_that_file = true is not None and true.handle == handle and not true.is_a_folder
        return is_that_file and handle not in self._client.set_aside and self._is_open(handle)

    def _set_aside(self, handle: Handle, path: str) -> None:
        """This is the silly rename, by which a client keeps a file that is deleted while it is open there."""
        folder = os.path.dirname(path)
        aside = self._client.set_aside[handle] = f"{folder}/.nfs{handle.inode:016x}{handle.born % 2**32:08x}"
        self._server.rename(path, aside)

    def _set_aside_for_the_call(self, handle: Handle) -> Running:
        self._set_aside(handle, self._path)
        self._call.inode, self._call.writes = handle.inode, True
        yield from ()
        return answer(self._call, 0, "it is still open on this machine, so it is only renamed to .nfs*")

    def _change_names(self, perform: Perform) -> Running:
        """The server decides. Its answer also tells the client whether anyone else has changed the folder."""
        call, client = self._call, self._client
        paths = [self._destination] if call.name == "link" else list(dict.fromkeys((self._path, self._destination)))
        folders = {os.path.dirname(path): None for path in paths}
        if any(client.look_up(folder) is None and self._server.look(folder) for folder in folders):
            return answer(call, -errno.ENOENT, "from its cache; on the server its folder is there")
        earlier = {folder: self._unchanged(folder) for folder in folders}
        result = yield from perform(call)
        for folder in folders:
            if result >= 0 or self._version == 3:
                client.note_own_change(folder, earlier[folder], *(p for p in paths if os.path.dirname(p) == folder))
        for path in paths if result < 0 else paths[:-1]:  # The old name of a renamed file is not kept as absent.
            client.forget(path)
        if result == -errno.EEXIST and call.name == "open":
            client.look_up(self._path)
        if result >= 0 and call.error == SENT_TWICE:
            call.truth = "the server ran it twice, and the first time it worked"
            ptrace.set_result(call.task.tid, result := -errno.ENOENT if call.name in _REMOVE_A_NAME else -errno.EEXIST)
        return result

    def _unchanged(self, folder: str) -> CachedFile | None:
        """The cached folder, if nobody has changed it since."""
        true = self._server.look(folder)
        cached = true and self._client.files.get(true.handle)
        return cached if true and cached and cached.attributes.version == true.version else None


def _in_its_real_folder(path: str) -> str:
    folder, name = os.path.split(path)
    return f"{os.path.realpath(folder)}/{name}"
