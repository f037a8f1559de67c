"""Works out which paths the operations of a race share, how they use them, and under which locks.

A path is *shared* if two workers use it, and one of them changes or locks it. A folder's list of names counts as a path
of its own, which ends in a slash. What is asked of a server is shared too.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from lockfuzz.data.exchange import REMOVE_A_NAME
from lockfuzz.data.history import Syscall
from lockfuzz.data.names import stable_name
from lockfuzz.data.results import SharedPath
from lockfuzz.data.words import count, joined
from lockfuzz.trial.footprints import changed_names, footprint_of, listing_with
from lockfuzz.world.record.trace import Happening, Trace
from lockfuzz.world.steps.workers import VERIFIER

_MOST_GROUPS = 12  # If more paths than this are shared, some folders stand for all that is in them.
_LOCKED, _LISTED, _SENT = "locked", "listed", "sent to the server"
_LOOKS = ("read", "looked for", _LISTED)
_EVERYTHING = "./"
_NO_USE = ("close", "dup", "fsync")


@dataclass
class _Use:
    verbs: dict[str, None] = field(default_factory=dict)
    locks: frozenset[str] | None = None  # Those that were held at every use.
    was_ever_under_a_lock: bool = False
    line: str = ""


class SharedPaths:
    def __init__(self, name_of: Callable[[str], str]) -> None:
        """`name_of` gives the short name of a path."""
        self._name_of = name_of
        self._uses: dict[str, _Use] = {}
        self._made: set[str] = set()
        self._groups: dict[str, str] = {}

    def add(self, trace: Trace) -> bool:
        """Returns whether the run has shown a new shared path."""
        entries = [entry for step in trace.steps for entry in step.entries if entry.worker != VERIFIER]
        users, changers = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        for call in (entry.fact for entry in entries if isinstance(entry.fact, Syscall)):
            for path, verb in _uses_in(call):
                if verb == _LISTED or not path.endswith("/"):
                    users[path].add(call.worker)
                if verb not in _LOOKS:
                    changers[path].add(call.worker)
            if call.name == "mkdir" and call.writes:
                self._made.add(stable_name(call.file) + "/")
        shared = {path for path in changers if users[path] and len(users[path] | changers[path]) > 1}
        known = len(self._uses)
        for call, locks in _with_locks(entries, shared):
            for path, verb in _uses_in(call):
                if path in shared:
                    self._note(self._short(path), verb, locks, call.line)
        if is_new := len(self._uses) > known:
            self._groups = _grouped(sorted(self._uses))
        return is_new

    def group_of(self, call: Syscall) -> str:
        """Returns the name under which the call's path is listed, or "" if it is not shared."""
        return next(filter(None, (self._groups.get(self._short(path)) for path, _ in _uses_in(call))), "")

    def is_only_on_the_way(self, call: Syscall) -> bool:
        """Says whether the call is about a folder that matters only for the shared paths in it."""
        return call.file in self._groups and not f"{call.file}/".startswith(self._groups[call.file].rstrip("/") + "/")

    def group_of_names(self, *files: str) -> str:
        """Does the same for a call that has yet to change the files with these short names."""
        names = (*files, *map(listing_with, filter(None, files)))
        return next(filter(None, map(self._groups.get, names)), "")

    def is_shared(self, file: str) -> bool:
        return file in self._uses

    @property
    def private_folders(self) -> tuple[str, ...]:
        """The stable names of the folders that a worker makes, and in which nothing is shared."""
        shared = {stable_name(name) + "/" for name in self._uses}
        private = sorted(folder for folder in self._made if not any(each.startswith(folder) for each in shared))
        return tuple(each for each in private if not any(each.startswith(other) for other in set(private) - {each}))

    def listed(self, untried: set[str]) -> tuple[SharedPath, ...]:
        members = defaultdict[str, list[str]](list)
        for name in self._uses:
            members[self._groups[name]].append(name)
        return tuple(self._described(group, names, group not in untried) for group, names in members.items())

    def _described(self, group: str, names: list[str], is_tried: bool) -> SharedPath:
        names = [name for name in names if name.startswith(group) or group == _EVERYTHING]
        uses = [self._uses[name] for name in names]
        verbs = dict.fromkeys(verb for use in uses for verb in use.verbs)
        always = frozenset.intersection(*(use.locks or frozenset() for use in uses))
        if _SENT in verbs or (_LOCKED in verbs and len(names) == 1):
            cover = ""
        elif always:
            cover = f"only under {min(always)}"
        else:
            cover = "not always under a lock" if any(use.was_ever_under_a_lock for use in uses) else "under no lock"
        how = f"{count(len(names), 'path')} in it" if len(names) > 1 else ", then ".join(verbs)
        line = next((use.line for use in uses if use.line), "")
        return SharedPath(group, joined(", ", (how, cover)), os.path.basename(line), is_tried)

    def _short(self, path: str) -> str:
        return self._name_of(path) + "/" * path.endswith("/") if path.startswith("/") else path

    def _note(self, name: str, verb: str, locks: frozenset[str], line: str) -> None:
        use = self._uses.setdefault(name, _Use())
        if line and verb not in use.verbs and all(each in _LOOKS for each in use.verbs):
            use.line = line  # The line of the first change, or else that of a look.
        use.verbs[verb] = None
        use.locks = locks if use.locks is None else use.locks & locks
        use.was_ever_under_a_lock |= bool(locks)


