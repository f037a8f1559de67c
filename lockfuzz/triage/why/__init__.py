"""Explains why a schedule broke an invariant.

A Why is a *slice* of the history: the answers that turned each worker off the path that it takes in a schedule that
does not break, and the changes, faults and jumps in time that gave those answers. `slicing` finds them, and `story`
tells them in the order in which they happened. Each statement is a fact of the history, so no kind of lock is special.
"""

from contextlib import suppress
from dataclasses import replace

from lockfuzz.data.errors import UsageError
from lockfuzz.data.finding import Finding
from lockfuzz.oracle.checker import Case
from lockfuzz.triage.why.fixes import fix_for
from lockfuzz.triage.why.slicing import Slice
from lockfuzz.triage.why.story import story
from lockfuzz.trial.executor import Executor


def explained(finding: Finding, case: Case, executor: Executor) -> Finding:
    """Adds the Why, any fix, and the history with the system calls that the Why cites. It makes a few real runs."""
    kept = None
    if executor.can_trace:
        with suppress(UsageError):  # A twin's result that cannot be compared must not cost the finding.
            kept = Slice(case, executor)
    if not kept:
        return replace(finding, history=case.history)
    # System calls are matched by identity, because a call that polls makes many equal ones.
    cited = {id(each.syscall) for each in kept.accesses}
    history = tuple(
        replace(event, syscalls=tuple(replace(each, is_cited=id(each) in cited) for each in event.syscalls))
        for event in case.history
    )
    return replace(finding, why=story(kept), fix=fix_for(kept), causes=kept.causes, history=history)
