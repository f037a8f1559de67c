"""Tests advisory locks on real PostgreSQL servers: a throwaway server, and one that stands in for a user's own."""

import select
import shutil
import signal
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import acquire, check_within, keys, kill, lock, release, run_schedule, step
from requirements import needs_pgbouncer, needs_postgres, needs_program

import lockfuzz

pytestmark = [needs_postgres, pytest.mark.slow]
PASSWORD = "s3cret p@ss/word"


def disconnect(how, worker="A"):
    return step("disconnect", worker, how=how)


@pytest.fixture(scope="module")
def own_server():
    """Starts a server that stands in for a user's own. On loopback, it requires a password and TLS."""
    from lockfuzz.services.postgres.servers import Cluster
    from lockfuzz.world.sandbox.baseline import remove
    from lockfuzz.world.sandbox.sandbox import claim_folder

    folder, _ = claim_folder("/tmp")
    host = SimpleNamespace(spared=set(), wait=lambda descriptors, seconds: select.select(descriptors, [], [], seconds))
    with Cluster(folder, host) as cluster:
        data = Path(cluster.home, "data")
        new_key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
        for command in (
            f"req -x509 {new_key} -subj /CN=root -keyout root.key -out root.crt",
            f"req {new_key} -subj /CN=localhost -keyout server.key -out server.csr",
            "x509 -req -in server.csr -CA root.crt -CAkey root.key -set_serial 1 -out server.crt",
        ):
            subprocess.run(["openssl", *command.split()], cwd=data, check=True, capture_output=True, **cluster._as_user)
        cluster.connection.execute(f"create role app login password '{PASSWORD}'")
        (data / "pg_hba.conf").write_text("local all lockfuzz trust\nhostssl all app 127.0.0.1/32 scram-sha-256\n")
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        cluster.stop(signal.SIGINT)
        cluster.dsn = cluster.dsn.replace("port=5432", f"port={port}")
        settings = ["--ssl=on", "--listen_addresses=127.0.0.1", f"--port={port}"]
        cluster.start(*settings)
        yield SimpleNamespace(
            cluster=cluster, port=port, dsn=f"host=127.0.0.1 port={port} user=app dbname=postgres password='{PASSWORD}'"
        )
    remove(folder)


@pytest.fixture
def their_rows(own_server):
    """Creates a user's table with one row, and gives a function that counts the table's rows."""
    run = own_server.cluster.connection.execute
    run("""
        create table theirs as select 1 as id;
        grant all on theirs to app;
        create function empty_theirs() returns void language sql as 'delete from theirs';
        create function become_writable() returns text language sql
            as $$ select set_config('default_transaction_read_only', 'off', false) $$""")
    yield lambda: run("table theirs").rowcount
    run("drop function empty_theirs, become_writable; drop table theirs")


@pytest.mark.parametrize("how", ["terminate", "cut", "idle-timeout", "restart"])
def test_the_standby_takes_over_and_the_old_leader_finds_out(how):
    loss = disconnect(how, "" if how == "restart" else "A")
    run = run_schedule(
        "scheduler-lock", acquire("A"), acquire("B"), loss, acquire("B"), step("check", "A"), acquire("A")
    )
    assert run.said == ["A held", "B busy", "", "B held", "A no", "A busy"]
    assert [event.granted for event in run.history[1:4]] == [("A",), (), ("B",)]
    assert run.broken == []


def test_the_standby_takes_over_from_a_dead_leader():
    assert run_schedule("scheduler-lock", acquire("A"), kill("A"), acquire("B")).said[-1] == "B held"


def test_a_stalled_session_keeps_its_lock_until_the_server_learns_that_its_client_died():
    schedule = (
        acquire("A"),
        disconnect("stall"),
        step("check", "A"),
        kill("A"),
        acquire("B"),
        disconnect("flow"),
        acquire("B"),
    )
    assert run_schedule("scheduler-lock", *schedule).said == ["A held", "", "A waiting", "", "B busy", "", "B held"]


def test_a_call_pauses_between_statements():
    run = run_schedule("scheduler-lock", acquire("A", pause="send"), acquire("B"), step("resume", "A"))
    assert run.said == ["A paused", "B held", "A busy"]
    assert "pg_try_advisory_lock" in run.history[1].syscalls[-1].detail


@needs_pgbouncer
def test_transaction_pooling_gives_an_advisory_lock_two_holders():
    result = lockfuzz.check("scheduler-lock", pooler=True, hazards=[], until_bug=True, jobs=1, budget=300)
    [bug] = result.bugs
    assert (bug.invariant, len(bug.schedule)) == ("one-holder", 2)
    assert bug.pooler


