"""Tells whether a worker's calls have left anything in its process that a new worker would not have.

A worker that has left nothing can stand in for a new one in the next schedule, and no verdict can change. The snapshot
covers every object that the target's own modules can reach, what Python's modules fill in at their first use, and the
settings of the process. If one of those objects keeps its state in C, out of sight, no worker is used twice.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import builtins
import gc
import os
import sys
from itertools import chain
from operator import is_
from typing import Any

from .lines import is_targets

_MOST_OBJECTS = 20_000  # To compare more would take as long as to start a new worker.
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
# These C types have no state that can change, or none that a lock could act on.
_CONSTANT = """
    NoneType NotImplementedType ellipsis bool int float complex str bytes range code module Pattern Struct timedelta
    getset_descriptor member_descriptor method_descriptor wrapper_descriptor classmethod_descriptor _tuplegetter
    _abc_data GenericAlias UnionType TypeVar""".split()  # noqa: SIM905
# The garbage collector can list all that these hold.
_TRANSPARENT = """
    object type dict list set frozenset tuple deque defaultdict OrderedDict mappingproxy SimpleNamespace cell function
    method builtin_function_or_method property staticmethod classmethod partial _lru_cache_wrapper""".split()  # noqa: SIM905
_MUTEXES = (_thread.LockType, _thread.RLock)
_SIGNALS = range(1, 32)
_ENVIRONMENT = vars(os.environ)["_data"]


class ProcessState:
    def __init__(self, objects: list[Any], blanks: list[tuple[dict[str, object], str]]) -> None:
        """`blanks` are the globals of other modules that are None, each with the table that it is in."""
        self._blanks = blanks
        self._objects = objects
        self._tables = [each for each in objects if isinstance(each, dict)]
        self._sized = [each for each in objects if type(each) in (dict, list, set)]
        self._mutexes = [each for each in objects if type(each) in _MUTEXES]
        self.take()

    def take(self) -> None:
        self._saved = self._references(), self._values()

    def is_unchanged(self) -> bool:
        (references, values), now = self._saved, self._references()
        return len(now) == len(references) and all(map(is_, now, references)) and self._values() == values

    def _references(self) -> list[object]:
        """The collector leaves out the keys of most dictionaries."""
        keys = chain.from_iterable(map(dict.keys, self._tables))
        return [*gc.get_referents(*self._objects), *keys, *(table.get(name) for table, name in self._blanks)]

    def _values(self) -> object:
        os.umask(mask := os.umask(0))
        signals = list(map(_signal.getsignal, _SIGNALS)), _signal.pthread_sigmask(0, ())
        sizes = list(map(len, (*self._sized, sys.modules, vars(sys), vars(builtins), vars(os))))
        return sizes, list(map(repr, self._mutexes)), atexit._ncallbacks(), signals, mask, repr(_ENVIRONMENT)


def snapshot_of(target: object) -> ProcessState | None:
    """None if the target has state that cannot be compared."""
    tables = [vars(module) for module in sys.modules.values() if isinstance(module, type(sys))]
    own = [table for table in tables if is_targets(str(table.get("__file__") or "<none>"))]
    others = {id(table) for table in tables} - set(map(id, own))
    found: dict[int, object] = {}
    ahead = [target, *own]
    while ahead:
        thing = ahead.pop()
        if id(thing) in found or id(thing) in others or _is_no_state_of_the_lock(thing):
            continue
        if len(found) > _MOST_OBJECTS or not (type(thing) in _MUTEXES or _is_transparent(thing)):
            return None
        found[id(thing)] = thing
        ahead += gc.get_referents(thing)
    blanks = [(table, name) for table in tables for name in table if table[name] is None and name[:2] != "__"]
    return ProcessState(list(found.values()), blanks)


def _c_type_of(thing: object) -> type:
    return next(kind for kind in type(thing).__mro__ if kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE)


def _is_transparent(thing: object) -> bool:
    return _c_type_of(thing).__name__ in _TRANSPARENT or issubclass(type(thing), BaseException)


def _is_no_state_of_the_lock(thing: object) -> bool:
    """A class or a function of Python's own leads only to the rest of Python."""
    kind = type(thing)
    if issubclass(kind, type) or kind is type(snapshot_of):
        return str(thing.__module__).partition(".")[0] in sys.stdlib_module_names
    return _c_type_of(thing).__name__ in _CONSTANT or kind.__module__ in ("logging", "typing", "_frozen_importlib")