def _uses_in(call: Syscall) -> Iterator[tuple[str, str]]:
    """Yields each path that a call uses, with a word for how."""
    if not call.paths:
        verb = _SENT if call.name in ("send", "store") else "used" if footprint_of(call)[1] else "read"
        if (name := call.subject or call.file or call.other) and not call.is_private:
            yield name.replace("/", " ").strip(), verb
    elif call.name == "listdir":
        yield f"{call.paths[0]}/", _LISTED
    elif call.request.is_about_a_lock:
        yield call.paths[0], _LOCKED
    elif names := changed_names(call):
        for path in reversed(names):
            is_removed = call.name in ("unlink", "rmdir") or (call.name == "rename" and path == names[0])
            verb = "replaced" if call.name == "rename" else "written" if call.request.empties else "created"
            yield path, "removed" if is_removed else verb
            yield listing_with(path), "removed from" if is_removed else "added to"
    elif call.name not in _NO_USE:
        yield call.paths[1], "written" if call.writes else "read" if call.name == "read" else "looked for"


def _with_locks(entries: list[Happening], shared: set[str]) -> Iterator[tuple[Syscall, frozenset[str]]]:
    """Yields each call with the locks that its worker holds.

    Those are kernel locks, and the shared files that it has made exclusively and will remove or rename.
    """
    calls = [entry.fact for entry in entries if isinstance(entry.fact, Syscall)]
    removed = {(each.worker, each.paths[0]) for each in calls if each.writes and each.name in REMOVE_A_NAME}
    openers: dict[tuple[str, int], int] = {}
    # A kernel lock is known by its handle. It is taken to end with the process that has opened its file.
    held = defaultdict[str, dict[int | str, str]](dict)
    for entry in entries:
        call, request, own = entry.fact, entry.request, held[entry.worker]
        if isinstance(call, Syscall):
            yield call, frozenset(own.values())
            if request.name == "open":
                openers[entry.worker, request.handle] = request.process
            if request.takes_a_lock and not call.error:
                own[request.handle] = call.file
            elif call.writes and call.paths:
                own.pop(call.paths[0] if call.name in REMOVE_A_NAME else "", None)
                is_exclusive = request.insists_on_creating or call.name in ("mkdir", "link", "symlink")
                if is_exclusive and call.paths[1] in shared and (entry.worker, call.paths[1]) in removed:
                    own[call.paths[1]] = call.other or call.file
        for handle in [each for each in own if isinstance(each, int)]:
            ends = request.name == "exit" or (request.name == "close" and request.handle == handle)
            is_the_opener = openers.get((entry.worker, handle)) == request.process
            if (ends and is_the_opener) or (request.unlocks and request.handle == handle):
                del own[handle]


def _grouped(names: list[str]) -> dict[str, str]:
    """Maps each of the sorted names to itself, to a folder above it, or, if it is a folder, to the first name in it."""
    inner = {name: name for name in names}
    for name in reversed(names):  # A folder that is only made on the way to a shared path is of no interest by itself.
        parent = name.rstrip("/")
        while parent:
            if parent != name and inner.get(parent) == parent:
                inner[parent] = inner[name]
            parent = parent.rpartition("/")[0]
    groups, folders = dict[str, str](), [("", [name for name in names if inner[name] == name])]
    room = _MOST_GROUPS - 1
    for folder, members in folders:
        children = defaultdict[str, list[str]](list)
        for name in members:
            children[folder + "".join(name[len(folder) :].partition("/")[:2])].append(name)
        if len(children) - 1 > room and (folder or len(children) > 3 * _MOST_GROUPS):
            groups |= dict.fromkeys(members, folder or _EVERYTHING)
            continue
        room -= len(children) - 1
        for child, inside in children.items():
            if len(inside) == 1:
                groups[inside[0]] = inside[0]
            else:
                folders.append((child, inside))
    return {name: groups[inner[name]] for name in names}
