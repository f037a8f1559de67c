"""Compares a result with those of several serial runs. What differs between those is noise, and is left out."""

import re
from collections.abc import Collection
from itertools import takewhile

# A number, a time, a name or a path is one token, so that a PID or a random name differs as a whole.
_WORD = r"[\w.:+/%~-]+=*"
_TOKEN = re.compile(rf"(?s)\\.|{_WORD}|.")
_ONE_WORD, _ANYTHING = "\0word", "\0anything"
_OUR_WORDS = ("returns", "prints", "and")


def fits(result: str, samples: Collection[str]) -> bool:
    if result in samples or len(set(samples)) < 2:
        return result in samples
    parts = {_ONE_WORD: _WORD, _ANYTHING: "(?s:.*)"}
    return re.fullmatch("".join(parts.get(each) or re.escape(each) for each in _pattern(samples)), result) is not None


def with_stars(samples: Collection[str]) -> str:
    """What the samples have in common, with a star for each part that differs."""
    return "".join("*" if each in (_ONE_WORD, _ANYTHING) else each for each in _pattern(samples))


def is_all_noise(samples: Collection[str]) -> bool:
    pattern = _pattern(samples)
    words = (each for each in pattern if re.fullmatch(_WORD, each) and each not in _OUR_WORDS)
    return len(set(samples)) > 1 and not any(words)


def _pattern(samples: Collection[str]) -> list[str]:
    rows: list[list[str]] = [_TOKEN.findall(each) for each in samples]
    if len(set(map(len, rows))) == 1:
        columns = [set(column) for column in zip(*rows, strict=True)]
        if all(re.fullmatch(_WORD, token) for column in columns if len(column) > 1 for token in column):
            return [_ONE_WORD if len(column) > 1 else column.pop() for column in columns]
    start = _common_start(rows)
    return [*start, _ANYTHING, *reversed(_common_start([row[len(start) :][::-1] for row in rows]))]


def _common_start(rows: list[list[str]]) -> list[str]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))]
