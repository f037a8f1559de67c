"""Describes a target and the lock object that it makes, so that the supervisor can guess how to call them."""

from __future__ import annotations

import inspect
import sys
from typing import TYPE_CHECKING, Any

from .adapter import class_name, describe

if TYPE_CHECKING:
    from types import ModuleType

    from .adapter import Adapter, Waiter

# The attributes by which a target declares what kind of lock it is.
DECLARED = ("reentrant", "lease_seconds", "renews", "needs", "promises", "capacity", "holder_is", "durable")
_MOST_MODULE_NAMES, _MOST_MEMBERS = 500, 300  # So that the answer fits in one message.
_CONTEXT = ("__enter__", "__exit__", "__aenter__", "__aexit__")


def inspect_target(target: Any, module: ModuleType | None) -> dict[str, Any]:
    threading = sys.modules.get("threading")
    module_members = list(vars(module).items()) if module else []
    return {
        "is_class": inspect.isclass(target),
        "parameters": _parameters(target),
        "declared": _declared(target),
        "has_prepare": isinstance(inspect.getattr_static(target, "prepare", None), staticmethod | classmethod),
        "has_work": _is_method(target, "work"),
        "verify": _parameters(target.verify) if _is_method(target, "verify") else None,
        "functions": {
            name: _parameters(function)
            for name, function in module_members[:_MOST_MODULE_NAMES]
            if inspect.isfunction(function) and function.__module__ == target.__module__
        },
        "has_threads": threading is not None and threading.active_count() > 1,
    }


def inspect_lock_object(adapter: Adapter, waiter: Waiter) -> tuple[str, str, str, dict[str, Any]]:
    """Makes a lock object. Returns a status, the message and the class of any exception, and the object's facts."""
    try:
        lock = adapter.lock = adapter.evaluate("call", waiter)
    except BaseException as error:
        return "raised", describe(error), class_name(type(error)), {}
    names = [name for name in dir(lock) if not name.startswith("_") or name in _CONTEXT][:_MOST_MEMBERS]
    methods = [name for name in names if _is_method(lock, name)]
    facts = {
        "type": type(lock).__name__,
        "callable": callable(lock),
        "methods": {name: _parameters(getattr(lock, name)) for name in methods},
        "declared": _declared(lock),
    }
    return "inspected", "", "", facts


def _is_method(lock: Any, name: str) -> bool:
    member = inspect.getattr_static(lock, name, None)  # Reading a property would run arbitrary code.
    return callable(member) or isinstance(member, classmethod)


def _parameters(function: Any) -> list[tuple[str, bool, str]]:
    """Returns each parameter's name, whether it is required, and its annotation. `*args` is listed as `*`."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return [("*", False, "")]
    return [
        ("*" if each.kind is each.VAR_POSITIONAL else name, _is_required(each), str(each.annotation)[:100])
        for name, each in signature.parameters.items()
        if each.kind is not each.VAR_KEYWORD
    ]


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL


def _declared(owner: Any) -> dict[str, Any]:
    """Returns the attributes of `DECLARED` that a class or object has, as types that `marshal` can serialize."""
    declared: dict[str, Any] = {}
    for name in DECLARED:
        value = getattr(owner, name, None)
        if isinstance(value, set | frozenset | list | tuple):
            declared[name] = sorted(map(str, value))
        elif type(value) in (bool, int, float, str):
            declared[name] = value
        elif value is not None and not callable(value) and not isinstance(value, property):
            declared[name] = repr(value)[:100]
    return declared
