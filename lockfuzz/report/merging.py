"""Merges the runs of several shards or machines into one run."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from lockfuzz.data.errors import UsageError
from lockfuzz.data.results import Result, Run
from lockfuzz.data.verdict import merge, with_doubt
from lockfuzz.report.examples import load_examples
from lockfuzz.report.files import read_run
from lockfuzz.report.memory import run_folders


def merge_by_target(results: Iterable[Result], *, side_by_side: bool) -> tuple[Result, ...]:
    by_target: dict[str, list[Result]] = {}
    for result in results:
        by_target.setdefault(result.target, []).append(result)
    return tuple(merge(parts, side_by_side=side_by_side) for parts in by_target.values())


def merge_runs(folders: Sequence[Path]) -> Run:
    """A missing or unreadable folder is a lost shard. It adds a doubt, and the other shards' findings are kept."""
    runs, doubts = [], []
    for folder in dict.fromkeys(_run_in(folder).resolve() for folder in folders):
        try:
            run = read_run(folder)
        except UsageError as error:
            doubts.append(f"A run was lost: {error}")
            continue
        results = (replace(each, _examples=load_examples(folder, each.target)) for each in run.targets)
        runs.append(replace(run, targets=tuple(results)))
    if not runs:
        raise UsageError(f"there is no run to merge. {doubts[0]}")
    shards = list(dict.fromkeys(shard for run in runs for shard in run.shards))
    totals = {int(total) for shard in shards if (total := shard.partition("/")[2]).isdecimal() and len(total) < 6}
    expected = [f"{number}/{total}" for total in sorted(totals) for number in range(1, total + 1)]
    doubts += [f"Shard {shard} is missing." for shard in expected if shard not in shards]
    doubts += [doubt for run in runs for doubt in run.doubts]
    merged = []
    for result in merge_by_target((each for run in runs for each in run.targets), side_by_side=True):
        absent = [run for run in runs if run.shards and all(each.target != result.target for each in run.targets)]
        for doubt in doubts + [f"Shard {run.shards[0]} did not check this target." for run in absent]:
            result = with_doubt(result, doubt)
        merged.append(result)
    return replace(runs[0], shards=tuple(shards), doubts=tuple(dict.fromkeys(doubts)), targets=tuple(merged))


def _run_in(folder: Path) -> Path:
    """Takes a run's folder, its summary, or a reports folder, which means its newest run."""
    if folder.name == "summary.json":
        return folder.parent
    return folder if (folder / "summary.json").exists() else next(iter(run_folders(folder)), folder)
