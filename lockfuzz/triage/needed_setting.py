"""Finds out which values of a setting, such as which versions of NFS, a violation needs.

A setting is an action at the start of a schedule that chooses the conditions for the rest, such as an NFS mount.
"""

from dataclasses import replace

from lockfuzz.hazards import ACTION_KINDS
from lockfuzz.oracle.checker import Case
from lockfuzz.trial.executor import Executor


def setting_needed(executor: Executor, case: Case) -> str:
    """Returns a sentence on which values of a setting, such as which versions of NFS, let the violation happen.

    The schedule is run once with each other value. The result is empty if its first step does not choose a setting.
    """
    first, *rest = case.schedule
    action_kind = ACTION_KINDS[first.kind]
    if not action_kind.is_a_setting:
        return ""
    others = (how for how in action_kind.hows if how != first.how)
    too = [how for how in others if executor.reproduce((replace(first, how=how), *rest), case.code)]
    return action_kind.needs_in_words(sorted([first.how, *too]))
