"""The bundled locks that are not broken on purpose, and what is asked of each."""

from importlib import metadata
from pathlib import Path

import pytest
from requirements import needs_service

import lockfuzz
from lockfuzz.hazards import HAZARDS
from lockfuzz.report.files import read_finding
from lockfuzz.targets import BUNDLED

EXPECTED = {path: read_finding(path) for path in sorted(Path(__file__).parent.glob("expected/*.json"))}

LOCAL = {name for name, hazard in HAZARDS.items() if not hazard.is_asked_for_by}
# Our own locks promise every local hazard but these, so that any new way to break one fails the night.
MAY_BREAK = {
    "lease": {"unlink", "fork"},
    "lease-anchored": set(),
    "scheduler-lock": {"fork", "interrupt", "preempt"},
    "lease-row": {"fork", "thread", "preempt"},
}


def promises(target):
    """A published lock promises only the usual. A new limit in one is news in the report, and no failure."""
    return sorted(LOCAL - MAY_BREAK[target]) if target in MAY_BREAK else []


def accepted(target):
    own = (each for each in EXPECTED.values() if each.target == target)
    bugs = (each for each in own if each.kind == "bug" or set(each.hazards) <= set(promises(target)))
    return [lockfuzz.Accepted(each.invariant, each.hazards, each.accepted) for each in bugs]


def marks(target):
    """They skip a lock whose library or server is missing."""
    bundled = BUNDLED[target]
    is_missing = bundled.distribution and not list(metadata.distributions(name=bundled.distribution))
    needs_library = pytest.mark.skipif(bool(is_missing), reason=f"{bundled.distribution} is not installed")
    return [needs_library, needs_service(bundled.needs)] if bundled.needs else [needs_library]
