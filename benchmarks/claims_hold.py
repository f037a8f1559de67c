"""Checks each bundled lock, and then runs random real schedules inside the bounds that its pass has printed.

None of them may break the lock, or show a worker doing something that the search had not learned.

python benchmarks/claims_hold.py [--schedules 500] [--beyond 0] [--seed 0] [TARGET ...]
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "suite"))

from bundled import accepted
from claims import measure

from lockfuzz.data.errors import UsageError
from lockfuzz.targets import BUNDLED


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    sound = [name for name in BUNDLED if not name.startswith("broken-")]
    parser.add_argument("names", nargs="*", default=sound, metavar="TARGET")
    parser.add_argument("--schedules", type=int, default=500)
    parser.add_argument("--beyond", type=int, default=0, help="how many real schedules the check runs beyond its floor")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print("| Target | Kind | Real runs | Seconds | Random schedules | Broke | Left the tree |\n" + "| --- " * 7 + "|")
    wrong = 0
    for name in arguments.names:
        options = {"seed": arguments.seed, "accepted": accepted(name), "schedules": arguments.beyond}
        try:
            found = measure(name, arguments.schedules, **options)
        except UsageError as error:
            print(f"| {name} | {error} |")
            continue
        result, left = found.result, f"{len(found.surprises)}{' (PIDs changed length)' * found.has_new_digits}"
        counts = f"{found.schedules} | {len(found.breaks)} | {left}" if result.passed else result.verdict
        print(f"| {name} | {found.cost.lower()} | {result.schedules} | {result.seconds:.1f} | {counts} |", flush=True)
        for each in (*found.breaks, *found.surprises):
            print(f"{name}: {each}", file=sys.stderr)
            wrong += 1
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
