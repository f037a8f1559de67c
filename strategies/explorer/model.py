"""What the workers share, as a pure function: files and folders, open files, kernel locks, who is alive, and the time.

`step` gives the answer that a traced worker would get from Linux on a local disk, and the state after it. No state is
ever changed. Where the answer would be a guess, because it depends on the file system, on who the user is or on a call
that is not modelled, `step` raises `Opaque`.

PIDs and tokens are *atoms* here, as `renaming` describes.
"""

import fcntl
import os
import stat
from collections.abc import Callable, Mapping
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from lockfuzz.data import exchange, ranges
from lockfuzz.data.constants import O_PATH, O_TMPFILE
from lockfuzz.data.exchange import AT_THE_POSITION, KEPT, LARGEST_CONTENT, OK, WAITS, Answer, Request, Span, Status
from lockfuzz.data.ranges import LockedRange, LockOwner
from lockfuzz.strategies.explorer.renaming import is_cut_at, sorts_by_chance
from lockfuzz.world.record.trace import Snapshot

_ROOT = 0
_MOST_LINKS = 40  # The kernel follows this many symlinks in one path.
_LONGEST_NAME = 255
_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2
_ALWAYS_IN_PROC = ("", "stat", "status", "cmdline", "comm", "exe")


class Opaque(Exception):
    """The model does not know what a request does."""


class _Fails(Exception):
    """A request fails with the errno that is named, and changes nothing."""


class Inode(Struct, frozen=True, gc=False):
    mode: int
    modified: int
    changed: int
    links: int = 1
    content: str | None = ""  # A file's bytes or a symlink's text. None if it is too large to keep.
    entries: Mapping[str, int] = {}  # A folder's names, `..` among them.


class OpenFile(Struct, frozen=True, gc=False):
    inode: int
    flags: int
    users: tuple[int, ...]  # One of the worker's processes for each descriptor that refers to it.
    position: int = 0
    flock: int = 0


class Life(Struct, frozen=True, gc=False):
    worker: int
    process: int
    started: int
    is_over: bool = False


class Shared(Struct, frozen=True, gc=False):
    root: str
    now: int
    inodes: Mapping[int, Inode]
    made: int  # The number of the next new inode.
    open_files: Mapping[tuple[int, int], OpenFile] = {}  # The key is a worker and one of its handles.
    locks: frozenset[LockedRange] = frozenset()
    waits: Mapping[tuple[int, int], tuple[Request, LockedRange]] = {}  # For a worker's process that is waiting.
    lives: Mapping[str, Life] = {}  # The key is a PID's character. The oldest comes first.


Result = tuple[Answer, Shared]


def start(snapshot: Snapshot, now: int) -> Shared:
    """Returns the state in which a schedule begins."""
    numbers: dict[int, int] = {}
    inodes: dict[int, Inode] = {}
    folders: dict[str, dict[str, int]] = {}
    for path, (status, content) in snapshot.items():
        number = numbers.setdefault(status.inode, len(numbers))
        entries = folders[path] = {}
        if parent := folders.get(os.path.dirname(path)):
            parent[os.path.basename(path)] = number
        if stat.S_ISDIR(status.mode):
            entries |= {".": number, "..": parent["."] if parent else -1}
        inodes[number] = Inode(status.mode, status.modified, status.changed, status.links or 1, content, entries)
    return Shared(next(iter(snapshot)), now, inodes, len(inodes))


def step(state: Shared, worker: int, request: Request) -> Result:
    rule = _look_in_proc if request.path.startswith("/proc/") else _RULES.get(request.name)
    if rule is None or request.is_opaque:
        raise Opaque(request.name)
    for handle, path in zip(request.folders, (request.path, request.data), strict=False):
        if handle != exchange.NO_HANDLE:
            _know(_is_at(state, worker, handle, os.path.dirname(path)), "a folder that has moved")
    try:
        return rule(state, worker, request)
    except _Fails as failure:
        return Answer(*failure.args), state


def _need(condition: object, error: str) -> None:
    if not condition:
        raise _Fails(error)


def _know(condition: object, what: str) -> None:
    if not condition:
        raise Opaque(what)


def _allowed(inode: Inode, bits: int) -> None:
    _know(inode.mode & bits == bits, "a permission that only root has")


class _Place(Struct, frozen=True, gc=False):
    """Where a path leads: to a name in a folder, and to an inode if that name exists."""

    folder: int
    name: str
    inode: int | None


