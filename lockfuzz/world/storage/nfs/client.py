"""Models one machine's NFS client: its caches of the server's files, and the writes that it has not yet sent."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

from lockfuzz.world.storage.nfs.server import Attributes, Handle, Server
from lockfuzz.world.storage.real_file import RealFile
from lockfuzz.world.time.clock import SECOND

# How long attributes are cached: the defaults of the mount options acregmin, acdirmin, and acregmax and acdirmax.
_SHORTEST_FOR_A_FILE, _SHORTEST_FOR_A_FOLDER, _LONGEST = 3 * SECOND, 30 * SECOND, 60 * SECOND
LONGEST_DELAY = 61.0  # After this many seconds, every machine sees what any other machine has done.
_WRITE_BACK = 30 * SECOND  # The client's kernel sends written data by itself once the data is this old.

# Yields the client, the PID and the descriptor, for each descriptor that any worker has open on a file.
Openers = Callable[[Handle], Iterator[tuple["Client", int, int]]]


@dataclass(slots=True)
class CachedFile:
    attributes: Attributes
    answers: tuple[bytes, bytes]  # What stat and statx return from the cache.
    checked_at: int
    lasts: int  # The attributes are trusted for this many nanoseconds after each check with the server.
    lasts_since: int  # When `lasts` was set. It doubles if the file stays unchanged for that long.
    content: bytes | None = None  # A file's data or a symlink's target, or None if it has not been read.
    # Reading or writing can outdate an attribute, such as the time of access. The next stat must then ask the server.
    lacks_an_attribute: bool = False
    names: dict[str, Handle | None] = field(default_factory=dict)  # Of a folder. None is a name cached as missing.


@dataclass(slots=True)
class UnsentWrites:
    file: RealFile
    since: int
    version: tuple[int, int]  # The one that the machine had cached when it made the first of the writes.
    pieces: list[tuple[int, bytes]] = field(default_factory=list)  # The offset and the data of each write.


class Client:
    def __init__(self, server: Server, openers: Openers) -> None:
        self.server, self._clock, self._openers = server, server.clock, openers
        self.files: dict[Handle, CachedFile] = {}
        self.unsent: dict[Handle, UnsentWrites] = {}
        self.silly_renamed: dict[Handle, str] = {}  # The .nfs* path of each file that was deleted while open here.
        self.lost_locks: set[Handle] = set()  # Rivals took these while the machine was cut off from the server.
        self.is_cut_off = False

    def has_open(self, handle: Handle) -> bool:
        return any(client is self for client, _, _ in self._openers(handle))

    def end_a_step(self) -> None:
        """Sends old writes, and looks for closed files, since an exec or a death closes them without any `close`."""
        for handle, unsent in list(self.unsent.items()):
            is_due = self._clock.now - unsent.since > _WRITE_BACK and not self.is_cut_off
            if is_due or not self.has_open(handle):
                self.send_writes(handle)
        self.lost_locks = set(filter(self.has_open, self.lost_locks))
        for handle in [each for each in self.silly_renamed if not self.has_open(each)]:
            self.server.remove(self.silly_renamed.pop(handle))

    def check(self, path: str) -> CachedFile | None:
        """Asks the server about one of its paths. If the file has changed, its cached data and names are dropped."""
        attributes, now = self.server.look(path), self._clock.now
        if attributes is None:
            return None
        cached, answers = self.files.get(attributes.handle), self.server.answers_to_stat(path)
        if cached and cached.attributes.version == attributes.version:
            if now - cached.lasts_since >= cached.lasts:
                cached.lasts, cached.lasts_since = min(2 * cached.lasts, _LONGEST), now
            cached.answers, cached.checked_at, cached.lacks_an_attribute = answers, now, False
            return cached
        lasts = _SHORTEST_FOR_A_FOLDER if attributes.is_a_folder else _SHORTEST_FOR_A_FILE
        cached = self.files[attributes.handle] = CachedFile(attributes, answers, now, lasts, now)
        if stat.S_ISREG(attributes.status.st_mode) and not attributes.status.st_size:
            cached.content = b""  # An empty file counts as read, since a read at the end of a file needs no request.
        return cached

    def unexpired(self, handle: Handle) -> CachedFile | None:
        cached = self.files.get(handle)
        return cached if cached and self._clock.now - cached.checked_at < cached.lasts else None

    def believed(self, handle: Handle, likely: str) -> CachedFile | None:
        return self.unexpired(handle) or self.check_by_handle(handle, likely)

    def check_by_handle(self, handle: Handle, likely: str) -> CachedFile | None:
        """A server of version 4 still knows a deleted file for as long as some machine has it open."""
        real_path = self.server.find(handle, likely)
        if not real_path and self.server.version == 4:
            real_path = next((f"/proc/{pid}/fd/{descriptor}" for _, pid, descriptor in self._openers(handle)), "")
        return self.check(real_path)

    def look_up(self, path: str) -> Handle | None:
        """Returns the file that this machine takes the path to name, or None if it takes the file to be missing.

        The path must have no symlink before its last component.
        """
        if path == self.server.root:
            return self._handle_at(path)
        folder_path, name = os.path.split(path)
        if (handle := self.look_up(folder_path)) is None:
            return None
        folder = self.believed(handle, folder_path)
        if folder and name in folder.names and not self._is_known_to_be_deleted(folder.names[name]):
            return folder.names[name]
        real_path = folder and self.server.find(handle, folder_path)
        # If the folder is gone, its handle is stale, and the client's kernel looks up the whole path again.
        if not folder or not real_path:
            self.forget_the_way_to(folder_path)
            return self.look_up(path)
        found = self._handle_at(f"{real_path}/{name}")
        # In NFS version 3, the reply to a lookup also carries the folder's attributes. If they show that the folder has
        # changed, the client drops all names that it had cached for the folder, and does not cache this one either.
        if self.server.version != 3 or self.check(real_path) is folder:
            folder.names[name] = found
        return found

    def _is_known_to_be_deleted(self, handle: Handle | None) -> bool:
        return handle is not None and not self.files[handle].attributes.status.st_nlink

    def expire(self, handle: Handle) -> None:
        """Makes the next use of the file's attributes or data ask the server."""
        if cached := self.files.get(handle):
            cached.checked_at, cached.content = self._clock.now - cached.lasts, None

    def _handle_at(self, path: str) -> Handle | None:
        return cached.attributes.handle if (cached := self.check(path)) else None

    def forget(self, path: str) -> None:
        """Drops the file's name from every folder, since it may be cached under one that has been replaced."""
        for cached in self.files.values():
            cached.names.pop(os.path.basename(path), None)

    def forget_the_way_to(self, path: str) -> None:
        """Drops every component of the path from the cache, as the kernel does after the server calls a file stale."""
        while path != self.server.root:
            self.forget(path)
            path = os.path.dirname(path)

    def note_own_change(self, folder_path: str, before: CachedFile | None, *paths: str) -> None:
        """After the client has itself changed `paths`, it keeps the names of `before`, its entry if that was fresh."""
        if folder := self.check(folder_path):
            folder.names |= before.names if before else {}
            for path in paths:
                folder.names[os.path.basename(path)] = self._handle_at(path)

    def note_a_listing(self, folder_path: str) -> None:
        """Caches the handle and the attributes of every file in a folder, as listing the folder does on NFS."""
        if folder := self.check(folder_path):
            real_path = os.path.realpath(folder_path)
            folder.names |= {name: self._handle_at(f"{real_path}/{name}") for name in os.listdir(folder_path)}

    def view_of(self, cached: CachedFile, unread: bytes) -> bytes:
        """Returns the cached data, or else `unread`, with the unsent writes applied."""
        view = unread if cached.content is None else cached.content
        if unsent := self.unsent.get(cached.attributes.handle):
            for offset, data in unsent.pieces:
                view = view[:offset].ljust(offset, b"\0") + data + view[offset + len(data) :]
        return view

    def send_writes(self, handle: Handle) -> int:
        """Returns the errno that the writer gets, or 0 for success."""
        unsent = self.unsent.pop(handle, None)
        if unsent is None:
            return 0
        path = unsent.file.path
        with closing(unsent.file):
            if handle in self.lost_locks:
                return errno.EIO
            if (before := self.server.look(path)) and self.server.is_stale(before):
                return errno.ESTALE
            for offset, data in unsent.pieces:
                unsent.file.write(offset, data)
            self._clock.files.modified(handle.inode)
            if after := self.check(path):
                after.lacks_an_attribute = True
        return 0
