"""Leads each system call on a path outside the sandbox to the file that the path stands for in this run.

If the target creates a file or folder outside the sandbox, its path is *moved*: /opt/app.lock then stands for
outside/opt/app.lock in the sandbox, in every later system call and schedule. A path given with `--private` is moved
from the start. Appends to an existing outside file go to a scratch file. `file_rules.py` says which of these happens.

This module resolves symlinks itself, since they can lead out of the sandbox or to a moved path.
"""

import errno
import os
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path

from lockfuzz.data.constants import O_PATH
from lockfuzz.world.confinement.effects import SideEffect, effects_of, follows_last_link, resolve_flags
from lockfuzz.world.confinement.file_rules import FileRules, Redirection
from lockfuzz.world.confinement.ruling import Ruling, on_another_path
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import Spec
from lockfuzz.world.sandbox.sandbox import Sandbox
from lockfuzz.world.state.paths import Located, locate
from lockfuzz.world.state.tasks import Entry

_OF_THE_SYSTEM = ("/usr/", "/lib", "/bin/", "/etc/", "/sys/", "/proc/", "/dev/")
_NO_SYMLINKS, _BENEATH, _IN_ROOT = 0x4, 0x8, 0x10  # The RESOLVE_ flags of openat2.
_MOST_LINKS = 40  # The kernel follows this many symlinks in one path, and then gives ELOOP.
_MOST_MOVED = 500  # Kept from one schedule to the next. Files with random names would otherwise pile up.
_MOST_LOOKED_AT = 3
_MOST_UNRELATED = 100_000


