"""What an action can mean to the oracle, beyond the replies and deaths of its step.

A hazard's `mark` says which of these its action has. It never writes to the state itself.
"""

from msgspec.structs import replace

from lockfuzz.oracle.state import Life, State

_FAULTS_THAT_EXCUSE_EXPIRY = 2  # Between two renewals. A lock must survive a single fault.


def note_a_fault(state: State) -> None:
    state.past.had_a_fault = True


def excuse_calls(state: State, worker: str) -> None:
    for call in state.calls.values():
        call.excused |= call.action.worker == worker


def excuse_worker(state: State, worker: str) -> None:
    """Allows the worker's current and future calls to fail, because its connection has been disrupted."""
    note_a_fault(state)
    if worker in state.living:
        state.living[worker].may_raise = True
    for hold in state.holds:
        hold.is_on_its_last_try &= hold.by.worker != worker
    excuse_calls(state, worker)


def hinder_renewals(state: State, worker: str) -> None:
    """Records a fault that may make the worker's next renewal of its lease fail."""
    for hold in state.holds:
        if hold.by.worker == worker:
            hold.faults += 1
            if hold.faults >= _FAULTS_THAT_EXCUSE_EXPIRY:
                hold.held_up_until = state.time


def freeze(state: State, worker: str, seconds: float) -> None:
    """The worker can renew no lease for this long."""
    for hold in state.holds:
        if hold.by.worker == worker:
            hold.held_up_until = state.time + seconds


def stall(state: State, worker: str, *, fails_at_once: bool) -> None:
    """Keeps the worker from the server or the disk, until `restore`."""
    now = state.conditions
    outages = now.in_an_outage | {worker} if fails_at_once else now.in_an_outage
    state.conditions = replace(now, stalled=now.stalled | {worker}, in_an_outage=outages)


def restore(state: State, worker: str) -> None:
    now = state.conditions
    state.conditions = replace(now, stalled=now.stalled - {worker}, in_an_outage=now.in_an_outage - {worker})


def tamper_with(state: State, file: str) -> None:
    state.conditions = replace(state.conditions, tampered=state.conditions.tampered | {file})


def refuse_kernel_locks(state: State) -> None:
    state.conditions = replace(state.conditions, cannot_lock=True)


def confuse_pids(state: State) -> None:
    state.conditions = replace(state.conditions, pids_mislead=True)


def mount_nfs(state: State, version: int, seconds_to_be_seen: float) -> None:
    state.conditions = replace(state.conditions, nfs_version=version, seconds_to_be_seen=seconds_to_be_seen)


def lose_unsynced_work(state: State) -> None:
    if not state.traits.is_durable:
        state.past.done = ()


def fork(state: State, parent: str, child: str) -> None:
    held = tuple(hold.by for hold in state.holds if hold.by.worker == parent and not hold.by.thread)
    state.living[child] = Life(state.living[parent].moved, may_raise=True, is_child=True, inherited=held)


def change_directory(state: State, worker: str) -> None:
    state.living[worker].moved = True


def change_user(state: State, worker: str) -> None:
    state.living[worker].is_other_user = True
