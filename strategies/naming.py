"""Workers, inodes and moments as single characters, so that states that differ only in names can be made equal."""

import re
from hashlib import blake2b

from lockfuzz.data.history import WORKERS

_FIRST_WORKER, _FIRST_INODE, _FIRST_MOMENT = 0xF0000, 0xF0100, 0xF8000  # in a plane for private use
_FIRSTS = (_FIRST_WORKER, _FIRST_INODE, _FIRST_MOMENT)
_NAMES = re.compile("[\U000f0000-\U000ffffd]")


def sign_of(worker: str) -> str:
    return chr(_FIRST_WORKER + WORKERS.index(worker)) if worker else ""


def worker_of(sign: str) -> str:
    return WORKERS[ord(sign) - _FIRST_WORKER]


def inode_sign(label: int) -> str:
    return chr(_FIRST_INODE + label) if label else ""


def moment_sign(number: int) -> str:
    return chr(_FIRST_MOMENT + number)


def anonymous(text: str) -> str:
    return _NAMES.sub("", text)


def _first_of(name: int) -> int:
    return _FIRSTS[(name >= _FIRST_INODE) + (name >= _FIRST_MOMENT)]


class Renaming:
    """Numbers the names in a text: inodes as they are mentioned, and moments by their order.

    Workers go by their order too if it matters. They are born in it, and so their PIDs have it.
    """

    def __init__(self, text: str, *, workers_in_order: bool) -> None:
        self._in_order = (_FIRST_WORKER, _FIRST_MOMENT) if workers_in_order else (_FIRST_MOMENT,)
        self._forward: dict[int, int] = {}
        self._next = {first: first for first in _FIRSTS}
        self.text = self.apply(text)

    @property
    def names(self) -> str:
        """The text's own, in the order of their new numbers."""
        return "".join(map(chr, sorted(self._forward, key=self._forward.__getitem__)))

    def apply(self, text: str) -> str:
        new = [name for name in map(ord, dict.fromkeys(_NAMES.findall(text))) if name not in self._forward]
        for name in sorted(new, key=lambda each: each if _first_of(each) in self._in_order else 0):
            first = _first_of(name)
            self._forward[name] = self._next[first]
            self._next[first] += 1
        return text.translate(self._forward)

    def undo(self, text: str, context: str) -> str:
        """A name that is new gets one that comes after all of its kind in `context`."""
        back = {new: old for old, new in self._forward.items()}
        if new := sorted({*map(ord, _NAMES.findall(text))} - back.keys()):
            last = {first: first for first in _FIRSTS}
            for name in sorted(map(ord, set(_NAMES.findall(context)))):
                last[_first_of(name)] = name
            for name in new:
                back[name] = last[_first_of(name)] = last[_first_of(name)] + 1
        return text.translate(back)


class Abbreviations:
    """Makes a long text short, in the same way in every job: a digest of its shape, then its names."""

    def __init__(self, *, workers_in_order: bool) -> None:
        self._workers_in_order = workers_in_order

    def __call__(self, text: str) -> str:
        renaming = Renaming(text, workers_in_order=self._workers_in_order)
        digest = blake2b(renaming.text.encode(errors="surrogatepass"), digest_size=10).hexdigest()
        return f"<{digest}{renaming.names}>"
