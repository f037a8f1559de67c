"""Finds the shortest sequence of events that breaks an inter-process lock.

lockfuzz runs a real lock in real processes, and pauses, fails or kills them at their system calls.

    check        searches for a schedule of such steps that breaks a lock
    race         searches for results that operations give side by side, but never one at a time
    replay       runs the schedule of a finding again
    campaigns    makes pytest tests that run either search
    LockMachine  is a Hypothesis state machine to which you add your own rules and invariants

The names in `__all__` are the public interface, and every submodule is internal. Each name is imported on first use,
because every worker process, and every pytest run on the machine, imports this file.
"""

TYPE_CHECKING = False  # Type checkers take this name to be true. Defining it here avoids importing `typing`.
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

_MODULE_OF_NAME = {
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

        return getattr(import_module(f".{_MODULE_OF_NAME[name]}", __name__), name)
