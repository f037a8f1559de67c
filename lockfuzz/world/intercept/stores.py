"""Lets a schedule pause a statement inside a database server, between its reading and its writing.

That moment is called a *store*: the statement has taken its snapshot of the data, and has yet to write.
"""

from lockfuzz.data.exchange import OK, Request
from lockfuzz.data.history import STORE, Point
from lockfuzz.world.recorder import Recorder
from lockfuzz.world.service import ResumeStatement, ServerRequest
from lockfuzz.world.tasks import Task
from lockfuzz.world.trace import How, Shown
from lockfuzz.world.triggers import PauseTrigger


class StorePoints:
    """Records each moment at which a database server is about to write for one request, and can pause it there.

    Such a moment is called a store. If the schedule asks for a pause at one, the statement is held inside the server.
    The worker's thread is not stopped, and simply waits for the answer.
    """

    def __init__(self, recorder: Recorder, task: Task, request: ServerRequest) -> None:
        self._recorder, self._task, self._call, self._command = recorder, task, task.call, request.command
        self._subject = request.subject
        # The database server may report that it is about to write before the request is in the history. Such reports
        # wait in this list until `begin` handles them and sets it to None.
        self._early: list[ResumeStatement | None] | None = []

    @property
    def pause_at(self) -> int:
        """Returns n if the schedule pauses this request just before its nth write in the database server, or else 0."""
        trigger = self._call and self._call.triggers.get(PauseTrigger)
        if not self._call or not trigger or trigger.at.syscall != STORE or trigger.at.file not in ("", self._command):
            return 0
        return max(0, trigger.at.nth - self._call.counts.get((STORE, trigger.at.file) if trigger.at.file else STORE, 0))

    def begin(self) -> None:
        """Handles the reports of imminent writes that the database server sent before the request was recorded.

        Call this once the request is in the history, so that its writes appear after it.
        """
        early, self._early = self._early, None
        for let_go in early or ():
            self.reach(let_go)

    def reach(self, let_go: ResumeStatement | None) -> None:
        """Handles the database server's report that a statement has taken its snapshot and is about to write.

        If `let_go` is given, the server holds the statement there until `let_go` is called.
        """
        if self._early is not None:
            self._early.append(let_go)
            return
        call, command = self._call, self._command
        nth = call.count(STORE, command) if call else 0

        def go_on() -> None:
            if nth:
                self._recorder.record(self._task, Request(STORE), OK, Shown(command), nth, subject=self._subject)
            if let_go:
                let_go()

        if call and let_go and call is self._task.call:
            del call.triggers[PauseTrigger]
            self._recorder.note(How.PAUSES, self._task.worker, Request(STORE))
            call.paused_at, call.on_resuming = Point(STORE, call.counts[STORE, command], command), go_on
            call.line = self._recorder.line_of(self._task)
        else:
            go_on()
