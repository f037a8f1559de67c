"""Measures how many actions a second lockfuzz runs on one core, and prints a Markdown table.

lockfuzz is compared with a hand-written harness, and with an earlier commit of its own. The row named floor is that
harness with long-lived workers, which shows the cost of the calls alone.

Every row is measured once in each round, and each figure is the median over the rounds. Ratios are taken within a
round, so a drift in the machine's speed changes the rates but hardly the ratios.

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
from typing import NamedTuple

import slow_starts
from known_bugs import install_from_npm

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "5923cb5"  # The present code is compared with this earlier commit.
WORKERS, ACTIONS = 3, 30  # Each schedule of the hand-written harness has this many workers and actions.
# This program times a whole check, including its start, learning how to call the lock and the search.
CHECK = """
import json, sys, lockfuzz
result = lockfuzz.check(jobs=1, **json.loads(sys.argv[1]))
print(result.actions / result.seconds, result.actions / result.schedules)
"""
# This program is a worker of the hand-written harness. It makes the same calls as the bundled `flock` target, and
# imports only what those calls need.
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


class Speed(NamedTuple):
    actions_a_second: float
    actions_a_schedule: float


Measure = Callable[[float], Speed]  # A measure runs for the given number of seconds, and returns the speed it saw.


def harness(python: str, length: int = ACTIONS) -> Measure:
    """Returns the measure of a hand-written harness, which runs schedules of `length` random actions.

    The harness starts a fresh interpreter for each worker of each schedule, and sends it commands over a pipe.
    """

    def measure(seconds: float) -> Speed:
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
        return Speed(actions / (time.monotonic() - began), length)

    return measure


def search(source: Path, hazards: str, **lock: str) -> Measure:
    """Returns the measure of a check with one job, run with the copy of lockfuzz in the folder `source`."""

    def measure(seconds: float) -> Speed:
        options = json.dumps({"hazards": hazards, "budget": seconds, "seed": random.getrandbits(30), **lock})
        rate, length = subprocess.check_output([sys.executable, "-c", CHECK, options], cwd=source).split()
        return Speed(float(rate), float(length))

    return measure


def rows(folder: Path) -> dict[str, tuple[Measure, str]]:
    """Returns the table's rows by name. Each row has its measure, and the name of the row that it is compared with."""
    # The harness's workers run in an empty virtual environment, so that no installed package slows their start.
    venv.create(folder / "bare", symlinks=True)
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
        rounds = [
            {name: measure(arguments.seconds) for name, (measure, _) in table.items()} for _ in range(arguments.rounds)
        ]
        commands = slow_starts.commands(Path(folder))
        starts = {name: slow_starts.seconds_to_start(command, Path(folder)) for name, command in commands.items()}
    print("| On one core | Actions a schedule | Actions a second | Ratio | Against |")
    print("| --- " * 5 + "|")
    for name, (_, other) in table.items():
        rate = median(each[name].actions_a_second for each in rounds)
        length = median(each[name].actions_a_schedule for each in rounds)
        ratios = (each[name].actions_a_second / each[other].actions_a_second for each in rounds)
        ratio = f"{median(ratios):.2f} | {other}" if other != name else "|"
        print(f"| {name} | {length:,.0f} | {rate:,.0f} | {ratio} |")
    print("\n| Start | Plain, in ms | As a worker, in ms | Ratio |")
    print("| --- " * 4 + "|")
    for name, (plain, traced) in starts.items():
        print(f"| {name} | {plain * 1000:.0f} | {traced * 1000:.0f} | {traced / plain:.2f} |")


if __name__ == "__main__":
    main()
