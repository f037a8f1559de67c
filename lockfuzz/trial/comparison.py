"""Describes in words how the results of a race differ from the results of each serial order."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice

from lockfuzz.data.history import LOOK
from lockfuzz.data.target import Traits
from lockfuzz.data.words import joined, shortened
from lockfuzz.hazards import label_of
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.journal import SerialStep
from lockfuzz.trial.serial import Alternative

NO_ORDER = "No order of these operations gives these results when they run one at a time."
_MOST_ORDERS = 6
_LONGEST_RESULT = 160
_CONTEXT = 30  # This many characters of a long result are shown before its first difference.


def compared(case: Case, alternatives: Iterable[Alternative], traits: Traits, mask: Callable[[str], str]) -> Case:
    """Adds lines that set the race's results beside those of the few likeliest orders.

    If one result is different in every order, the message names it.
    """
    first = list(islice(alternatives, _MOST_ORDERS + 1))
    raced = {step: mask(step.results[0]) for each in first for step in each.differences}
    lines = _lines(first[:_MOST_ORDERS], raced, traits)
    if any(raced[step] == result for each in first for step, result in each.differences.items()):
        lines += ("Results that look equal here differ in a part that is masked.",)
    if len(first) > _MOST_ORDERS:
        return replace(case, comparison=(*lines, "There are more orders."))
    for step in first[0].differences:
        if all(step in each.differences for each in first):
            result = shortened(raced[step], _LONGEST_RESULT)
            message = joined(" ", (f"{_name(step, traits)} {result}, unlike in any serial order.", step.complaint))
            return replace(case, message=message, comparison=lines, blamed=(step.action.worker, step.ended))
    return replace(case, comparison=lines)


def _lines(alternatives: Sequence[Alternative], raced: dict[SerialStep, str], traits: Traits) -> tuple[str, ...]:
    """Returns a line of results for the concurrent run, and one for each order of running the operations one at a time.

    A result that is the same on every line is left out.
    """
    instead: dict[SerialStep, str] = {}
    for each in alternatives:
        instead = each.differences | instead
    steps = sorted(instead, key=lambda step: step.ended)
    start = {step: _start_of_the_difference(raced[step], instead[step]) for step in steps}

    def line(title: str, results: dict[SerialStep, str]) -> str:
        shown = ((step, results.get(step, raced[step])) for step in steps)
        parts = (f"{_name(step, traits)} {_excerpt(start[step], result)}" for step, result in shown)
        return f"{title}: {'; '.join(parts)}"

    return (line("Side by side", {}), *(line(_title(each, traits), each.differences) for each in alternatives))


def _title(alternative: Alternative, traits: Traits) -> str:
    actions = [step.action for step in alternative.order if step.action.kind != LOOK]
    names = [each.worker if each.kind == "work" else label_of(each, traits) for each in actions]
    if len(names) == 1:
        return f"{names[0]} alone"
    return ", then ".join(names) or "With no operation"


def _name(step: SerialStep, traits: Traits) -> str:
    action = step.action
    return label_of(action, traits) + (f" (worker {action.worker})" if action.worker else "")


def _start_of_the_difference(first: str, second: str) -> int:
    """Returns the index from which to show a result, so that its first difference is not cut off."""
    differing = (n for n, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    same = next(differing, min(len(first), len(second)))
    return same - _CONTEXT if same > _LONGEST_RESULT - _CONTEXT else 0


def _excerpt(start: int, result: str) -> str:
    """Shortens a result for display. If `start` is not 0, it keeps the first word and the text from `start` on."""
    return shortened(f"{result.partition(' ')[0]} ...{result[start:]}" if start else result, _LONGEST_RESULT)
