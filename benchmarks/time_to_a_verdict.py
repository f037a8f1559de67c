"""Times each way into lockfuzz on a small target and a large one, beside the latest release. Prints a Markdown table.

python benchmarks/time_to_a_verdict.py [--alone] [WORD ...]
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from release import RELEASE, ROOT, unpacked_in

_VERDICTS = {0: "passed", 1: "failed", 2: "refused", 3: "inconclusive"}
_LEASE = f"{ROOT}/benchmarks/unseen/leases.py:BatonLease"
_TO_A_PASS = "--schedules 1 --until-bug --budget 120"
_FILES = {
    "test_campaigns.py": "import os, lockfuzz\ntest_lock = lockfuzz.campaigns(os.environ['TARGET'])",
    "test_machine.py": "import os, lockfuzz\n"
    "class Machine(lockfuzz.LockMachine): target = os.environ['TARGET']\nTestLock = Machine.TestCase",
    "count.sh": 'flock "$1/lock" sh -c "echo >> $1/count"',
    "copy.sh": 'flock "$1/lock" sh -c "rm -rf $1/new; cp -r $1/tree $1/new; echo >> $1/count"',
    "tree.sh": 'mkdir "$1/tree"; for n in $(seq 300); do echo $n > "$1/tree/$n"; done',
}


class Row(NamedTuple):
    timed: str  # Python modules to run, each with its arguments.
    before: tuple[str, ...] = ()
    target: str = ""


def _with_a_finding(way: str, timed: str, *before: str) -> dict[str, Row]:
    searches = {
        "3 steps": "lease --hazards unlink --promise unlink",
        "two pauses": f"{ROOT}/benchmarks/unseen/pid_locks.py:ArchiveLock --hazards pause --budget 120",
    }
    return {
        f"{way}, {size}": Row(timed, (f"lockfuzz check {search} --until-bug", *before))
        for size, search in searches.items()
    }


def rows(folder: Path) -> dict[str, Row]:
    race = "lockfuzz race --observe 'cat {path}/count' --command"
    return {
        "`check`, `flock`": Row("lockfuzz check flock"),
        "`check`, a lease in files": Row(f"lockfuzz check {_LEASE} {_TO_A_PASS}"),
        "`check`, a lease in SQLite": Row(f"lockfuzz check {ROOT}/suite/locks/deep.py:FencedInSQLite {_TO_A_PASS}"),
        "`check`, a lease in Java": Row(f"lockfuzz check --driver 'java -cp . LeaseDriver {{path}}' {_TO_A_PASS}"),
        "`race`, a counter": Row(f"{race} 'sh {folder}/count.sh {{path}}' --hazards pause"),
        "`race`, a copy of 300 files": Row(
            f"{race} 'sh {folder}/copy.sh {{path}}' --prepare 'sh {folder}/tree.sh {{path}}' --hazards pause"
        ),
        **_with_a_finding("`replay`", "lockfuzz replay FINDING"),
        **_with_a_finding("An exported test", "pytest exported.py", "lockfuzz export FINDING --output exported.py"),
        "`campaigns`, `flock`": Row("pytest -n 2 test_campaigns.py", target="flock"),
        "`campaigns`, a lease in files": Row("pytest -n 2 test_campaigns.py", target=_LEASE),
        "`LockMachine`, `flock`": Row("pytest test_machine.py", target="flock"),
        "`LockMachine`, a lease in files": Row("pytest test_machine.py", target=_LEASE),
    }


def timed(source: Path, row: Row, folder: Path) -> str:
    environment = os.environ | {"PYTHONPATH": str(source), "TARGET": row.target}
    (folder / "exported.py").unlink(missing_ok=True)
    for command in (*row.before, row.timed):
        finding = str(min(folder.glob("reports/latest/findings/*.json"), default=""))
        words = [finding if word == "FINDING" else word for word in shlex.split(command)]
        began = time.monotonic()
        done = subprocess.run([sys.executable, "-m", *words], cwd=folder, env=environment, capture_output=True)
    return f"{_VERDICTS.get(done.returncode, 'error')} in {time.monotonic() - began:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="time only the rows that have one of these")
    parser.add_argument("--alone", action="store_true", help="leave out the release")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, text in _FILES.items():
            (folder / file).write_text(f"{text}\n")
        subprocess.run(["javac", "-d", folder, ROOT / "benchmarks/LeaseDriver.java"], check=True)
        sources = [ROOT] if given.alone else [ROOT, unpacked_in(folder)]
        print(f"| Way in, and target | Now | {RELEASE} |\n| --- | --- | --- |")
        for title, row in rows(folder).items():
            if any(word in title for word in given.words):
                print(f"| {title} | {' | '.join(timed(source, row, folder) for source in sources)} |", flush=True)


if __name__ == "__main__":
    main()
