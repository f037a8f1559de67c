"""Lists the invariants, which say what must stay true of a target.

An invariant only reads the oracle's state after each step, and never acts. To add one, put it in the `INVARIANTS` of a
module in this package. A new module must also be listed below.
"""

from lockfuzz.oracle.invariants import calls, exclusion, guarded, leaks, operations, progress
from lockfuzz.oracle.invariants.base import Invariant

INVARIANTS: dict[str, Invariant] = {
    invariant.name: invariant
    for module in (exclusion, calls, progress, leaks, guarded, operations)
    for invariant in module.INVARIANTS
}


def reported_as(code: str, hazards: frozenset[str]) -> str:
    """The answer is final only for a shrunk schedule, since an unshrunk one may use hazards that it does not need."""
    for invariant in INVARIANTS.values():
        if code in invariant.stands_for and invariant.under in hazards:
            return invariant.name
    return code


def codes_of(name: str) -> tuple[str, ...]:
    """Returns the invariants whose violations may be reported under `name`."""
    return INVARIANTS[name].stands_for or (name,)
