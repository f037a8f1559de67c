"""Watches the backends, which are the server's processes that serve the workers' sessions.

PgBouncer hides which backend serves which session, so behind it all of its backends are judged together. Only backends
that were reached through lockfuzz's relay or lockfuzz's pooler are ever terminated.
"""

import time
from typing import Any, LiteralString

from lockfuzz.services.postgres.database import Throwaway, UserServer
from lockfuzz.services.postgres.servers import Pooler
from lockfuzz.services.postgres.session import Session
from lockfuzz.world.kernel import procfs

_SLEEPS_OF_A_SPINNING_BACKEND = 200
# After this many seconds without an answer, the server is asked whether its backends are blocked. A shorter time costs
# a query for every slow answer, and a longer time delays every blocked request.
_SILENCE_BEFORE_ASKING = 0.003
_WAITING = """
select pid from pg_locks where not granted and cardinality(pg_blocking_pids(pid)) > 0
union select pid from pg_stat_activity where wait_event = 'PgSleep'"""
# The locks that end with their session: an advisory lock, or a transaction's lock on rows or on a table.
_LOCKING = """
select pid from pg_locks
where granted and (locktype in ('advisory', 'transactionid') or locktype = 'relation' and mode !~ '^(Row|AccessSh)')"""


def backends_of(sessions: list[Session]) -> list[int]:
    """Closed sessions are left out, because the PID of an ended backend may have been reused for another client."""
    return [each.talk.backend for each in sessions if each.server and each.talk.backend]


class Backends:
    def __init__(self, server: Throwaway | UserServer, pooler: Pooler | None) -> None:
        self.server, self.pooler = server, pooler
        self.last_heard = 0.0  # The real time of the latest activity on any session.
        # A value of `last_heard`, and how often the backends had gone to sleep when they were first checked after it.
        self._sleeps_in_this_silence = -1.0, 0

    def ask(self, query: LiteralString, *parameters: object) -> list[Any]:
        """Runs a query on lockfuzz's own connection, and returns the first column of each row."""
        with self.server.login.translating_errors():
            return [row[0] for row in self.server.connection.execute(query, parameters or None)]

    def terminate(self, backends: list[int]) -> None:
        if backends:
            self.ask("select pg_terminate_backend(pid) from pg_stat_activity where pid = any(%s)", backends)

    def have_gone(self, backends: list[int]) -> bool:
        return not (backends and self.ask("select pid from pg_stat_activity where pid = any(%s)", backends))

    def awaited(self, sessions: list[Session]) -> list[int]:
        if self.pooler:
            return [pid for pid in self.pooler.backends() if pid]
        return backends_of([each for each in sessions if each.awaits_server])

    def are_at_work(self, sessions: list[Session]) -> bool:
        """Returns whether an answer is on its way. Sessions that turn out to be blocked are marked so."""
        owing = [each for each in sessions if each.awaits_server and not each.is_blocked]
        if not owing or time.monotonic() - self.last_heard <= _SILENCE_BEFORE_ASKING:
            return bool(owing)
        # The server's list of blocked backends is reliable only while they are asleep. One that has just been woken is
        # still listed as blocked, and one that has just sent its answer is not listed.
        if not (self.server.are_asleep(self.awaited(sessions)) or self._are_spinning(sessions)):
            return True
        self.last_heard = time.monotonic()
        blocked = set(self.ask(_WAITING))
        if self.pooler:
            all_wait = len(blocked.intersection(self.pooler.backends())) >= len(owing)
        else:
            all_wait = all(each.talk.backend in blocked for each in owing)
        for session in owing:
            session.is_blocked = all_wait
        return not all_wait

    def _are_spinning(self, sessions: list[Session]) -> bool:
        """If the virtual clock stops just before a timer is due, its backend keeps waking to do nothing."""
        sleeps = sum(map(procfs.count_sleeps, self.awaited(sessions)))
        if self._sleeps_in_this_silence[0] != self.last_heard:
            self._sleeps_in_this_silence = self.last_heard, sleeps
        return sleeps - self._sleeps_in_this_silence[1] > _SLEEPS_OF_A_SPINNING_BACKEND


class SessionLocks:
    """Knows from `pg_locks` which workers may have a lock that ends with its session, as a row in a table does not."""

    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self._locking: list[int] = []  # The backends that held such a lock at the last `observe`.
        self.lost: dict[str, None] = {}  # The workers that may have lost one since.

    def observe(self, sessions: list[Session]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        lost, self.lost = tuple(self.lost), {}
        self._locking = self._backends.ask(_LOCKING)
        return lost, tuple(dict.fromkeys(each.worker for each in sessions if self._may_have_one(each)))

    def note_the_end_of(self, session: Session) -> None:
        if self._may_have_one(session):
            self.lost[session.worker] = None

    def _may_have_one(self, session: Session) -> bool:
        talk, pooler = session.talk, self._backends.pooler
        if not pooler:
            return talk.backend in self._locking
        could = talk.is_in_a_transaction or talk.has_asked_for_a_session_lock
        return could and not set(self._locking).isdisjoint(pooler.backends())
