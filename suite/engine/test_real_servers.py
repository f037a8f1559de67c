"""Checks that Redis and PostgreSQL behave through lockfuzz's relays as they do for a client that connects directly."""

import pytest
from helpers import acquire, check, check_floor, check_within, kill, lock, probes, release, run_schedule, step
from requirements import needs_postgres, needs_redis

from lockfuzz.data.errors import UsageError
from lockfuzz.data.finding import timeline

pytestmark = pytest.mark.slow
A, B = acquire("A"), acquire("B")


def real(name):
    return lock(f"real_servers:{name}")


def assert_passes(name, hazards):
    result = check_floor(real(name), hazards=hazards, promise=hazards, schedules=2)
    assert result.passed, str(result)


def bug_of(name, hazards):
    """Checks a lock with these hazards promised, and returns its only bug."""
    [bug] = check(real(name), hazards=hazards, promise=hazards, until_bug=True, schedules=4).bugs
    return bug


@needs_redis
class TestRedis:
    def test_an_inline_command_is_a_pause_point_and_no_send_comes_up_short(self):
        assert_passes("Telnet", ["pause"])
        assert bug_of("TelnetThatLooksFirst", ["pause"]).place == "acquire paused before send SET"

    def test_bytes_that_are_no_command_are_a_blind_spot(self):
        result = check_floor(real("Stammers"), hazards=[])
        assert result.verdict == "inconclusive"
        assert "no command that lockfuzz can read (*x)" in str(result)

    @pytest.mark.parametrize(
        ("name", "then"), [("ListensInDatabase3", "B held"), ("TracksTheKey", "B held")], ids=["keyspace", "tracking"]
    )
    def test_a_waiter_hears_of_an_expiry(self, name, then):
        assert run_schedule(real(name), A, B, kill("A"), step("clock", seconds=12)).said[1::2] == ["B waiting", then]

    def test_a_waiter_that_listens_in_the_wrong_database_does_not_hear_of_an_expiry(self):
        run = run_schedule(real("ListensInTheWrongDatabase"), A, B, kill("A"), step("clock", seconds=12))
        assert run.said[1::2] == ["B waiting", ""]

    def test_a_holder_must_notice_that_its_renewals_keep_failing(self):
        outage = A, step("disconnect", "A", how="outage"), step("clock", seconds=12), B, step("check", "A")
        assert run_schedule(real("KeyThatMissesAnOutage"), *outage).broken == [("knows-loss", "clock", "disconnect")]
        assert run_schedule(real("KeyThatNoticesAnOutage"), *outage).said[3:] == ["B held", "A no"]

    def test_the_search_begins_and_ends_an_outage(self):
        assert_passes("KeyThatNoticesAnOutage", ["clock", "disconnect"])
        assert bug_of("KeyThatMissesAnOutage", ["clock", "disconnect"]).invariant == "knows-loss"

    def test_a_paused_request_is_not_sent_after_sigterm(self):
        run = run_schedule(
            real("SendsUntilItIsEnded"), A, release("A", pause="send"), kill("A", "SIGTERM"), B, *probes("B")
        )
        assert run.said[3:5] == ["B busy", "B held"]


@needs_postgres
class TestPostgres:
    @pytest.mark.parametrize(
        ("name", "place"),
        [
            ("RowWithNoIndex", "acquire paused before store INSERT"),
            ("MakesItsTableLate", "acquire paused before store INSERT"),
            ("ChecksInAFunction", "acquire paused before its 2nd store SELECT"),
        ],
    )
    def test_a_statement_is_paused_between_its_reading_and_its_writing(self, name, place):
        bug = bug_of(name, ["pause"])
        assert (bug.invariant, bug.place) == ("one-holder", place)
        assert "paused inside" in timeline(bug)

    @pytest.mark.parametrize("name", ["UniqueRow", "FailsInAPipeline", "CopiesItsRow"])
    def test_a_lock_with_a_unique_index_survives_a_pause_inside_a_statement(self, name):
        assert_passes(name, ["pause"])

    def test_a_statement_whose_client_dies_inside_it_still_commits(self):
        run = run_schedule(real("UniqueRow"), acquire("A", pause="store"), kill("A"), B)
        assert run.said == ["A paused", "", "B busy"]

    @pytest.mark.parametrize("name", ["NeedsASettingOfItsDatabase", "KnowsOnlyHostAndPort"])
    def test_a_lock_that_needs_a_database_setting_or_a_tcp_port_passes(self, name):
        result = check_within(real(name), (3, 0, 0), hazards=[])
        assert result.passed, str(result)

    def test_the_port_lets_nobody_in_without_the_password(self):
        with pytest.raises(UsageError, match="OperationalError"):
            check(real("GuessesThePassword"))

    def test_an_idle_session_times_out_by_the_workers_clock(self):
        run = run_schedule(real("SessionThatTimesOut"), A, step("clock", seconds=14), B, step("clock", seconds=2), B)
        assert run.said[::2] == ["A held", "B busy", "B held"]
        assert_passes("SessionThatTimesOut", ["clock"])
        assert bug_of("TransactionThatTimesOutUnnoticed", ["clock"]).invariant == "knows-loss"
