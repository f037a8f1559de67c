"""Tests that every schedule finds its server as `prepare` left it, and that a target can reach the server in time."""

import select
from contextlib import closing
from types import SimpleNamespace

import pytest
from helpers import acquire, lock, run_schedule
from requirements import needs_postgres, needs_redis

from lockfuzz.data.errors import UsageError
from lockfuzz.data.table import syscall_text
from lockfuzz.services.process import server_folder
from lockfuzz.services.redis.server import RedisServer
from lockfuzz.services.redis.snapshot import RedisSnapshot
from lockfuzz.services.timekeeper import ServerClock

pytestmark = pytest.mark.slow
HOST = SimpleNamespace(spared=set(), denial="untraced", wait=lambda ends, seconds: select.select(ends, [], [], seconds))
SCHEMA = r"""
create type colour as enum ('red');
create table paint (id serial, shade colour, saved text, weight float8, twice int generated always as (id * 2) stored);
insert into paint (shade, saved, weight) values ('red', 'it''s "a\b", 100%', 0.1::float8 + 0.2), (null, '', null);
create table nothing ();
insert into nothing default values;
create unlogged table scratch as select 1 as n;
select lo_from_bytea(70000, 'old')"""
STATE = """
select array(select paint::text from paint), (select count(*) from nothing), array(table scratch),
    (select last_value from paint_id_seq), array(select shade::text from paint), enum_range(null::colour)::text,
    obj_description('paint'::regclass), lo_get(70000), array(select rolname from pg_roles order by 1),
    array(select datname from pg_database order by 1), current_setting('work_mem'),
    (select count(*) from pg_file_settings), array(select slot_name from pg_replication_slots)"""


@pytest.fixture
def postgres():
    """Gives a throwaway server, with a `run` that uses a new session each time, as a worker would."""
    import psycopg

    from lockfuzz.services.postgres.servers import Cluster
    from lockfuzz.services.postgres.snapshot import DATABASE, Snapshot

    def run(statement):
        with psycopg.connect(cluster.dsn, dbname=DATABASE, autocommit=True) as session:
            cursor = session.execute(statement)
            return cursor.description and cursor.fetchall()

    def undoes(change):
        """Asserts that the change is undone, and returns what had to be made anew for that."""
        ages = "select pg_postmaster_start_time(), oid from pg_database where datname = current_database()"
        state, [(start, database)] = run(STATE), run(ages)
        run(change)
        snapshot.restore(has_used_another_database=False)
        assert run(STATE) == state, change
        [(new_start, new_database)] = run(ages)
        return "server" if new_start != start else "database" if new_database != database else "rows"

    with server_folder() as folder, Cluster(folder, HOST) as cluster, closing(Snapshot(cluster)) as snapshot:
        run(SCHEMA)
        yield SimpleNamespace(run=run, undoes=undoes, remember=snapshot.remember)


@needs_postgres
def test_each_kind_of_change_to_postgres_is_undone_in_the_cheapest_way(postgres):
    postgres.remember()
    ways = {
        "alter type colour add value 'blue'": "database",
        "alter table paint rename column shade to tint": "database",
        "alter table paint drop column shade; drop type colour": "database",
        "comment on table paint is 'wet'": "database",
        "select lo_put(70000, 0, 'new')": "database",
        "select lo_unlink(70000)": "database",
        "update paint set weight = 1; delete from nothing; delete from scratch": "rows",
        "create role painter": "server",
        "create database annex": "server",
        "alter database app set work_mem = '9MB'": "server",
        "alter system set work_mem = '9MB'": "server",
        "select pg_create_physical_replication_slot('tap')": "server",
        "select nextval('paint_id_seq')": "rows",
    }
    assert {change: postgres.undoes(change) for change in ways} == ways


@needs_postgres
@pytest.mark.parametrize(
    "obstacle",
    [
        "alter table scratch add check (n > 1) not valid",
        """alter database app set work_mem = '9MB';
        create function grow() returns trigger language plpgsql as 'begin new.n := new.n + 1; return new; end';
        create trigger grow before insert on scratch for each row execute function grow();
        alter table scratch enable always trigger grow""",
    ],
    ids=["constraint", "trigger"],
)
def test_rows_that_cannot_be_written_back_are_restored_in_another_way(postgres, obstacle):
    postgres.run(obstacle)
    postgres.remember()
    assert postgres.undoes("delete from scratch") != "rows"


@needs_postgres
@pytest.mark.nightly
def test_a_database_other_than_the_given_one_is_restored_too():
    [event] = run_schedule(lock("demanding:MovesOut"), acquire("A")).history
    assert event.syscalls[-1].detail.endswith(" 1 as holds")


@needs_redis
def test_the_settings_users_scripts_and_other_databases_of_redis_are_restored():
    with server_folder() as folder, closing(ServerClock()) as clock, RedisServer(folder, HOST, clock) as server:

        def ask(*lines):
            return [server.ask(*line.split()) for line in lines]

        def state():
            return ask("CONFIG GET maxmemory-policy", "ACL USERS", "SELECT 5", "KEYS *", "SELECT 0")

        ask("CONFIG SET maxmemory-policy volatile-ttl", "ACL SETUSER reader on nopass ~a* +get", "ACL SETUSER idle")
        snapshot = RedisSnapshot(server)
        snapshot.remember([])
        before = state()
        ask("CONFIG SET maxmemory-policy allkeys-lru", "ACL SETUSER new", "ACL SETUSER reader +set", "ACL DELUSER idle")
        ask("SELECT 5", "SET key 1", "SELECT 0")
        script = server.ask("SCRIPT", "LOAD", "return 1")
        snapshot.restore()
        assert state() == before
        assert server.ask("SCRIPT", "EXISTS", script) == [0]
        [reader] = [line for line in server.ask("ACL", "LIST") if b"reader" in line]
        assert (b"+get" in reader, b"+set" in reader) == (True, False)


@needs_postgres
def test_a_client_that_demands_tls_by_default_connects_and_its_long_statement_is_cut_only_for_display():
    run = run_schedule(lock("demanding:DemandsTls"), acquire("A"), acquire("B"))
    assert run.said == ["A held", "B busy"]
    request = run.history[0].syscalls[-1]
    assert request.detail.endswith(f"'{'x' * 300}' <> 'the end'")
    assert "x...x" in syscall_text(request)


@needs_redis
def test_setup_can_use_the_server_that_the_adapter_declares():
    options = {"env": ["CACHE_URL={path}"], "setup": "start_the_application()"}
    run = run_schedule(lock("demanding:Configured"), acquire("A"), acquire("B"), **options)
    assert run.said == ["A held", "B busy"]
    assert run.history[0].syscalls[-1].subject == f'the key "{"j" * 300}ob"'


def test_an_import_that_fails_without_the_servers_address_names_the_way_out(tmp_path):
    (tmp_path / "app.py").write_text("import os\nassert '://' in os.environ['CACHE_URL']")
    with pytest.raises(UsageError, match="pass --needs postgres or --needs redis"):
        run_schedule(f"{tmp_path}/app.py:Lock", env=["CACHE_URL={path}"])
