"""Tests guarded data: the `work` that a holder does on it, and the `verify` that checks it."""

import pytest
from helpers import acquire, check, check_floor, keys, kill, lock, release, run_schedule, step

import lockfuzz


def counter(name):
    return lock(f"counters:{name}")


def work(worker, **fields):
    return step("work", worker, **fields)


def complaints(run):
    """Returns what `verify` complained of after each step, with an empty string where it did not complain."""
    return [event.complaint for event in run.history]


def test_work_counts_as_done_only_once_its_holder_has_released():
    schedule = acquire("A"), work("A"), kill("A"), acquire("B"), work("B"), release("B")
    assert complaints(run_schedule(counter("TellsItsCounts"), *schedule)) == [""] * 5 + ["1 of 2"]


def test_work_that_returns_false_does_not_count_as_done():
    run = run_schedule(counter("Refuses"), acquire("A"), work("A"), release("A"))
    assert (run.said[1], run.broken) == ("A refused", [])


def test_work_by_a_worker_that_does_not_hold_is_skipped():
    assert run_schedule("counter", acquire("A"), acquire("B"), work("B")).said == ["A held", "B busy"]


def test_an_assertion_without_a_message_shows_its_line():
    [finding] = run_schedule(counter("SaysNothing"), acquire("A"), work("A"), release("A")).findings
    assert finding.message == "The guarded data is wrong: assert done < 1"


def test_data_that_is_deleted_from_outside_is_not_held_against_the_lock():
    assert run_schedule("counter", acquire("A"), work("A"), step("unlink", file="app.db"), release("A")).broken == []


def test_a_lost_update_is_found_in_a_plain_function_that_has_verify():
    [bug] = check(counter("add_one"), hazards=["pause"], until_bug=True).bugs
    assert (bug.invariant, bug.labels) == ("guarded-data", ("work", "work", "resume"))
    assert "the count is 1, after 2 done" in bug.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "search", "found"),
    [
        ("FlushesLate", "stateful", ("guarded-data", "pause")),
        ("LocksWhatItReplaces", "stateful", ("guarded-data", "pause")),
        ("LeavesAMarker", "stateful", ("frees-up", "crash", "pause")),
        ("NoLock", "machine", ("guarded-data", "pause")),
        ("FlushesLate", "exhaustive", ("guarded-data", "pause")),
    ],
)
def test_a_lost_update_is_found(name, search, found):
    assert keys(check(counter(name), hazards=found[1:], search=search, until_bug=True)) == {found}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LocksForItself", "RaisesWhenBusy", "Appends"])
def test_sound_work_passes(name):
    result = check_floor(counter(name), hazards=["pause", "crash", "errno", "alias", "thread"], schedules=20)
    assert (result.verdict, result.bugs) == ("passed", ()), str(result)


@pytest.mark.parametrize(
    ("name", "words"),
    [("VerifyIsNotStatic", "Write @staticmethod"), ("HasNoWork", "no method work"), ("WorkRaises", "misspelt")],
)
def test_a_mistake_in_work_or_verify_is_refused_with_its_cause(name, words):
    with pytest.raises(lockfuzz.UsageError, match=words):
        check(counter(name))


def test_a_work_method_without_verify_is_not_called():
    result = check_floor(counter("HasNoVerify"), hazards=[])
    assert result.verdict == "passed"
    assert "It has work(), which is only called if" in str(result)