def _place(state: Shared, path: str, *, follow: bool = False) -> _Place:
    place, links = _Place(_ROOT, "", _ROOT), 0
    parts = _below_the_root(state, path)
    while parts:
        name = parts.pop()
        if place.inode is None:
            raise _Fails("ENOENT")
        folder = state.inodes[place.inode]
        _need(folder.entries, "ENOTDIR")
        _allowed(folder, stat.S_IXUSR)
        _know(len(name) <= _LONGEST_NAME and (parts or name not in (".", "..")), "such a name")
        _know(name != ".." or not links, "a way up from where a symlink leads")
        found = folder.entries.get(name)
        _know(found != -1, "a path that leaves the sandbox")
        place = _Place(place.inode, name, found)
        if found is not None and stat.S_ISLNK(state.inodes[found].mode) and (parts or follow):
            _need((links := links + 1) <= _MOST_LINKS, "ELOOP")
            text = state.inodes[found].content or ""
            is_absolute = text.startswith("/")
            parts += _below_the_root(state, text if is_absolute else f"{state.root}/{text}")
            place = replace(place, inode=_ROOT if is_absolute else place.folder)
    return place


def _below_the_root(state: Shared, path: str) -> list[str]:
    """Returns the names in a path, last first."""
    _know(f"{path}/".startswith(f"{state.root}/"), "a path that leaves the sandbox")
    _know(not path.endswith("/"), "a path that ends in a slash")
    return [name for name in reversed(path[len(state.root) :].split("/")) if name]


def _existing(state: Shared, path: str, *, follow: bool = False) -> tuple[_Place, int]:
    place = _place(state, path, follow=follow)
    if place.inode is None:
        raise _Fails("ENOENT")
    return place, place.inode


def _opened(state: Shared, worker: int, request: Request) -> OpenFile:
    if (file := state.open_files.get((worker, request.handle))) is None:
        raise Opaque("a file that was opened unseen")
    _know(request.process in file.users, "a file that was opened unseen")
    _know(not file.flags & O_PATH or request.name in ("stat", "share", "close", "dup"), "a use of O_PATH")
    return file


def _is_at(state: Shared, worker: int, handle: int, path: str) -> bool:
    try:
        return state.open_files[worker, handle].inode == _place(state, path).inode
    except (KeyError, _Fails):
        return False


def _inode_of(state: Shared, worker: int, request: Request) -> int:
    """Returns the inode of a request that may name it by a path or by a handle."""
    if request.path:
        return _existing(state, request.path, follow=request.flags != exchange.NO_FOLLOW)[1]
    return _opened(state, worker, request).inode


def _changed(state: Shared, number: int, inode: Inode) -> Shared:
    return replace(state, inodes={**state.inodes, number: replace(inode, changed=state.now)})


def _with_open_file(state: Shared, worker: int, request: Request, file: OpenFile) -> Shared:
    return replace(state, open_files={**state.open_files, (worker, request.handle): file})


def _named(state: Shared, place: _Place, number: int | None) -> Shared:
    """Makes the name at `place` lead to another inode, or to none, and keeps the counts of links."""
    folder = state.inodes[place.folder]
    _allowed(folder, stat.S_IWUSR)
    entries = {name: each for name, each in folder.entries.items() if name != place.name}
    if number is not None:
        entries[place.name] = number
    state = _changed(state, place.folder, replace(folder, entries=entries, modified=state.now))
    for each, more in ((number, 1), (place.inode, -1)):
        if each is not None:
            state = _changed(state, each, replace(state.inodes[each], links=state.inodes[each].links + more))
    return _without_garbage(state, place.inode)


def _without_garbage(state: Shared, number: int | None) -> Shared:
    if number is None or state.inodes[number].links or any(f.inode == number for f in state.open_files.values()):
        return state
    return replace(state, inodes={each: inode for each, inode in state.inodes.items() if each != number})


def _created(state: Shared, place: _Place, mode: int, content: str = "") -> Shared:
    _need(place.inode is None, "EEXIST")
    _know(not state.inodes[place.folder].mode & stat.S_ISGID, "a folder that hands down its group")
    return _named(_with_new_inode(state, mode, content, place.folder), place, state.made)


def _with_new_inode(state: Shared, mode: int, content: str = "", parent: int = _ROOT) -> Shared:
    entries = {".": state.made, "..": parent} if stat.S_ISDIR(mode) else {}
    inodes = {**state.inodes, state.made: Inode(mode, state.now, state.now, 0, content, entries)}
    return replace(state, inodes=inodes, made=state.made + 1)


