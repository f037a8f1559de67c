"""Finds the shortest sequence of events that breaks an inter-process lock.

The names in `__all__` are the public interface; every submodule is internal. They load on first use,
because each worker process, and each pytest run on the machine, imports this file.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .api import check, replay
    from .errors import UsageError
    from .results import Accepted, Finding, Replay, Result
    from .testing import campaigns

__all__ = ["Accepted", "Finding", "Replay", "Result", "UsageError", "campaigns", "check", "replay"]

_HOMES = {"check": "api", "replay": "api", "campaigns": "testing", "UsageError": "errors"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'lockfuzz' has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f".{_HOMES.get(name, 'results')}", __name__), name)
