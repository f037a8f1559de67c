"""Measures the real steps a second of the random search on one core, beside the latest release.

A ratio is taken within a round, so a drift in the machine's speed changes the rates but hardly the ratio.

python benchmarks/speed.py [--seconds 10] [--rounds 3] [TARGET]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from release import RELEASE, ROOT, unpacked_in

# A check that stops at its first random schedule is subtracted, which leaves out the start and the floor.
_MEASURE = """
import sys, lockfuzz
target, seconds, seed = sys.argv[1:]
options = {"hazards": "pause,crash", "search": "machine", "jobs": 1, "seed": int(seed)}
start = lockfuzz.check(target, schedules=1, **options)
whole = lockfuzz.check(target, budget=start.seconds + float(seconds), **options)
print((whole.actions - start.actions) / (whole.seconds - start.seconds))
"""


def steps_a_second(source: Path, target: str, seconds: float, seed: int) -> float:
    command = [sys.executable, "-c", _MEASURE, target, str(seconds), str(seed)]
    return float(subprocess.check_output(command, cwd=source))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", default="lease")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as folder:
        sources = ROOT, unpacked_in(Path(folder))
        rounds = [
            [steps_a_second(source, given.target, given.seconds, seed) for source in sources]
            for seed in range(given.rounds)
        ]
    here, there = (median(rates) for rates in zip(*rounds, strict=True))
    ratio = median(ours / theirs for ours, theirs in rounds)
    print(f"{here:,.0f} steps a second, and {there:,.0f} at {RELEASE}. The ratio is {ratio:.2f}.")


if __name__ == "__main__":
    main()
