"""Defines one script for each behaviour of NFS that lockfuzz models. `.ci/nfs` records a real kernel's answers.

Most lines are `A: code` or `B: code`, which run on one of two machines that share an empty folder. The code can use the
names in `script_runner.py`. `wait SECONDS` lets time pass, and `kill A` kills a machine's process. `partition A` cuts a
machine off for longer than its lease, and `mend A` connects it again. `twice A: code` makes the server run the code's
request twice.
"""

from random import Random
from typing import NamedTuple

BOTH = ("v3", "v4")


class Script(NamedTuple):
    text: str
    mounts: tuple[str, ...] = BOTH

    @property
    def lines(self):
        return [line.strip() for part in self.text.strip().splitlines() for line in part.split(";")]


_KERNEL_LOCKS = (
    *("lease", "counter", "filelock", "filelock-rw", "fasteners", "fasteners-rw", "locket", "pid", "zc-lockfile"),
    *("portalocker", "portalocker-rlock", "portalocker-temporary"),
)


def _both_acquire(name, cut=""):
    acquires = f"A: l.acquire(); {cut}; B: l.acquire(); mend A" if cut else "A: l.acquire(); B: l.acquire()"
    return f"A: l = bundled('{name}'); B: l = bundled('{name}'); {acquires}"


SCRIPTS = {
    # The following scripts show how a client caches file names.
    "a first look is true": Script("B: put('f', 'one'); A: get('f'); A: exists('g')"),
    "an absence is cached": Script("""
        A: exists('f'); B: put('f', 'one')
        A: exists('f'); A: get('f'); A: unlink('f'); A: rename('f', 'g'); A: utime('f'); A: access('f', 0)
        A: put('f', 'two'); B: get('f')"""),
    "a presence is cached, but open checks the file": Script("""
        B: put('f'); A: exists('f'); B: unlink('f'); A: exists('f'); A: access('f', 0); A: get('f'); A: exists('f')"""),
    "a name is kept once its folder is known": Script("""
        B: put('f', 'old'); B: symlink('one', 's'); A: listing(); A: get('f'); A: readlink('s'); A: stat('f').st_size
        B: rename('f', 'aside'); B: put('f', 'newer'); B: unlink('s'); B: symlink('two', 's')
        A: readlink('s'); A: stat('f').st_size; A: get('f')"""),
    "names expire with their folder": Script("""
        B: put('f'); A: exists('f'); A: exists('g'); B: rename('f', 'g')
        wait 10; A: exists('g'); wait 25; A: exists('g'); A: exists('f')"""),
    "a file that is gone shows once its own attributes expire": Script("""
        B: put('f'); A: exists('f'); B: unlink('f'); wait 4; A: exists('f')"""),
    "a replaced file shows its old attributes": Script("""
        B: put('f', 'one'); A: stat('f').st_size; B: put('new', 'three'); B: rename('new', 'f')
        A: stat('f').st_size; A: get('f'); A: stat('f').st_size"""),
    "a file that was renamed away is opened by its old name": Script("""
        B: put('f', 'old'); A: get('f'); B: rename('f', 'aside'); B: put('f', 'new'); A: get('f')
        A: d = opened('f', '+c'); A: read(d); wait 4; A: stat('f').st_ino == fstat(d).st_ino"""),
    "a link's target is cached": Script("""
        B: symlink('one', 's'); A: readlink('s'); B: unlink('s'); B: symlink('two', 's'); A: readlink('s')"""),
    "the server decides an exclusive create": Script("""
        A: exists('f'); B: put('f'); A: opened('f', 'wx'); A: exists('f'); B: unlink('f'); A: d = opened('f', 'wx')"""),
    "the server decides mkdir, symlink and link": Script("""
        A: put('mine'); A: exists('d'); A: exists('s'); A: exists('l'); B: mkdir('d'); B: put('s'); B: put('l')
        A: mkdir('d'); A: symlink('x', 's'); A: link('mine', 'l'); A: exists('d')
        B: rmdir('d'); B: unlink('s'); B: unlink('l'); A: mkdir('d'); A: symlink('x', 's'); A: link('mine', 'l')"""),
    "unlink removes what has the name now": Script("""
        B: put('f'); A: exists('f'); B: unlink('f'); B: put('f', 'new'); A: unlink('f'); B: listing()"""),
    "a listing is fresh, and refreshes the names": Script("A: exists('f'); B: put('f'); A: listing(); A: exists('f')"),
    "its own change refreshes the names": Script("A: exists('f'); B: put('f'); A: mkdir('d'); A: exists('f')"),
    "its own change keeps the names if nobody else made one": Script("""
        A: exists('f'); A: mkdir('d'); B: put('f'); A: exists('f')"""),
    "a failed create": Script("A: exists('f'); B: put('f'); B: put('g'); A: opened('g', 'wx'); A: exists('f')"),
    "a failed mkdir": Script("A: exists('f'); B: put('f'); B: put('g'); A: mkdir('g'); A: exists('f')"),
    "a failed unlink": Script("""
        B: put('g'); A: exists('g'); A: exists('f'); B: put('f'); B: unlink('g'); A: unlink('g'); A: exists('f')"""),
    "a lookup of another name": Script("A: exists('f'); B: put('f'); A: exists('g'); A: exists('f')"),
    "an open of another file": Script("A: exists('f'); B: put('f'); B: put('g'); A: get('g'); A: exists('f')"),
    "a create of a file that is there": Script("""
        A: exists('f'); B: put('f'); B: put('g'); A: d = opened('g', 'wc'); A: exists('f')"""),
    "a lock on a known file refreshes no name": Script("""
        A: put('guard'); A: exists('f'); B: put('f'); A: d = opened('guard', 'wca'); A: flock(d); A: exists('f')"""),
    "a folder that is made anew": Script("""
        B: mkdir('d'); B: put('d/f', 'one'); A: exists('d/f'); A: exists('d/g')
        B: unlink('d/f'); B: rmdir('d'); B: mkdir('d'); B: put('d/f', 'two'); B: put('d/g')
        A: exists('d/g'); A: stat('d/f').st_size; A: get('d/f'); A: exists('d/g')"""),
    # The following scripts show how a client caches attributes and data.
    "attributes are cached for 3 seconds": Script("""
        B: put('f', 'one'); A: stat('f').st_size; B: put('f', 'three'); A: stat('f').st_size
        wait 4; A: stat('f').st_size"""),
    "that time doubles while a file does not change": Script("""
        B: put('f', 'one'); A: stat('f').st_size; wait 4; A: stat('f').st_size; wait 7; A: stat('f').st_size
        B: put('f', 'three'); wait 7; A: stat('f').st_size; wait 7; A: stat('f').st_size"""),
    "a renewal is unseen until an open": Script("""
        B: put('f'); B: utime('f', (5, 5)); A: stat('f').st_mtime; B: utime('f', (9, 9)); A: stat('f').st_mtime
        A: get('f'); A: stat('f').st_mtime"""),
    "what was closed is seen by the next open": Script(
        "B: put('f', 'one'); A: get('f'); B: put('f', 'two'); A: get('f')"
    ),
    "an open descriptor reads what is cached": Script("""
        B: put('f', 'one'); A: d = opened('f', 'r'); A: read(d); B: put('f', 'three'); A: read(d); A: lseek(d, 0, 2)
        wait 4; A: read(d)"""),
    "a first read": Script("B: put('f', 'one'); A: d = opened('f', 'r'); B: put('f', 'two'); A: read(d)"),
    "a file that was empty is not read": Script("B: put('f'); A: d = opened('f', 'r'); B: put('f', 'one'); A: read(d)"),
    "a lock drops the cached data": Script("""
        B: put('f', 'one'); A: d = opened('f', '+'); A: read(d); B: put('f', 'three'); A: flock(d); A: read(d)"""),
    **{
        f"a write waits for {name}": Script(
            f"A: d = opened('f', '+c'); A: write(d, 'one'); B: get('f'); {line}; B: get('f')"
        )
        for name, line in {
            "close": "A: close(d)",
            "fsync": "A: fsync(d)",
            "fstat": "A: fstat(d).st_size",
            "stat": "A: stat('f').st_size",
            "a lock": "A: flock(d)",
            "an unlock": "A: lockf(d, 'UN')",
            "chmod": "A: chmod('f', 0o600)",
            "link": "A: link('f', 'g')",
            "the close of another descriptor": "A: put('other'); A: close(opened('f', 'w'))",
            "more than its own read": "A: read(d)",
            "more than a rename": "A: rename('f', 'g'); B: get('g'); A: rename('g', 'f')",
            "its writer's death": "kill A",
            "background write-back": "wait 40",
        }.items()
    },
    "a write with O_SYNC does not wait": Script("A: d = opened('f', 'wcs'); A: write(d, 'one'); B: get('f')"),
    "a write is stamped when it arrives": Script("""
        A: d = opened('f', 'wc'); A: write(d, 'one'); B: put('later'); A: close(d)
        B: stat('f').st_mtime > stat('later').st_mtime"""),
    "appends overwrite each other": Script("""
        A: d = opened('f', 'wca'); B: d = opened('f', 'wa'); A: write(d, 'aa'); A: close(d)
        B: write(d, 'b'); B: close(d); A: get('f')"""),
    "appends under a lock do not": Script("""
        A: d = opened('f', 'wca'); B: d = opened('f', 'wa'); A: flock(d); A: write(d, 'aa'); A: close(d)
        B: flock(d); B: write(d, 'b'); B: close(d); A: get('f')"""),
    **{
        f"a stat after its own {name}": Script(
            f"A: put('f', 'one'); A: stat('f').st_size; {lines}; B: put('f', 'three'); A: stat('f').st_size"
        )
        for name, lines in {
            "stat": "A: exists('f')",
            "read": "B: put('f', 'two'); A: get('f')",
            "write": "A: put('f', 'two')",
            "create": "A: unlink('f'); A: close(opened('f', 'wx'))",
            "utime": "A: utime('f')",
            "link": "A: link('f', 'g')",
            "rename": "A: rename('f', 'g'); A: rename('g', 'f')",
            "lock": "A: d = opened('f', '+'); A: flock(d)",
            "listing": "A: listing()",
        }.items()
    },
    "a lock of a file that was renamed away": Script("""
        A: put('f'); A: d = opened('f', '+'); B: rename('f', 'g'); B: put('f'); A: flock(d)
        A: stat('f').st_ino == fstat(d).st_ino"""),
    "a lock of a file that was made anew": Script("""
        A: put('f'); A: d = opened('f', '+'); B: unlink('f'); B: put('f'); A: flock(d)
        A: stat('f').st_ino == fstat(d).st_ino; A: fstat(d).st_nlink"""),
    # The following scripts show what happens when an open file is deleted.
    "an open file is renamed and not deleted": Script("""
        A: d = opened('f', '+c'); A: unlink('f'); A: fstat(d).st_nlink; A: exists('f'); B: listing()
        A: unlink(listdir()[0]); A: close(d); wait 1; B: listing()"""),
    "so is one that is replaced": Script("""
        A: d = opened('f', '+c'); A: put('g'); A: rename('g', 'f'); A: listing(); kill A; wait 1; B: listing()"""),
    "its folder is then not empty": Script(
        "A: mkdir('d'); A: d = opened('d/f', 'wc'); A: unlink('d/f'); A: rmdir('d')"
    ),
    "another machine opens it by its old name": Script("""
        A: d = opened('f', '+c'); A: write(d, 'old'); A: fsync(d); B: get('f'); A: unlink('f'); B: get('f')"""),
    **{
        f"{name} of a file that another machine deleted": Script(f"""
            B: put('f', 'one'); A: d = opened('f', '+'); A: read(d); B: unlink('f'); B: listing(); {lines}""")
        for name, lines in {
            "fstat": "A: fstat(d).st_nlink; wait 4; A: fstat(d).st_nlink",
            "a read": "A: read(d); wait 4; A: read(d)",
            "a write": "A: write(d, 'x'); A: close(d)",
            "an fsync": "A: write(d, 'x'); A: fsync(d)",
            "a close": "A: close(d)",
            "a lock": "A: flock(d)",
            "a truncate": "A: ftruncate(d, 0)",
        }.items()
    },
    "an unlock of a file that another machine deleted": Script("""
        A: d = opened('f', '+c'); A: flock(d); B: unlink('f'); A: flock(d, 'UN'); A: close(d)"""),
    # The following scripts show how flock and record locks behave.
    "locks exclude across machines": Script(
        """
        A: d = opened('f', '+c'); B: d = opened('f', '+'); A: flock(d); B: flock(d); B: is_locked(d); A: flock(d, 'UN')
        B: lockf(d, 'EX', 1); A: lockf(d, 'EX', 1); A: lockf(d, 'EX', 1, 1)""",
        (*BOTH, "nolock"),
    ),
    "a machine's own locks exclude each other": Script(
        "B: d = opened('f', '+c'); B: flock(d); A: d = opened('f', '+'); A: flock(d); A: flock(opened('f', '+'))",
        (*BOTH, "nolock"),
    ),
    "flock is a byte range": Script("""
        A: d = opened('f', '+c'); B: d = opened('f', '+'); A: flock(d, 'SH'); B: lockf(d, 'EX', 1, 5); B: lockf(d, 'SH')
        A: flock(d, 'UN'); A: flock(d)"""),
    "one process blocks itself with both kinds": Script("A: d = opened('f', '+c'); A: flock(d); A: lockf(d)"),
    "flock still belongs to the open file": Script("""
        A: d = opened('f', '+c'); A: flock(d); A: close(opened('f', 'r')); B: d = opened('f', '+'); B: flock(d)
        kill A; wait 1; B: flock(d)"""),
    "flock needs the right access": Script("""
        A: put('f'); A: flock(opened('f', 'r')); A: put('g'); A: flock(opened('g', 'w'), 'SH')"""),
    "a lock on a folder is local": Script("""
        A: d = opened('.', 'r'); B: d = opened('.', 'r'); A: flock(d); B: flock(d); B: flock(opened('.', 'r'))
        A: lockf(d, 'SH'); B: is_locked(d)"""),
    "a partition loses a lock to a rival": Script(
        """
        A: d = opened('f', '+c'); A: flock(d); partition A; B: d = opened('f', '+'); B: flock(d); mend A
        A: fstat(d).st_size; A: write(d, 'x'); A: fsync(d)""",
        ("v4",),
    ),
    "a partition loses no lock that nobody asks for": Script(
        """
        A: d = opened('f', '+c'); A: flock(d); partition A; mend A; A: write(d, 'x'); A: fsync(d)
        B: flock(opened('f', '+'))""",
        ("v4",),
    ),
    # The following scripts show the calls that NFS lacks, and requests that are sent twice.
    "calls that NFS lacks": Script("""
        A: put('f'); A: rename_without_replacing('f', 'g'); A: opened('.', 'wT'); A: setxattr('f', 'user.a', b'1')"""),
    **{
        f"{name} is sent twice": Script(
            f"""A: put('f'); A: mkdir('d'); A: access('.', 7); A: access('f', 6); A: exists('new')
            twice A: {line}; B: listing()""",
            ("v3",),
        )
        for name, line in {
            "mkdir": "mkdir('new')",
            "link": "link('f', 'new')",
            "symlink": "symlink('f', 'new')",
            "unlink": "unlink('f')",
            "rmdir": "rmdir('d')",
            "rename": "rename('f', 'new')",
        }.items()
    },
    # The following scripts reproduce the failures of bundled locks that docs/published.md lists.
    "bundled lease-anchored lets two machines in": Script(_both_acquire("lease-anchored")),
    "bundled filelock-soft stays after a death on another machine": Script("""
        A: l = bundled('filelock-soft'); B: l = bundled('filelock-soft'); A: l.acquire(); kill A
        wait 65; B: l.acquire()"""),
    "bundled pid admits a holder of the deleted file": Script("""
        A: l = bundled('pid'); B: l = bundled('pid'); A: l.acquire()
        B: resume = paused_before('fcntl.flock', l.acquire); A: l.release(); B: resume(); A: l.acquire()"""),
    "bundled pid deletes its successor's file": Script("""
        A: l = bundled('pid'); B: l = bundled('pid'); A: l.acquire(); A: resume = paused_before('os.remove', l.release)
        B: l.acquire(); A: resume(); A: l.acquire()"""),
    "bundled pid raises when its successor has deleted the file": Script("""
        A: l = bundled('pid'); B: l = bundled('pid'); A: l.acquire(); A: resume = paused_before('os.remove', l.release)
        B: l.acquire(); B: l.release(); A: resume()"""),
    "bundled portalocker-temporary raises for a stale handle": Script("""
        A: l = bundled('portalocker-temporary'); B: l = bundled('portalocker-temporary'); A: l.acquire()
        B: resume = paused_before('fcntl.flock', l.acquire); A: l.release(); wait 1; B: resume()"""),
    "bundled portalocker-semaphore with nolock": Script(
        """
        A: l = bundled('portalocker-semaphore'); A: m = bundled('portalocker-semaphore'); A: l.acquire()
        A: m.acquire(); B: l = bundled('portalocker-semaphore'); B: l.acquire()""",
        (*BOTH, "nolock"),
    ),
    "bundled portalocker-semaphore after a partition": Script(
        """
        A: l = bundled('portalocker-semaphore'); A: m = bundled('portalocker-semaphore'); A: l.acquire()
        A: m.acquire(); B: l = bundled('portalocker-semaphore'); partition A; B: l.acquire(); mend A""",
        ("v4",),
    ),
    **{f"bundled {name} with nolock": Script(_both_acquire(name), (*BOTH, "nolock")) for name in _KERNEL_LOCKS},
    **{
        f"bundled {name} after a partition": Script(_both_acquire(name, "partition A"), ("v4",))
        for name in _KERNEL_LOCKS
    },
}

_READS = ("exists('{}')", "stat('{}').st_size", "stat('{}').st_nlink", "get('{}')", "listing()")
_CHANGES = (
    *("put('{0}', 'x' * {2})", "unlink('{}')", "close(opened('{}', 'wx'))", "close(opened('{}', 'wc'))"),
    *("rename('{}', '{}')", "link('{}', '{}')", "utime('{}')"),
)


def _at_random(seed):
    choose, lines = Random(seed), []
    for number in range(24):
        code = choose.choice(_READS[:-1] * 3 + _READS[-1:] + _CHANGES).format(*choose.sample("fg", 2), number)
        lines.append(f"{choose.choice('AB')}: {code}")
    return Script("; ".join(lines))


# In the random scripts, lockfuzz's model may give a fresh answer where the real client gave a stale one. It must never
# give a stale answer where the real client gave a fresh one.
RANDOM_SCRIPTS = {f"random {seed}": _at_random(seed) for seed in range(40)}
SCRIPTS |= RANDOM_SCRIPTS
