"""What one machine believes about the server's files, and what it has written and not yet sent."""

import errno
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass, field

from lockfuzz.world.clock import SECOND, Clock
from lockfuzz.world.storage.nfs.server import Attributes, Handle, Server
from lockfuzz.world.storage.real_file import RealFile

# These are the defaults of acregmin, acdirmin, and both maximums.
_SHORTEST_FOR_A_FILE, _SHORTEST_FOR_A_FOLDER, _LONGEST = 3 * SECOND, 30 * SECOND, 60 * SECOND
LONGEST_DELAY = 61.0  # After so many seconds, every machine sees what any other has done.


@dataclass(slots=True)
class CachedFile:
    attributes: Attributes
    answers: tuple[bytes, bytes]  # These are for stat and for statx.
    checked_at: int
    lasts: int  # The attributes are believed for so many nanoseconds after each check.
    lasts_since: int
    content: bytes | None = None  # This is a file's data or a link's target, once it has been read.
    lacks_an_attribute: bool = False  # A read or a write has outdated one, so the next stat asks the server.
    names: dict[str, Handle | None] = field(default_factory=dict)  # A folder has these, present or absent.


@dataclass(slots=True)
class UnsentWrites:
    file: RealFile
    since: int
    version: tuple[int, int]  # The writer took the file to have this version.
    pieces: list[tuple[int, bytes]] = field(default_factory=list)  # Each has its offset.


class Client:
    def __init__(self, server: Server, clock: Clock, version: int, kept_open: Callable[[Handle], str]) -> None:
        """`kept_open` gives a path in /proc to a file that some machine has open."""
        self._kept_open = kept_open
        self.files: dict[Handle, CachedFile] = {}
        self.unsent: dict[Handle, UnsentWrites] = {}
        self.set_aside: dict[Handle, str] = {}  # These were deleted while open here, and have a name like .nfs1234.
        self.lost_locks: set[Handle] = set()
        self.is_cut_off = False
        self._server, self._clock, self._version = server, clock, version

    def check(self, path: str) -> CachedFile | None:
        """Ask the server for the attributes of the file at this true path, and drop what they show to be old."""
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
            cached.content = b""  # A read at the end of a file needs no request.
        return cached

    def believed(self, handle: Handle, likely: str) -> CachedFile | None:
        """The file's attributes, which are checked only if they have expired. None if that shows it to be gone."""
        cached = self.files.get(handle)
        if cached and self._clock.now - cached.checked_at < cached.lasts:
            return cached
        return self.check_by_handle(handle, likely)

    def check_by_handle(self, handle: Handle, likely: str) -> CachedFile | None:
        """A server of version 4 still knows a deleted file while it is open."""
        place = self._server.find(handle, likely)
        return self.check(place or (self._kept_open(handle) if self._version == 4 else ""))

    def look_up(self, path: str) -> Handle | None:
        """The file that this machine takes the path to mean. The path has no symlink before its last part."""
        if path == self._server.root:
            return self._handle_at(path)
        folder_path, name = os.path.split(path)
        if (handle := self.look_up(folder_path)) is None:
            return None
        folder = self.believed(handle, folder_path)
        if folder and name in folder.names and not self._is_known_to_be_deleted(folder.names[name]):
            return folder.names[name]
        place = folder and self._server.find(handle, folder_path)
        if not folder or not place:  # The server says that the folder is stale, and the kernel walks the path anew.
            self.forget_the_way_to(folder_path)
            return self.look_up(path)
        found = self._handle_at(f"{place}/{name}")
        # With version 3 the answer has the folder's attributes too. If they are news, even this name is not kept.
        if self._version != 3 or self.check(place) is folder:
            folder.names[name] = found
        return found

    def _is_known_to_be_deleted(self, handle: Handle | None) -> bool:
        return handle is not None and not self.files[handle].attributes.status.st_nlink

    def expire(self, handle: Handle) -> None:
        """The next use of this file's attributes or data asks the server."""
        if cached := self.files.get(handle):
            cached.checked_at, cached.content = self._clock.now - cached.lasts, None

    def _handle_at(self, path: str) -> Handle | None:
        return cached.attributes.handle if (cached := self.check(path)) else None

    def forget(self, path: str) -> None:
        """Drop the last name of this path, from whichever folder the machine takes it to be in."""
        for cached in self.files.values():
            cached.names.pop(os.path.basename(path), None)

    def forget_the_way_to(self, path: str) -> None:
        """After the server has said that a file is stale, the kernel asks about every name of the path anew."""
        while path != self._server.root:
            self.forget(path)
            path = os.path.dirname(path)

    def note_own_change(self, folder_path: str, before: CachedFile | None, *paths: str) -> None:
        """Its other names stay, since `before` was checked just ahead of the change."""
        if folder := self.check(folder_path):
            folder.names |= before.names if before else {}
            for path in paths:
                folder.names[os.path.basename(path)] = self._handle_at(path)

    def note_a_listing(self, folder_path: str) -> None:
        """A listing brings each file's handle and attributes with it."""
        if folder := self.check(folder_path):
            place = os.path.realpath(folder_path)
            folder.names |= {name: self._handle_at(f"{place}/{name}") for name in os.listdir(folder_path)}

    def view_of(self, cached: CachedFile, unread: bytes) -> bytes:
        """The file's content as this machine has it, with its own writes. `unread` stands in if it has read none."""
        view = unread if cached.content is None else cached.content
        unsent = self.unsent.get(cached.attributes.handle)
        for offset, data in unsent.pieces if unsent else ():
            view = view[:offset].ljust(offset, b"\0") + data + view[offset + len(data) :]
        return view

    def send_writes(self, handle: Handle) -> int:
        """Return the error that the writer is told of, or 0."""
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
        """Whether the server no longer knows a file that is open here. With version 4 it keeps such a file."""
        return self._version == 3 and not attributes.status.st_nlink
