"""Finds out which forms of a setting, such as which versions of NFS, a break needs."""

from dataclasses import replace

from lockfuzz.hazards import OPERATIONS
from lockfuzz.oracle.checker import Case
from lockfuzz.trial.executor import Executor


def setting_needed(executor: Executor, case: Case) -> str:
    """A sentence for the finding, or nothing if its schedule has no setting."""
    first, *rest = case.schedule
    operation = OPERATIONS[first.kind]
    if not operation.is_a_setting:
        return ""
    others = (how for how in operation.hows if how != first.how)
    too = [how for how in others if executor.reproduce((replace(first, how=how), *rest), case.code)]
    return operation.needs_in_words(sorted([first.how, *too]))
