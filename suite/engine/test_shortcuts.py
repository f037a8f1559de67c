"""The engine's ways to save a process or a stop must change nothing that a lock could notice."""

import pytest
from helpers import acquire, lock, play, release, step
from locks.remembers import FAREWELLS, MARKS

from lockfuzz.campaign.parallel import run_request
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config

LEAVE_NOTHING = ("nothing", "only its own object")


def _pids_of_two_schedules(fixture, report):
    trials = [fixture.executor.run((acquire("A"), acquire("B"))) for _ in range(2)]
    assert [each.history[0].replies[0].status for each in trials] == ["held", "held"]
    return [list(each.world.recorder.workers) for each in trials]


@pytest.mark.parametrize(
    "mark", [each if each in ("nothing", "a global") else pytest.param(each, marks=pytest.mark.slow) for each in MARKS]
)
def test_a_worker_is_used_again_only_if_its_calls_have_left_nothing_in_it(mark):
    plan = plan_check(lock("remembers:Marks"), options_from(env={"MARK": mark}), Config())
    first, second = run_request(_pids_of_two_schedules, plan)
    if mark in LEAVE_NOTHING:
        assert second == first
    else:
        assert set(second).isdisjoint(first)


def _exit_after_a_hold(fixture, report):
    return fixture.executor.run((acquire("A"), release("A"), step("exit", "A"))).history


@pytest.mark.parametrize("farewell", FAREWELLS)
@pytest.mark.slow
def test_a_worker_that_exits_does_all_that_a_program_does_then(farewell):
    plan = plan_check(lock("remembers:ActsAtExit"), options_from(env={"MARK": farewell}), Config())
    history = run_request(_exit_after_a_hold, plan)
    assert [each.file for each in history[-1].syscalls if each.writes] == ["farewell"]


@pytest.mark.slow
def test_a_path_that_was_no_part_of_the_lock_is_followed_once_a_worker_creates_it(tmp_path):
    marker = tmp_path / "marker"
    command = f"test -e {marker} && exit 1; : >{marker}; {{hold}}; rm {marker}"
    played = play(None, acquire("A"), acquire("B"), release("A"), acquire("B"), command=command)
    assert played.said == ["A held", "B busy", "A released", "B held"]
    assert not marker.exists()