def _open(state: Shared, worker: int, request: Request) -> Result:
    flags, is_new = request.flags, request.opens_with(os.O_CREAT | os.O_EXCL)
    _know(not (request.creates and flags & (os.O_DIRECTORY | O_PATH)), "such an open")
    place = _place(state, request.path, follow=not (is_new or flags & os.O_NOFOLLOW))
    if is_new or (place.inode is None and flags & os.O_CREAT):
        number, state = state.made, _created(state, place, stat.S_IFREG | request.mode)
    elif place.inode is None:
        raise _Fails("ENOENT")
    elif flags & O_PATH:
        _need(state.inodes[number := place.inode].entries or not flags & os.O_DIRECTORY, "ENOTDIR")
    elif request.opens_with(O_TMPFILE):
        _know(state.inodes[place.inode].entries and not request.is_read_only, "such an open")
        _allowed(state.inodes[place.inode], stat.S_IWUSR | stat.S_IXUSR)
        number, state = state.made, _with_new_inode(state, stat.S_IFREG | request.mode)
    else:
        number, inode = place.inode, state.inodes[place.inode]
        writes = not request.is_read_only or flags & os.O_TRUNC
        _need(inode.entries or not flags & os.O_DIRECTORY, "ENOTDIR")
        _need(not stat.S_ISLNK(inode.mode), "ELOOP")
        _need(not (inode.entries and (writes or flags & os.O_CREAT)), "EISDIR")
        _know(inode.entries or stat.S_ISREG(inode.mode), "a pipe or a socket")
        _allowed(inode, stat.S_IWUSR * bool(writes) | stat.S_IRUSR * (flags & os.O_ACCMODE != os.O_WRONLY))
        if flags & os.O_TRUNC:
            state = _changed(state, number, replace(inode, content="", modified=state.now))
    return OK, _with_open_file(state, worker, request, OpenFile(number, flags, (request.process,)))


def _share(state: Shared, worker: int, request: Request) -> Result:
    file = _opened(state, worker, request)
    return OK, _with_open_file(state, worker, request, replace(file, users=(*file.users, request.process)))


def _close(state: Shared, worker: int, request: Request) -> Result:
    file = _opened(state, worker, request)
    users, owners = list(file.users), [] if file.flags & O_PATH else [LockOwner((worker, request.process))]
    users.remove(request.process)
    open_files = {**state.open_files, (worker, request.handle): replace(file, users=tuple(users))}
    if not users:
        del open_files[worker, request.handle]
        owners.append(LockOwner(worker, request.handle))
    locks = frozenset(each for each in state.locks if each.inode != file.inode or each.owner not in owners)
    return OK, _without_garbage(replace(state, open_files=open_files, locks=locks), file.inode)


def _content(inode: Inode, *cuts: int) -> str:
    """Returns a file's bytes, for a request that begins or ends at each of `cuts`."""
    if inode.content is None or max(cuts, default=0) > LARGEST_CONTENT:
        raise Opaque("a large file")
    _know(not any(is_cut_at(inode.content, each) for each in cuts), "a part of a PID or token")
    return inode.content


def _size(inode: Inode) -> int:
    _know(not inode.entries, "the size of a folder")
    return len(_content(inode))


def _read(state: Shared, worker: int, request: Request) -> Result:
    file = _opened(state, worker, request)
    inode = state.inodes[file.inode]
    _need(file.flags & os.O_ACCMODE != os.O_WRONLY, "EBADF")
    _need(not inode.entries, "EISDIR")
    first = file.position if request.offset == AT_THE_POSITION else request.offset
    data = _content(inode, first, min(first + request.size, LARGEST_CONTENT))[first : first + request.size]
    if request.offset == AT_THE_POSITION and data:
        state = _with_open_file(state, worker, request, replace(file, position=first + len(data)))
    return Answer(value=len(data), data=data), state


