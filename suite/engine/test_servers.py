"""Tests locks that are kept in Redis or in the rows of PostgreSQL."""

import shutil
import socket

import pytest
from helpers import NEW_PROCESS, acquire, check, check_floor, cli, kill, lock, probes, release, run_schedule, step
from requirements import needs_pgbouncer, needs_postgres, needs_program, needs_redis

import lockfuzz
from lockfuzz.data.errors import CannotDrive
from lockfuzz.data.history import BACKGROUND
from lockfuzz.targets.broken import Flock

pytestmark = pytest.mark.slow
A, B = acquire("A"), acquire("B")


def kept(name):
    return lock(f"kept:{name}")


def sent(event):
    """Returns the names of the commands that the lock sent to its server during a step."""
    return [each.file for each in event.syscalls if not each.is_private]


@needs_redis
class TestRedis:
    @pytest.mark.parametrize("name", ["Key", "AsyncKey", "SendsWithWritev"])
    def test_a_key_expires_by_the_workers_clock(self, name):
        run = run_schedule(kept(name), A, step("clock", seconds=9.9), B, step("clock", seconds=0.2), B)
        assert (run.said[::2], sent(run.history[0])) == (["A held", "B busy", "B held"], ["SET"])

    def test_each_schedule_starts_as_prepare_left_it(self):
        for _ in range(2):
            run = run_schedule(kept("TakesAPreparedToken"), A, B, release("A"))
            assert (run.said[:2], sorted(run.said[2].split(", "))) == (
                ["A held", "B waiting"],
                ["A released", "B held"],
            )

    def test_a_blocking_command_times_out(self):
        run = run_schedule(kept("TakesAPreparedToken"), A, B, step("clock", seconds=2.9), step("clock", seconds=0.2))
        assert run.said[2:] == ["", "B busy"]

    def test_each_command_of_a_pipeline_is_a_pause_point_with_the_users_source_line(self):
        [bug] = check(kept("ExpiresInAPipeline"), hazards="pause,crash", no_promise="clock", until_bug=True).bugs
        assert (bug.invariant, bug.place) == ("frees-up", "acquire paused before send EXPIRE")
        assert "self.redis.pipeline" in bug.history[0].replies[0].line

    @pytest.mark.parametrize(("how", "then"), [("lost-request", "B held"), ("lost-reply", "B busy")])
    def test_a_request_or_its_reply_is_lost(self, how, then):
        run = run_schedule(kept("Key"), A, release("A"), acquire("A", fail=f"send {how}"), B)
        assert (run.said[2:], run.broken) == (["A raised", then], [])

    def test_a_release_that_did_not_arrive_must_work_the_second_time(self):
        schedule = A, release("A", fail="send lost-request"), release("A"), *probes("B")
        assert run_schedule(kept("ForgetsItsToken"), *schedule).broken == [("frees-up", "disconnect")]
        assert run_schedule(kept("EndlessKey"), *schedule).broken == []

    def test_a_cut_keeps_the_key_and_a_restart_loses_it(self):
        cut, restart, ask = step("disconnect", "A", how="cut"), step("disconnect", how="restart"), step("check", "A")
        assert run_schedule(kept("RemembersThatItHolds"), A, cut, ask, B).broken == []
        run = run_schedule(kept("RemembersThatItHolds"), A, restart, B, ask)
        assert (run.said[2], run.broken) == ("B held", [("knows-loss", "disconnect")])

    def test_a_stalled_request_arrives_when_the_stall_ends(self):
        stall, flow = (step("disconnect", "A", how=how) for how in ("stall", "flow"))
        run = run_schedule(kept("Key"), A, stall, release("A"), B, flow, B)
        assert run.said[2:] == ["A waiting", "B busy", "A released", "B held"]

    def test_a_new_worker_may_raise_if_a_stall_of_its_name_has_not_ended(self):
        stall = step("disconnect", "A", how="stall")
        run = run_schedule(kept("Key"), A, release("A"), stall, step("exit", "A"), A, step("wait", "A"))
        assert run.said[-1] == "A raised"
        assert run.broken == []

    @pytest.mark.parametrize(("name", "broken"), [("Renews", []), ("TiresOfRenewing", ["one-holder"])])
    def test_a_pause_before_a_later_renewal_does_not_excuse_losing_the_lease(self, name, broken):
        pause = acquire("C", pause="send"), step("clock", seconds=1), step("resume", "C")
        assert [each[0] for each in run_schedule(kept(name), A, *pause, step("clock", seconds=40), B).broken] == broken

    def test_two_lost_renewals_in_a_row_excuse_losing_the_lease(self):
        lost = step("beat", "A", thread=BACKGROUND, fail="send lost-request")
        run = run_schedule(kept("RenewsSeldom"), A, lost, lost, step("clock", seconds=2.5), B)
        assert (run.said[-1], run.broken) == ("B held", [])

    def test_a_thread_that_wakes_often_but_never_renews_does_not_keep_a_lease_from_ending(self):
        run = run_schedule(kept("OnlyTicks"), A, step("clock", seconds=12), B)
        assert not run.traits.lease.renews
        assert run.said[-1] == "B held"
        assert run.broken == []

    def test_a_request_after_a_long_one_in_the_same_send_is_a_pause_point(self):
        [event] = run_schedule(kept("SendsMuchInAPipeline"), A).history
        assert [each.file for each in event.syscalls][-2:] == ["ECHO", "SET"]

    def test_a_long_request_and_answer_arrive_whole(self):
        assert run_schedule(kept("SendsMuch"), A).said == ["A held"]

    def test_a_slow_answer_is_no_hang(self):
        assert run_schedule(kept("ThinksForLong"), A).said == ["A held"]

    def test_no_password_is_reported(self):
        [finding] = run_schedule(kept("TellsItsAddress"), A, release("A")).findings
        assert "redis://:***@127.0.0.1:PORT/0" in finding.message
        assert [each.detail for each in finding.history[0].syscalls if "***" in each.detail]

    @needs_program("redis-cli")
    def test_a_race_in_a_command_that_uses_redis_cli_is_found(self):
        redis = "redis-cli --no-auth-warning -u {path}"
        redis = redis.replace("{path}", '"$(echo {path} | sed s,//:,//default:,)"')
        command = f'[ -z "$({redis} get job)" ] && {redis} set job 1 && {{hold}} && {redis} del job'
        result = check(None, command=command, needs="redis", hazards="pause", until_bug=True)
        assert [(bug.invariant, bug.service) for bug in result.bugs] == [("one-holder", "redis")]

    def test_a_sound_key_passes(self):
        result = check_floor(kept("Key"), hazards="pause,crash,clock,disconnect", promise="disconnect", schedules=20)
        assert (result.verdict, result.findings) == ("passed", ()), str(result)

    def test_a_users_own_server_is_refused(self):
        with pytest.raises(lockfuzz.UsageError, match="only to one that it has started"):
            check(kept("Key"), dsn="redis://127.0.0.1:1")


