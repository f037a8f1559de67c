"""Collects what one step did to the workers: which of them died, and whether each call ended, paused or is waiting."""

from collections.abc import Callable, Iterable

from lockfuzz.data.history import BACKGROUND, Action, Death, Reply
from lockfuzz.world.tasks import OpenCall, Worker, WorkerThread


class Replies:
    def __init__(self) -> None:
        # Each entry is (reply, worker) for a call that has ended, and (reply, None) for any other reply.
        self._replies: list[tuple[Reply, Worker | None]] = []
        self.deaths: list[Death] = []

    def add_ended(self, worker: Worker, reply: Reply) -> None:
        self._replies.append((reply, worker))

    def add_unfinished(self, calling: Iterable[WorkerThread], workers: Iterable[Worker], action: Action) -> None:
        """Adds a reply for each call that is still under way after a step, and for each background thread."""
        for worker_thread in calling:
            assert worker_thread.call
            self._add_under_way(worker_thread.worker.name, worker_thread.number, worker_thread.call, action)
        for worker in workers:
            if worker.beat:
                self._add_background(worker, worker.beat, action)

    def _add_under_way(self, worker: str, thread: int, call: OpenCall, action: Action) -> None:
        """Reports an unfinished call as `paused` or `waiting`, if its state is new or the action was for its thread."""
        progress = call.paused_at or "waiting"
        if progress != call.reported or (action.worker, action.thread) == (worker, thread):
            call.reported = progress
            status, line = ("paused", call.line) if call.paused_at else ("waiting", "")
            reply = Reply(worker, status, thread, faulted=call.faulted, at=call.paused_at, line=line)
            self._replies.append((reply, None))

    def _add_background(self, worker: Worker, beat: OpenCall, action: Action) -> None:
        """Adds a reply for the worker's background thread, which is either paused or has gone back to sleep."""
        if beat.paused_at:
            self._add_under_way(worker.name, BACKGROUND, beat, action)
        else:
            self._replies.append((Reply(worker.name, "rested", BACKGROUND, faulted=beat.faulted), None))
            worker.beat = None

    def take(self, count_descriptors: Callable[[Worker], int]) -> tuple[Reply, ...]:
        """Returns the step's replies and clears them.

        The reply for a call that has ended gets its worker's count of open file descriptors. They are counted here
        instead of when the call ends, because by now no worker is running.
        """
        taken, self._replies = self._replies, []
        replies = []
        for reply, worker in taken:
            if worker and worker.status is None:
                reply.descriptors = count_descriptors(worker)
            replies.append(reply)
        return tuple(replies)