def _write(state: Shared, worker: int, request: Request) -> Result:
    file = _opened(state, worker, request)
    inode = state.inodes[file.inode]
    _need(file.flags & os.O_ACCMODE != os.O_RDONLY, "EBADF")
    if not request.data:
        return OK, state
    first = file.position if request.offset == AT_THE_POSITION else request.offset
    if file.flags & os.O_APPEND:  # Linux appends even if the call gives an offset.
        first = len(_content(inode))
    end = first + len(request.data)
    content = _content(inode, first, end)
    content = content[:first].ljust(first, "\0") + request.data + content[end:]
    state = _changed(state, file.inode, replace(inode, content=content, modified=state.now))
    if request.offset == AT_THE_POSITION:
        state = _with_open_file(state, worker, request, replace(file, position=end))
    appends = file.flags & os.O_APPEND and request.offset == AT_THE_POSITION
    return Answer(value=len(request.data), position=end if appends else 0), state


def _seek(state: Shared, worker: int, request: Request) -> Result:
    file = _opened(state, worker, request)
    inode = state.inodes[file.inode]
    _know(0 <= request.flags <= os.SEEK_END, "a seek to a hole")
    _know(not inode.entries or (request.flags, request.offset) == (os.SEEK_SET, 0), "an offset in a folder")
    position = request.offset + (0, file.position, len(_content(inode)))[request.flags]
    _need(position >= 0, "EINVAL")
    return Answer(value=position), _with_open_file(state, worker, request, replace(file, position=position))


def _truncate(state: Shared, worker: int, request: Request) -> Result:
    number = _inode_of(state, worker, request)
    inode = state.inodes[number]
    if request.path:
        _need(not inode.entries, "EISDIR")
        _allowed(inode, stat.S_IWUSR)
    else:
        _need(_opened(state, worker, request).flags & os.O_ACCMODE != os.O_RDONLY, "EINVAL")
    content = _content(inode, request.size)[: request.size].ljust(request.size, "\0")
    return OK, _changed(state, number, replace(inode, content=content, modified=state.now))


def _stat(state: Shared, worker: int, request: Request) -> Result:
    inode = state.inodes[number := _inode_of(state, worker, request)]
    links, size = (0, 0) if inode.entries else (inode.links, len(_content(inode)))
    return Answer(status=Status(inode.mode, number, links, size, inode.modified, inode.changed)), state


def _access(state: Shared, worker: int, request: Request) -> Result:
    _allowed(state.inodes[_inode_of(state, worker, request)], request.mode << 6)
    return OK, state


def _readlink(state: Shared, worker: int, request: Request) -> Result:
    inode = state.inodes[_existing(state, request.path)[1]]
    _need(stat.S_ISLNK(inode.mode), "EINVAL")
    text = _content(inode, min(request.size, LARGEST_CONTENT))[: request.size]
    return Answer(value=len(text), data=text), state


def _listdir(state: Shared, worker: int, request: Request) -> Result:
    file = _opened(state, worker, request)
    folder = state.inodes[file.inode]
    _need(folder.entries, "ENOTDIR")
    _need(folder.links, "ENOENT")
    if file.position:
        return OK, state
    by_age = {ord(pid): 0x10000 + rank for rank, pid in enumerate(state.lives)}
    names = sorted(folder.entries.keys() - {".", ".."}, key=lambda name: name.translate(by_age))
    _know(not any(sorts_by_chance(*pair) for pair in pairwise(names)), "an order that depends on a token")
    _know(sum(len(name) + 32 for name in folder.entries) <= request.size, "a listing in several parts")
    listing = "".join(f"{name}/{stat.filemode(state.inodes[folder.entries[name]].mode)[0]}/" for name in names)
    return Answer(data=listing), _with_open_file(state, worker, request, replace(file, position=1))


def _mkdir(state: Shared, worker: int, request: Request) -> Result:
    return OK, _created(state, _place(state, request.path), stat.S_IFDIR | request.mode)


def _symlink(state: Shared, worker: int, request: Request) -> Result:
    _need(request.data, "ENOENT")
    return OK, _created(state, _place(state, request.path), stat.S_IFLNK | 0o777, request.data)


def _link(state: Shared, worker: int, request: Request) -> Result:
    _know(request.path, "a link to an open file")
    number, place = _inode_of(state, worker, request), _place(state, request.data)
    _need(place.inode is None, "EEXIST")
    _need(not state.inodes[number].entries, "EPERM")
    return OK, _named(state, place, number)


def _remove(state: Shared, worker: int, request: Request) -> Result:
    place, number = _existing(state, request.path)
    _may_go(state.inodes[number], as_a_folder=request.name == "rmdir")
    return OK, _named(state, place, None)


