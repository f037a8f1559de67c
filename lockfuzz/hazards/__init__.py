"""Every kind of action, grouped into hazards. To add a hazard, write its module and list it here."""

from collections.abc import Iterable

from ..errors import unknown
from . import calls
from .base import Hazard, Move, View
from .crash import Crash, PidReuse
from .disconnect import Disconnect
from .inside import Errno, Pause
from .naming import Alias, Reenter
from .passing_time import Clock
from .sharing import Fork, SameProcess, Thread
from .tamper import Corrupt, Unlink

__all__ = ["HAZARDS", "MOVES", "Hazard", "Move", "View", "hazard_names"]

_ALL = (Crash, Corrupt, Unlink, Reenter, Alias, Pause, Errno, Clock, Fork, Thread, SameProcess, PidReuse, Disconnect)
HAZARDS: dict[str, Hazard] = {kind.name: kind() for kind in _ALL}
MOVES: dict[str, Move] = {
    move.kind: move for move in (*calls.MOVES, *(move for hazard in HAZARDS.values() for move in hazard.moves))
}


def hazard_names(names: str | Iterable[str]) -> frozenset[str]:
    """From a list, or from text such as `crash,pause` or `none`."""
    parts = [part.strip() for name in ([names] if isinstance(names, str) else names) for part in str(name).split(",")]
    for part in parts:
        if part and part != "none" and part not in HAZARDS:
            raise unknown("hazard", part, [*HAZARDS, "none"])
    return frozenset(parts) - {"", "none"}
