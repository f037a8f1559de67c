"""Gives PIDs, random tokens and inodes names that are the same in every run, and for every worker.

An *atom* is a PID or a token: a piece of text that matters only by being equal to itself. In the model, an atom is one
character beyond Latin-1, repeated to the atom's length so that sizes and offsets stay as they are. That character says
which worker made the atom. In a tree, it is replaced by a *placeholder*, which says only how many other atoms the
worker had met before.

PIDs are known from the tracer. Tokens are not, because a program can encode random bytes in any way. They are found by
comparison: where two workers that were told the same make requests that differ, the differing part has a *shape*, such
as 32 hexadecimal digits. From then on, any new text of that shape is a token, unless two workers come up with the same.
"""

import re
import struct
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from lockfuzz.data.exchange import Request

_LOCAL, _SHARED, MOST_ATOMS = 0x100, 0x1000, 0x200
_ATOM = re.compile("[^\0-\xff]")
# A long run of hexadecimal digits is taken whole, so that a PID is not found by chance inside it.
_NUMBER = re.compile(r"[0-9a-f]{8}-[0-9a-f-]{27}|[0-9a-f]{12,}|[0-9]+")
_ALPHABETS = ("0-9", "0-9a-f", "0-9a-f-", "0-9A-Za-z_+-")  # Each includes those before it.
_WORD = re.compile(f"[{_ALPHABETS[-1]}]+")
# A shorter text that differs is more likely a count, which must not be renamed.
_SHORTEST_TOKEN = 4
_LONGEST_RECORD = 256  # Longer data, such as a database's page, has many integers that may equal a PID by chance.
_MOST_TOKENS = 32  # A request that differs in more places has random contents, which cannot be renamed.


class Lesson(Exception):
    """A run has shown that the nodes do not mean what they were taken to mean, so the tree must be grown again."""


class Shape(NamedTuple):
    pattern: re.Pattern[str]  # The token is its first group.
    size: int = 0  # A binary token is known by its offset in data of this length.


@dataclass
class Vocabulary:
    """What the runs so far have shown about a target's atoms."""

    has_pids: bool = False
    shapes: list[Shape] = field(default_factory=list)
    constants: set[str] = field(default_factory=set)
    makers: dict[str, int] = field(default_factory=dict)  # The seed of the worker that comes up with each token.

    def learn_from(self, expected: Request, actual: Request) -> None:
        """Raises `Lesson` if new shapes of token explain how two renamed requests differ."""
        pairs = (expected.path, actual.path), (expected.data, actual.data)
        if replace(expected, path=actual.path, data=actual.data) != actual or any(len(a) != len(b) for a, b in pairs):
            return
        found = islice((shape for pair in pairs for shape in _shapes(*pair)), _MOST_TOKENS + 1)
        new = [shape for shape in found if shape not in self.shapes]
        if 0 < len(new) <= _MOST_TOKENS:
            self.shapes += dict.fromkeys(new)
            raise Lesson


def _shapes(first: str, second: str) -> Iterator[Shape]:
    places = [at for at, (a, b) in enumerate(zip(first, second, strict=True)) if a != b and max(a, b) < chr(_LOCAL)]
    if not all(_WORD.fullmatch(first[at] + second[at]) for at in places):
        yield from _binary_shapes(places, len(first))
        return
    for word in _WORD.finditer(first):
        if inside := places[bisect_left(places, word.start()) : bisect_left(places, word.end())]:
            both = first[inside[0] : inside[-1] + 1] + second[inside[0] : inside[-1] + 1]
            alphabet = next((each for each in _ALPHABETS if re.fullmatch(f"[{each}]+", both)), _ALPHABETS[-1])
            runs = re.compile(f"[{alphabet}]+").finditer(first, *word.span())
            size = next((len(run[0]) for run in runs if run.end() > inside[0]), 0)
            if size >= _SHORTEST_TOKEN:
                yield Shape(re.compile(f"(?<![{alphabet}])([{alphabet}]{{{size}}})(?![{alphabet}])"))


