"""Collects one step's deaths and replies: of the calls that ended in it, and of those that are still under way."""

from collections.abc import Callable

from lockfuzz.data.history import BACKGROUND, Action, Death, Reply
from lockfuzz.world.tasks import OpenCall, Worker


class Replies:
    def __init__(self) -> None:
        self._replies: list[tuple[Reply, Worker | None]] = []  # with its worker, if the call has ended
        self.deaths: list[Death] = []

    def ended(self, worker: Worker, reply: Reply) -> None:
        self._replies.append((reply, worker))

    def under_way(self, worker: str, thread: int, call: OpenCall, action: Action) -> None:
        """It is reported if it has got further, or if the step was its own."""
        progress = call.paused_at or "waiting"
        if progress != call.reported or (action.worker, action.thread) == (worker, thread):
            call.reported = progress
            status, line = ("paused", call.line) if call.paused_at else ("waiting", "")
            reply = Reply(worker, status, thread, faulted=call.faulted, at=call.paused_at, line=line)
            self._replies.append((reply, None))

    def of_a_beat(self, worker: Worker, beat: OpenCall, action: Action) -> None:
        if beat.paused_at:
            self.under_way(worker.name, BACKGROUND, beat, action)
        else:
            self._replies.append((Reply(worker.name, "rested", BACKGROUND, faulted=beat.faulted), None))
            worker.beat = None

    def take(self, count_descriptors: Callable[[Worker], int]) -> tuple[Reply, ...]:
        """Descriptors are counted only now that each worker is at rest."""
        taken, self._replies = self._replies, []
        replies = []
        for reply, worker in taken:
            if worker and worker.status is None:
                reply.descriptors = count_descriptors(worker)
            replies.append(reply)
        return tuple(replies)
