"""Checks that no violation is dropped.

Each one must be confirmed as a finding, be explained by another finding, or be stated in the result as a doubt or a
note.
"""

import time
from dataclasses import replace

import pytest
from helpers import acquire, check, check_floor, cli, keys, lock, run_briefly, step, summary

import lockfuzz
from lockfuzz.campaign.campaign import Campaign
from lockfuzz.campaign.parallel import run_request
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.finding import Accepted, Finding
from lockfuzz.data.verdict import with_verdict

pytestmark = pytest.mark.slow

RACE = Accepted("one-holder", ["pause"], "known")
# These are the places of the two races in the lock `subtle:TwoRaces`.
CREATES, REMOVES = "acquire paused before open app.db.lock", "release paused before its 2nd unlink app.db.lock"


def _offer_late(fixture, report, settings, early, late, seconds_left):
    """Hands a campaign the `early` schedules in good time, and the `late` ones with `seconds_left` of its budget.

    This function runs in a supervisor, and returns the campaign's result.
    """
    campaign = Campaign(fixture, settings, time.monotonic(), report)
    for schedule in early:
        campaign.finished(fixture.executor.run(schedule), "random")
    trials = [fixture.executor.run(schedule) for schedule in late]
    campaign.triage.time_left = lambda: seconds_left
    for trial in trials:
        campaign.finished(trial, "random")
    campaign.triage.finish()
    return with_verdict(replace(campaign.result(), sweep=None))


def offer_late(target, early, late, *, seconds_left=0, **options):
    plan = plan_check(target, options_from(budget=300, **options), Config())
    return run_request(_offer_late, plan, plan.settings, early, late, seconds_left, keep_fixture=True)


STUCK = acquire("A"), acquire("C"), step("crash", "A", how="SIGKILL"), *[step("probe", "B")] * 3
CREATE_RACE = acquire("A", pause="open"), acquire("B"), acquire("C"), step("resume", "A")
REMOVE_RACE = acquire("A"), step("release", "A", pause="unlink#2"), acquire("B"), step("resume", "A"), acquire("C")


@pytest.mark.parametrize("seconds_left", [0, -100])
def test_a_second_bug_at_the_deadline_fails_a_run_whose_first_is_accepted(seconds_left):
    options = {"hazards": ["pause", "crash"], "accepted": [Accepted("frees-up", ["crash"], "known")]}
    result = offer_late(lock("subtle:TwoRaces"), [STUCK], [CREATE_RACE], seconds_left=seconds_left, **options)
    assert (result.verdict, keys(result)) == ("failed", {("frees-up", "crash"), ("one-holder", "pause")})


@pytest.mark.parametrize(("seconds_left", "verdict"), [(0, "failed"), (-100, "inconclusive")])
def test_a_violation_still_queued_at_the_deadline_is_confirmed_or_becomes_a_doubt(seconds_left, verdict):
    options = {"hazards": ["pause"], "accepted": [replace(RACE, place=CREATES)]}
    result = offer_late(lock("subtle:TwoRaces"), [CREATE_RACE], [REMOVE_RACE], seconds_left=seconds_left, **options)
    assert result.verdict == verdict, str(result)


def test_a_repeat_of_an_accepted_race_after_the_deadline_is_no_doubt():
    options = {"hazards": ["pause"], "accepted": [replace(RACE, place=CREATES)]}
    assert offer_late(lock("subtle:TwoRaces"), [CREATE_RACE], [CREATE_RACE], seconds_left=-100, **options).passed


def test_a_limit_at_the_deadline_is_stated_and_is_no_doubt():
    split = acquire("A"), acquire("C"), step("unlink", file="app.db.lock"), acquire("B")
    result = offer_late("flock", [], [split], hazards=["unlink"], seconds_left=-100)
    assert (result.verdict, [each.hazards for each in result.unconfirmed]) == ("passed", [("unlink",)])


def test_a_bug_at_the_deadline_is_not_mistaken_for_a_limit():
    with_a_limit = acquire("D"), step("corrupt", file="app.db.lock", how="text"), step("release", "D"), *CREATE_RACE
    result = offer_late(lock("subtle:TwoRaces"), [], [with_a_limit], hazards=["pause", "corrupt"], seconds_left=-100)
    assert (result.verdict, keys(result)) == ("failed", {("one-holder", "pause")})


def test_two_races_are_two_findings_and_each_can_be_accepted(tmp_path):
    def run(*places):
        entries = (f'{{invariant = "one-holder", hazards = ["pause"], reason = "known"{place}}}' for place in places)
        (tmp_path / "pyproject.toml").write_text(f"[tool.lockfuzz]\naccepted = [{', '.join(entries)}]")
        flags = "--hazards", "pause", "--schedules", 0, "--jobs", 1, "--budget", 300
        return cli(tmp_path, "check", lock("subtle:TwoRaces"), *flags).returncode

    assert run(f', place = "{CREATES}"') == 1
    findings = summary(tmp_path)["targets"][0]["findings"]
    assert {each["place"]: "accepted" in each for each in findings} == {CREATES: True, REMOVES: False}
    assert len(list(tmp_path.glob("reports/latest/findings/*.json"))) == 2
    assert run("") == 0


@pytest.mark.parametrize("name", ["TwoRacesWithADraft", "TwoRacesWithANumberedDraft"])
def test_a_random_file_name_makes_no_new_place_and_hides_no_second_race(name):
    result = check_floor(lock(f"subtle:{name}"), hazards=["pause"])
    assert {each.place for each in result.bugs} == {"acquire paused before rename of a new file", REMOVES}


@pytest.mark.nightly
def test_one_race_is_one_finding_wherever_it_is_paused():
    """The lock makes three system calls between reading a stale marker and removing it.

    A pause before any of them gives the same race.
    """
    result = check(lock("twins:PidMarker"), hazards=["pause", "crash"], schedules=150)
    assert [each.place for each in result.bugs if each.hazards == ("crash", "pause")] == [
        "acquire paused before unlink app.db.pid"
    ]


def test_a_known_bug_whose_replay_turns_flaky_is_a_doubt(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTSIDE", str(tmp_path / "tally"))
    plan = plan_check(
        lock("subtle:BreaksEveryOtherTime"), options_from(allow=tmp_path, hazards=[], schedules=0, jobs=1), Config()
    )
    schedule, flags = (acquire("A"), acquire("B")), ("--allow", str(tmp_path))
    known = Finding(target=plan.target.name, invariant="clean-calls", schedule=schedule, flags=flags)
    result = run_request(run_briefly, plan, replace(plan.settings, earlier=(known,)), [(1, 0, 0)])
    assert result.verdict == "inconclusive"
    assert result.fixed == ()
    assert "known from an earlier run" in str(result)


@pytest.mark.nightly
def test_a_replay_that_cannot_try_every_pause_point_is_inconclusive():
    schedule = [{"kind": "acquire", "worker": name, "pause": {"syscall": "rename"}} for name in "AB"]
    finding = {"format": 1, "target": "it", "invariant": "one-holder", "schedule": schedule}
    assert lockfuzz.replay(finding | {"schedule": schedule[:1]}, lock("subtle:ManyPoints")).passed
    replay = lockfuzz.replay(finding, lock("subtle:ManyPoints"))
    assert replay.verdict == "inconclusive"
    assert "more are left" in replay.reason
