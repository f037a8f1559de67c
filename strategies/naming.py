"""Renames workers, inodes and moments in the text of a state, so that states that differ only in names become equal.

The systematic and the exhaustive search describe each state as text. In that text, each worker, inode and moment (a
reading of the clock) is a placeholder: a single private-use Unicode character, which the code calls a sign. `Renaming`
renumbers the placeholders in a canonical order. A state in which A holds and B waits then has the same text as one in
which B holds and A waits, and only one of the two is explored. This is a symmetry reduction. It may miss some
equivalent states, which costs only time.
"""

import re
from hashlib import blake2b

from lockfuzz.data.history import WORKERS

# The placeholders of each kind start at these code points, which are in a private-use plane of Unicode.
_FIRST_WORKER, _FIRST_INODE, _FIRST_MOMENT = 0xF0000, 0xF0100, 0xF8000
_FIRSTS = (_FIRST_WORKER, _FIRST_INODE, _FIRST_MOMENT)
_NAMES = re.compile("[\U000f0000-\U000ffffd]")


def sign_of(worker: str) -> str:
    """Returns the placeholder character for a worker, or an empty string if the name is empty."""
    return chr(_FIRST_WORKER + WORKERS.index(worker)) if worker else ""


def worker_of(sign: str) -> str:
    """Returns the name of the worker that a placeholder character stands for."""
    return WORKERS[ord(sign) - _FIRST_WORKER]


def inode_sign(label: int) -> str:
    """Returns the placeholder character for an inode's number, or an empty string for 0, which means no inode."""
    return chr(_FIRST_INODE + label) if label else ""


def moment_sign(number: int) -> str:
    """Returns the placeholder character for a moment in time. Later moments have higher numbers."""
    return chr(_FIRST_MOMENT + number)


def anonymous(text: str) -> str:
    """Returns the text without the placeholder characters that stand for workers, inodes and moments."""
    return _NAMES.sub("", text)


def _first_of(name: int) -> int:
    """Returns the first code point of the Unicode range that holds this placeholder character.

    Workers, inodes and clock readings each have their own range.
    """
    return _FIRSTS[(name >= _FIRST_INODE) + (name >= _FIRST_MOMENT)]


class Renaming:
    """Renumbers the placeholders for workers, inodes and moments in a text, and keeps the canonical result in `text`.

    Inodes and workers are numbered in order of first mention, and moments in order of time. With `workers_in_order`,
    workers keep their alphabetical order instead. Workers start in that order, so it is also the order of their PIDs,
    which a lock may compare.
    """

    def __init__(self, text: str, *, workers_in_order: bool) -> None:
        self._in_order = (_FIRST_WORKER, _FIRST_MOMENT) if workers_in_order else (_FIRST_MOMENT,)
        self._forward: dict[int, int] = {}
        self._next = {first: first for first in _FIRSTS}
        self.text = self.apply(text)

    @property
    def names(self) -> str:
        """Returns the original placeholder characters, in the order of their new numbers."""
        return "".join(map(chr, sorted(self._forward, key=self._forward.__getitem__)))

    def apply(self, text: str) -> str:
        """Returns the text with its placeholders for workers, inodes and clock readings renumbered in standard order.

        A placeholder that this renaming has not seen gets the next free number of its kind, and keeps it in later
        calls.
        """
        new = [name for name in map(ord, dict.fromkeys(_NAMES.findall(text))) if name not in self._forward]
        for name in sorted(new, key=lambda each: each if _first_of(each) in self._in_order else 0):
            first = _first_of(name)
            self._forward[name] = self._next[first]
            self._next[first] += 1
        return text.translate(self._forward)

    def undo(self, text: str, context: str) -> str:
        """Reverses the renumbering, and returns the text with the original placeholders for workers, inodes and times.

        A placeholder that this renaming does not know, such as that of a new file, gets a number that is higher than
        any of its kind in the text `context`.
        """
        back = {new: old for old, new in self._forward.items()}
        if new := sorted({*map(ord, _NAMES.findall(text))} - back.keys()):
            last = {first: first for first in _FIRSTS}
            for name in sorted(map(ord, set(_NAMES.findall(context)))):
                last[_first_of(name)] = name
            for name in new:
                back[name] = last[_first_of(name)] = last[_first_of(name)] + 1
        return text.translate(back)


class Abbreviations:
    """Shortens a state's text to a hash, followed by the placeholders for its workers, inodes and clock readings.

    The placeholders are renumbered in a standard order before hashing. The original ones follow the hash, so that they
    can still be renamed later. Every parallel job gets the same result for the same text.
    """

    def __init__(self, *, workers_in_order: bool) -> None:
        self._workers_in_order = workers_in_order

    def __call__(self, text: str) -> str:
        renaming = Renaming(text, workers_in_order=self._workers_in_order)
        digest = blake2b(renaming.text.encode(errors="surrogatepass"), digest_size=10).hexdigest()
        return f"<{digest}{renaming.names}>"
