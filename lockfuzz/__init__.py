"""Finds the shortest sequence of events that breaks an inter-process lock.

The names in `__all__` are the public interface; every submodule is internal. They load on first use,
because each worker process, and each pytest run on the machine, imports this file.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from lockfuzz.api import check, race, replay
    from lockfuzz.data.errors import UsageError
    from lockfuzz.data.finding import Accepted, Finding
    from lockfuzz.data.results import Replay, Result
    from lockfuzz.lock_machine import LockMachine
    from lockfuzz.plugin.campaigns import campaigns
    from lockfuzz.strategies.machine import workers

__all__ = [
    "Accepted",
    "Finding",
    "LockMachine",
    "Replay",
    "Result",
    "UsageError",
    "campaigns",
    "check",
    "race",
    "replay",
    "workers",
]

_HOMES = {
    "Accepted": "data.finding",
    "Finding": "data.finding",
    "LockMachine": "lock_machine",
    "Replay": "data.results",
    "Result": "data.results",
    "UsageError": "data.errors",
    "campaigns": "plugin.campaigns",
    "check": "api",
    "race": "api",
    "replay": "api",
    "workers": "strategies.machine",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'lockfuzz' has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
