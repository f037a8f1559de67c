"""Gives PIDs, random tokens and inodes names that are the same in every run, and for every worker.

An *atom* is a PID or a token: a piece of text that matters only by being equal to itself. Each worker numbers the atoms
that it meets in order of their first appearance. In what it asks and is told, an atom is then replaced by a
*placeholder*, which repeats one private-use character to the atom's length. So sizes and offsets stay as they are.

PIDs are known from the tracer. Tokens are not, because a program can encode random bytes in any way. They are found by
comparison: where two workers that were told the same make requests that differ, the differing part has a *shape*, such
as 32 hexadecimal digits. From then on, any new text of that shape is a token, unless two workers come up with the same.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from lockfuzz.data.exchange import Answer, Request, Status

# A worker's own placeholders start at the first of these. A prediction has no real atoms, and uses the other two.
_LOCAL, _PREDICTED_PID, _PREDICTED_TOKEN = 0xE000, 0x100000, 0x108000
MOST_ATOMS = 0xF900 - _LOCAL
_LOCAL_PLACEHOLDER = re.compile("([\ue000-\uf8ff])\\1*")
# A long run of hexadecimal digits is taken whole, so that a PID is not found by chance inside it.
_NUMBER = re.compile(r"[0-9a-f]{8}-[0-9a-f-]{27}|[0-9a-f]{12,}|[0-9]+")
_ALPHABETS = ("0-9", "0-9a-f", "0-9a-f-", "0-9A-Za-z_+-")  # Each includes those before it.
_WORD = re.compile(f"[{_ALPHABETS[-1]}]+")
# A shorter text that differs is more likely a count, which must not be renamed.
_SHORTEST_TOKEN = 4
_MOST_TOKENS = 32  # A request that differs in more places has random contents, which cannot be renamed.


class Lesson(Exception):
    """The vocabulary has changed, so all that was renamed with it is out of date."""


class Shape(NamedTuple):
    pattern: re.Pattern[str]  # The token is its first group.
    size: int = 0  # A binary token is known by its offset in data of this length.


@dataclass
class Vocabulary:
    """What the runs so far have shown about a target's atoms."""

    has_pids: bool = False
    shapes: list[Shape] = field(default_factory=list)
    constants: set[str] = field(default_factory=set)
    makers: dict[str, int] = field(default_factory=dict)  # The number of the worker that comes up with each token.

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


def is_cut_at(text: str, at: int) -> bool:
    """Returns whether the offset is in the middle of a predicted atom, whose parts mean nothing."""
    return 0 < at < len(text) and text[at - 1] == text[at] >= chr(_PREDICTED_PID)


def sorts_by_chance(first: str, second: str) -> bool:
    """Returns whether the order of two texts depends on what a predicted atom really is. PIDs rise as they are made."""
    low, high = next((sorted(map(ord, pair)) for pair in zip(first, second, strict=False) if len({*pair}) > 1), (0, 0))
    return high >= _PREDICTED_TOKEN or low < _PREDICTED_PID <= high


@dataclass
class Atoms:
    """The atoms of one run, real or predicted."""

    pids: list[str] = field(default_factory=list)
    tokens: list[str] = field(default_factory=list)

    def make_up(self, size: int, *, is_a_pid: bool) -> str:
        made, first = (self.pids, _PREDICTED_PID) if is_a_pid else (self.tokens, _PREDICTED_TOKEN)
        made.append(chr(first + len(made)) * size)
        return made[-1]


class Aliases:
    """One worker's names for the atoms and inodes of a run."""

    def __init__(self, vocabulary: Vocabulary, atoms: Atoms, worker: int) -> None:
        self._vocabulary, self._atoms, self._worker = vocabulary, atoms, worker
        self.known: list[str] = []
        self._inodes: dict[int, int] = {}

    def renamed_request(self, request: Request) -> Request:
        """Returns a real request as it is in the tree. Raises `Lesson` if it shows the vocabulary to be wrong."""
        if request.name == "begin":
            self._atoms.pids.append(request.data)
            placeholder = self._placeholder(request.data)
            # The length of a PID changes as the machine runs. That matters only to a target that writes or reads one.
            return replace(request, data=placeholder if self._vocabulary.has_pids else placeholder[0])
        path, data = request.path and self._own(request.path), request.data and self._own(request.data)
        return request if path is request.path and data is request.data else replace(request, path=path, data=data)

    def renamed_answer(self, answer: Answer) -> Answer:
        if status := answer.status:
            inode = self._inodes.setdefault(status.inode, len(self._inodes))
            return Answer(status=Status(status[0], inode, *status[2:]))
        data = answer.data and self._renamed(answer.data, is_told=True)
        return answer if data is answer.data else replace(answer, data=data)

    def predicted_request(self, request: Request) -> Request:
        """Returns a request of the tree as this worker makes it, and makes up the atoms that are new in it."""

        def atom(placeholder: re.Match[str]) -> str:
            number, size = ord(placeholder[1]) - _LOCAL, len(placeholder[0])
            while number >= len(self.known):
                self.known.append("")
            if not self.known[number]:
                self.known[number] = self._atoms.make_up(size, is_a_pid=request.name == "begin")
            return self.known[number][0] * size

        path, data = (_LOCAL_PLACEHOLDER.sub(atom, text) for text in (request.path, request.data))
        return replace(request, path=path, data=data)

    def _placeholder(self, atom: str) -> str:
        if atom not in self.known:
            self.known.append(atom)
        return chr(_LOCAL + self.known.index(atom)) * len(atom)

    def _renamed(self, text: str, *, is_told: bool) -> str:
        """Replaces the run's atoms in a text. Returns the same object if it has none."""
        pids, vocabulary = self._atoms.pids, self._vocabulary
        found = [(text.find(each), each) for each in self._atoms.tokens if each in text]
        for pid in pids:
            if pid in text:
                numbers = (each.start() for each in _NUMBER.finditer(text) if each[0] == pid)
                found.append((next(numbers, -1) if pid.isdigit() else text.find(pid), pid))
        for at, atom in sorted(found):
            if at < 0:
                continue
            if atom in pids and not vocabulary.has_pids:
                vocabulary.has_pids = True
                raise Lesson
            if not (is_told or atom in pids or atom in self.known):
                self._take_for_a_constant(atom)
            text = _replaced(text, atom, self._placeholder(atom), as_a_number=atom in pids and atom.isdigit())
        return text

    def _own(self, text: str) -> str:
        """Renames a text that the worker has come up with, which may have new tokens in it."""
        text, vocabulary = self._renamed(text, is_told=False), self._vocabulary
        for pattern, size in vocabulary.shapes:
            for token in _tokens_in(text, pattern) if size in (0, len(text)) else ():
                if token in vocabulary.constants or token not in text:
                    continue
                if vocabulary.makers.setdefault(token, self._worker) != self._worker:
                    self._take_for_a_constant(token)
                self._atoms.tokens.append(token)
                text = text.replace(token, self._placeholder(token))
        return text

    def _take_for_a_constant(self, token: str) -> None:
        self._vocabulary.constants.add(token)
        raise Lesson


def _replaced(text: str, atom: str, placeholder: str, *, as_a_number: bool) -> str:
    if as_a_number:
        return _NUMBER.sub(lambda number: placeholder if number[0] == atom else number[0], text)
    return text.replace(atom, placeholder)
