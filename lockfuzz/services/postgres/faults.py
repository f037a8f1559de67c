"""Stalls or ends the workers' sessions, in each of the ways that the hazard `disconnect` has."""

import itertools

from lockfuzz.services.postgres.backends import backends_of
from lockfuzz.services.postgres.relay import PostgresRelay
from lockfuzz.services.postgres.session import Session
from lockfuzz.services.process import wait_until
from lockfuzz.services.relay import FINEST_TIME
from lockfuzz.world.host import Host

_HAS_IDLE_SESSION_TIMEOUT = 140000  # PostgreSQL 14


class Faults:
    def __init__(self, host: Host, relay: PostgresRelay) -> None:
        self._host, self._relay, self._backends = host, relay, relay.backends

    def disrupt(self, how: str, worker: str) -> bool:
        own = self._relay.links_of(worker)
        live = [each for each in own if each.server and not each.talk.is_ending]
        self._relay.note_activity()
        if how in ("stall", "flow"):
            for session in own:
                session.is_stalled = how == "stall"
                session.flow()
            return how == "flow" or bool(live)
        if not live:
            return False
        if how == "cut":
            for session in own:
                session.cut()
        elif not self._end_backends(how, live):
            return False
        for session in live:
            session.talk.is_ending = True
            self._relay.locks.note_the_end_of(session)
        return True

    def _end_backends(self, how: str, sessions: list[Session]) -> bool:
        if self._backends.pooler:  # No backend belongs to one session.
            return False
        if how == "terminate":
            self._backends.terminate(backends_of(sessions))
            wait_until(self._host, lambda: self._have_closed(sessions), "a backend to end")
            return True
        return self._time_out(sessions) if how == "idle-timeout" else self._backends.server.restart()

    def _time_out(self, sessions: list[Session]) -> bool:
        """Advances the server's clock, and not the workers', until it has closed the sessions for being idle."""
        server = self._backends.server
        is_too_old = server.connection.info.server_version < _HAS_IDLE_SESSION_TIMEOUT
        if is_too_old or not all(each.talk.is_idle for each in sessions):
            return False
        for session in sessions:
            session.time_out()
        moments = itertools.count(self._relay.clock.read() if self._relay.clock else 0, FINEST_TIME)

        def have_timed_out() -> bool:
            server.set_time(next(moments))
            return self._have_closed(sessions)

        wait_until(self._host, have_timed_out, "a session to time out")
        return True

    def _have_closed(self, sessions: list[Session]) -> bool:
        self._relay.drain()
        return not any(each.server for each in sessions)
