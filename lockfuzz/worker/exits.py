"""Ends a worker in the way that a Python program normally ends.

Python's normal exit frees every object. In a forked process that copies nearly every memory page, which costs as much
as fifty calls of a lock. Freeing matters only if some object has a finalizer that does something. If no object has one,
the worker skips that part of the exit.
"""

import _socket
import atexit
import ctypes
import gc
import sys
from _weakref import ReferenceType

from . import CHANNELS

# These weak reference callbacks only remove the dead object from one of Python's own containers.
_HARMLESS_CALLBACKS = (
    "WeakSet.",
    "WeakKeyDictionary.",
    "WeakValueDictionary.",
    "ReferenceType._destroy",
    "weakref._destroy",
)
_exit_as_c_does = ctypes.CDLL(None).exit  # Unlike `os._exit`, C's `exit` runs the exit handlers of C libraries.


def run_exit_handlers() -> None:
    """Does what Python does first at exit: waits for threads, runs `atexit` handlers, and flushes the output."""
    if threading := sys.modules.get("threading"):
        threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        if stream and not stream.closed:
            stream.flush()


class QuickExit:
    """Exits a worker without freeing its objects, in cases where freeing them could have no visible effect."""

    def __init__(self) -> None:
        """Must run in the template, and before `gc.freeze`, because frozen objects cannot be listed."""
        self._modules = len(sys.modules)
        self._is_possible = not _has_native_modules() and not _has_finalizers()

    def exit_if_safe(self, *, is_known_to_be: bool) -> None:
        """Exits unless a finalizer would be skipped. The worker must have no descriptors but those it started with."""
        if is_known_to_be or (self._is_possible and len(sys.modules) == self._modules and not _has_finalizers()):
            _exit_as_c_does(0)


def _has_native_modules() -> bool:
    """The objects of other extension modules may do anything when freed. Those of Python's own only close files."""
    files = (str(getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values()))
    return any(file.endswith(".so") and "/lib-dynload/" not in file for file in files)


def _has_finalizers() -> bool:
    objects = gc.get_objects()  # This list leaves out the objects that `gc.freeze` has frozen.
    kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__") or issubclass(kind, ReferenceType)}
    return any(_acts_when_freed(each) for each in objects if type(each) in kinds)


def _acts_when_freed(thing: object) -> bool:
    """Returns whether freeing a weak reference, or an object with a `__del__`, could have a visible effect."""
    if isinstance(thing, ReferenceType):
        name = getattr(thing.__callback__, "__qualname__", "")
        return thing.__callback__ is not None and not name.startswith(_HARMLESS_CALLBACKS)
    # A worker with an open file other than a standard stream never takes the quick exit.
    if type(thing).__module__ == "_io":
        return False
    return not (type(thing) is _socket.socket and thing.fileno() in CHANNELS)
