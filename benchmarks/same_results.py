"""Runs generated system calls in plain processes and in lockfuzz's workers, and prints where the results differ.

python benchmarks/same_results.py [--sequences 2000] [--first 0]
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "suite"))

from differential.compare import disagreement

from lockfuzz.campaign.pool import POOL


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    POOL.keeps = True
    agreed = 0
    for seed in range(arguments.first, arguments.first + arguments.sequences):
        if difference := disagreement(seed):
            print(f"{difference}\n", flush=True)
        agreed += not difference
    POOL.close()
    print(f"{agreed} of {arguments.sequences} agree")
    return int(agreed < arguments.sequences)


if __name__ == "__main__":
    sys.exit(main())
