"""What must stay true of a lock. Each invariant reads the model after a step, and never acts.

To add one, put it in the `INVARIANTS` of one of these modules, or of a new one that is listed here.
"""

from lockfuzz.oracle.invariants import calls, exclusion, guarded, leaks, operations, progress
from lockfuzz.oracle.invariants.base import Invariant

INVARIANTS: dict[str, Invariant] = {
    invariant.name: invariant
    for module in (exclusion, calls, progress, leaks, guarded, operations)
    for invariant in module.INVARIANTS
}


def reported_as(code: str, hazards: frozenset[str]) -> str:
    """The name for a break of this invariant. Only the hazards of the shrunk schedule can tell."""
    for invariant in INVARIANTS.values():
        if code in invariant.stands_for and invariant.under in hazards:
            return invariant.name
    return code


def codes_of(name: str) -> tuple[str, ...]:
    """The invariants whose breaks may be reported under this name."""
    return INVARIANTS[name].stands_for or (name,)
