"""Decides what happens to the system calls that name a file outside the sandbox.

If the target creates a file or folder outside the sandbox, its path is redirected, which the code calls *moved*. For
example, /opt/app.lock then stands for outside/opt/app.lock in the sandbox, in every later system call and schedule. A
path given with `--private` is redirected from the start. Appends to an existing outside file go to a scratch file
instead. Any other change to such a file is refused.

This module resolves symlinks itself, since they can lead out of the sandbox or to a redirected path.
"""

import errno
import os
import re
import stat
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path

from lockfuzz.data.constants import O_PATH
from lockfuzz.data.words import for_a_shell
from lockfuzz.world.confinement.effects import IOCTL_WRITES, SideEffect, effects_of, follows_last_link, resolve_flags
from lockfuzz.world.confinement.refusal import Refusals
from lockfuzz.world.confinement.ruling import Ruling, on_another_path
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import Spec
from lockfuzz.world.paths import Located, locate
from lockfuzz.world.sandbox import Sandbox
from lockfuzz.world.tasks import Entry

# A language runtime writes to these paths for its own purposes, and carries on if the write is denied.
_HOUSEKEEPING = re.compile(
    r"/__pycache__(/|$)|\.pyc(\.\d+)?$|^/var/lib/libuuid/|^/tmp/(hsperfdata_|\.java_pid)|^/proc/\d+/"
)
_HARMLESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_OF_THE_SYSTEM = ("/usr/", "/lib", "/bin/", "/etc/", "/sys/", "/proc/", "/dev/")
_NO_SYMLINKS, _BENEATH, _IN_ROOT = 0x4, 0x8, 0x10  # The RESOLVE_ flags of openat2.
_MOST_LINKS = 40  # The kernel follows this many symlinks in one path, and then gives ELOOP.
# At most this many paths stay redirected into the sandbox from one schedule to the next. A lock that creates files with
# random names would otherwise add paths without end.
_MOST_MOVED = 500
_MOST_LOOKED_AT = 3
_MOST_UNRELATED = 100_000


