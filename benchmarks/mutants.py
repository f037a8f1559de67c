"""Puts one-line faults into the two bundled leases, and prints a Markdown table of those that the search catches.

A lease with such a fault is a mutant. It counts as caught if the search finds a bug in it, or a limit that the
unchanged lease does not have.

python benchmarks/mutants.py [--budget 60] [--only WORDS]
"""

import argparse
import tempfile
import time
from pathlib import Path

import lockfuzz.targets
from lockfuzz.campaign.parallel import run_check
from lockfuzz.config.options import Options
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.finding import name_of
from lockfuzz.data.results import Result

TARGETS = Path(lockfuzz.targets.__file__).parent
# The mutants of `lease` are searched with only these hazards. The unchanged lease has limits under other hazards, and
# such a limit must not count as catching a mutant.
PLAIN_HAZARDS = frozenset(("crash", "pause", "reenter", "alias", "corrupt", "errno", "thread", "same-process"))
PLAIN, ANCHORED = "lease", "lease_anchored"
LOCK = "fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)"
SET = "    fcntl.fcntl(anchor, _F_OFD_SETLK"

# Each mutant has the module to change, a description of the fault, the text to find, and its replacement. Only the
# first occurrence of the text is replaced.
MUTANTS = (
    (PLAIN, "shared lock", "LOCK_EX |", "LOCK_SH |"),
    (PLAIN, "record lock in place of flock", LOCK, LOCK.replace("flock", "lockf")),
    (PLAIN, "writes before locking", "_lock(descriptor, path)\n", "_write_record(descriptor, path); _lock(descriptor, path)\n"),
    (PLAIN, "nested acquire not counted", "._count += 1", "._count += 0"),
    (PLAIN, "first release frees", "self._count -= 1", "self._count = 0"),
    (PLAIN, "unresolved path", "os.path.realpath(database)", "os.path.abspath(database)"),
    (PLAIN, "release deletes the file", "del _leases[self.database]", "del _leases[self.database]; os.unlink(self.database + SUFFIX)"),
    (PLAIN, "created exclusively", "os.O_RDWR | os.O_CREAT", "os.O_RDWR | os.O_CREAT | os.O_EXCL"),
    (PLAIN, "refusal leaks its descriptor", "            os.close(descriptor)\n", "            pass\n"),
    (PLAIN, "one file for the folder", "path + SUFFIX", "os.path.dirname(path) + '/' + SUFFIX"),
    (PLAIN, "trusts the record's syntax", "(OSError, ValueError, TypeError", "(OSError, TypeError"),
    (PLAIN, "trusts the PID", "raise _refusal(descriptor, path) from None", "if _refusal(descriptor, path).pid: raise _refusal(descriptor, path)"),
    (PLAIN, "records its parent", "os.getpid()", "os.getppid()"),
    (ANCHORED, "asks without taking", SET, "    0 and fcntl.fcntl(anchor, _F_OFD_SETLK"),
    (ANCHORED, "asks about a read lock", "_FLOCK.pack(fcntl.F_WRLCK", "_FLOCK.pack(fcntl.F_RDLCK"),
    (ANCHORED, "asks before taking", SET, "    if early := fcntl.fcntl(anchor, _F_OFD_GETLK, _FLOCK.pack(1, 0, byte, 1, 0)): fcntl.fcntl(anchor, _F_OFD_SETLK, _FLOCK.pack(0, 0, byte, 1, 0)); return _FLOCK.unpack(early)[0] == fcntl.F_UNLCK\n" + SET),
    (ANCHORED, "one byte for every name", "os.fsencode(name)", "b''"),
    (ANCHORED, "byte from a salted hash", 'int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:7], "big")', "hash(name) % 2**56"),
    (ANCHORED, "anchored to a file", "os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)", "os.open(path + SUFFIX, os.O_CREAT)"),
    (ANCHORED, "lenient realpath", "os.path.realpath(path, strict=True)", "os.path.realpath(path)"),
    (ANCHORED, "child keeps the descriptor", "os.close(lease._anchor)", "pass"),
    (ANCHORED, "child keeps the registry", "    _leases.clear()\n", ""),
    (ANCHORED, "no guard between threads", "_guard = threading.Lock()", "_guard = threading.Semaphore(9)"),
    (ANCHORED, "release keeps the descriptor", "os.close(self._anchor)", "pass"),
    (ANCHORED, "release keeps the registry", "del _leases[self.database]", "pass"),
    (ANCHORED, "failed acquire keeps the lock", "except BaseException:", "except DataDirInUse:"),
    (ANCHORED, "trusts the record's depth", ", RecursionError)", ")"),
    (ANCHORED, "trusts the record's types", "ValueError, TypeError, ", "ValueError, "),
)  # fmt: skip


class Caught(Exception):
    """Stops a search at the first finding that catches the mutant. The message is the name of the finding."""


def search_mutant(module: str, before: str, after: str, budget: float) -> str:
    """Checks a lease with `before` replaced by `after`. Returns the name of the finding that catches it, if any."""
    source = (TARGETS / f"{module}.py").read_text()
    assert before in source, before
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, "mutant")
        package.mkdir()
        for name in ("leases", PLAIN, ANCHORED):
            (package / f"{name}.py").write_text((TARGETS / f"{name}.py").read_text())
        (package / "__init__.py").touch()
        (package / f"{module}.py").write_text(source.replace(before, after, 1))
        target = f"{package}/leases.py:{'Lease' if module == PLAIN else 'AnchoredLease'}"
        options = Options(budget=budget, hazards=PLAIN_HAZARDS if module == PLAIN else None)

        def look(result: Result) -> None:
            for finding in result.findings:
                # The unchanged `lease` has a limit that needs `alias` and `errno`, so that finding does not count.
                if module == ANCHORED or set(finding.hazards) != {"alias", "errno"}:
                    raise Caught(name_of(finding.key))

        try:
            run_check(plan_check(target, options, Config()), on_progress=look)
        except Caught as caught:
            return str(caught)
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=60)
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    chosen = [(module, fault, before, after) for module, fault, before, after in MUTANTS if arguments.only in fault]
    caught = 0
    print("| Lock | Fault | Caught by | Seconds |\n| --- | --- | --- | --- |")
    for module, fault, before, after in chosen:
        began = time.monotonic()
        finding = search_mutant(module, before, after, arguments.budget)
        caught += bool(finding)
        print(
            f"| {module.replace('_', '-')} | {fault} | {finding or 'MISSED'} | {time.monotonic() - began:.0f} |",
            flush=True,
        )
    print(f"\n{caught} of {len(chosen)} caught")


if __name__ == "__main__":
    main()
