"""Actions a second on one core: lockfuzz beside a hand-written harness, the floor, and its own first release.

The rows take turns, round after round, and each figure is the median of the rounds. So a machine whose speed
drifts changes the rates, and hardly the ratios.

python benchmarks/speed.py [--seconds 10] [--rounds 3]
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable
from pathlib import Path
from statistics import median

ROOT, RELEASE = Path(__file__).resolve().parent.parent, "f10e4f7"
WORKERS, ACTIONS = 3, 30
# The whole of a check counts: starting, learning, the sweep and the search.
CHECK = """
import sys, lockfuzz
target, hazards, seconds, seed, jobs = sys.argv[1:]
result = lockfuzz.check(target, hazards=hazards, budget=float(seconds), seed=int(seed), jobs=int(jobs))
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


def search(source: Path, target: str, hazards: str, jobs: int = 1) -> Measure:
    def measure(seconds: float) -> tuple[float, float]:
        arguments = map(str, (target, hazards, seconds, random.getrandbits(30), jobs))
        rate, length = subprocess.check_output([sys.executable, "-c", CHECK, *arguments], cwd=source).split()
        return float(rate), float(length)

    return measure


def rows(folder: Path) -> dict[str, Measure]:
    venv.create(folder / "bare", symlinks=True)  # so that the harness's workers start with nothing installed
    python, release = str(folder / "bare/bin/python"), folder / "release"
    release.mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=release, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", release], check=True)
    return {
        "hand-written harness": harness(python),
        "`flock`, whole calls": search(ROOT, "flock", "none"),
        "`flock`, traced, under `pause`": search(ROOT, "flock", "pause"),
        "`lease`, under `pause` and `crash`": search(ROOT, "lease", "pause,crash"),
        "the same, with 0.1.0": search(release, "lease", "pause,crash"),
        "floor: the harness, with workers that stay": harness(python, length=30_000),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as folder:
        measures = rows(Path(folder))
        rounds = [[measure(arguments.seconds) for measure in measures.values()] for _ in range(arguments.rounds)]
    print("| On one core | Actions a schedule | Actions a second | Times the harness |")
    print("| --- " * 4 + "|")
    for row, name in enumerate(measures):
        rate, length = (median(each[row][column] for each in rounds) for column in (0, 1))
        print(f"| {name} | {length:,.0f} | {rate:,.0f} | {median(each[row][0] / each[0][0] for each in rounds):.1f} |")
    print(f"\n`lease`, against 0.1.0: {median(each[3][0] / each[4][0] for each in rounds):.2f}")


if __name__ == "__main__":
    main()
