"""Counts the real runs that one job needs for the lowest floor of a lock, and for a higher one. Prints a table.

python benchmarks/floor_costs.py
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "suite"))

from helpers import check_within, lock

_SECONDS = 25
_LOCKS = {
    "`flock`": ("flock", "pause,crash"),
    "A polled `flock`": (lock("awkward:Polling"), "pause,crash"),
    "A lease in a file": ("timed-lease", "pause,crash,clock"),
    "A lease in SQLite": (lock("deep:FencedInSQLite"), "pause,crash,clock"),
}
# Each of these bounds is a count of steps, pauses and faults.
_FLOORS = {"3 steps, 1 pause or fault": ((3, 0, 1), (3, 1, 0)), "5 steps, 1 of each": ((5, 1, 1),)}


def cost(target: str, hazards: str, bounds: tuple[tuple[int, int, int], ...]) -> str:
    result = check_within(target, *bounds, hazards=hazards, budget=_SECONDS)
    return f"{result.schedules:,}" if result.sweep.is_complete else f"not reached in {_SECONDS} s"


if __name__ == "__main__":
    print(f"| Lock | {' | '.join(_FLOORS)} |\n| --- | --- | --- |")
    for title, (target, hazards) in _LOCKS.items():
        print(f"| {title} | {' | '.join(cost(target, hazards, each) for each in _FLOORS.values())} |", flush=True)
