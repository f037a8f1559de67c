"""Implements `Service` for a throwaway Redis."""

from collections.abc import Callable

from lockfuzz.data.exchange import Answer
from lockfuzz.data.target import Medium
from lockfuzz.services.redis.relay import RedisRelay
from lockfuzz.services.redis.server import RedisServer
from lockfuzz.services.redis.snapshot import RedisSnapshot
from lockfuzz.world.service import OnStore
from lockfuzz.world.time.clock import Clock


class Redis:
    def __init__(self, server: RedisServer, relay: RedisRelay, medium: Medium) -> None:
        self._server, self._relay, self.medium = server, relay, medium
        self._snapshot = RedisSnapshot(server)
        self.address = f"redis://:{server.password}@127.0.0.1:{relay.port}/0"
        self.environment: dict[str, str] = {}
        self.is_at, self.descriptors, self.pump = relay.is_at, relay.descriptors, relay.pump
        self.request_in = relay.commands.request_in
        self._workers: dict[str, None] = {}
        self._lost: tuple[str, ...] = ()  # The workers whose keys a restart has removed.

    @property
    def has_waiters(self) -> bool:
        return self._relay.commands.has_listeners or any(link.is_unanswered for link in self._relay.links)

    def without_secrets(self, text: str) -> str:
        return text.replace(self._server.password, "***").replace(f":{self._relay.port}", ":PORT")

    def before_preparing(self) -> None:
        pass

    def remember(self) -> None:
        self._relay.drain()
        self._snapshot.remember(self._relay.commands.scripts)
        self.reset()

    def begin(self, clock: Clock) -> None:
        self._relay.clock = clock
        self._server.set_time(clock.at(0, clock.now))
        self._snapshot.restore()

    def reset(self) -> None:
        self._relay.reset()
        self._workers, self._lost = {}, ()

    def expect(self, worker: str) -> None:
        self._relay.expect(worker)
        self._workers[worker] = None

    def catch_up(self) -> None:
        if self.has_waiters and self._relay.has_time_passed():
            self._relay.tell_the_time()
            self._server.expire_keys()
            self._server.finish_what_it_was_sent()

    def busy(self) -> bool:
        has_pumped = self._relay.drain()
        answered = [link.answer() for link in self._relay.links]
        return any(answered) or has_pumped

    def revision(self) -> int:
        self._relay.drain()
        return self._server.count_changes()

    def follow_stores(self, worker: str, pause_at: int, on_store: OnStore) -> None:
        """Does nothing, because Redis runs each command and script atomically."""

    def listen(self, worker: str, on_reply: Callable[[Answer], None]) -> None:
        self._relay.on_reply[worker] = on_reply

    def lose_next_message(self, worker: str, how: str) -> None:
        self._relay.drain()
        self._relay.spoiled[worker] = how

    def observe(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        lost, self._lost = self._lost, ()
        return lost, tuple(self._relay.heard)

    def disrupt(self, how: str, worker: str) -> bool:
        relay = self._relay
        own = relay.links_of(worker)
        if not (how in ("flow", "restart") or (own and how in ("cut", "stall"))):
            return False
        if how == "stall":
            relay.stalled.add(worker)
        else:
            relay.stalled.discard(worker)
        for link in own:
            link.is_stalled = how == "stall"
            if how in ("cut", "restart"):
                relay.cut(link)
            else:
                relay.flow(link)
        if how == "restart":
            self._snapshot.empty()
            self._lost, relay.heard = tuple(self._workers), {}
        self._server.finish_what_it_was_sent()
        return True
