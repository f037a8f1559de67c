"""Compares a result with those of several serial runs. What differs between those is noise, and is left out."""

import re
from collections.abc import Collection
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import groupby

# A number, a time of day, a name or a path is one token, so that a PID or a random name differs as a whole.
_WORD = r"(?:[\w.+/%~-]|(?<=\d\d):(?=\d\d(?!\d)))++=*+"
_TOKEN = re.compile(rf"(?s)\\.|{_WORD}|.")
_ONE_WORD, _ANYTHING = "\0word", "\0anything"
_OUR_WORDS = ("returns", "prints", "and")


def fits(result: str, samples: Collection[str]) -> bool:
    if result in samples or len(set(samples)) < 2:
        return result in samples
    pieces = "".join(
        {_ONE_WORD: _WORD, _ANYTHING: _ANYTHING}.get(each) or re.escape(each) for each in _pattern(*samples)
    )
    first, *rest = pieces.split(_ANYTHING)
    # Each piece in the middle is taken where it first fits, so that a mismatch costs no backtracking.
    pattern = first + "".join(f"(?>.*?{each})" for each in rest[:-1]) + "".join(f".*{each}" for each in rest[-1:])
    return re.fullmatch(pattern, result, re.DOTALL) is not None


def ends_alike(first: str, second: str) -> bool:
    """Whether two results differ at most in what is returned or printed, and not in how the code ended."""
    return first == second or first.partition(" ")[0] == second.partition(" ")[0] in _OUR_WORDS


def with_stars(samples: Collection[str]) -> str:
    """What the samples have in common, with a star for each part that differs."""
    return "".join("*" if each in (_ONE_WORD, _ANYTHING) else each for each in _pattern(*samples))


def is_all_noise(samples: Collection[str]) -> bool:
    words = (each for each in _pattern(*samples) if re.fullmatch(_WORD, each) and each not in _OUR_WORDS)
    return len(set(samples)) > 1 and not any(words)


@lru_cache(maxsize=256)
def _pattern(first: str, *others: str) -> list[str]:
    tokens: list[str] = _TOKEN.findall(first)
    pattern, gaps = list(tokens), set[int]()
    for other in map(_TOKEN.findall, others):
        differing = [(n, pair) for n, pair in enumerate(zip(tokens, other, strict=False)) if pair[0] != pair[1]]
        if len(other) == len(tokens) and all(re.fullmatch(_WORD, each) for _, pair in differing for each in pair):
            changes = [("replace", n, n + 1, n, n + 1) for n, _ in differing]
        else:
            changes = [each for each in SequenceMatcher(None, tokens, other).get_opcodes() if each[0] != "equal"]
        for _, start, end, other_start, other_end in changes:
            both = [*tokens[start:end], *other[other_start:other_end]]
            is_one_word = end - start == other_end - other_start == 1 and all(
                re.fullmatch(_WORD, each) for each in both
            )
            pattern[start:end] = [_ONE_WORD if is_one_word else _ANYTHING] * (end - start)
            if not is_one_word:
                gaps.add(start)
    parts = [part for n, token in enumerate([*pattern, ""]) for part in ([_ANYTHING, token] if n in gaps else [token])]
    return [part for key, run in groupby(filter(None, parts)) for part in ([key] if key == _ANYTHING else run)]
