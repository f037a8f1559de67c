"""Checks that a lock cannot notice the shortcuts by which the engine avoids starting a process or stopping one."""

import pytest
from helpers import acquire, check, keys, lock, release, run_schedule, step
from locks.remembers import FAREWELLS

from lockfuzz.campaign.parallel import run_request
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config


def test_the_search_pauses_the_first_call_of_a_new_process():
    result = check(lock("remembers:TidiesOnce"), hazards="pause", until_bug=True, schedules=1)
    assert keys(result) == {("one-holder", "pause")}


def _exit_after_a_hold(fixture, report):
    return fixture.executor.run((acquire("A"), release("A"), step("exit", "A"))).history


@pytest.mark.parametrize("farewell", FAREWELLS)
@pytest.mark.slow
def test_a_worker_that_exits_runs_every_kind_of_finalizer_and_exit_handler(farewell):
    plan = plan_check(lock("remembers:ActsAtExit"), options_from(env={"MARK": farewell}), Config())
    history = run_request(_exit_after_a_hold, plan)
    assert [each.file for each in history[-1].syscalls if each.writes] == ["farewell"]


@pytest.mark.slow
def test_a_path_that_was_no_part_of_the_lock_is_followed_once_a_worker_creates_it(tmp_path):
    marker = tmp_path / "marker"
    command = f"test -e {marker} && exit 1; : >{marker}; {{hold}}; rm {marker}"
    run = run_schedule(None, acquire("A"), acquire("B"), release("A"), acquire("B"), command=command)
    assert run.said == ["A held", "B busy", "A released", "B held"]
    assert not marker.exists()
