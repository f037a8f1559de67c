"""Tests the model, the invariants and the reducer without any process, on simulated and hand-written histories."""

from dataclasses import replace

import pytest
from helpers import acquire, kill, probes, release, step
from hypothesis import given, settings
from hypothesis import strategies as st

from lockfuzz.data.history import Death, Event, KernelLock, Point, Reply, Syscall
from lockfuzz.data.target import Lease, Traits
from lockfuzz.hazards import ACTION_KINDS, SEMANTICS
from lockfuzz.oracle.checker import Checker
from lockfuzz.triage.reducer import Reducer

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
WORKER = st.sampled_from("ABC")
CALLS = st.one_of(
    st.builds(acquire, WORKER),
    st.builds(release, WORKER),
    st.builds(kill, WORKER),
    st.builds(step, st.sampled_from(["probe", "exit"]), WORKER),
)
UNLINK = step("unlink", file="lock")


def simulate(schedule):
    """Runs a schedule on a simulated reentrant flock whose file can be deleted.

    Returns the checker that has seen the history, and whether two workers ever held the lock at once.
    """
    checker, inode, holders, overlapped = Checker(Traits(reentrant=True), SEMANTICS), 0, {}, False
    for action in schedule:
        if not ACTION_KINDS[action.kind].applies(checker.state, action):
            continue
        name, event = action.worker, Event(action)
        if action.kind in ("acquire", "probe"):
            wins = name in holders or all(held[0] != inode for held in holders.values())
            if wins:
                holders.setdefault(name, []).append(inode)
            event = Event(action, replies=(Reply(name, "held" if wins else "busy"),))
        elif action.kind == "release":
            holders[name].pop()
            event = Event(action, replies=(Reply(name, "released"),))
        elif action.kind == "unlink":
            inode += 1
        else:
            holders[name] = []
            event = Event(action, deaths=(Death(name, -9),))
        holders = {name: held for name, held in holders.items() if held}
        overlapped |= len(holders) > 1
        checker.add(event)
        depths = {name: len(held) for name, held in holders.items()}
        assert {hold.by.worker: hold.depth for hold in checker.state.holds} == depths
    return checker, overlapped


@seeded
@given(st.lists(CALLS, max_size=40))
def test_a_sound_lock_breaks_nothing(schedule):
    assert simulate(schedule)[0].cases == []


@seeded
@given(st.lists(CALLS | st.just(UNLINK), max_size=40))
def test_two_holders_are_seen_exactly_when_there_are_two(schedule):
    checker, overlapped = simulate(schedule)
    assert {case.code for case in checker.cases} == ({"one-holder"} if overlapped else set())


@seeded
@given(*[st.lists(CALLS | st.just(UNLINK), max_size=8)] * 2)
def test_two_holders_after_an_unlink_always_shrink_to_the_same_three_steps(before, between):
    def run(schedule):
        return next(iter(simulate(schedule)[0].cases), None)

    case = run([*before, acquire("D"), *between, UNLINK, acquire("D"), UNLINK, acquire("E")])
    reducer = Reducer(case, run)
    reducer.drop_hazards()
    assert reducer.shrink().schedule == (acquire("A"), UNLINK, acquire("B"))


def judged(*events, **traits):
    """Returns the invariants that these events break, for a lock with the given traits."""
    checker = Checker(Traits(**traits), SEMANTICS)
    for event in events:
        checker.add(event)
    return [case.key[0] for case in checker.cases]


def said(action, status, time=0.0, **fields):
    """Returns the event in which the action's worker replies with this status."""
    return Event(action, time, (Reply(action.worker, status, **fields),))


A_HOLDS, B_HOLDS = said(acquire("A"), "held"), said(acquire("B"), "held")
REFUSALS = [said(probe, "busy", time) for time, probe in enumerate(probes("B"), 100)]


def test_a_hold_ends_when_its_last_release_begins():
    assert judged(A_HOLDS, said(release("A", pause="close"), "paused", at=Point("close")), B_HOLDS) == []


def test_after_a_failed_release_a_rival_may_win_or_be_refused_until_a_release_succeeds():
    failed = said(release("A"), "raised", faulted=True)
    assert judged(A_HOLDS, failed, B_HOLDS) == judged(A_HOLDS, failed, *REFUSALS) == []
    assert judged(A_HOLDS, failed, said(release("A"), "released"), *REFUSALS) == ["frees-up"]


def test_frees_up_breaks_at_the_third_refusal_and_not_before():
    assert (judged(*REFUSALS[:2]), judged(*REFUSALS)) == ([], ["frees-up"])


def test_a_lease_counts_from_the_last_write_and_must_be_breakable_after():
    beat = Syscall("A", "utime", "app.db.lock", "ok", time=20, writes=True)
    jump, later = Event(step("clock", seconds=40), 40), replace(B_HOLDS, time=40)
    assert judged(A_HOLDS, jump, later, lease=Lease(30)) == []
    assert judged(A_HOLDS, replace(jump, syscalls=(beat,)), later, lease=Lease(30)) == ["one-holder"]
    assert judged(A_HOLDS, jump, *REFUSALS, lease=Lease(30)) == ["frees-up"]


@pytest.mark.parametrize(("inode", "codes"), [(2, ["one-holder"]), (1, ["one-holder", "one-holder-per-inode"])])
def test_one_holder_per_inode_breaks_only_if_both_kernel_locks_are_on_one_inode(inode, codes):
    locks = KernelLock("A", 1, "FLOCK"), KernelLock("B", inode, "FLOCK")
    assert judged(A_HOLDS, replace(B_HOLDS, locks=locks)) == codes


@pytest.mark.parametrize(
    ("names", "codes"), [("A", []), ("", []), ("dead C", ["names-holder"]), ("B", ["names-holder"])]
)
def test_a_refusal_must_name_the_holder_or_nobody_unless_the_file_was_corrupted(names, codes):
    refusal = said(acquire("B"), "busy", names=names)
    assert judged(A_HOLDS, refusal) == codes
    assert judged(A_HOLDS, Event(step("corrupt", file="lock", how="text")), refusal) == []


@pytest.mark.parametrize(("reentrant", "codes"), [(False, []), (True, ["clean-calls"])])
def test_raising_on_a_nested_acquire_is_a_bug_only_in_a_reentrant_lock(reentrant, codes):
    assert judged(A_HOLDS, said(acquire("A"), "raised"), reentrant=reentrant) == codes


@pytest.mark.parametrize(
    ("counts", "codes"), [((5, 6, 7, 8), ["no-leak"]), ((5, 6, 7, 7, 7), []), ((5, 6, 5, 6, 5), [])]
)
def test_only_steady_growth_is_a_leak(counts, codes):
    assert judged(A_HOLDS, *(said(acquire("B"), "busy", descriptors=count) for count in counts)) == codes


@pytest.mark.parametrize(("granted", "codes"), [((), ["knows-loss"]), (("A",), [])])
def test_held_may_say_yes_after_a_lost_session_only_if_the_server_agrees(granted, codes):
    loss = Event(step("disconnect", "A", how="cut"), lost=("A",))
    asks = replace(said(step("check", "A"), "yes"), granted=granted)
    assert judged(replace(A_HOLDS, granted=("A",)), loss, asks, has_held=True) == codes
    # If the server granted A's session no lock, then A holds by something like a row, which outlasts the session.
    assert judged(A_HOLDS, loss, asks, has_held=True) == []
