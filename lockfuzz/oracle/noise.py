"""Compares the result of a concurrent operation with its results from one-at-a-time runs, ignoring noise.

Noise is any part of a result that differs between two runs in the same order, such as a time or a PID.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import groupby

# Bytes are taken for text only if there are at least 16 and all are printable. Fewer random bytes could look like text.
_BINARY = r"b'(?:(?:[^'\\]|\\.){0,15}|(?>(?:[^'\\]|\\[^xr])*)\\[xr](?>(?:[^'\\]|\\.)*))'"
# A number, a time of day, a name, a path or some bytes are one token, so that a random name differs as a whole.
_WORD = rf"(?>{_BINARY}|(?:[\w.+/%~-]|(?<=\d\d):(?=\d\d(?!\d)))+=*)"
_TOKEN = re.compile(rf"(?s)\\.|{_WORD}|.")
_ONE_WORD, _ANYTHING = "\0word", "\0anything"  # Wildcards for the noise in a pattern.
_OUR_WORDS = ("returns", "prints", "and")  # lockfuzz adds these to a result, as in `returns 3`.
_TOKENS_OF_A_LONG_TEXT = 2000


def fits(result: str, samples: Collection[str]) -> bool:
    """Returns whether `result` matches the results in `samples`, ignoring the parts in which those differ."""
    if result in samples:
        return True
    if len(set(samples)) < 2:
        return False
    pieces = "".join(
        {_ONE_WORD: _WORD, _ANYTHING: _ANYTHING}.get(each) or re.escape(each) for each in _pattern(*samples)
    )
    first, *rest = pieces.split(_ANYTHING)
    # Each piece between two wildcards is matched at its first occurrence, so that a mismatch causes no backtracking.
    pattern = first + "".join(f"(?>.*?{each})" for each in rest[:-1]) + "".join(f".*{each}" for each in rest[-1:])
    return re.fullmatch(pattern, result, re.DOTALL) is not None


def ends_alike(first: str, second: str) -> bool:
    """Returns whether two results are equal, or differ only in the value, as `returns 1` and `returns 2` do."""
    verb = first.partition(" ")[0]
    return first == second or (verb in _OUR_WORDS and verb == second.partition(" ")[0])


def with_stars(samples: Collection[str]) -> str:
    """Merges several versions of a text into one, with a star for each part that differs, as in `returns pid *`."""
    return "".join("*" if each in (_ONE_WORD, _ANYTHING) else each for each in _pattern(*samples))


def is_all_noise(samples: Collection[str]) -> bool:
    """Returns whether the results of repeated runs have no word of the target's in common."""
    words = (each for each in _pattern(*samples) if re.fullmatch(_WORD, each) and each not in _OUR_WORDS)
    return len(set(samples)) > 1 and not any(words)


def _changes(first: list[str], second: list[str], at: int = 0, other_at: int = 0) -> Iterator[tuple[int, ...]]:
    """Yields the start and end in `first`, and then in `second`, of each stretch in which they differ.

    difflib takes quadratic time, so a long text is first halved at a token that each has only once.
    """
    if len(first) > _TOKENS_OF_A_LONG_TEXT:
        counts, other_counts = Counter(first), Counter(second)
        if anchors := [token for token in counts if counts[token] == other_counts[token] == 1]:
            cut, other_cut = (tokens.index(anchors[len(anchors) // 2]) for tokens in (first, second))
            yield from _changes(first[:cut], second[:other_cut], at, other_at)
            yield from _changes(first[cut + 1 :], second[other_cut + 1 :], at + cut + 1, other_at + other_cut + 1)
            return
    for kind, start, end, other_start, other_end in SequenceMatcher(None, first, second).get_opcodes():
        if kind != "equal":
            yield at + start, at + end, other_at + other_start, other_at + other_end


@lru_cache(maxsize=32)
def _pattern(first: str, *others: str) -> list[str]:
    """Returns the tokens of `first`, with a wildcard wherever any of the others differs from it."""
    tokens: list[str] = _TOKEN.findall(first)
    pattern, gaps = list(tokens), set[int]()
    for other in map(_TOKEN.findall, others):
        differing = [(n, pair) for n, pair in enumerate(zip(tokens, other, strict=False)) if pair[0] != pair[1]]
        if len(other) == len(tokens) and all(re.fullmatch(_WORD, each) for _, pair in differing for each in pair):
            changes: list[tuple[int, ...]] = [(n, n + 1, n, n + 1) for n, _ in differing]
        else:
            changes = list(_changes(tokens, other))
        for start, end, other_start, other_end in changes:
            both = [*tokens[start:end], *other[other_start:other_end]]
            is_one_word = end - start == other_end - other_start == 1 and all(
                re.fullmatch(_WORD, each) for each in both
            )
            pattern[start:end] = [_ONE_WORD if is_one_word else _ANYTHING] * (end - start)
            if not is_one_word:
                gaps.add(start)
    parts = [part for n, token in enumerate([*pattern, ""]) for part in ([_ANYTHING, token] if n in gaps else [token])]
    return [part for key, run in groupby(filter(None, parts)) for part in ([key] if key == _ANYTHING else run)]
