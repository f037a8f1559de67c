"""The state that the threads of one worker share."""

from __future__ import annotations

import os

from .adapter import Adapter, Loaded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .exits import QuickExit


class Process:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.setup: dict[str, Any] = {}
        self.loaded: Loaded | None = None
        self.locks: dict[tuple[str, int], Adapter] = {}
        # Replaced lock objects and event loops are kept alive, so that no finalizer runs unless the schedule chose it.
        self.retired: list[object] = []
        self.quick_exit: QuickExit | None = None

    @property
    def target(self) -> Any:
        assert self.loaded
        return self.loaded.target

    def new_lock(self, path: str) -> Adapter:
        assert self.loaded
        return Adapter(self.loaded, self.setup, path)

    def import_ahead(self, names: tuple[str, ...]) -> None:
        """Imports the modules that the target would otherwise import during its first call."""
        if not self.loaded:
            return
        for name in names:
            try:  # noqa: SIM105
                __import__(name)
            except Exception:
                pass


process = Process()
