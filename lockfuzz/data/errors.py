"""Defines the exceptions that users see, and helpers for the most common error messages."""

import difflib
from collections.abc import Collection, Iterable


class UsageError(Exception):
    """The user's input is wrong, or the target cannot be called. The message names the cause."""


class CannotDrive(UsageError):
    """Every way of calling the target that lockfuzz tried has failed."""

    def __init__(self, tried: str, advice: str) -> None:
        super().__init__(tried, advice)
        self.tried = tried
        self.advice = advice

    def __str__(self) -> str:
        return f"{self.tried}\n{self.advice}"


def unknown(what: str, name: str, choices: Iterable[str]) -> UsageError:
    known = sorted(choices)
    close = difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return UsageError(f"unknown {what} {name!r}.{hint} Choose from: {', '.join(known)}.")


def check_expression(name: str, text: str) -> None:
    try:
        compile(text, name, "eval")
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{name} {text!r} is not a Python expression: {error.args[0]}.") from None


def check_among(what: str, name: str, choices: Collection[str]) -> None:
    if name not in choices:
        raise unknown(what, name, [choice or '""' for choice in choices])
