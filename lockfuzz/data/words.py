"""Small pieces of wording that messages and reports share."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """A target's words, on one line, with nothing that a terminal or an XML parser would act on."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def ordinal(number: int) -> str:
    is_a_teen = number % 100 in (11, 12, 13)
    return f"{number}{'th' if is_a_teen else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"


def joined(separator: str, parts: Iterable[str]) -> str:
    """Without the empty parts."""
    return separator.join(part for part in parts if part)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."
