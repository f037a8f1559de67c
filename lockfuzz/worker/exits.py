"""Ends a forked worker without taking its interpreter apart, where that could make no difference.

Python's own exit frees every object, which copies nearly every page of a forked process and costs as much as fifty
calls. It matters only if some object acts as it is freed. If any might, the worker exits in the usual way.
"""

import _socket
import atexit
import ctypes
import gc
import sys
from _weakref import ReferenceType

from . import CHANNELS
from .lines import is_targets

_exit_as_c_does = ctypes.CDLL(None).exit  # It runs the exit handlers of C libraries.


class QuickExit:
    def __init__(self) -> None:
        """Make this in the template, before its objects are frozen."""
        self._modules = len(sys.modules)
        self.is_possible = not _has_native_modules() and not has_finalizers()

    def take_if_it_is_the_same(self) -> None:
        """Return only if the usual exit is needed. The worker must have no descriptor of its own."""
        threading = sys.modules.get("threading")
        if not self.is_possible or (threading and threading.active_count() > 1) or has_finalizers():
            return
        atexit._run_exitfuncs()
        if len(sys.modules) == self._modules and not has_finalizers():
            _exit_as_c_does(0)


def _has_native_modules() -> bool:
    """The objects of an extension module may do anything as they are freed. Python's own only close descriptors."""
    files = (str(getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values()))
    return any(file.endswith(".so") and "/lib-dynload/" not in file for file in files)


def has_finalizers() -> bool:
    objects = gc.get_objects()  # It leaves out those that are frozen.
    kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__") or issubclass(kind, ReferenceType)}
    return any(_acts_when_freed(each) for each in objects if type(each) in kinds)


def _acts_when_freed(thing: object) -> bool:
    if isinstance(thing, ReferenceType):
        code = getattr(thing.__callback__, "__code__", None)
        return code is not None and is_targets(code.co_filename)
    if type(thing).__module__ == "_io":  # Any other open file has a descriptor of its own.
        return False
    return not (type(thing) is _socket.socket and thing.fileno() in CHANNELS)
