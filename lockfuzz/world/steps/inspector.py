"""Runs the user's `verify` and `observe` in a new worker, which is left out of the history."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from lockfuzz.data.exchange import Request
from lockfuzz.world.record.trace import How
from lockfuzz.world.sandbox.baseline import remove
from lockfuzz.world.scene import Scene
from lockfuzz.world.steps.replies import Replies
from lockfuzz.world.steps.workers import VERIFIER, Workers

NO_ANSWER_FROM_VERIFY = "verify did not return."


class Inspector:
    def __init__(self, scene: Scene, workers: Workers, replies: Replies, on_a_change: Callable[[], None]) -> None:
        self._scene, self._workers, self._replies, self._on_a_change = scene, workers, replies, on_a_change

    def verify(self, resource: str, done: int, begun: int) -> tuple[str, set[str]]:
        """Returns the error message of `verify`, if any, and the files that it used."""
        complaint, files = self._run("verify", self._scene.address_of(resource), done, begun)
        return NO_ANSWER_FROM_VERIFY if complaint is None else self._replies.shareable(complaint), files

    def look(self, *, without: Collection[tuple[str, int]] = ()) -> tuple[str, str, set[str]]:
        """Runs `observe`, which reads the state that racing operations have left.

        Returns its whole result, its error message if it failed, and the files that it used. The files in `without`,
        given by their names and inodes in the history, are hidden while it runs.
        """
        sandbox, label = self._scene.sandbox, self._scene.recorder.label
        listed = sandbox.files() if without else []
        hidden = [path for path, status in listed if (sandbox.name_of(path), label(status.st_ino)) in without]
        with _moved_aside(hidden, sandbox.scratch):
            answer, files = self._run("look", self._scene.address_of(""))
        if not answer:
            return "does not end", "It did not return, although no operation was running.", files
        return self._replies.read_result(answer[0], "--observe"), self._replies.shareable(answer[1]), files

    def _run(self, *order: object) -> tuple[Any, set[str]]:
        recorder, worker = self._scene.recorder, self._workers.thread(VERIFIER).worker
        answer = self._workers.order(VERIFIER, *order)
        recorder.note(How.ASKS, worker, Request("verdict", flags=answer != ""))
        self._workers.reaper.kill(worker, whole_family=True)
        files = {each.file for each in recorder.syscalls if each.worker == VERIFIER}
        recorder.syscalls = [each for each in recorder.syscalls if each.worker != VERIFIER]
        del self._scene.pids.workers[worker.pid]
        self._replies.deaths = [each for each in self._replies.deaths if each.worker != VERIFIER]
        self._on_a_change()
        return answer, files


@contextmanager
def _moved_aside(paths: list[str], scratch: str) -> Iterator[None]:
    moves = [(path, f"{scratch}/hidden-{number}") for number, path in enumerate(sorted(paths, reverse=True))]
    for path, aside in moves:
        os.rename(path, aside)
    try:
        yield
    finally:
        for path, aside in reversed(moves):
            with suppress(OSError):
                os.rename(aside, path)
            remove(aside)
