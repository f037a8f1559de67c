"""Decides the verdict of a result, and merges the results of several searches."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from operator import add

from lockfuzz.data.finding import Finding, Key, name_of
from lockfuzz.data.results import UNTIL_BUG, Floor, Result, Run, reasons_to_doubt, strongest

EXIT_STATUS = {"passed": 0, "failed": 1, "inconclusive": 3}


def with_verdict(result: Result) -> Result:
    if any(finding.fails for finding in result.findings):
        return replace(result, verdict="failed")
    return replace(result, verdict="inconclusive" if reasons_to_doubt(result) else "passed")


def with_doubt(result: Result, doubt: str) -> Result:
    doubts = tuple(dict.fromkeys((*result.doubts, doubt)))
    return with_verdict(replace(result, doubts=doubts, exhausted=False, covered=""))


def not_tried(target: str) -> Result:
    return with_doubt(Result(target=target, verdict=""), "Not tried: the run ended before it came to this target.")


def verdict_of(run: Run) -> str:
    verdicts = [result.verdict for result in run.targets]
    if run.doubts:
        verdicts.append("inconclusive")
    return max(verdicts, key=["passed", "inconclusive", "failed"].index, default="inconclusive")


def shortest_of_each(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Keeps the best finding for each key and place, and numbers the places. Bugs come before limits."""
    kept: dict[Key, dict[str, Finding]] = {}
    for finding in sorted(
        findings, key=lambda each: (not each.fails, not each.minimal, len(each.schedule), each.place)
    ):
        kept.setdefault(finding.key, {}).setdefault(finding.place, finding)
    numbered = (replace(each, nth=nth) for places in kept.values() for nth, each in enumerate(places.values(), 1))
    return tuple(sorted(numbered, key=lambda each: (each.kind, len(each.hazards), each.hazards, each.invariant)))


def _joined_floor(results: Sequence[Result]) -> Floor | None:
    """The floor is reached once any search has reached it."""
    parts = [result.sweep for result in results if result.sweep]
    if not parts:
        return None
    done, best = sum(part.done for part in parts), min(parts, key=lambda part: (part.of - part.done, part.seconds_left))
    return Floor(done, done + max(0, best.of - best.done), best.seconds_left)


def merge(results: Sequence[Result], *, side_by_side: bool = True) -> Result:
    """The durations of searches that ran `side_by_side` are not added up."""
    tried: Counter[str] = sum((Counter(result.tried) for result in results), Counter())
    findings = shortest_of_each(finding for result in results for finding in result.findings)
    found = {finding.key for finding in findings}
    seen = dict.fromkeys(each for result in results for each in result.unconfirmed)
    unconfirmed = tuple(each for each in seen if not any(map(each.is_settled_by, findings)))
    # One search may have confirmed or explained what is a doubt or a note in another.
    settled = {each.remark for each in seen} - {each.remark for each in unconfirmed}

    def union(name: str) -> tuple[str, ...]:
        texts = dict.fromkeys(text for result in results for text in getattr(result, name))
        return tuple(text for text in texts if text not in settled)

    # The last reason counts. A job that another has stopped does not know that --until-bug was the cause.
    reasons = sorted((each for result in results for each in result.not_tried.items()), key=lambda e: e[1] == UNTIL_BUG)
    exhausted = all(result.exhausted for result in results)
    first = max(results, key=lambda result: bool(result.subject.learned))
    merged = replace(
        first,
        schedules=sum(result.schedules for result in results),
        actions=sum(result.actions for result in results),
        seconds=round((max if side_by_side else sum)(result.seconds for result in results), 2),
        exhausted=exhausted,
        # Take the longest description of what was covered, so that a caveat which only one search appended is kept.
        covered=max((result.covered for result in results), key=len) if exhausted else "",
        promises=tuple(sorted(union("promises"))),
        tried=dict(sorted(tried.items())),
        not_tried={name: why for name, why in reasons if name not in tried},
        exercised=reduce(add, (result.exercised for result in results)),
        doubts=union("doubts"),
        notes=union("notes"),
        fixed=tuple(name for name in union("fixed") if name not in map(name_of, found)),
        unconfirmed=unconfirmed,
        inapplicable=tuple(sorted(name for name in union("inapplicable") if name not in tried)),
        bounds=union("bounds"),
        claims=strongest(claim for result in results for claim in result.claims),
        survey=max(filter(None, (result.survey for result in results)), key=lambda each: each.settled, default=None),
        sweep=_joined_floor(results),
        spent=dict(sum((Counter(result.spent) for result in results), Counter())),
        blind_spots=union("blind_spots"),
        findings=findings,
        _examples=union("_examples"),
    )
    return with_verdict(merged)
