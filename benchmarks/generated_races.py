"""Compares the verdicts of `lockfuzz race` on generated pairs of operations with those of a brute-force interleaver.

python benchmarks/generated_races.py [--pairs 200] [--first 0] [--jobs 2]
"""

import argparse
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "suite"))

from generated.compare import compare_race

from lockfuzz.campaign.pool import POOL

BATCH = 10


def compare_all(seeds: range) -> list[tuple[str, str]]:
    """Returns a pair for each seed: what the interleaver found broken, and how lockfuzz disagrees, if it does."""
    POOL.keeps = True
    with tempfile.TemporaryDirectory() as folder:
        results = [compare_race(seed, Path(folder)) for seed in seeds]
        POOL.close()
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.pairs)
    faults: Counter[str] = Counter()
    disagreements = 0
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        for batch in pool.map(compare_all, (seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH))):
            for fault, disagreement in batch:
                faults[fault or "sound"] += 1
                disagreements += bool(disagreement)
                if disagreement:
                    print(disagreement, flush=True)
            print(f"{faults.total()} of {len(seeds)}", file=sys.stderr, flush=True)
    print(f"By the interleaver: {dict(faults)}")
    print(f"Agreed: {len(seeds) - disagreements} of {len(seeds)}")
    return int(bool(disagreements))


if __name__ == "__main__":
    sys.exit(main())
