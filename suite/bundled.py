"""Says which hazards each bundled lock must survive in this suite, and which of its bugs are already known."""

from importlib import metadata
from pathlib import Path

import pytest
from requirements import needs_service

import lockfuzz
from lockfuzz.hazards import HAZARDS
from lockfuzz.report.files import read_finding
from lockfuzz.targets import BUNDLED

EXPECTED = {path: read_finding(path) for path in sorted(Path(__file__).parent.glob("expected/*.json"))}

# These hazards are tried by default. The others, such as NFS and power cuts, are tried only on request.
LOCAL = {name for name, hazard in HAZARDS.items() if not hazard.is_asked_for_by}
# These are the hazards that may break each of our own locks. The lock promises every other hazard in LOCAL, so that
# any new way to break it fails the nightly run.
MAY_BREAK = {
    "lease": {"unlink", "fork"},
    "lease-anchored": set(),
    "scheduler-lock": {"fork", "interrupt", "preempt"},
    "lease-row": {"fork", "thread", "preempt"},
}


def promises(target):
    """Returns the hazards that the lock must survive in addition to the default promises.

    A published lock has none, so a new limit in one appears in the report and fails no test.
    """
    return sorted(LOCAL - MAY_BREAK[target]) if target in MAY_BREAK else []


def accepted(target):
    """Returns an `Accepted` entry for each expected finding of the lock that would otherwise fail a run."""
    own = (each for each in EXPECTED.values() if each.target == target)
    bugs = (each for each in own if each.kind == "bug" or set(each.hazards) <= set(promises(target)))
    return [lockfuzz.Accepted(each.invariant, each.hazards, each.accepted) for each in bugs]


def marks(target):
    """Returns the pytest marks that skip a lock whose library or server is missing."""
    bundled = BUNDLED[target]
    is_missing = bundled.distribution and not list(metadata.distributions(name=bundled.distribution))
    needs_library = pytest.mark.skipif(bool(is_missing), reason=f"{bundled.distribution} is not installed")
    return [needs_library, needs_service(bundled.needs)] if bundled.needs else [needs_library]
