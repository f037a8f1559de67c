"""Small helpers for wording, which messages and reports share."""

import os
import shlex
from collections.abc import Iterable


def printable(text: str) -> str:
    """Escapes every character that a terminal or an XML parser would act on, including line breaks."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def for_a_shell(*words: str) -> str:
    """Returns one printable line that a shell reads as exactly these words."""
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # Every shell has printf, and dash has no $'...'. But $(...) drops the line breaks at the end of a text.
    body = word.rstrip("\n")
    escaped = "".join(map(_for_printf, body))
    return f'"$(printf %b {shlex.quote(escaped)})"' + "$'\\n'" * (len(word) - len(body))


def _for_printf(character: str) -> str:
    if character in "\\\n\t":
        return repr(character)[1:-1]
    if character.isprintable() and character != "!":  # An interactive shell may expand a ! inside double quotes.
        return character
    return "".join(f"\\0{byte:03o}" for byte in os.fsencode(character))


def one_line(text: str) -> str:
    """Returns a message as one printable line. Its line breaks become spaces, where `printable` would escape them."""
    return printable(joined(" ", (line.strip() for line in text.splitlines())))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.0f} hours"
    return f"{seconds / 60:.0f} minutes" if seconds >= 300 else f"{seconds:.0f} s"


def ordinal(number: int) -> str:
    is_a_teen = number % 100 in (11, 12, 13)
    return f"{number}{'th' if is_a_teen else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"


def joined(separator: str, parts: Iterable[str]) -> str:
    """Joins the parts that are not empty."""
    return separator.join(part for part in parts if part)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."