def _may_go(inode: Inode, *, as_a_folder: bool) -> None:
    _need(bool(inode.entries) == as_a_folder, "ENOTDIR" if as_a_folder else "EISDIR")
    _need(inode.entries.keys() <= {".", ".."}, "ENOTEMPTY")


def _rename(state: Shared, worker: int, request: Request) -> Result:
    _know(request.flags in (0, _RENAME_NOREPLACE, _RENAME_EXCHANGE), "such a rename")
    source, target = _place(state, request.path), _place(state, request.data)
    if source.inode is None:
        raise _Fails("ENOENT")
    moved = state.inodes[source.inode]
    if request.flags == _RENAME_EXCHANGE:
        return OK, _exchanged(state, source, target)
    _need(target.inode is None or not request.flags, "EEXIST")
    _need(not _is_inside(state, target.folder, source.inode), "EINVAL")
    _need(not _is_inside(state, source.folder, target.inode), "ENOTEMPTY")
    if target.inode == source.inode:
        return OK, state
    if target.inode is not None:
        _may_go(state.inodes[target.inode], as_a_folder=bool(moved.entries))
    if moved.entries:
        _allowed(moved, stat.S_IWUSR)
        state = _changed(state, source.inode, replace(moved, entries={**moved.entries, "..": target.folder}))
    return OK, _named(_named(state, target, source.inode), source, None)


def _exchanged(state: Shared, first: _Place, second: _Place) -> Shared:
    if first.inode is None or second.inode is None:
        raise _Fails("ENOENT")
    _know(not (state.inodes[first.inode].entries or state.inodes[second.inode].entries), "an exchange of folders")
    if first.inode == second.inode:
        return state
    # The second file has no name for a moment, so it gets a spare link meanwhile.
    inode = state.inodes[second.inode]
    state = _changed(state, second.inode, replace(inode, links=inode.links + 1))
    state = _named(_named(state, second, first.inode), first, second.inode)
    return _changed(state, second.inode, replace(state.inodes[second.inode], links=inode.links))


def _is_inside(state: Shared, folder: int, other: int | None) -> bool:
    while folder not in (other, -1):
        folder = state.inodes[folder].entries[".."]
    return folder == other


def _set_attributes(state: Shared, worker: int, request: Request) -> Result:
    if request.times == (KEPT, KEPT):  # The kernel does not even look at the path.
        return OK, state
    inode = state.inodes[number := _inode_of(state, worker, request)]
    if request.name == "chmod":
        _know(not stat.S_ISLNK(inode.mode) and request.mode <= 0o777, "such a mode")
        inode = replace(inode, mode=stat.S_IFMT(inode.mode) | request.mode)
    elif request.name == "utime":
        time = request.times[1]
        inode = replace(inode, modified={exchange.NOW: state.now, KEPT: inode.modified}.get(time, time))
    return OK, _changed(state, number, inode)


def _flock(state: Shared, worker: int, request: Request) -> Result:
    file, mode = _opened(state, worker, request), request.flags & ~fcntl.LOCK_NB
    _know(mode in (fcntl.LOCK_SH, fcntl.LOCK_EX, fcntl.LOCK_UN), "such a flock")
    others = (each for key, each in state.open_files.items() if key != (worker, request.handle))
    modes = {each.flock for each in others if each.inode == file.inode and each.flock}
    is_refused = not request.unlocks and modes and fcntl.LOCK_EX in (mode, *modes)
    # A change of mode gives up the old lock first, even if it then fails.
    state = _with_open_file(state, worker, request, replace(file, flock=0 if is_refused or request.unlocks else mode))
    return Answer(WAITS if request.blocks else "EAGAIN") if is_refused else OK, state


