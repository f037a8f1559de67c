"""Validates the attributes that a target declares about itself, such as `lease_seconds`, and builds its `Traits`."""

import math
from collections.abc import Container
from typing import Any

from lockfuzz.data.errors import UsageError
from lockfuzz.data.target import Lease, Medium, Target, Traits
from lockfuzz.hazards import hazard_names
from lockfuzz.services import PROVIDERS

MOST_HOLDERS = 8
_LONGEST_LEASE = 10**7  # Seconds.


def service_of(declared: dict[str, Any], target: Target) -> str:
    """Returns the name of the server that the target needs, by its own declaration or by --needs, or "" for none."""
    needs: str = declared.get("needs", target.needs)
    if "needs" in declared and needs not in list(PROVIDERS):
        choices = " or ".join(f'"{name}"' for name in PROVIDERS)
        raise UsageError(f"{target.name}: needs is {needs!r}, but must be {choices}.")
    if target.needs not in ("", needs):
        raise UsageError(f"{target.name} says that it needs {needs}, and --needs says {target.needs}.")
    return needs


def declared_traits(declared: dict[str, Any], methods: Container[str], target: Target, medium: Medium) -> Traits:
    def checked(name: str, default: Any, is_valid: bool, wanted: str) -> Any:
        if name in declared and not is_valid:
            raise UsageError(f"{target.name}: {name} is {declared[name]!r}, but must be {wanted}.")
        return declared.get(name, default)

    lease, capacity = declared.get("lease_seconds"), declared.get("capacity")
    is_duration = isinstance(lease, int | float) and math.isfinite(lease) and 0 <= lease <= _LONGEST_LEASE
    is_count = isinstance(capacity, int) and 1 <= capacity <= MOST_HOLDERS
    promises = checked("promises", [], isinstance(declared.get("promises"), list | str), "a set of hazards")
    try:
        promises = hazard_names(promises)
    except UsageError as error:
        raise UsageError(f"{target.name} promises an {error}") from None
    holder_is = checked("holder_is", "", declared.get("holder_is") in ("process", "thread"), '"process" or "thread"')
    lease = target.lease or checked("lease_seconds", 0.0, is_duration, "a number of seconds")
    return Traits(
        reentrant=bool(checked("reentrant", False, declared.get("reentrant") in (True, False), "True or False")),
        lease=Lease(lease, is_declared=bool(lease), renews=declared.get("renews") is True),
        capacity=checked("capacity", 1, is_count, f"a whole number from 1 to {MOST_HOLDERS}"),
        is_durable=bool(checked("durable", False, declared.get("durable") in (True, False), "True or False")),
        has_shared="acquire_shared" in methods,
        has_held="held" in methods,
        process_wide=holder_is == "process",
        is_command=bool(target.command) and not target.is_a_driver,
        is_a_driver=target.is_a_driver,
        needs=service_of(declared, target),
        medium=medium,
        promises=tuple(sorted(promises)),
    )