@needs_program("openssl")
class TestOnAUsersServer:
    @pytest.mark.parametrize(
        ("name", "found"),
        [
            ("ReturnsItLocked", ("frees-up",)),
            ("CachesTheFlag", ("knows-loss", "disconnect")),
            ("ReconnectsSilently", ("knows-loss", "disconnect")),
            ("StacksHeartbeats", ("frees-up",)),
            ("LocksForATransaction", ("one-holder",)),
            ("SaysYesOnError", ("one-holder", "disconnect")),
        ],
    )
    def test_a_broken_election_is_found(self, own_server, name, found):
        options = {"dsn": own_server.cluster.dsn, "hazards": found[1:], "until_bug": True, "jobs": 1, "budget": 300}
        assert keys(lockfuzz.check(lock(f"leaders:{name}"), **options)) == {found}

    def test_a_worker_whose_backend_waits_for_the_lock_is_reported_as_waiting(self, own_server):
        run = run_schedule(lock("leaders:Waits"), acquire("A"), acquire("B"), release("A"), dsn=own_server.dsn)
        assert run.said[1] == "B waiting"
        assert sorted(run.said[2].split(", ")) == ["A released", "B held"]

    def test_a_lock_that_uses_asyncpg_is_driven_and_disconnected(self, own_server):
        pytest.importorskip("asyncpg")
        run = run_schedule(
            lock("leaders:WithAsyncpg"), acquire("A"), acquire("B"), disconnect("cut"), acquire("B"), dsn=own_server.dsn
        )
        assert run.said == ["A held", "B busy", "", "B held"]

    def test_only_our_sessions_end_and_no_password_is_reported(self, own_server):
        schedule = acquire("A"), disconnect("restart", ""), step("check", "A"), disconnect("terminate")
        run = run_schedule(lock("leaders:TellsItsPassword"), *schedule, dsn=own_server.dsn)
        assert [event.action.how for event in run.history] == ["", "", "terminate"]
        assert "***" in run.findings[0].message
        assert "s3cret" not in repr(run.findings)
        assert own_server.cluster.connection.execute("select 1").fetchone() == (1,)

    def test_a_certificate_that_libpq_accepts_is_accepted_by_the_relay(self, own_server, tmp_path):
        """The server's certificate has none of the extensions that Python 3.13 requires by default."""
        root = shutil.copy(Path(own_server.cluster.home, "data/root.crt"), tmp_path)
        dsn = f"{own_server.dsn} sslmode=verify-ca sslrootcert={root}"
        assert run_schedule(lock("leaders:Sound"), acquire("A"), acquire("B"), dsn=dsn).said == ["A held", "B busy"]

    @pytest.mark.parametrize(
        "target", ["lease-row", lock("kept:Row"), lock("kept:WritesInAFunction")], ids=["prepares", "writes", "unseen"]
    )
    def test_a_lock_that_would_need_a_reset_is_refused_before_it_writes(self, own_server, target):
        with pytest.raises(lockfuzz.UsageError, match="never resets a server given by --dsn"):
            lockfuzz.check(target, dsn=own_server.cluster.dsn, jobs=1)
        assert own_server.cluster.connection.execute("select from pg_stat_user_tables").rowcount == 0

    @pytest.mark.parametrize(
        "statement",
        [
            "insert into theirs values (2)",
            "begin read write; select empty_theirs(); commit",
            "select empty_theirs()",
            "do $$ begin execute 'del' || 'ete from theirs'; end $$",
            "set default_transaction_read_only = off; commit; select empty_theirs()",
            "select become_writable()",
            "select from theirs for update",
        ],
    )
    def test_a_write_after_an_advisory_lock_is_refused_and_not_committed(self, own_server, their_rows, statement):
        with pytest.raises(lockfuzz.UsageError, match=r"Nothing was changed.*--allow 127\.0\.0\.1:"):
            lockfuzz.check(lock("kept:AlsoRuns"), call=f"target(path, {statement!r})", dsn=own_server.dsn, jobs=1)
        assert their_rows() == 1

    def test_an_allowed_server_may_be_written_to(self, own_server, their_rows):
        options = {"call": "target(path, 'select empty_theirs()')", "allow": f"127.0.0.1:{own_server.port}"}
        run = run_schedule(lock("kept:AlsoRuns"), acquire("A"), acquire("B"), dsn=own_server.dsn, **options)
        assert run.said == ["A held", "B busy"]
        assert their_rows() == 0

    @needs_pgbouncer
    def test_a_pooler_is_refused_whoever_started_it(self, own_server, their_rows):
        from lockfuzz.services.postgres.login import Login
        from lockfuzz.services.postgres.servers import Pooler
        from lockfuzz.services.process import server_folder

        cluster, call = own_server.cluster, "target(path, 'select empty_theirs()')"
        login = Login(cluster.home, own_server.port, "lockfuzz", "postgres")
        with server_folder() as folder, Pooler(folder, cluster.host, login) as theirs:
            for options in ({"dsn": theirs.dsn.replace("=pgbouncer", "=pooled")}, {"dsn": cluster.dsn, "pooler": True}):
                with pytest.raises(lockfuzz.UsageError, match="behind a pooler"):
                    lockfuzz.check(lock("kept:AlsoRuns"), call=call, jobs=1, **options)
        assert their_rows() == 1

    def test_the_relay_connects_to_hostaddr_as_libpq_does(self, own_server):
        dsn = own_server.dsn.replace("host=127.0.0.1", "host=/nowhere hostaddr=127.0.0.1 sslsni=0")
        assert run_schedule(lock("leaders:Sound"), acquire("A"), acquire("B"), dsn=dsn).said == ["A held", "B busy"]

    @pytest.mark.parametrize("password", ["hun/ter2", "hun@%2Fter2"])
    def test_no_part_of_an_unescaped_password_is_repeated(self, password):
        with pytest.raises(lockfuzz.UsageError, match="%40") as raised:
            lockfuzz.check("scheduler-lock", dsn=f"postgresql://%2Fnowhere:{password}@%2Fnowhere/db", jobs=1)
        assert "hun" not in str(raised.value)
        assert "ter2" not in str(raised.value)

    def test_the_servers_clock_is_a_blind_spot(self, own_server):
        result = check_within(lock("kept:TimesOut"), (2, 0, 0), dsn=own_server.dsn, hazards=[])
        assert (result.verdict, result.findings) == ("inconclusive", ())
        assert result.blind_spots == ("the clock of a server given by --dsn",)

    def test_a_wrong_password_is_not_repeated(self, own_server):
        with pytest.raises(lockfuzz.UsageError, match="cannot connect with --dsn") as raised:
            lockfuzz.check("scheduler-lock", dsn=own_server.dsn.replace("s3cret", "wr0ng"), jobs=1)
        assert "wr0ng" not in str(raised.value)
