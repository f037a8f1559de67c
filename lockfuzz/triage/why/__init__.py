"""Explains why a schedule broke an invariant.

A Why is a *slice* of the history: the answers that turned each worker off the path that it takes in a schedule that
does not break, and the changes, faults and jumps in time that gave those answers. `slicing` finds them, and `story`
tells them in the order in which they happened. Each statement is a fact of the history, so no kind of lock is special.
"""

from typing import NamedTuple

from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import Syscall
from lockfuzz.oracle.checker import Case
from lockfuzz.triage.why.fixes import fix_for
from lockfuzz.triage.why.slicing import Slice
from lockfuzz.triage.why.story import story
from lockfuzz.trial.executor import Executor


class Explanation(NamedTuple):
    why: str = ""
    fix: str = ""
    cited: tuple[Syscall, ...] = ()
    causes: tuple[str, ...] = ()


def explain(case: Case, executor: Executor) -> Explanation:
    """Makes a few real runs. The explanation is empty if the workers cannot be traced."""
    if not executor.can_trace:
        return Explanation()
    try:
        kept = Slice(case, executor)
    except UsageError:  # A twin has given a result that cannot be compared, which must not cost the finding.
        return Explanation()
    return Explanation(story(kept), fix_for(kept), tuple(each.syscall for each in kept.accesses), kept.causes)