def _record_lock(state: Shared, worker: int, request: Request) -> Result:
    file, span, asker = _opened(state, worker, request), request.span, (worker, request.process)
    if span is None or not (0 <= span.kind <= fcntl.F_UNLCK and 0 <= span.whence <= os.SEEK_END):
        raise Opaque("such an fcntl")
    size = _size(state.inodes[file.inode]) if span.whence == os.SEEK_END else 0
    owner = LockOwner(worker, request.handle) if request.locks_its_open_file else LockOwner(asker)
    wanted = LockedRange(owner, file.inode, request.is_exclusive, *ranges.bytes_of(span, file.position, size))
    # The range of a request that has waited was fixed when the wait began.
    has_waited = asker in state.waits and state.waits[asker][0] == request
    wanted = state.waits[asker][1] if has_waited else wanted
    _need(wanted.first >= 0, "EINVAL")
    rivals = sorted((each for each in state.locks if each.conflicts_with(wanted)), key=lambda each: each.first)
    if request.tests_a_lock:
        _know(span.kind != fcntl.F_UNLCK or not request.locks_its_open_file, "such an fcntl")
        _need(span.kind != fcntl.F_UNLCK, "EINVAL")
        return _first_of(state, rivals), state
    if request.unlocks:
        return OK, replace(state, locks=ranges.without(state.locks, wanted))
    _need(file.flags & os.O_ACCMODE != (os.O_RDONLY if request.is_exclusive else os.O_WRONLY), "EBADF")
    waits = {key: each for key, each in state.waits.items() if key != asker}
    if not rivals:
        return OK, replace(state, locks=ranges.with_lock(state.locks, wanted), waits=waits)
    _need(request.blocks, "EAGAIN")
    _need(has_waited or not ranges.would_deadlock(wanted, state.locks, [each for _, each in waits.values()]), "EDEADLK")
    return Answer(WAITS), replace(state, waits={**waits, asker: (request, wanted)})


def _first_of(state: Shared, rivals: list[LockedRange]) -> Answer:
    """Returns the answer to F_GETLK."""
    if not rivals:
        return Answer(span=Span(fcntl.F_UNLCK))
    pids = {LockOwner((life.worker, life.process)): pid for pid, life in state.lives.items()}
    lowest = {each.owner: each for each in reversed(rivals)}
    answers = {Answer(data=pids.get(owner, ""), span=ranges.span_of(*each[2:])) for owner, each in lowest.items()}
    _know(len(answers) == 1, "which of several owners comes first")
    return answers.pop()


def _begin(state: Shared, worker: int, request: Request) -> Result:
    """Starts a worker's next process, which inherits the open files of the process that asks."""
    number, parent = sum(life.worker == worker for life in state.lives.values()), request.process
    inherited = {
        key: replace(file, users=file.users + (number,) * file.users.count(parent))
        for key, file in state.open_files.items()
        if key[0] == worker
    }
    lives = {**state.lives, request.data: Life(worker, number, state.now)}
    return OK, replace(state, open_files={**state.open_files, **inherited}, lives=lives)


def _exit(state: Shared, worker: int, request: Request) -> Result:
    for (owner, handle), file in state.open_files.items():
        for _ in range(file.users.count(request.process) if owner == worker else 0):
            state = _close(state, worker, replace(request, name="close", handle=handle))[1]
    ended = worker, request.process
    lives = {
        pid: replace(life, is_over=True) if (life.worker, life.process) == ended else life
        for pid, life in state.lives.items()
    }
    return OK, replace(state, lives=lives, waits={key: each for key, each in state.waits.items() if key != ended})


def _life_of(state: Shared, pid: str) -> Life:
    if pid[:1] not in state.lives:
        raise Opaque("a process outside the run")
    return state.lives[pid[0]]


def _probe(state: Shared, worker: int, request: Request) -> Result:
    _know(not request.flags, "a signal")
    _need(not _life_of(state, request.data).is_over, "ESRCH")
    return OK, state


def _look_in_proc(state: Shared, worker: int, request: Request) -> Result:
    """Says whether a process exists, and when it started."""
    pid, _, rest = request.path.removeprefix("/proc/").partition("/")
    life = _life_of(state, pid)
    _need(not life.is_over, "ENOENT")
    _know(rest in _ALWAYS_IN_PROC, "such a file in /proc")
    return Answer(value=life.started * (rest in ("", "stat"))), state


def _sync(state: Shared, worker: int, request: Request) -> Result:
    _opened(state, worker, request)
    return OK, state


_RULES: dict[str, Callable[[Shared, int, Request], Result]] = {
    "open": _open,
    "share": _share,
    "close": _close,
    "dup": _close,
    "read": _read,
    "write": _write,
    "seek": _seek,
    "truncate": _truncate,
    "fsync": _sync,
    "stat": _stat,
    "access": _access,
    "readlink": _readlink,
    "listdir": _listdir,
    "mkdir": _mkdir,
    "symlink": _symlink,
    "link": _link,
    "unlink": _remove,
    "rmdir": _remove,
    "rename": _rename,
    **dict.fromkeys(("chmod", "chown", "utime"), _set_attributes),
    "flock": _flock,
    "fcntl": _record_lock,
    "begin": _begin,
    "exit": _exit,
    "kill": _probe,
}