class OutsideFiles:
    """Redirects, allows or refuses each system call on a file outside the sandbox."""

    def __init__(self, sandbox: Sandbox, refusals: Refusals, private: Iterable[str], allowed: Iterable[str]) -> None:
        self._sandbox = sandbox
        self._refusals = refusals
        self._allowed = tuple(os.path.realpath(path).rstrip("/") + "/" for path in allowed)
        # These prefixes match the journals and rotated logs of an allowed file, such as `app.db-wal` or `app.log.1`.
        # Such a file must be beside the allowed file, so it cannot be redirected into the sandbox.
        self._companion_prefixes = tuple(
            path[:-1] + mark for path in self._allowed if os.path.isfile(path[:-1]) for mark in "-."
        )
        self._run_folder = sandbox.root + "/"
        self._dropped = sandbox.dropped
        # These are the outside paths that are redirected into the sandbox, oldest first.
        self._moved: dict[str, None] = {}
        self._moved_into: set[str] = set()  # These real folders contain a name that is redirected into the sandbox.
        # Appends to these real files go to scratch files instead.
        self._appended: set[str] = set()
        # This turns True once the target makes a symlink. From then on, even a path inside the sandbox may lead out of
        # it.
        self.has_links = False
        self._real_link = lru_cache(maxsize=4096)(_link_at)
        # These are existing files outside the sandbox that the lock has seen. Error messages name them, because one may
        # be the lock file of a service that is really running on this machine.
        self.looked_at: dict[str, None] = {}
        # The keys are the (system call number, path) pairs that are known to have nothing to do with the lock, such as
        # opening a library. Each value says whether the file is program code. See `intercept/unrelated.py`.
        self.unrelated: dict[tuple[int, str], bool] = {}
        for path in private:
            self._make_private(path)

    @property
    def redirects_any_path(self) -> bool:
        """Returns whether any path is redirected. If so, workers need the tracer, since only it can change a path."""
        return bool(self._moved or self._appended)

    def belongs_to_the_run(self, path: str) -> bool:
        return path.startswith(self._run_folder)

    def allows(self, path: str) -> bool:
        """Returns whether the path is at or below one that the user has passed to --allow."""
        return f"{path}/".startswith(self._allowed)

    def reset(self) -> None:
        """Cleans up between two schedules.

        Empties the scratch files that receive appends in place of files outside the sandbox. If too many paths are
        redirected into the sandbox, forgets the newest.
        """
        if len(self._moved) > _MOST_MOVED:
            self._moved = dict.fromkeys(islice(self._moved, _MOST_MOVED))
        for path in self._appended:
            os.truncate(self._dropped + path, 0)

    def rule_on(self, tid: int, spec: Spec, arguments: Entry, files: list[Located]) -> Ruling | None:
        """Decides on a system call on `files`. Returns the result or new arguments to give it, or None to allow it.

        If a file is redirected into the sandbox, its item in `files` is replaced by the file that the call will really
        use.
        """
        if spec.name == "symlink":
            self.has_links = True
            self.unrelated.clear()
        if limits := resolve_flags(tid, spec, arguments):
            return self._on_a_limited_open(tid, spec, arguments, files, limits)
        is_inside = self._sandbox.contains
        if is_inside(files[0].path) and is_inside(files[-1].path) and not (self.has_links or self._moved):
            return None
        if spec.name == "rename" and self._is_allowed(tid, files[0]) and not self.allows(files[1].path):
            return self._refuse_to_split(
                tid, f"rename {files[0].path}, which would be lost with the sandbox", files[0].path
            )
        changes: list[tuple[int, bytes]] = []
        for index, effect in enumerate(effects_of(tid, spec, arguments)):
            file = files[index]
            if not file.is_by_name:
                outcome = self._by_descriptor(tid, spec, arguments, file, effect) or ""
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
        """Decides whether to fail, redirect or allow a system call's use of the path `given`.

        Returns a `Ruling` with the error if the call must fail, another path if the call must use that one instead, or
        "" if the call may use `given`.
        """
        path, has_passed_a_moved_name = self.resolve(tid, given, follows=follows)
        if self._is_moved(path):
            return self._sandbox.outside + path
        unchanged = path if has_passed_a_moved_name else ""
        if not path.startswith("/") or path.startswith(self._run_folder) or self.allows(path):
            return unchanged
        if effect is SideEffect.LOOKS:
            return self._refuse(tid, "read back", path) if call == "open" and path in self._appended else unchanged
        if call == "open" and _is_a_harmless_device(path):
            return unchanged
        if _HOUSEKEEPING.search(path) or self._is_a_bytecode_cache(path):
            return Ruling(-errno.EACCES)
        try:
            mode = os.lstat(path).st_mode
        except FileNotFoundError:
            if path.startswith(self._companion_prefixes):
                return self._refuse_to_split(tid, f"create {path}, which belongs with an allowed file", path)
            return self._move(path) if os.path.isdir(os.path.dirname(path)) else Ruling(-errno.ENOENT)
        except PermissionError:
            # A file may exist at this path outside the sandbox, and only a path that is known to be unused may be
            # redirected into it.
            return self._refuse(tid, effect.value, path)
        except OSError as error:
            return Ruling(-(error.errno or errno.EIO))
        if effect is SideEffect.CREATES:
            # Remember the existing file, as it may be another program's lock. A mkdir does not count, since most
            # programs try to create every parent of the folder that they want.
            if call != "mkdir":
                self.note_look(path)
            return Ruling(-errno.EEXIST)
        if effect is SideEffect.CREATES_IF_MISSING:
            return unchanged
        if effect is SideEffect.CREATES_INSIDE:
            return self._sandbox.make_room_for(path)
        if effect is SideEffect.APPENDS and not stat.S_ISDIR(mode):
            return self._drop_appends_to(path)
        return self._refuse(tid, effect.value, path)

    def resolve(
        self, tid: int, given: str, *, follows: bool, start: str = "", limits: int = 0, passed: list[str] | None = None
    ) -> tuple[str, bool]:
        """Resolves the symlinks in a path as the worker sees it. A symlink at the end is followed only with `follows`.

        Returns the resolved path, and whether any part of the way was redirected into the sandbox. The path is empty if
        it leads through /proc to something without a name, such as a pipe or a deleted file.

        A relative path begins at the folder `start`. Raises OSError if the RESOLVE_ flags in `limits` forbid the way.
        Each symlink on the way is added to `passed`.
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
                link = _link_at(self._sandbox.outside + step if is_moved else step)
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
        """Remembers that the system call `number` on `path` has nothing to do with the lock, to save later checks.

        All such notes are dropped when the target makes a symlink or a new path is redirected into the sandbox, since
        `path` may then lead somewhere else.
        """
        if len(self.unrelated) < _MOST_UNRELATED and not (
            self.has_links or self.belongs_to_the_run(path) or self._real_link(path)
        ):
            self.unrelated[number, path] = is_code

    def note_look(self, path: str) -> None:
        """Remembers an existing file outside the sandbox that the lock has seen, so that an error can name it."""
        is_wanted = len(self.looked_at) < _MOST_LOOKED_AT and path.startswith("/")
        is_irrelevant = path.startswith((*_OF_THE_SYSTEM, self._run_folder)) and not path.startswith("/dev/shm/")
        if is_wanted and not is_irrelevant and not self.allows(path) and os.path.lexists(path):
            self.looked_at[path] = None

    def _by_descriptor(
        self, tid: int, spec: Spec, arguments: Entry, file: Located, effect: SideEffect
    ) -> Ruling | None:
        """Decides on a system call that takes a descriptor, not a path. Returns its error, or None to allow it."""
        path = file.path
        if path.startswith(self._dropped):
            if spec.name == "read" or effect not in (SideEffect.LOOKS, SideEffect.APPENDS):
                attempt = "read back" if effect is SideEffect.LOOKS else effect.value
                return self._refuse(tid, attempt, path.removeprefix(self._dropped))
            return None
        if (
            effect is SideEffect.LOOKS
            or not path.startswith("/")
            or path.startswith(self._run_folder)
            or self.allows(path)
        ):
            return None
        has_no_name = not ((status := file.status()) and status.st_nlink)
        if has_no_name or (spec.name == "open" and _is_a_harmless_device(path)):
            return None
        if spec.name == "ioctl" and (path.startswith("/dev/") or not arguments[1] & IOCTL_WRITES):
            return None if _is_a_terminal_of_the_run(path) else Ruling(-errno.ENOTTY)
        return Ruling(-errno.EACCES) if _HOUSEKEEPING.search(path) else self._refuse(tid, effect.value, path)

    def _is_allowed(self, tid: int, file: Located) -> bool:
        if not self._allowed:
            return False
        path = self.resolve(tid, file.given, follows=False)[0]
        return self.allows(path) and not self.belongs_to_the_run(path) and not self._is_moved(path)

    def _refuse_to_split(self, tid: int, attempt: str, path: str) -> Ruling:
        """Refuses a system call that would put one file in the sandbox while a related file stays outside it.

        An example is creating `app.db-wal` when the user has passed only `app.db` to --allow.
        """
        folder = for_a_shell(os.path.dirname(path))
        return self._refusals.refuse(
            tid, attempt, f"Pass --private {folder}, or --allow {folder}, for the whole folder."
        )

    def _as_seen(self, path: str) -> str:
        """Turns the sandbox path of a redirected file back into the path outside the sandbox that the worker asked for.

        A worker can learn the sandbox path from getcwd or /proc, and may build other paths from it.
        """
        return path.removeprefix(self._sandbox.outside)

    def _names_in(self, path: str) -> list[str]:
        """Returns the names in a path, last first. An absolute path begins with the name "/"."""
        return self._as_seen(path).split("/")[::-1] + ["/"] * path.startswith("/")

    def _is_moved(self, path: str) -> bool:
        """Returns whether the path, or a folder above it, is redirected into the sandbox."""
        if not self._moved or f"{path}/".startswith(self._run_folder):
            return False
        while path and path not in self._moved:
            path = path.rpartition("/")[0]
        return bool(path)

    def _is_a_bytecode_cache(self, path: str) -> bool:
        folder = os.environ.get("PYTHONPYCACHEPREFIX")
        return bool(folder) and f"{path}/".startswith(f"{folder}/")

    def _move(self, path: str) -> str:
        """Redirects all later uses of a path outside the sandbox to a path inside it, and returns the path inside."""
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
        """Returns the path of a scratch file that receives appends in place of `path`, which stays unchanged."""
        stand_in = Path(self._dropped + path)
        if path not in self._appended:
            stand_in.parent.mkdir(parents=True, exist_ok=True)
            stand_in.touch()
            self._appended.add(path)
            self.unrelated.clear()
        return str(stand_in)

    def _refuse(self, tid: int, attempt: str, path: str) -> Ruling:
        return self._refusals.refuse(tid, f"{attempt} {path}, which is outside the sandbox", advice_on(path))


def advice_on(path: str) -> str:
    return (
        f"Pass --private {for_a_shell(path)} (or its folder) to give the workers an empty one in the sandbox."
        " If it has no part in the lock and may really be changed, pass --allow in the same way."
    )


def _is_a_harmless_device(path: str) -> bool:
    return path in _HARMLESS_DEVICES or _is_a_terminal_of_the_run(path)


def _is_a_terminal_of_the_run(path: str) -> bool:
    # The workers have a session of their own, so their /dev/tty is not the user's terminal.
    return path in ("/dev/ptmx", "/dev/pts/ptmx", "/dev/tty") or (
        path.startswith("/dev/pts/") and any(path in procfs.pseudo_terminals(pid) for pid in procfs.family(os.getpid()))
    )


def _has_no_link(path: str, *, follows: bool) -> bool:
    """Asks the kernel for the real name of the path's folder, which is quicker than a look at each name on the way."""
    folder, _, name = path.rpartition("/")
    if name in ("", ".", "..") or not folder.startswith("/") or path.startswith("/proc/"):
        return False
    try:
        descriptor = os.open(folder, O_PATH)
    except OSError:
        return False
    real = _link_at(f"/proc/self/fd/{descriptor}")
    os.close(descriptor)
    return real == folder and not (follows and _link_at(path))


def _link_at(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""
