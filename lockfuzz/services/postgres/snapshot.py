"""Restores a throwaway server to the state in which the target's `prepare` left it.

There are three ways, and each schedule is followed by the cheapest one that undoes all that it may have done:

1. If no catalogue has changed, the rows and sequences are written back, which takes a few milliseconds.
2. If only the database's own catalogues have changed, the database is made anew from a template.
3. Otherwise the server is stopped, and its whole data folder is replaced by a copy.

The server itself lists its catalogues, so no kind of object is named here, and none can be forgotten. The saved rows
stay outside the server, since a table of them would depend on the target's types and keep it from dropping those.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import psycopg
from psycopg import sql

from lockfuzz.services.postgres import stores
from lockfuzz.services.postgres.servers import Cluster

DATABASE = "app"
_TEMPLATE = "lockfuzz_saved"
_RESTORES_BETWEEN_VACUUMS = 50
# The OIDs of the server's own objects are below 16384.
_CATALOGUES = "select oid::regclass::text, relisshared from pg_class where oid < 16384 and relkind = 'r'"
# An insert or an update changes which transaction wrote the newest row, and a delete changes the count. `age` is
# relative to the present, so it is measured from the first ordinary transaction, whose ID is 3.
_FINGERPRINT = "(select count(*) || ' ' || least(0, min(age(xmin)) - age('3'::xid)) from ({}) as catalogues)"
_ACTIVITY = """
select txid_snapshot_xmax(txid_current_snapshot()),
    array(select slot::text from pg_replication_slots slot union all select gid from pg_prepared_xacts)"""
_TABLES = """
select oid::regclass::text, reltype::regtype::text, (
    select string_agg(quote_ident(attname), ', ' order by attnum) from pg_attribute
    where attrelid = pg_class.oid and attnum > 0 and not attisdropped and attgenerated = ''
) from pg_class where oid >= 16384 and relkind = 'r' and relpersistence <> 't'"""
_SEQUENCES = "select oid::regclass::text from pg_class where oid >= 16384 and relkind = 'S' and relpersistence <> 't'"
_FIRES_FOR_A_REPLICA = """
select from pg_trigger where tgenabled in ('A', 'R') union all select from pg_rewrite where ev_enabled in ('A', 'R')"""


class _Activity(NamedTuple):
    """What can be read at almost no cost. No table or catalogue changes without a new transaction ID."""

    transaction: int
    outside_tables: object


class _Fingerprints(NamedTuple):
    of_the_database: str
    of_the_server: str  # The catalogues that all databases share, such as those of roles and of databases.


class Snapshot:
    """Creates the workers' database, saves the server's state after `prepare`, and restores it after each schedule."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._connection: psycopg.Connection[Any] | None = None
        self._rows: list[str] = []
        self._sequences: list[str] = []
        self._is_saved = self._can_write_rows_back = self._can_use_the_template = False
        self._restores = 0
        self._on_the_cluster(f"create database {DATABASE}")
        catalogues = self.run(_CATALOGUES).fetchall()
        own, shared = (
            " union all ".join(f"select xmin from {name}" for name, is_shared in catalogues if is_shared == wanted)
            for wanted in (False, True)
        )
        self._fingerprinting = f"select {_FINGERPRINT.format(own)}, {_FINGERPRINT.format(shared)}"
        self._mark()

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def remember(self) -> None:
        """Saves the server's state, and installs the triggers that can pause a write."""
        self.close()  # A new session has the settings that `prepare` made, and must read values as it will write them.
        for table, row_type, columns in self.run(_TABLES).fetchall():
            [(rows,)] = self.run(f"select array_agg(saved.*)::text from only {table} saved").fetchall()
            self._rows.append(f"delete from only {table}")
            if rows:
                into = f"{table} ({columns}) overriding system value" if columns else table
                self._rows.append(
                    f"insert into {into} select {columns or ''} from unnest({sql.quote(rows)}::{row_type}[])"
                )
        for (name,) in self.run(_SEQUENCES).fetchall():
            [(value, is_called)] = self.run(f"select last_value, is_called from {name}").fetchall()
            self._sequences.append(f"select setval({sql.quote(name)}, {value}, {is_called})")
        self.run(stores.INSTALL)
        self._can_write_rows_back = not self.run(_FIRES_FOR_A_REPLICA).rowcount
        # A copy of a database lacks what the shared catalogues say about the original, such as its owner and settings.
        self._can_use_the_template = self._read_fingerprints().of_the_server == self._fingerprints.of_the_server
        self.close()
        if self._can_use_the_template:
            self._on_the_cluster(f"create database {_TEMPLATE} template {DATABASE}")
        self._cluster.save()
        self._is_saved = True
        self._mark()

    def restore(self, *, has_used_another_database: bool) -> None:
        # Nothing is saved yet when a driver is first started, which is done only to read what it declares.
        if not self._is_saved:
            return
        with suppress(psycopg.Error):  # For example, a saved row may break a constraint that was added as NOT VALID.
            if not has_used_another_database and self._restore_the_database():
                return
        self.close()
        self._cluster.restore()
        self._mark()

    def _restore_the_database(self) -> bool:
        """Undoes a schedule without stopping the server. Returns whether that was possible."""
        activity = self._read_activity()
        if activity.outside_tables != self._activity.outside_tables:
            return False
        # A sequence can advance without a transaction ID.
        if activity.transaction == self._activity.transaction:
            self._write_back(self._sequences)
            return True
        fingerprints = self._read_fingerprints()
        if fingerprints == self._fingerprints and self._can_write_rows_back:
            self._write_back(self._sequences + self._rows)
            return True
        if fingerprints.of_the_server != self._fingerprints.of_the_server or not self._can_use_the_template:
            return False
        self.close()
        self._on_the_cluster(f"drop database {DATABASE}")
        self._on_the_cluster(f"create database {DATABASE} template {_TEMPLATE}")
        self._mark()
        return True

    def _write_back(self, statements: list[str]) -> None:
        if statements:
            self.run("; ".join(statements))
            self._restores += 1
            if self._restores % _RESTORES_BETWEEN_VACUUMS == 0:
                self.run("vacuum")
            self._activity = self._read_activity()

    def _mark(self) -> None:
        self._activity, self._fingerprints = self._read_activity(), self._read_fingerprints()

    def _read_activity(self) -> _Activity:
        [(transaction, slots_and_prepared)] = self.run(_ACTIVITY).fetchall()
        return _Activity(transaction, (slots_and_prepared, self._cluster.settings_version))

    def _read_fingerprints(self) -> _Fingerprints:
        return _Fingerprints(*self.run(self._fingerprinting).fetchall()[0])

    def run(self, statement: str) -> psycopg.Cursor[Any]:
        """Runs SQL in the workers' database. Any names in it must have been quoted by the server."""
        if not self._connection or self._connection.closed:
            self._connection = self._cluster.connect(DATABASE)
        return self._connection.execute(statement.encode())

    def _on_the_cluster(self, statement: str) -> None:
        assert self._cluster.connection
        self._cluster.connection.execute(statement.encode())
