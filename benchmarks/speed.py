"""Actions a second on a plain flock, on one core: lockfuzz beside a hand-written harness and beside the floor.

python benchmarks/speed.py [--seconds 5]
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time

import lockfuzz

WORKERS, ACTIONS = 3, 30
WHOLE_CALLS, TRACED = [], ["pause"]
WORKER = """
import sys
from lockfuzz.targets.broken import Flock
lock = Flock(sys.argv[1])
for line in sys.stdin:
    print(getattr(lock, line.strip())(), flush=True)
"""


def harness(seconds: float, *, keep_workers: bool) -> float:
    """Commands over pipes, to a fresh interpreter for each worker of each schedule, or to workers that stay."""
    began, actions = time.monotonic(), 0
    while time.monotonic() - began < seconds:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-c", WORKER, f"{folder}/app.db"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            workers, holder = [subprocess.Popen(command, **pipes) for _ in range(WORKERS)], None
            for _ in range(ACTIONS * (1000 if keep_workers else 1)):
                worker = random.choice(workers)
                worker.stdin.write("release\n" if worker is holder else "acquire\n")
                holder = {"True\n": worker, "None\n": None}.get(worker.stdout.readline(), holder)
                actions += 1
            for worker in workers:
                worker.communicate()
    return actions / (time.monotonic() - began)


def search(seconds: float, hazards: list[str], **options: object) -> float:
    result = lockfuzz.check("flock", hazards=hazards, budget=seconds, **{"jobs": 1, **options})
    return result.actions / result.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5)
    seconds = parser.parse_args().seconds
    two_jobs, cores = search(seconds, TRACED, jobs=2), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    rates = {
        "hand-written harness": harness(seconds, keep_workers=False),
        "stateful search, whole calls": search(seconds, WHOLE_CALLS),
        "stateful search, traced": search(seconds, TRACED),
        "exhaustive search, traced (steps that ran for real)": search(seconds, TRACED, search="exhaustive"),
        "floor: workers that stay alive": harness(seconds, keep_workers=True),
    }
    print("| On one core | Actions a second | Against the harness |\n| --- | --- | --- |")
    for name, rate in rates.items():
        print(f"| {name} | {rate:,.0f} | {rate / rates['hand-written harness']:.1f} |")
    print(f"\nTwo jobs against one, traced: {two_jobs / rates['stateful search, traced']:.2f}")


if __name__ == "__main__":
    main()
