"""Defines what explaining a finding produces."""

from collections.abc import Sequence
from dataclasses import dataclass

from lockfuzz.data.words import joined
from lockfuzz.triage.why.accesses import Access


@dataclass(frozen=True)
class Explanation:
    """Says in a few sentences why an invariant broke."""

    text: str = ""
    cited: Sequence[Access | None] = ()  # The text speaks of these accesses, and the finding shows their source lines.
    fix: str = ""


def combined(parts: Sequence[Explanation], *, fix_from_the_last: bool = True) -> Explanation:
    """Joins several explanations into one. Of their fixes it keeps the last, or the first if told to."""
    fixes = [part.fix for part in parts if part.fix] or [""]
    return Explanation(
        joined(" ", (part.text for part in parts)),
        [access for part in parts for access in part.cited],
        fixes[-1] if fix_from_the_last else fixes[0],
    )
