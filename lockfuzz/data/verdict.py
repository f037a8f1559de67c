"""Decides the verdict of a result, and merges the results of several searches."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest

from lockfuzz.data.finding import Finding, Key, name_of
from lockfuzz.data.results import Result, Run, SweepCount, reasons_to_doubt

EXIT_STATUS = {"passed": 0, "failed": 1, "inconclusive": 3}


def with_verdict(result: Result) -> Result:
    if any(finding.fails for finding in result.findings):
        return replace(result, verdict="failed")
    return replace(result, verdict="inconclusive" if reasons_to_doubt(result) else "passed")


def with_doubt(result: Result, doubt: str) -> Result:
    """Adds a doubt to the result, withdraws any claim that the search was exhaustive, and decides the verdict again."""
    doubts = tuple(dict.fromkeys((*result.doubts, doubt)))
    return with_verdict(replace(result, doubts=doubts, exhausted=False, covered=""))


def not_tried(target: str) -> Result:
    return with_doubt(Result(target=target, verdict=""), "Not tried: the run ended before it came to this target.")


def verdict_of(run: Run) -> str:
    """Returns the worst verdict among the run's targets. A run with doubts or with no target cannot pass."""
    verdicts = [result.verdict for result in run.targets]
    if run.doubts:
        verdicts.append("inconclusive")
    return max(verdicts, key=["passed", "inconclusive", "failed"].index, default="inconclusive")


def shortest_of_each(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Keeps the shortest finding for each invariant, set of hazards and place.

    A finding that fails the run, and then one that is fully shrunk, is preferred to a shorter one. Findings that differ
    only in their place are numbered in `nth`. Bugs are listed before limits, and findings with fewer hazards first.
    """
    kept: dict[Key, dict[str, Finding]] = {}
    for finding in sorted(
        findings, key=lambda each: (not each.fails, not each.minimal, len(each.schedule), each.place)
    ):
        kept.setdefault(finding.key, {}).setdefault(finding.place, finding)
    numbered = (replace(each, nth=nth) for places in kept.values() for nth, each in enumerate(places.values(), 1))
    return tuple(sorted(numbered, key=lambda each: (each.kind, len(each.hazards), each.hazards, each.invariant)))


def _joined_sweep(results: Sequence[Result], *, shared: bool) -> SweepCount | None:
    """Adds up the sweep counts if the searches shared one sweep, and otherwise returns the most complete count."""
    parts = [result.sweep for result in results if result.sweep]
    if not parts or not shared:
        return max(parts, key=lambda part: (part.is_complete, part.done), default=None)
    return SweepCount(sum(part.done for part in parts), sum(part.of for part in parts))


def merge(results: Sequence[Result], *, side_by_side: bool = True, share_sweep: bool = False) -> Result:
    """Merges the results of several searches of one target into one result.

    `side_by_side` says that the searches ran at the same time, so their durations are not added up. `share_sweep` says
    that each search ran a part of the same sweep.
    """
    tried: Counter[str] = sum((Counter(result.tried) for result in results), Counter())
    findings = shortest_of_each(finding for result in results for finding in result.findings)
    found = {finding.key for finding in findings}
    seen = dict.fromkeys(each for result in results for each in result.unconfirmed)
    unconfirmed = tuple(each for each in seen if not any(map(each.is_settled_by, findings)))
    # These doubts and notes are dropped, because a finding of another search has settled their violations.
    settled = {each.remark for each in seen} - {each.remark for each in unconfirmed}

    def union(name: str) -> tuple[str, ...]:
        texts = dict.fromkeys(text for result in results for text in getattr(result, name))
        return tuple(text for text in texts if text not in settled)

    exhausted = all(result.exhausted for result in results)
    first = max(results, key=lambda result: bool(result.learned))
    merged = replace(
        first,
        schedules=sum(result.schedules for result in results),
        actions=sum(result.actions for result in results),
        seconds=round((max if side_by_side else sum)(result.seconds for result in results), 2),
        exhausted=exhausted,
        # The longest text is taken, so that a caveat which one search has appended is kept.
        covered=max((result.covered for result in results), key=len) if exhausted else "",
        promises=tuple(sorted(union("promises"))),
        tried=dict(sorted(tried.items())),
        not_tried={
            name: why for result in results for name, why in sorted(result.not_tried.items()) if name not in tried
        },
        wins=sum(result.wins for result in results),
        refusals=sum(result.refusals for result in results),
        overlaps=sum(result.overlaps for result in results),
        pause_points=tuple(sorted(union("pause_points"))),
        doubts=union("doubts"),
        notes=union("notes"),
        fixed=tuple(name for name in union("fixed") if name not in map(name_of, found)),
        unconfirmed=unconfirmed,
        inapplicable=tuple(sorted(name for name in union("inapplicable") if name not in tried)),
        sweep=_joined_sweep(results, shared=share_sweep),
        spent=dict(sum((Counter(result.spent) for result in results), Counter())),
        depth=(min if share_sweep else max)(result.depth for result in results),
        deeper=tuple(map(sum, zip_longest(*(result.deeper for result in results), fillvalue=0))),
        blind_spots=union("blind_spots"),
        findings=findings,
        _examples=union("_examples"),
    )
    return with_verdict(merged)
