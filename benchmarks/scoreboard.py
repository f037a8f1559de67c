"""Measures whether the default search, with all hazards on, finds the known bugs. Prints a Markdown table.

python benchmarks/scoreboard.py [--rows 1,7] [--seeds 5] [--budget 60] [--stress] [--named]
"""

import argparse
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median

import stress_races
from known_bugs import BUGS, Bug, install, plan_for
from stress import stress

from lockfuzz.api import replay_with
from lockfuzz.campaign.fixture import Fixture
from lockfuzz.campaign.parallel import run_check, run_request
from lockfuzz.config.options import Options, options_from
from lockfuzz.data.finding import Finding, timeline
from lockfuzz.data.results import Result
from lockfuzz.triage.replayer import Replayer
from lockfuzz.world.launch.launcher import Start


@dataclass
class Found(Exception):
    """Stops a search at the finding that matches the known bug, and records how long the search took to find it."""

    finding: Finding
    schedules: int
    seconds: float


def search(bug: Bug, seed: int, arguments: argparse.Namespace) -> Found | None:
    """Searches the broken version with one seed. Returns the first finding that matches the bug, or None."""
    given = {name: getattr(arguments, name) for name in ("budget", "jobs", "hazards", "search")}
    if arguments.named:
        given["hazards"] = bug.hazards.split()
    plan = plan_for(bug, bug.broken, options_from(seed=seed, **given))
    began = time.monotonic()

    def look(result: Result) -> None:
        for finding in result.findings:
            has_its_hazards = set(bug.at_least.split()) <= set(finding.hazards) <= set(bug.hazards.split())
            matches_the_bug = finding.invariant == bug.invariant and has_its_hazards
            if matches_the_bug and re.search(bug.cause, f"{finding.message}\n{timeline(finding, detailed=True)}"):
                raise Found(finding, result.schedules, time.monotonic() - began)

    try:
        run_check(plan, on_progress=look)
    except Found as found:
        return found
    return None


def _count_replays(fixture: Fixture, report: object, finding: Finding, times: int) -> int:
    """Runs a finding's schedule `times` times in a supervisor, and returns how many of the runs break again."""
    codes = Replayer(fixture.executor, finding).codes
    trials = (fixture.executor.run(finding.schedule, start=Start.FRESH) for _ in range(times))
    return sum(any(case.code in codes for case in trial.cases) for trial in trials)


def replays(bug: Bug, finding: Finding, times: int) -> str:
    """Replays a finding `times` times in fresh interpreters, and returns the table cell for how many broke again.

    Three replays run at once, so that every core is busy.
    """
    import scoreboard  # This file imports itself, because a supervisor cannot import a function from `__main__`.

    plan = plan_for(bug, bug.broken, Options())
    shares = [len(range(n, times, 3)) for n in range(3)]
    with ThreadPoolExecutor(3) as pool:
        counts = pool.map(lambda share: run_request(scoreboard._count_replays, plan, finding, share), shares)
        return f"{sum(counts)}/{times}"


def on_fixed_version(bug: Bug, finds: list[Found]) -> str:
    """Replays the findings on the fixed version, and returns the table cell that says how many are gone there."""
    if not bug.fixed or not finds:
        return "-"
    plan = plan_for(bug, bug.fixed, Options())
    distinct = {found.finding.schedule: found.finding for found in finds}
    gone = {schedule for schedule, finding in distinct.items() if replay_with(finding, plan).passed}
    count = sum(found.finding.schedule in gone for found in finds)
    return f"{bug.fixed}: gone" if count == len(finds) else f"{bug.fixed}: gone for {count} of {len(finds)}"


def stress_test(bug: Bug, budget: float) -> str:
    if bug.invariant == "serializable":
        return stress_races.stress(plan_for(bug, bug.broken, Options()), budget)
    return stress(bug, budget)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", default=",".join(str(bug.row) for bug in BUGS))
    parser.add_argument("--hazards", help="try only these hazards instead of all")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--budget", type=float, default=60)
    parser.add_argument("--jobs", type=int, default=2, help="how many jobs each search uses")
    parser.add_argument("--at-once", type=int, default=1, help="how many seeds are searched in parallel")
    parser.add_argument("--stress", action="store_true", help="also run an ordinary stress test")
    parser.add_argument("--replays", type=int, default=0, help="also replay a finding of each row this many times")
    parser.add_argument("--named", action="store_true", help="try only the hazards that each row's bug needs")
    parser.add_argument("--search", help="the search to use: stateful or exhaustive")
    parser.add_argument("--show", action="store_true", help="print the findings")
    arguments = parser.parse_args()

    print(
        "| Row | Lock | Found | Schedules | Seconds | Slowest | Steps | Needs | Fixed version | Stress loop | Replays |"
    )
    print("| --- " * 11 + "|")
    medians = []
    for bug in (each for each in BUGS if str(each.row) in arguments.rows.split(",")):
        install(bug, bug.broken)
        with ThreadPoolExecutor(arguments.at_once) as pool:
            seeds = range(1, arguments.seeds + 1)
            runs = list(pool.map(search, [bug] * len(seeds), seeds, [arguments] * len(seeds)))
        finds = [found for found in runs if found]
        cells = [str(bug.row), f"{bug.lock} {bug.broken}".strip(), f"{len(finds)}/{len(runs)}"]
        medians.append(median([found.seconds if found else arguments.budget for found in runs] or [0]))
        if finds:
            steps = sorted(len(found.finding.schedule) for found in finds)
            cells += [
                f"{median(found.schedules for found in finds):.0f}",
                f"{median(found.seconds for found in finds):.1f}",
                f"{max(found.seconds for found in finds):.1f}",
                f"{steps[0]}-{steps[-1]}" if steps[0] != steps[-1] else str(steps[0]),
                ", ".join(min((found.finding.hazards for found in finds), key=len)) or "none",
            ]
        cells += ["-"] * (8 - len(cells))
        cells += [
            on_fixed_version(bug, finds),
            stress_test(bug, arguments.budget) if arguments.stress else "-",
        ]
        cells += [replays(bug, finds[0].finding, arguments.replays) if finds and arguments.replays else "-"]
        print(f"| {' | '.join(cells)} |", flush=True)
        if arguments.show:
            for finding in {found.finding.schedule: found.finding for found in finds}.values():
                print(finding)
    print(
        f"\nMedian over the rows, from the start of the check to a shrunk, confirmed finding: {median(medians):.1f} s"
    )


if __name__ == "__main__":
    main()