class OutsideFiles:
    def __init__(self, sandbox: Sandbox, rules: FileRules, private: Iterable[str]) -> None:
        self._sandbox, self._rules = sandbox, rules
        self._run_folder = sandbox.root + "/"
        self._moved: dict[str, None] = {}  # Oldest first.
        self._moved_into: set[str] = set()  # The real folders that have a moved name.
        self._appended: set[str] = set()
        self.has_links = False  # Once the target has made a symlink, even a path inside the sandbox may lead out of it.
        self._real_link = lru_cache(maxsize=4096)(procfs.link_at)
        # Errors name these existing files, because one may be the lock of a service that is really running here.
        self.looked_at: dict[str, None] = {}
        # For each (system call number, path) that has nothing to do with the lock, whether the file is program code.
        self.unrelated: dict[tuple[int, str], bool] = {}
        for path in private:
            self._make_private(path)

    @property
    def redirects_any_path(self) -> bool:
        return bool(self._moved or self._appended)

    def allows(self, path: str) -> bool:
        return self._rules.allows(path)

    def reset(self) -> None:
        """Cleans up between two schedules."""
        if len(self._moved) > _MOST_MOVED:
            self._moved = dict.fromkeys(islice(self._moved, _MOST_MOVED))
        for path in self._appended:
            os.truncate(self._sandbox.dropped + path, 0)

    def rule_on(self, tid: int, spec: Spec, arguments: Entry, files: list[Located]) -> Ruling | None:
        """Returns None to allow the call. Replaces each redirected item of `files` by the file that will be used."""
        if spec.name == "symlink":
            self.has_links = True
            self.unrelated.clear()
        if limits := resolve_flags(tid, spec, arguments):
            return self._on_a_limited_open(tid, spec, arguments, files, limits)
        is_inside = self._sandbox.contains
        if is_inside(files[0].path) and is_inside(files[-1].path) and not (self.has_links or self._moved):
            return None
        if spec.name == "rename" and self._is_allowed(tid, files[0]) and not self._rules.allows(files[1].path):
            attempt = f"rename {files[0].path}, which would be lost with the sandbox"
            return self._rules.refuse_to_split(tid, attempt, files[0].path)
        changes: list[tuple[int, bytes]] = []
        for index, effect in enumerate(effects_of(tid, spec, arguments)):
            file = files[index]
            if not file.is_by_name:
                outcome = self._rules.on_a_descriptor(tid, spec, arguments, file, effect) or ""
            elif effect is SideEffect.LOOKS and not (self.redirects_any_path or self.has_links):
                continue
            else:
                outcome = self.by_name(tid, spec.name, file.given, effect, follows_last_link(tid, spec, arguments))
            if isinstance(outcome, Ruling):
                return outcome
            if outcome and (position := spec.files[index][1]) is not None:
                files[index] = Located(outcome, outcome, outcome)
                changes.append((position, os.fsencode(outcome + "/" * file.given.endswith("/")) + b"\0"))
        return Ruling(arguments=tuple(changes)) if changes else None

    def _on_a_limited_open(
        self, tid: int, spec: Spec, arguments: Entry, files: list[Located], limits: int
    ) -> Ruling | None:
        """Does the work of `rule_on` for an openat2 with the RESOLVE_ flags `limits`."""
        start, given = locate(tid, (0, None), arguments).path, ptrace.read_text(tid, arguments[1])
        if not given or not (start.startswith("/") or given.startswith("/")):
            return None  # The kernel refuses an empty path, and a descriptor that is no folder.
        try:
            follows = follows_last_link(tid, spec, arguments)
            path, is_redirected = self.resolve(tid, given, follows=follows, start=start, limits=limits)
        except OSError as error:
            return Ruling(-(error.errno or errno.EIO))
        outcome = path and self.by_name(tid, spec.name, path, effects_of(tid, spec, arguments)[0], False)
        if isinstance(outcome, Ruling):
            return outcome
        path = outcome or path
        files[0] = Located(path, path, path)
        if outcome or is_redirected:
            return on_another_path(tid, spec, arguments, path + "/" * given.endswith("/"))
        return None

    def by_name(self, tid: int, call: str, given: str, effect: SideEffect, follows: bool) -> Ruling | str:
        """Returns the ruling that fails the call, the path that it must use instead, or "" if it may use `given`."""
        path, has_passed_a_moved_name = self.resolve(tid, given, follows=follows)
        if self._is_moved(path):
            return self._sandbox.outside + path
        unchanged = path if has_passed_a_moved_name else ""
        if not self._rules.guards(path):
            return unchanged
        if effect is SideEffect.LOOKS:
            reads_back = call == "open" and path in self._appended
            return self._rules.refuse(tid, "read back", path) if reads_back else unchanged
        decision = self._rules.on_a_change(tid, call, path, effect)
        if decision is Redirection.MOVE:
            return self._move(path)
        if decision is Redirection.LEND_A_FOLDER:
            return self._sandbox.make_room_for(path)
        if decision is Redirection.DROP_APPENDS:
            return self._drop_appends_to(path)
        # A mkdir does not count, since most programs try to create every parent of the folder that they want.
        if decision == Ruling(-errno.EEXIST) and call != "mkdir":
            self.note_look(path)
        return unchanged if decision is None else decision

    def resolve(
        self, tid: int, given: str, *, follows: bool, start: str = "", limits: int = 0, passed: list[str] | None = None
    ) -> tuple[str, bool]:
        """Returns the path with its symlinks resolved as the worker sees them, and whether the way passed a moved name.

        The path is empty if it leads through /proc to something without a name, such as a pipe. A relative path begins
        at `start`. Raises OSError if the RESOLVE_ flags in `limits` forbid the way. Adds each symlink to `passed`.
        """
        is_plain = not (limits or self._moved or given.startswith(self._sandbox.outside))
        if is_plain and _has_no_link(given, follows=follows):
            return given, False
        path, links, has_passed = self._as_seen(start).rstrip("/"), 0, False
        ahead, root = self._names_in(given), path if limits & (_BENEATH | _IN_ROOT) else ""
        while ahead:
            name = ahead.pop()
            if name == "/" or (name == ".." and path == root):
                if limits & _BENEATH:
                    raise OSError(errno.EXDEV, given)
                path = root
                continue
            if name in ("", ".", ".."):
                path = path.rpartition("/")[0] if name == ".." else path
                continue
            if path == "/proc" and name in ("self", "thread-self"):
                name = str(tid)
            step = f"{path}/{name}"
            is_moved = self._is_moved(step)
            has_passed |= is_moved
            if not (ahead or follows) or links > _MOST_LINKS:
                link = ""
            elif is_moved or step.startswith((self._run_folder, "/proc/")):
                link = procfs.link_at(self._sandbox.outside + step if is_moved else step)
            else:
                link = self._real_link(step)
            if not link:
                path = step
                continue
            if limits & _NO_SYMLINKS:
                raise OSError(errno.ELOOP, given)
            if step.startswith("/proc/") and (link.endswith(" (deleted)") or ":[" in link):
                return "", False
            links += 1
            if passed is not None:
                passed.append(step)
            ahead += self._names_in(link)
        return path or "/", has_passed or given.startswith(self._sandbox.outside)

    def moved_entries(self, folder: str) -> Sequence[os.DirEntry[str]]:
        """Returns the files that workers have created in a real folder. They are in the sandbox, but must be listed."""
        if folder not in self._moved_into:
            return ()
        with os.scandir(self._sandbox.outside + folder) as entries:
            made = [each for each in entries if self._is_moved(f"{folder.rstrip('/')}/{each.name}")]
        return [each for each in made if not os.path.lexists(os.path.join(folder, each.name))]

    def has_moved_names_in(self, folder: str) -> bool:
        return folder in self._moved_into

    def note_unrelated(self, number: int, path: str, *, is_code: bool) -> None:
        """A new symlink or redirection drops these notes, since `path` may then lead somewhere else."""
        if len(self.unrelated) < _MOST_UNRELATED and not (
            self.has_links or self._rules.belongs_to_the_run(path) or self._real_link(path)
        ):
            self.unrelated[number, path] = is_code

    def note_look(self, path: str) -> None:
        is_wanted = len(self.looked_at) < _MOST_LOOKED_AT and path.startswith("/")
        is_irrelevant = path.startswith((*_OF_THE_SYSTEM, self._run_folder)) and not path.startswith("/dev/shm/")
        if is_wanted and not is_irrelevant and not self._rules.allows(path) and os.path.lexists(path):
            self.looked_at[path] = None

    def _is_allowed(self, tid: int, file: Located) -> bool:
        if not self._rules.allowed:
            return False
        path = self.resolve(tid, file.given, follows=False)[0]
        return self._rules.allows(path) and not self._rules.belongs_to_the_run(path) and not self._is_moved(path)

    def _as_seen(self, path: str) -> str:
        """Undoes a move in a path. A worker can learn a moved path from getcwd or /proc, and build others from it."""
        return path.removeprefix(self._sandbox.outside)

    def _names_in(self, path: str) -> list[str]:
        """Returns the names in a path, last first. An absolute path begins with the name "/"."""
        return self._as_seen(path).split("/")[::-1] + ["/"] * path.startswith("/")

    def _is_moved(self, path: str) -> bool:
        """Returns whether the path, or a folder above it, is moved."""
        if not self._moved or f"{path}/".startswith(self._run_folder):
            return False
        while path and path not in self._moved:
            path = path.rpartition("/")[0]
        return bool(path)

    def _move(self, path: str) -> str:
        folder = os.path.dirname(path)
        self.unrelated.clear()
        self._moved[path] = None
        self._moved_into.add(folder)
        self._sandbox.make_room_for(folder)
        return self._sandbox.outside + path

    def _make_private(self, given: str) -> None:
        """Redirects a --private path into the sandbox, along with any folders above it that the machine lacks."""
        path = top = os.path.realpath(given)
        while not os.path.isdir(os.path.dirname(top)):
            top = os.path.dirname(top)
        self._move(top)
        self._sandbox.make_room_for(path if os.path.isdir(path) or given.endswith("/") else os.path.dirname(path))

    def _drop_appends_to(self, path: str) -> str:
        stand_in = Path(self._sandbox.dropped + path)
        if path not in self._appended:
            stand_in.parent.mkdir(parents=True, exist_ok=True)
            stand_in.touch()
            self._appended.add(path)
            self.unrelated.clear()
        return str(stand_in)


def _has_no_link(path: str, *, follows: bool) -> bool:
    """Asks the kernel for the real name of the path's folder, which is quicker than a look at each name on the way."""
    folder, _, name = path.rpartition("/")
    if name in ("", ".", "..") or not folder.startswith("/") or path.startswith("/proc/"):
        return False
    try:
        descriptor = os.open(folder, O_PATH)
    except OSError:
        return False
    real = procfs.link_at(f"/proc/self/fd/{descriptor}")
    os.close(descriptor)
    return real == folder and not (follows and procfs.link_at(path))
