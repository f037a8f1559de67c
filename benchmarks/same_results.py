"""Runs generated system calls in plain processes and in lockfuzz's workers, and prints where the results differ.

Each sequence runs on a ticking clock and on a still one. On the still one, the model must give the same answers too.

python benchmarks/same_results.py [--sequences 2000] [--first 0]
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "suite"))

from differential.compare import compare
from differential.sequences import sequence

from lockfuzz.campaign.pool import POOL


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    POOL.keeps = True
    agreed = requests = answered = 0
    for seed in range(arguments.first, arguments.first + arguments.sequences):
        (ticking, _), (still, score) = (compare(sequence(seed), is_still=each) for each in (False, True))
        if ticking or still:
            print(f"Seed {seed}\n{ticking or still}\n", flush=True)
        agreed += not (ticking or still)
        requests, answered = requests + score.requests, answered + score.answered
    POOL.close()
    print(f"{agreed} of {arguments.sequences} agree. The model answered {answered:,} of their {requests:,} requests.")
    return int(agreed < arguments.sequences)


if __name__ == "__main__":
    sys.exit(main())
