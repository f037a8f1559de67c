"""Generates sequences of calls for two processes.

Each sequence keeps to one theme (files, locks, sockets or timers), so that its calls affect each other.
"""

import fcntl
import os
from random import Random

from differential.calls import FAR, NEAR
from lockfuzz.data.constants import O_PATH, O_TMPFILE

STEPS = 30
_NAMES = ("a", "b", "c")
_PATHS = ("b", "c", "b/c", "c/b", "a", "b/a", "b/c/a", "c/../a")
_OPEN_FLAGS = (
    *(os.O_RDWR | os.O_CREAT,) * 4,
    os.O_RDONLY,
    os.O_WRONLY | os.O_CREAT | os.O_EXCL,
    os.O_WRONLY | os.O_CREAT | os.O_APPEND,
    os.O_RDWR | os.O_TRUNC,
    os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW,
)
_LOCK_COMMANDS = (
    fcntl.F_SETLK,
    *(fcntl.F_SETLKW,) * 3,
    fcntl.F_GETLK,
    fcntl.F_OFD_SETLK,
    fcntl.F_OFD_SETLKW,
    fcntl.F_OFD_GETLK,
)
_TIMES = ("now", "omit", 1_000_000, 4_000_000_000)


def _on_files(pick):
    slot, name = pick((0, 1)), pick(_NAMES)
    return [
        *[("open", slot, name, pick(_OPEN_FLAGS))] * 3,
        ("close", slot),
        ("duplicate", slot, 1 - slot),
        ("read", slot, pick((0, 2, 20))),
        ("write", slot, *pick(([b"abc"], [b"d", b"ef"], [b""]))),
        ("seek", slot, pick((0, 2)), pick((os.SEEK_SET, os.SEEK_END))),
        ("truncate", slot, pick((0, 5))),
        ("sync", slot),
        *[("fstat", slot), ("stat", name, pick((True, False)))] * 2,
        ("on_name", pick(("unlink", "mkdir", "rmdir", "readlink")), name),
        ("on_two_names", pick(("rename", "link", "symlink")), name, pick(_NAMES)),
        ("listing",),
        ("chmod", name, pick((0o700, 0o755))),
        *[("utime", name, pick(_TIMES), pick(_TIMES))] * 2,
    ]


def _on_locks(pick):
    slot = pick((0, 1))
    kind = pick((fcntl.F_RDLCK, fcntl.F_WRLCK, fcntl.F_WRLCK, fcntl.F_UNLCK))
    extent = pick((os.SEEK_SET,) * 3 + (os.SEEK_CUR, os.SEEK_END)), pick((0, 1, 2)), pick((0, 1, 1, 1, -1))
    return [
        *[("record_lock", slot, pick(_LOCK_COMMANDS), kind, *extent)] * 8,
        *[("flock", slot, pick((fcntl.LOCK_SH, fcntl.LOCK_EX, fcntl.LOCK_UN)) | pick((0, fcntl.LOCK_NB)))] * 3,
        ("open", slot, pick("aab"), pick(_OPEN_FLAGS)),
        pick([("close", slot), ("duplicate", slot, 1 - slot), ("write", slot, b"abc"), ("on_name", "unlink", "a")]),
    ]


def _on_timers(pick):
    return [
        ("alarm", pick((0, FAR))),
        ("set_interval_timer", pick((0, FAR)), pick((0, 2 * FAR))),
        ("get_interval_timer",),
        ("sleep_through_an_alarm",),
        ("set_timerfd", pick((0, FAR, NEAR))),
        ("select", pick((True, False))),
    ]


def _on_sockets(pick):
    slot, name = pick((0, 1)), pick(_NAMES[:2])
    return [
        *[("serve", 0, name), ("connect", 1, name), ("accept", 0, 1), ("send", 1, b"abc"), ("receive", 1)] * 2,
        ("hang_up", slot),
        ("on_name", "unlink", name),
        ("stat", name, True),
    ]


def _on_folders(pick):
    slot, name, other = pick((0, 1)), pick(_PATHS), pick(_PATHS)
    return [
        *[("on_name", "mkdir", name), ("on_two_names", pick(("rename", "rename", "link", "symlink")), name, other)] * 3,
        *[("open", slot, name, pick((*_OPEN_FLAGS, os.O_DIRECTORY, O_PATH, O_TMPFILE | os.O_RDWR)))] * 2,
        ("on_name", pick(("unlink", "rmdir", "readlink")), name),
        ("rename_with", pick((1, 2)), name, other),
        *[("stat", name, pick((True, False))), ("fstat", slot)] * 2,
        ("listing", pick(_PATHS[:3])),
        ("flock", slot, fcntl.LOCK_EX | fcntl.LOCK_NB),
        ("close", slot),
    ]


MODELLED_THEMES = (_on_files, _on_locks, _on_folders)
OPENING = [(name, ("open", slot, "a", os.O_RDWR | os.O_CREAT)) for name in "AB" for slot in (0, 1)]
DIE = ("die",)  # The process is killed, and a new one takes its name.


def sequence(seed):
    """Returns the steps for a seed, each as a process's name and a call. A waiting process will skip its steps."""
    random = Random(seed)
    theme = (_on_files, _on_locks, _on_files, _on_locks, _on_sockets, _on_timers)[seed % 6]
    steps = [(random.choice("AB"), random.choice(theme(random.choice))) for _ in range(STEPS)]
    return OPENING + steps if theme in (_on_files, _on_locks) else steps