def test_without_redis_the_error_says_what_to_install(tmp_path):
    (tmp_path / "sh").symlink_to(shutil.which("sh"))
    done = cli(tmp_path, "check", kept("Key"), "--jobs", 1, prefix=NEW_PROCESS, PATH=str(tmp_path))
    assert done.returncode == 2
    assert "apt install redis-server" in done.stderr


@needs_postgres
class TestRows:
    def test_a_row_expires_by_the_workers_clock_and_its_table_is_gone_in_the_next_schedule(self):
        for _ in range(2):
            run = run_schedule(kept("Row"), A, step("clock", seconds=9.9), B, step("clock", seconds=0.2), B, kill("B"))
            assert run.said[::2] == ["A held", "B busy", "B held"]

    def test_a_row_outlasts_its_session(self):
        run = run_schedule(kept("Row"), A, step("disconnect", "A", how="terminate"), B)
        assert (run.history[1].lost, run.said[2]) == ((), "B busy")

    @pytest.mark.parametrize(("how", "then"), [("lost-request", "B held"), ("lost-reply", "B busy")])
    def test_a_request_or_its_reply_is_lost(self, how, then):
        run = run_schedule(kept("Row"), acquire("A", fail=f"send#2 {how}"), B)
        assert (run.said, run.broken) == (["A raised", then], [])

    @needs_pgbouncer
    def test_a_row_outlasts_its_session_behind_a_pooler_while_a_rival_is_in_a_transaction(self):
        cut, rival = step("disconnect", "A", how="cut"), acquire("B", pause="send#4")
        run = run_schedule(
            kept("RowInATransaction"), A, rival, cut, step("resume", "B"), step("check", "A"), pooler=True
        )
        assert (run.said[1], run.said[-1], run.broken) == ("B paused", "A yes", [])

    def test_a_long_statement_and_answer_arrive_whole(self):
        assert run_schedule(kept("LongRow"), A).said == ["A held"]

    def test_rows_and_sequences_are_restored_between_schedules(self):
        assert [run_schedule(kept("TakesTheFirstNumber"), A, B).said for _ in range(2)] == [["A held", "B busy"]] * 2

    def test_a_waiter_whose_timer_is_about_to_fire_is_at_rest(self):
        """A waiter's polls bring the clock to just before the server checks for a deadlock.

        The step must still end, although the server's timer is then about to fire.
        """
        handover = acquire("A"), acquire("B"), release("A"), acquire("A"), acquire("C"), release("B")
        assert "A held" in run_schedule(lock("kept:TimesOut"), *handover).said[-1]

    @pytest.mark.parametrize("name", ["TimesOut", "StatementTimesOut"])
    def test_the_servers_timeouts_follow_the_workers_clock(self, name):
        run = run_schedule(kept(name), A, B, step("clock", seconds=19), step("clock", seconds=2))
        assert run.said[1:] == ["B waiting", "", "B busy"]


def test_the_error_for_a_server_that_lockfuzz_did_not_start_suggests_needs_and_allow():
    with socket.create_server(("127.0.0.1", 0), backlog=1000) as server:
        port = server.getsockname()[1]

        class Calls(Flock):
            def acquire(self):
                socket.create_connection(("127.0.0.1", port)).close()
                return super().acquire()

        with pytest.raises(CannotDrive, match=f'needs = "redis".*--allow 127.0.0.1:{port}'):
            check(Calls, hazards=[], schedules=2)
