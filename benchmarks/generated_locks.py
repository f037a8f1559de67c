"""Holds the searches against a brute-force interleaver, on generated locks.

python benchmarks/generated_locks.py [--count 2000] [--first 0] [--jobs 2]
"""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "suite"))

from generated.compare import Comparison, compare, lock_for

from lockfuzz.campaign.pool import POOL


def compare_all(seeds: list[int]) -> list[Comparison]:
    POOL.keeps = True
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            results.append(compare(seed, Path(folder)))
            if results[-1].disagreement:
                print(results[-1].disagreement, flush=True)
        POOL.close()
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000, help="of different locks")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    seed_of, seed = {}, arguments.first
    while len(seed_of) < arguments.count:
        seed_of.setdefault(lock_for(seed), seed)
        seed += 1
    seeds = list(seed_of.values())
    batches = [seeds[start : start + 50] for start in range(0, len(seeds), 50)]
    results: list[Comparison] = []
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        for batch in pool.map(compare_all, batches):
            results += batch
            print(f"{len(results)} of {len(seeds)}", file=sys.stderr, flush=True)
    broken = [each for each in results if each.fault]
    in_bounds = sum(bool(each.fault_in_bounds) for each in broken)
    print(f"{len(results)} locks, {len(broken)} broken, {in_bounds} of them within the bounds of the search")
    print(f"Found by the exhaustive search's probes beyond its bounds: {sum(each.beyond_bounds for each in broken)}")
    print(f"Found by the sweep alone: {sum(each.swept for each in broken)}")
    disagreements = sum(bool(each.disagreement) for each in results)
    print(f"Disagreements: {disagreements}")
    return int(bool(disagreements))


if __name__ == "__main__":
    sys.exit(main())
