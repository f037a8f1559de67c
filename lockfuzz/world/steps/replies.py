"""Collects what one step did to the workers: which of them died, and whether each call ended, paused or is waiting."""

from collections.abc import Callable, Iterable
from pathlib import Path

from lockfuzz.data.errors import UsageError
from lockfuzz.data.exchange import Request, text_or_digest
from lockfuzz.data.history import BACKGROUND, Action, Death, Reply
from lockfuzz.data.words import shortened
from lockfuzz.worker import INCOMPARABLE
from lockfuzz.world.record.trace import How
from lockfuzz.world.scene import Scene
from lockfuzz.world.state.tasks import OpenCall, Worker, WorkerThread

_LONGEST_DETAIL, _LONGEST_RESULT = 400, 2000  # How many characters a history shows.


class Replies:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._replies: list[tuple[Reply, Worker | None]] = []  # Only a call that has ended comes with its worker.
        self.deaths: list[Death] = []
        self.results: list[tuple[str, str]] = []  # They become the `_results` of this step's event.
        self.error_outputs: list[str] = []  # What each operation that succeeded wrote to its standard error.

    def add_ended(self, worker: Worker, reply: Reply) -> None:
        self._replies.append((reply, worker))

    def add_answer(self, worker_thread: WorkerThread, call: OpenCall) -> Reply:
        """Makes a reply of the answer with which the thread has ended its call."""
        scene, worker = self._scene, worker_thread.worker
        status, detail, error, pid, *result = worker_thread.answer
        names, said = (str(scene.pids.whom(pid)), str(pid)) if pid else ("", error)
        detail = self.shareable(detail) if status == "raised" or result else detail
        reply = Reply(worker.name, status, worker_thread.number, detail, error, names, call.faulted)
        if result:
            self.results.append((worker.name, said := self.read_result(result[0], "An operation")))
            reply.result = self.shown(said)
            if status == "worked" and not error:
                self.error_outputs.append(Path(scene.sandbox.pipes, f"{worker.pid}.stderr").read_text(errors="replace"))
        data = text_or_digest(said.encode(errors="surrogatepass"))
        scene.recorder.note(How.ASKS, worker, Request("reply", status, data=data), fact=reply)
        self.add_ended(worker, reply)
        return reply

    def add_unfinished(self, calling: Iterable[WorkerThread], workers: Iterable[Worker], action: Action) -> None:
        """Adds a reply for each call that is still under way after a step, and for each background thread."""
        for worker_thread in calling:
            assert worker_thread.call
            self._add_under_way(worker_thread.worker.name, worker_thread.number, worker_thread.call, action)
        for worker in workers:
            if worker.beat and worker.beat.paused_at:
                self._add_under_way(worker.name, BACKGROUND, worker.beat, action)
            elif worker.beat:
                self._replies.append((Reply(worker.name, "rested", BACKGROUND, faulted=worker.beat.faulted), None))
                worker.beat = None

    def _add_under_way(self, worker: str, thread: int, call: OpenCall, action: Action) -> None:
        """Reports an unfinished call as `paused` or `waiting`, if its state is new or the action was for its thread."""
        progress = call.paused_at or "waiting"
        if progress != call.reported or (action.worker, action.thread) == (worker, thread):
            call.reported = progress
            status, line = ("paused", call.line) if call.paused_at else ("waiting", "")
            reply = Reply(worker, status, thread, faulted=call.faulted, at=call.paused_at, line=line)
            self._replies.append((reply, None))

    def take(self, count_descriptors: Callable[[Worker], int]) -> tuple[Reply, ...]:
        """Returns the step's replies and clears them. Descriptors are counted now, because no worker is running."""
        taken, self._replies = self._replies, []
        for reply, worker in taken:
            if worker and worker.status is None:
                reply.descriptors = count_descriptors(worker)
        return tuple([reply for reply, _ in taken])

    def read_result(self, name: str, source: str) -> str:
        result = Path(self._scene.sandbox.pipes, name).read_bytes().decode(errors="surrogatepass")
        if result.startswith(INCOMPARABLE):
            raise UsageError(
                f"{source} returns an object of the class {result.removeprefix(INCOMPARABLE)}, whose contents cannot be"
                " read to compare them. Return plain values instead, such as numbers, text, lists and dictionaries."
            )
        return result

    def shown(self, result: str) -> str:
        return shortened(self._scene.host.masked(result), _LONGEST_RESULT)

    def shareable(self, text: str) -> str:
        """Makes text from the target fit to show in a history: short, and without the sandbox's path or any secret."""
        text, half = self._scene.host.masked(text), _LONGEST_DETAIL // 2
        if len(text) <= _LONGEST_DETAIL:
            return text
        # Some runtimes print the cause of an error before the stack, and others, such as Python, on the last line.
        last_line = text[half:].rpartition("\n")[2] if "\n" in text[half:] else ""
        return f"{text[:half]} ... {shortened(last_line, _LONGEST_DETAIL) if len(last_line) > half else text[-half:]}"