def _binary_shapes(places: list[int], size: int) -> Iterator[Shape]:
    """Yields a shape for each cluster of differing bytes. Two random tokens may agree in a byte by chance."""
    differing = set(places)
    firsts = [at for at in places if differing.isdisjoint((at - 1, at - 2))]
    lasts = [at for at in places if differing.isdisjoint((at + 1, at + 2))]
    for first, last in zip(firsts, lasts, strict=True):
        if last + 1 - first >= _SHORTEST_TOKEN:
            yield Shape(re.compile(f"(?s)\\A.{{{first}}}([\0-\xff]{{{last + 1 - first}}})"), size)


@lru_cache(maxsize=256)
def _tokens_in(text: str, pattern: re.Pattern[str]) -> list[str]:
    """Tokens repeat from run to run, and so do the pages of a database that have them."""
    return pattern.findall(text)


def atom(slot: int, number: int, *, is_a_pid: bool) -> str:
    """Returns the character for an atom that the worker in `slot` makes after it has met `number` others."""
    return chr(_SHARED + 2 * (slot * MOST_ATOMS + number) + (not is_a_pid))


def maker_of(character: str) -> int:
    return (ord(character) - _SHARED) // (2 * MOST_ATOMS)


def is_a_pid(character: str) -> bool:
    return ord(character) >= _SHARED and not ord(character) % 2


def placeholder(number: int) -> str:
    return chr(_LOCAL + number)


def number_of(character: str) -> int:
    return ord(character) - _LOCAL


@lru_cache(maxsize=4096)
def atoms_in(text: str) -> str:
    """Returns the characters of the atoms or placeholders in a text, in order of their first appearance."""
    return "" if text.isascii() else "".join(dict.fromkeys(_ATOM.findall(text)))


def is_cut_at(text: str, at: int) -> bool:
    """Returns whether the offset is in the middle of an atom, whose parts mean nothing."""
    return 0 < at < len(text) and text[at - 1] == text[at] >= chr(_SHARED)


def sorts_by_chance(first: str, second: str) -> bool:
    """Returns whether the order of two texts depends on what an atom really is. PIDs rise as they are made."""
    pair = next((pair for pair in zip(first, second, strict=False) if len({*pair}) > 1), ())
    return any(each >= chr(_SHARED) for each in pair) and not all(map(is_a_pid, pair))


class RealAtoms:
    """The real PIDs and tokens of one run, each with its character."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._characters: dict[str, str] = {}

    def add(self, real: str, character: str) -> None:
        self._characters = {text: each for text, each in self._characters.items() if each != character}
        self._characters[real] = character

    def pid(self, real: str) -> str:
        """Renames a PID that is passed as a number, so that its length does not matter."""
        return self._characters.get(real, real)

    def renamed(self, text: str) -> str:
        for real, character in self._characters.items():
            if not is_a_pid(character):
                text = text.replace(real, character * len(real))
            elif (renamed := _with_a_pid_replaced(text, real, character)) != text:
                text = renamed
                if not self._vocabulary.has_pids:
                    self._vocabulary.has_pids = True
                    raise Lesson
        return text

    def new_tokens(self, text: str, seed: int, known: str) -> list[str]:
        """Returns the new tokens in a text that a worker has come up with. `known` has the atoms that it has met."""
        vocabulary, text = self._vocabulary, self.renamed(text)
        for real, character in self._characters.items():
            if character in atoms_in(text) and character not in known and not is_a_pid(character):
                self._take_for_a_constant(real)
        patterns = (pattern for pattern, size in vocabulary.shapes if size in (0, len(text)))
        found = {token for pattern in patterns for token in _tokens_in(text, pattern)} - vocabulary.constants
        for token in found:
            if vocabulary.makers.setdefault(token, seed) != seed:
                self._take_for_a_constant(token)
        return sorted(found, key=lambda token: (text.find(token), -len(token)))

    def _take_for_a_constant(self, token: str) -> None:
        self._vocabulary.constants.add(token)
        raise Lesson


def _with_a_pid_replaced(text: str, pid: str, character: str) -> str:
    """Finds the PID as a decimal number, and in a short binary record as an aligned integer of either byte order."""
    if pid in text:
        text = _NUMBER.sub(lambda number: character * len(pid) if number[0] == pid else number[0], text)
    if "\0" in text and len(text) <= _LONGEST_RECORD:
        packed = {struct.pack(f"{order}i", int(pid)).decode("latin-1") for order in "<>"}
        text = re.sub("(?s)....", lambda word: character * 4 if word[0] in packed else word[0], text)
    return text
