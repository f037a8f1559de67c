"""Compares lockfuzz's verdicts on generated locks with those of an independent brute-force interleaver.

python benchmarks/generated_locks.py [--broken 300] [--sound 100] [--exhaustive] [--first 0] [--jobs 2]
"""

import argparse
import itertools
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "suite"))

from generated.compare import Comparison, compare_default_search, compare_exhaustive_search, fault_of, lock_for

from lockfuzz.campaign.pool import POOL


def compare_all(seeds: list[int], exhaustive: bool) -> list[Comparison]:
    POOL.keeps = True
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            result = compare_default_search(seed, Path(folder))
            if exhaustive:
                result = result._replace(
                    disagreement=result.disagreement + compare_exhaustive_search(seed, Path(folder))
                )
            if result.disagreement:
                print(result.disagreement, flush=True)
            results.append(result)
        POOL.close()
    return results


def seeds_of_different_locks(pool: ProcessPoolExecutor, first: int, broken: int, sound: int) -> list[int]:
    """Returns seeds, from `first` on, that generate the wanted numbers of distinct broken and sound locks."""
    wanted, seen, seeds = {True: broken, False: sound}, set(), []
    while any(wanted.values()):
        new = {lock_for(seed): seed for seed in range(first, first + 50) if lock_for(seed) not in seen}
        seen, first = seen | set(new), first + 50
        faults = pool.map(fault_of, new.values())
        for seed, fault in zip(new.values(), faults, strict=True):
            if wanted[bool(fault)]:
                wanted[bool(fault)] -= 1
                seeds.append(seed)
    return seeds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--broken", type=int, default=300, help="how many different broken locks to generate")
    parser.add_argument("--sound", type=int, default=100, help="how many different correct locks to generate")
    parser.add_argument("--exhaustive", action="store_true", help="try the exhaustive search too")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    results: list[Comparison] = []
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        seeds = seeds_of_different_locks(pool, arguments.first, arguments.broken, arguments.sound)
        batches = [seeds[start : start + 20] for start in range(0, len(seeds), 20)]
        for batch in pool.map(compare_all, batches, itertools.repeat(arguments.exhaustive)):
            results += batch
            print(f"{len(results)} of {len(seeds)}", file=sys.stderr, flush=True)
    broken = [each for each in results if each.fault]
    lengths = Counter(length for each in results for length in each.lengths)
    print(f"{len(results)} locks, {len(broken)} broken")
    print(f"Searches with no two holders: {lengths.pop(None, 0)}. With, by steps: {dict(sorted(lengths.items()))}")
    disagreements = sum(bool(each.disagreement) for each in results)
    print(f"Disagreements: {disagreements}")
    return int(bool(disagreements))


if __name__ == "__main__":
    sys.exit(main())
