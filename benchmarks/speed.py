"""Actions a second on a plain flock, on one core: lockfuzz beside a hand-written harness and beside the floor.

The rows take turns, round after round, and each figure is the median of the rounds. So a machine whose speed
drifts changes the rates, and hardly the ratios.

python benchmarks/speed.py [--seconds 3] [--rounds 5]
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from statistics import median

from lockfuzz.campaign.parallel import run_check
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.results import Result
from lockfuzz.data.settings import Bounds

WORKERS, ACTIONS = 3, 30
WHOLE_CALLS, TRACED = [], ["pause"]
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


def harness(*flags: str, length: int = ACTIONS) -> Measure:
    """Commands over pipes, to a fresh interpreter for each worker of each schedule."""

    def measure(seconds: float) -> tuple[float, float]:
        began, actions = time.monotonic(), 0
        while time.monotonic() - began < seconds:
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, *flags, "-c", WORKER, f"{folder}/app.db.lock"]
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


def search(hazards: list[str], jobs: int = 1, **options: object) -> Measure:
    """From the first schedule on: loading the target is paid once, however long the run."""

    def measure(seconds: float) -> tuple[float, float]:
        given = options_from(hazards=hazards, budget=seconds + 1, jobs=jobs, seed=random.getrandbits(30), **options)
        reports: list[Result] = []
        last = run_check(plan_check("flock", given, Config()), on_progress=reports.append)
        first = next(each for each in reports if each.schedules >= jobs)
        return (last.actions - first.actions) / (last.seconds - first.seconds), last.actions / last.schedules

    return measure


HARNESS, BARE, ONE_JOB = "hand-written harness", "the same with `python -S`", "stateful search, traced"
LONG = Bounds(workers=WORKERS, calls=ACTIONS // WORKERS)
ROWS = {
    HARNESS: harness(),
    BARE: harness("-S"),
    "stateful search, whole calls": search(WHOLE_CALLS),
    ONE_JOB: search(TRACED),
    "exhaustive search, whole calls": search(WHOLE_CALLS, search="exhaustive", bounds=LONG),
    "exhaustive search, traced": search(TRACED, search="exhaustive", bounds=LONG),
    "floor: workers that stay alive": harness("-S", length=30_000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    cores, rounds, gains = os.sched_getaffinity(0), [], []
    for _ in range(arguments.rounds):
        os.sched_setaffinity(0, {min(cores)})
        rounds.append({name: measure(arguments.seconds) for name, measure in ROWS.items()})
        os.sched_setaffinity(0, cores)
        gains.append(search(TRACED, jobs=2)(arguments.seconds)[0] / search(TRACED)(arguments.seconds)[0])
    print("| On one core | Actions a schedule | Actions a second | Times the harness | Times `python -S` |")
    print("| --- " * 5 + "|")
    for name in ROWS:
        rate, length = (median(each[name][column] for each in rounds) for column in (0, 1))
        ratios = (f"{median(each[name][0] / each[base][0] for each in rounds):.1f}" for base in (HARNESS, BARE))
        print(f"| {name} | {length:,.0f} | {rate:,.0f} | {' | '.join(ratios)} |")
    print(f"\nTwo jobs against one, traced: {median(gains):.2f}")


if __name__ == "__main__":
    main()
