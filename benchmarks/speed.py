"""Actions a second on one core: lockfuzz beside a hand-written harness, the floor, and an earlier commit of its own.

The rows take turns, round after round, and each figure is the median of the rounds. So a machine whose speed
drifts changes the rates, and hardly the ratios.

python benchmarks/speed.py [--seconds 30] [--rounds 3]
"""

import argparse
import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable
from pathlib import Path
from statistics import median

import slow_starts
from known_bugs import install_from_npm

ROOT, RELEASE = Path(__file__).resolve().parent.parent, "5923cb5"
WORKERS, ACTIONS = 3, 30
# The whole of a check counts: starting, learning, the sweep and the search.
CHECK = """
import json, sys, lockfuzz
result = lockfuzz.check(jobs=1, **json.loads(sys.argv[1]))
print(result.actions / result.seconds, result.actions / result.schedules)
"""
# The calls of the bundled `flock`, with nothing to import but what they need.
WORKER = """
import fcntl, os, sys
for line in sys.stdin:
    if line == "release\\n":
        print(os.close(held), flush=True)
        continue
    descriptor = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        held = descriptor
        print(True, flush=True)
    except BlockingIOError:
        os.close(descriptor)
        print(False, flush=True)
"""
Measure = Callable[[float], tuple[float, float]]  # actions a second, and actions a schedule


def harness(python: str, length: int = ACTIONS) -> Measure:
    """Commands over pipes, to a fresh interpreter for each worker of each schedule."""

    def measure(seconds: float) -> tuple[float, float]:
        began, actions = time.monotonic(), 0
        while time.monotonic() - began < seconds:
            with tempfile.TemporaryDirectory() as folder:
                command = [python, "-I", "-c", WORKER, f"{folder}/app.db.lock"]
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
                workers, holder = [subprocess.Popen(command, **pipes) for _ in range(WORKERS)], None
                for _ in range(length):
                    worker = random.choice(workers)
                    worker.stdin.write("release\n" if worker is holder else "acquire\n")
                    holder = {"True\n": worker, "None\n": None}.get(worker.stdout.readline(), holder)
                actions += length
                for worker in workers:
                    worker.communicate()
        return actions / (time.monotonic() - began), length

    return measure


def search(source: Path, hazards: str, **lock: str) -> Measure:
    def measure(seconds: float) -> tuple[float, float]:
        options = json.dumps({"hazards": hazards, "budget": seconds, "seed": random.getrandbits(30), **lock})
        rate, length = subprocess.check_output([sys.executable, "-c", CHECK, options], cwd=source).split()
        return float(rate), float(length)

    return measure


def rows(folder: Path) -> dict[str, tuple[Measure, str]]:
    """Each row has its measure, and the name of the row that it is held against."""
    venv.create(folder / "bare", symlinks=True)  # so that the harness's workers start with nothing installed
    python, release = str(folder / "bare/bin/python"), folder / "release"
    release.mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=release, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", release], check=True)
    modules = shlex.quote(str(install_from_npm("proper-lockfile@4.1.2") / "node_modules"))
    node = f"NODE_PATH={modules} node {shlex.quote(str(ROOT / 'benchmarks'))}"
    driver, command = f"{node}/proper_lockfile_driver.js {{path}}", f"{node}/proper_lockfile.js {{path}} {{hold}}"
    by_hand, old_lease, old_command = "hand-written harness", f"`lease` at {RELEASE}", f"a command at {RELEASE}"
    return {
        by_hand: (harness(python), by_hand),
        "floor: the harness, with workers that stay": (harness(python, length=30_000), by_hand),
        "`flock`, whole calls": (search(ROOT, "none", target="flock"), by_hand),
        "`flock`, traced, under `pause`": (search(ROOT, "pause", target="flock"), by_hand),
        old_lease: (search(release, "pause,crash", target="lease"), old_lease),
        "`lease`, under `pause` and `crash`": (search(ROOT, "pause,crash", target="lease"), old_lease),
        old_command: (search(release, "pause,crash", command=command), old_command),
        "proper-lockfile's driver, under `pause` and `crash`": (
            search(ROOT, "pause,crash", driver=driver),
            old_command,
        ),
        f"{old_command}, whole calls": (search(release, "none", command=command), f"{old_command}, whole calls"),
        "proper-lockfile's driver, whole calls": (search(ROOT, "none", driver=driver), f"{old_command}, whole calls"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as folder:
        table = rows(Path(folder))
        rounds = [{name: row[0](arguments.seconds) for name, row in table.items()} for _ in range(arguments.rounds)]
        commands = slow_starts.commands(Path(folder))
        starts = {name: slow_starts.seconds_to_start(command, Path(folder)) for name, command in commands.items()}
    print("| On one core | Actions a schedule | Actions a second | Ratio | Against |")
    print("| --- " * 5 + "|")
    for name, (_, other) in table.items():
        rate, length = (median(each[name][column] for each in rounds) for column in (0, 1))
        ratio = f"{median(each[name][0] / each[other][0] for each in rounds):.2f} | {other}" if other != name else "|"
        print(f"| {name} | {length:,.0f} | {rate:,.0f} | {ratio} |")
    print("\n| Start | Plain, in ms | As a worker, in ms | Ratio |")
    print("| --- " * 4 + "|")
    for name, (plain, traced) in starts.items():
        print(f"| {name} | {plain * 1000:.0f} | {traced * 1000:.0f} | {traced / plain:.2f} |")


if __name__ == "__main__":
    main()
