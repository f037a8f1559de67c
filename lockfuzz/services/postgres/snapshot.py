"""Restores a throwaway database to the state in which the target's `prepare` left it.

Rows are copied back from tables that lockfuzz keeps, which takes about a millisecond. The whole database is recreated
only if a schedule has changed the catalogue.
"""

from typing import Any

import psycopg
from psycopg import sql

from lockfuzz.services.postgres import stores
from lockfuzz.services.postgres.servers import Cluster

DATABASE = "app"
_RESTORES_BETWEEN_VACUUMS = 50
# This SQL expression gives a fingerprint of the catalogue's entries for user objects, whose OIDs start at 16384.
_CATALOGUE = " || ".join(
    f"(select count(*) || ' ' || coalesce(sum(xmin::text::bigint), 0) || ' ' from {name} where oid >= 16384)"
    for name in ("pg_class", "pg_proc", "pg_type", "pg_namespace", "pg_constraint", "pg_trigger", "pg_attrdef")
)
_CHANGE_MARKERS = f"select txid_snapshot_xmax(txid_current_snapshot()), {_CATALOGUE}"
_TABLES = """
select oid::regclass::text, (
    select string_agg(quote_ident(attname), ', ' order by attnum) from pg_attribute
    where attrelid = pg_class.oid and attnum > 0 and not attisdropped and attgenerated = ''
) from pg_class where oid >= 16384 and relkind = 'r' and relpersistence <> 't'"""
_SEQUENCES = "select oid::regclass::text from pg_class where oid >= 16384 and relkind = 'S' and relpersistence <> 't'"
_THIS_DATABASE = f"(select oid from pg_database where datname = {sql.quote(DATABASE)})"
# A copy of a database does not inherit what ALTER DATABASE has set. This query returns the statements that put those
# settings back.
_SETTINGS = f"""
select format('insert into pg_db_role_setting values (%s, %s, %L)', {sql.quote(_THIS_DATABASE)}, setrole, setconfig)
from pg_db_role_setting where setdatabase = {_THIS_DATABASE}"""
# These options, with `_NO_TIMEOUTS`, keep lockfuzz's own session from firing triggers and from being affected by what
# the target has set with ALTER DATABASE.
_OWN_OPTIONS = "-c session_replication_role=replica -c default_transaction_read_only=off"
_NO_TIMEOUTS = """
select set_config(name, '0', false) from pg_settings
where name ~ '^(idle_|statement|lock|transaction).*timeout' and context = 'user'"""


class Snapshot:
    """Creates the workers' database, saves its state after `prepare`, and restores that state after each schedule."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._connection: psycopg.Connection[Any] | None = None
        self._rows: list[str] = []
        self._sequences: list[str] = []
        self._settings: list[str] = []
        self._last_transaction, self._catalogue = 0, ""
        self._restores = 0
        self._on_the_cluster(f"create database {DATABASE}")

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def remember(self) -> None:
        """Saves the database's rows, sequences and settings, and installs the triggers that can pause a write."""
        for number, (table, columns) in enumerate(self.run(_TABLES).fetchall()):
            copy = f"lockfuzz_saved.copy_{number}"
            self.run(f"create schema if not exists lockfuzz_saved; create table {copy} as table only {table}")
            self._rows.append(f"delete from only {table}")
            if columns:
                self._rows.append(
                    f"insert into {table} ({columns}) overriding system value select {columns} from {copy}"
                )
        for (name,) in self.run(_SEQUENCES).fetchall():
            [(value, is_called)] = self.run(f"select last_value, is_called from {name}").fetchall()
            self._sequences.append(f"select setval({sql.quote(name)}, {value}, {is_called})")
        self.run(stores.INSTALL)
        self._settings = [statement for (statement,) in self.run(_SETTINGS).fetchall()]
        self._last_transaction, self._catalogue = self._change_markers()
        self.close()
        self._on_the_cluster(f"create database saved template {DATABASE}")

    def restore(self) -> None:
        # No snapshot exists yet when a driver (a program that calls a lock in another language) is first started, which
        # is done only to read what it declares about its lock.
        if not self._catalogue:
            return
        last_transaction, catalogue = self._change_markers()
        if catalogue != self._catalogue:
            self.close()
            self._on_the_cluster(f"drop database {DATABASE}")
            self._on_the_cluster(f"create database {DATABASE} template saved")
            for statement in self._settings:
                self._on_the_cluster(statement)
            return
        # Sequences are always restored, because a sequence can advance without using a transaction ID.
        statements = self._sequences + (self._rows if last_transaction != self._last_transaction else [])
        if statements:
            self.run("; ".join(statements))
            self._restores += 1
            if self._restores % _RESTORES_BETWEEN_VACUUMS == 0:
                self.run("vacuum")
            self._last_transaction = self._change_markers()[0]

    def _change_markers(self) -> tuple[int, str]:
        """Returns two values to compare with earlier ones, to tell whether the rows or the schema may have changed.

        They are the server's transaction counter and a fingerprint of the system catalogue.
        """
        [(last_transaction, catalogue)] = self.run(_CHANGE_MARKERS).fetchall()
        return last_transaction, catalogue

    def run(self, statement: str) -> psycopg.Cursor[Any]:
        """Runs SQL on lockfuzz's own connection to the workers' database, which is opened when it is needed.

        Any names in the statement must have been quoted by the server. The session has the replica role, so it fires no
        triggers and checks no foreign keys.
        """
        if not self._connection or self._connection.closed:
            dsn = self._cluster.dsn
            self._connection = psycopg.connect(dsn, dbname=DATABASE, options=_OWN_OPTIONS, autocommit=True)
            self._connection.execute(_NO_TIMEOUTS)
        return self._connection.execute(statement.encode())

    def _on_the_cluster(self, statement: str) -> None:
        assert self._cluster.connection
        self._cluster.connection.execute(statement.encode())
