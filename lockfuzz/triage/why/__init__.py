"""Explains why a schedule broke an invariant, using only what its history records.

There is no catalogue of known bugs here. An explanation names the few system calls that mattered, such as what a paused
call saw, who changed that, and what the call did next. Each statement is a fact of the history, so the method works for
any lock, whether it lives in files or in a server. A fix is suggested only where those facts leave no doubt about it.
"""

from lockfuzz.data.target import Traits
from lockfuzz.oracle.checker import Case
from lockfuzz.triage.why import calls, lost_data, overlap, stuck
from lockfuzz.triage.why.accesses import AccessLog
from lockfuzz.triage.why.explanation import Explanation, combined
from lockfuzz.triage.why.faults import explain_faults
from lockfuzz.triage.why.interleavings import explain_interleavings, explain_pauses, explain_preemptions

# These invariants break because of the state that was left behind, whatever interleaving led to that state.
_BY_FINAL_STATE = {
    "frees-up": stuck.explain,
    "readers-share": stuck.explain,
    "independent": stuck.explain,
    "knows-loss": calls.explain_false_held,
    "no-leak": calls.explain_leak,
}
# When one of these invariants breaks, the explanation blames a race between calls if the history shows one. Otherwise
# it comes from the function given here.
_WITHOUT_A_RACE = {
    "one-holder": overlap.explain,
    "one-holder-per-inode": overlap.explain,
    "clean-calls": calls.explain_failure,
    "names-holder": calls.explain_wrong_name,
    "guarded-data": lost_data.explain,
    "serializable": lost_data.explain,
}


def explain(case: Case, traits: Traits) -> Explanation:
    """Returns the explanation of a case. It is empty if the case was run without tracing."""
    if not any(event.syscalls for event in case.history):
        return Explanation()
    log = AccessLog(case, traits)
    whole = combined(_parts(log))
    return combined([whole, *explain_faults(log, whole)], fix_from_the_last=bool(log.surprises))


def _parts(log: AccessLog) -> list[Explanation]:
    code = log.case.code
    if code in _BY_FINAL_STATE:
        return [*explain_preemptions(log), _BY_FINAL_STATE[code](log)]
    if log.loses_data and any(event.lost_writes for event in log.history):
        return [lost_data.explain_power_cut(log)]
    races = explain_interleavings(log)
    if races and code == "clean-calls":
        return [*races, calls.explain_failure(log, unless_among=combined(races).cited)]
    if races or code not in _WITHOUT_A_RACE:
        return races
    return [*explain_preemptions(log), *explain_pauses(log), _WITHOUT_A_RACE[code](log)]
