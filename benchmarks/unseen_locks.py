"""Measures how often the default check gives the right verdict on locks that were written without sight of the search.

python benchmarks/unseen_locks.py [--deep] [--show]
"""

import argparse
import tomllib
from pathlib import Path
from statistics import median

import lockfuzz

FOLDER = Path(__file__).with_name("unseen")
_RIGHT_VERDICTS = {"broken": "failed", "sound": "passed"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--show", action="store_true", help="print each result in full")
    parser.add_argument("--deep", action="store_true", help="check the second set, whose bugs need more steps")
    arguments = parser.parse_args()
    labels = tomllib.loads((FOLDER / ("deep_verdicts.toml" if arguments.deep else "verdicts.toml")).read_text())
    seconds_by_label: dict[str, list[float]] = {label: [] for label in _RIGHT_VERDICTS}
    for name, label in labels.items():
        result = lockfuzz.check(f"{FOLDER}/{name}", until_bug=True, jobs=2)
        is_right = result.verdict == _RIGHT_VERDICTS[label]
        if is_right:
            seconds_by_label[label].append(result.seconds)
        print(
            f"{'right' if is_right else 'WRONG'}  {name} is {label}: {result.verdict} in {result.seconds:.1f} s",
            flush=True,
        )
        if arguments.show:
            print(f"{result}\n", flush=True)
    for label, seconds in seconds_by_label.items():
        total = list(labels.values()).count(label)
        print(f"{len(seconds)} of {total} {label} locks got the right verdict, in a median of {median(seconds):.1f} s.")


if __name__ == "__main__":
    main()
