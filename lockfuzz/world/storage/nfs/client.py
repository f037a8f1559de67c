"""Models one machine's NFS client: its caches of the server's files, and the writes that it has not yet sent."""

import errno
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass, field

from lockfuzz.world.clock import SECOND, Clock
from lockfuzz.world.storage.nfs.server import Attributes, Handle, Server
from lockfuzz.world.storage.real_file import RealFile

# These limits say how long attributes are cached. They are the defaults of the mount options acregmin, acdirmin, and
# acregmax and acdirmax.
_SHORTEST_FOR_A_FILE, _SHORTEST_FOR_A_FOLDER, _LONGEST = 3 * SECOND, 30 * SECOND, 60 * SECOND
LONGEST_DELAY = 61.0  # After this many seconds, every machine sees what any other machine has done.


@dataclass(slots=True)
class CachedFile:
    """Holds what one machine has cached about one file or folder."""

    attributes: Attributes
    answers: tuple[bytes, bytes]  # These are the bytes that stat and statx, in that order, return from the cache.
    checked_at: int
    lasts: int  # The cached attributes are trusted for this many nanoseconds after each check with the server.
    # This is the time at which `lasts`, the lifetime of the cached attributes, was set. If the file stays unchanged for
    # a whole lifetime, the lifetime doubles, up to a maximum.
    lasts_since: int
    content: bytes | None = None  # This is a file's data or a symlink's target, or None if it has not been read.
    # This is True if reading or writing the file has made a cached attribute out of date, such as the time of access.
    # The next stat must then ask the NFS server.
    lacks_an_attribute: bool = False
    # For a folder, this maps each cached name to its file, or to None if the name is cached as missing.
    names: dict[str, Handle | None] = field(default_factory=dict)


@dataclass(slots=True)
class UnsentWrites:
    """Holds the writes to one file that a machine has not yet sent to the server."""

    file: RealFile
    since: int
    version: tuple[int, int]  # The machine had cached this version of the file when it made the first of the writes.
    pieces: list[tuple[int, bytes]] = field(default_factory=list)  # Each piece is the offset and the data of one write.


class Client:
    """Keeps one machine's caches of attributes, names and data, and its unsent writes."""

    def __init__(self, server: Server, clock: Clock, version: int, kept_open: Callable[[Handle], str]) -> None:
        """`kept_open` takes a file's handle, and returns a /proc/PID/fd path to it, or "" if no machine has it open."""
        self._kept_open = kept_open
        self.files: dict[Handle, CachedFile] = {}
        self.unsent: dict[Handle, UnsentWrites] = {}
        # These files were deleted while they were open on this machine. Each is mapped to its temporary path, which
        # ends in a name like .nfs1234.
        self.silly_renamed: dict[Handle, str] = {}
        # A rival has taken this machine's locks on these files while the machine was cut off from the server.
        self.lost_locks: set[Handle] = set()
        self.is_cut_off = False
        self._server, self._clock, self._version = server, clock, version

    def check(self, path: str) -> CachedFile | None:
        """Asks the server for the attributes of the file at `path`, and returns the file's updated entry in the cache.

        `path` is a path on the server. If the file has changed, its cached data and names are dropped. Returns None if
        there is no such file.
        """
        attributes, now = self._server.look(path), self._clock.now
        if attributes is None:
            return None
        cached, answers = self.files.get(attributes.handle), self._server.answers_to_stat(path)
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

    def believed(self, handle: Handle, likely: str) -> CachedFile | None:
        """Returns what this NFS client has cached about a file, after refreshing it from the server if it has expired.

        Returns None if the refresh finds that the file is gone. `likely` is the path at which to look for the file
        first.
        """
        cached = self.files.get(handle)
        if cached and self._clock.now - cached.checked_at < cached.lasts:
            return cached
        return self.check_by_handle(handle, likely)

    def check_by_handle(self, handle: Handle, likely: str) -> CachedFile | None:
        """Asks the server for a file's attributes by its handle, and returns its cache entry, or None if it is gone.

        A server of version 4 still knows a deleted file for as long as some machine has it open.
        """
        real_path = self._server.find(handle, likely)
        return self.check(real_path or (self._kept_open(handle) if self._version == 4 else ""))

    def look_up(self, path: str) -> Handle | None:
        """Returns the file that this machine takes the path to name, or None if it takes the file to be missing.

        The path must have no symlink before its last component.
        """
        if path == self._server.root:
            return self._handle_at(path)
        folder_path, name = os.path.split(path)
        if (handle := self.look_up(folder_path)) is None:
            return None
        folder = self.believed(handle, folder_path)
        if folder and name in folder.names and not self._is_known_to_be_deleted(folder.names[name]):
            return folder.names[name]
        real_path = folder and self._server.find(handle, folder_path)
        # If the folder is gone, the server calls its handle stale, and the client's kernel looks up the whole path
        # again.
        if not folder or not real_path:
            self.forget_the_way_to(folder_path)
            return self.look_up(path)
        found = self._handle_at(f"{real_path}/{name}")
        # In NFS version 3, the reply to a lookup also carries the folder's attributes. If they show that the folder has
        # changed, the client drops all names that it had cached for the folder, and does not cache this one either.
        if self._version != 3 or self.check(real_path) is folder:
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
        """Drops the path's file name from the NFS client's cache of names, in every folder.

        Every folder is searched because the cache may be stale. If a folder in the path has been replaced on the
        server, the client still has the name cached under the old folder.
        """
        for cached in self.files.values():
            cached.names.pop(os.path.basename(path), None)

    def forget_the_way_to(self, path: str) -> None:
        """Drops every component of the path from the cache, as the kernel does after the server calls a file stale."""
        while path != self._server.root:
            self.forget(path)
            path = os.path.dirname(path)

    def note_own_change(self, folder_path: str, before: CachedFile | None, *paths: str) -> None:
        """Updates the NFS client's cache of a folder after the client has itself created, renamed or removed `paths`.

        `before` is the folder's earlier cache entry, or None if that was missing or already stale. If it is given, the
        other file names in it stay cached.
        """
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
        """Returns the file's content as this NFS client sees it: the cached data, with its buffered writes applied.

        If the client has not cached the file's data, the writes are applied to `unread` instead.
        """
        view = unread if cached.content is None else cached.content
        if unsent := self.unsent.get(cached.attributes.handle):
            for offset, data in unsent.pieces:
                view = view[:offset].ljust(offset, b"\0") + data + view[offset + len(data) :]
        return view

    def send_writes(self, handle: Handle) -> int:
        """Sends the unsent writes to a file to the server. Returns the errno that the writer gets, or 0 for success."""
        unsent = self.unsent.pop(handle, None)
        if unsent is None:
            return 0
        path = unsent.file.path
        try:
            before = self._server.look(path)
            if handle in self.lost_locks:
                return errno.EIO
            if before and self.is_stale(before):
                return errno.ESTALE
            for offset, data in unsent.pieces:
                unsent.file.write(offset, data)
            self._server.stamp(handle)
            if after := self.check(path):
                after.lacks_an_attribute = True
            return 0
        finally:
            unsent.file.close()

    def is_stale(self, attributes: Attributes) -> bool:
        """Returns whether the server has forgotten a file that is open on this machine, because it was deleted.

        That happens only with version 3. A server of version 4 keeps a deleted file while it is open.
        """
        return self._version == 3 and not attributes.status.st_nlink
