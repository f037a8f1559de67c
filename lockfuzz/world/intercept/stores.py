"""Makes a pause point of each store.

A *store* is the moment at which a statement in a database server has taken its snapshot, and has yet to write.
"""

from lockfuzz.data.history import STORE, Point
from lockfuzz.world.recorder import Recorder
from lockfuzz.world.service import ResumeStatement
from lockfuzz.world.tasks import Task
from lockfuzz.world.triggers import PauseTrigger


class StorePoints:
    """Records the stores of one request to a database server, and pauses the call at one if the schedule says so.

    The pause happens inside the server. The worker's thread is not stopped, and simply waits for the answer.
    """

    def __init__(self, recorder: Recorder, task: Task, command: str) -> None:
        self._recorder, self._task, self._call, self._command = recorder, task, task.call, command
        # This list keeps the stores that the server reports before the request itself is recorded. After that it is
        # None.
        self._early: list[ResumeStatement | None] | None = []

    @property
    def pause_at(self) -> int:
        """Returns which of the request's stores the call is to pause at, counting from 1, or 0 for none."""
        trigger = self._call and self._call.triggers.get(PauseTrigger)
        if not self._call or not trigger or trigger.at.syscall != STORE or trigger.at.file not in ("", self._command):
            return 0
        return max(0, trigger.at.nth - self._call.counts.get((STORE, trigger.at.file) if trigger.at.file else STORE, 0))

    def begin(self) -> None:
        """Handles the stores that were reported early. Call this once the request itself has been recorded."""
        early, self._early = self._early, None
        for let_go in early or ():
            self.reach(let_go)

    def reach(self, let_go: ResumeStatement | None) -> None:
        """Handles the server's report that the statement has reached a store.

        If `let_go` is given, the server holds the statement at the store until `let_go` is called.
        """
        if self._early is not None:
            self._early.append(let_go)
            return
        call, command = self._call, self._command
        nth = call.count(STORE, command) if call else 0

        def go_on() -> None:
            if nth:
                self._recorder.record(self._task, STORE, command, "ok", nth)
            if let_go:
                let_go()

        if call and let_go and call is self._task.call:
            del call.triggers[PauseTrigger]
            call.paused_at, call.on_resuming = Point(STORE, call.counts[STORE, command], command), go_on
            call.line = self._recorder.line_of(self._task)
        else:
            go_on()
