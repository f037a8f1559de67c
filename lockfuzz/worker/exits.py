"""Ends a worker as a program ends.

Python's own exit frees every object, which copies nearly every page of a forked process and costs as much as fifty
calls. That matters only if some object acts as it is freed. If none can, the worker leaves that part out.
"""

import _socket
import atexit
import ctypes
import gc
import sys
from _weakref import ReferenceType

from . import CHANNELS

# These callbacks of weak references only take the dead object out of one of Python's own containers.
_ONLY_FORGET = ("WeakSet.", "WeakKeyDictionary.", "WeakValueDictionary.", "ReferenceType._destroy", "weakref._destroy")
_exit_as_c_does = ctypes.CDLL(None).exit  # It runs the exit handlers of C libraries.


def run_exit_handlers() -> None:
    """Do what a program does first as it ends: wait for its threads, run its exit handlers, and flush its output."""
    if threading := sys.modules.get("threading"):
        threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        if stream and not stream.closed:
            stream.flush()


class QuickExit:
    def __init__(self) -> None:
        """Make this in the template, before its objects are frozen."""
        self._modules = len(sys.modules)
        self._is_possible = not _has_native_modules() and not _has_finalizers()

    def take_if_it_is_the_same(self) -> None:
        """Return only if the usual exit is needed. The worker must have no descriptor of its own."""
        if self._is_possible and len(sys.modules) == self._modules and not _has_finalizers():
            _exit_as_c_does(0)


def _has_native_modules() -> bool:
    """The objects of an extension module may do anything as they are freed. Python's own only close descriptors."""
    files = (str(getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values()))
    return any(file.endswith(".so") and "/lib-dynload/" not in file for file in files)


def _has_finalizers() -> bool:
    objects = gc.get_objects()  # It leaves out those that are frozen.
    kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__") or issubclass(kind, ReferenceType)}
    return any(_acts_when_freed(each) for each in objects if type(each) in kinds)


def _acts_when_freed(thing: object) -> bool:
    if isinstance(thing, ReferenceType):
        name = getattr(thing.__callback__, "__qualname__", "")
        return thing.__callback__ is not None and not name.startswith(_ONLY_FORGET)
    if type(thing).__module__ == "_io":  # Any other open file has a descriptor of its own.
        return False
    return not (type(thing) is _socket.socket and thing.fileno() in CHANNELS)
