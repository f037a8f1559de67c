"""Says what the target may do to a real file outside the sandbox.

A new file is moved into the sandbox, and appends to an existing file are dropped. Any other change is refused, unless
the user has allowed it. `files.py` resolves the paths, and carries out the redirections.
"""

import errno
import os
import re
import stat
from collections.abc import Iterable
from enum import Enum, auto

from lockfuzz.data.words import for_a_shell
from lockfuzz.world.confinement.effects import IOCTL_WRITES, SideEffect
from lockfuzz.world.confinement.refusal import Refusals
from lockfuzz.world.confinement.ruling import Ruling
from lockfuzz.world.kernel import procfs
from lockfuzz.world.kernel.syscalls import Spec
from lockfuzz.world.sandbox.sandbox import Sandbox
from lockfuzz.world.state.paths import Located
from lockfuzz.world.state.tasks import Entry

# A language runtime writes to these paths for its own purposes, and carries on if the write is denied.
_HOUSEKEEPING = re.compile(
    r"/__pycache__(/|$)|\.pyc(\.\d+)?$|^/var/lib/libuuid/|^/tmp/(hsperfdata_|\.java_pid)|^/proc/\d+/"
)
_HARMLESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")


class Redirection(Enum):
    MOVE = auto()
    LEND_A_FOLDER = auto()  # For a file without a name.
    DROP_APPENDS = auto()


class FileRules:
    def __init__(self, sandbox: Sandbox, refusals: Refusals, allowed: Iterable[str]) -> None:
        self._refusals = refusals
        self.allowed = tuple(os.path.realpath(path).rstrip("/") + "/" for path in allowed)
        # A journal or rotated log, such as `app.db-wal`, must be beside its allowed file, so it cannot be moved.
        self._companion_prefixes = tuple(
            path[:-1] + mark for path in self.allowed if os.path.isfile(path[:-1]) for mark in "-."
        )
        self._run_folder = sandbox.root + "/"
        self._dropped = sandbox.dropped

    def belongs_to_the_run(self, path: str) -> bool:
        return path.startswith(self._run_folder)

    def allows(self, path: str) -> bool:
        """Returns whether the path is at or below one that the user has passed to --allow."""
        return f"{path}/".startswith(self.allowed)

    def guards(self, path: str) -> bool:
        return path.startswith("/") and not path.startswith(self._run_folder) and not self.allows(path)

    def on_a_change(self, tid: int, call: str, path: str, effect: SideEffect) -> Ruling | Redirection | None:
        """Decides on a call that does more than look at a resolved and guarded path. Returns None to allow it."""
        if call == "open" and _is_a_harmless_device(path):
            return None
        if _HOUSEKEEPING.search(path) or _is_a_bytecode_cache(path):
            return Ruling(-errno.EACCES)
        try:
            mode = os.lstat(path).st_mode
        except FileNotFoundError:
            if path.startswith(self._companion_prefixes):
                return self.refuse_to_split(tid, f"create {path}, which belongs with an allowed file", path)
            return Redirection.MOVE if os.path.isdir(os.path.dirname(path)) else Ruling(-errno.ENOENT)
        except PermissionError:  # A file may exist here, and only a path that is known to be unused may be moved.
            return self.refuse(tid, effect.value, path)
        except OSError as error:
            return Ruling(-(error.errno or errno.EIO))
        if effect is SideEffect.CREATES:
            return Ruling(-errno.EEXIST)
        if effect is SideEffect.CREATES_IF_MISSING:
            return None
        if effect is SideEffect.CREATES_INSIDE:
            return Redirection.LEND_A_FOLDER
        if effect is SideEffect.APPENDS and not stat.S_ISDIR(mode):
            return Redirection.DROP_APPENDS
        return self.refuse(tid, effect.value, path)

    def on_a_descriptor(
        self, tid: int, spec: Spec, arguments: Entry, file: Located, effect: SideEffect
    ) -> Ruling | None:
        path = file.path
        if path.startswith(self._dropped):
            if spec.name == "read" or effect not in (SideEffect.LOOKS, SideEffect.APPENDS):
                attempt = "read back" if effect is SideEffect.LOOKS else effect.value
                return self.refuse(tid, attempt, path.removeprefix(self._dropped))
            return None
        if effect is SideEffect.LOOKS or not self.guards(path):
            return None
        has_no_name = not ((status := file.status()) and status.st_nlink)
        if has_no_name or (spec.name == "open" and _is_a_harmless_device(path)):
            return None
        if spec.name == "ioctl" and (path.startswith("/dev/") or not arguments[1] & IOCTL_WRITES):
            return None if _is_a_terminal_of_the_run(path) else Ruling(-errno.ENOTTY)
        return Ruling(-errno.EACCES) if _HOUSEKEEPING.search(path) else self.refuse(tid, effect.value, path)

    def refuse(self, tid: int, attempt: str, path: str) -> Ruling:
        advice = (
            f"Pass --private {for_a_shell(path)} (or its folder) to give the workers an empty one in the sandbox."
            " If it has no part in the lock and may really be changed, pass --allow in the same way."
        )
        return self._refusals.refuse(tid, f"{attempt} {path}, which is outside the sandbox", advice)

    def refuse_to_split(self, tid: int, attempt: str, path: str) -> Ruling:
        """Refuses a call that would put one file in the sandbox while a related file stays outside it."""
        folder = for_a_shell(os.path.dirname(path))
        advice = f"Pass --private {folder}, or --allow {folder}, for the whole folder."
        return self._refusals.refuse(tid, attempt, advice)


def _is_a_bytecode_cache(path: str) -> bool:
    folder = os.environ.get("PYTHONPYCACHEPREFIX")
    return bool(folder) and f"{path}/".startswith(f"{folder}/")


def _is_a_harmless_device(path: str) -> bool:
    return path in _HARMLESS_DEVICES or _is_a_terminal_of_the_run(path)


def _is_a_terminal_of_the_run(path: str) -> bool:
    # The workers have a session of their own, so their /dev/tty is not the user's terminal.
    return path in ("/dev/ptmx", "/dev/pts/ptmx", "/dev/tty") or (
        path.startswith("/dev/pts/") and any(path in procfs.pseudo_terminals(pid) for pid in procfs.family(os.getpid()))
    )
