"""Lets a schedule pause a statement inside a database server, between its reading and its writing.

That moment is called a *store*: the statement has taken its snapshot of the data, and has yet to write.
"""

from lockfuzz.data.exchange import OK, Request
from lockfuzz.data.history import STORE, Point
from lockfuzz.world.record.recorder import Recorder
from lockfuzz.world.record.trace import How, Shown
from lockfuzz.world.service import ResumeStatement, ServerRequest
from lockfuzz.world.state.tasks import Task


class StorePoints:
    """Records the stores of one request. A pause holds the statement in the server, while its worker simply waits."""

    def __init__(self, recorder: Recorder, task: Task, request: ServerRequest) -> None:
        self._recorder, self._task, self._call, self._command = recorder, task, task.call, request.command
        self._subject = request.subject
        # The server may report a store before the request is in the history. Such reports wait here for `begin`.
        self._early: list[ResumeStatement | None] | None = []

    @property
    def pause_at(self) -> int:
        """Returns n if the schedule pauses this request at its nth store, or else 0."""
        at = self._call and self._call.pause
        if not self._call or not at or at.syscall != STORE or at.file not in ("", self._command):
            return 0
        return max(0, at.nth - self._call.counts.get((STORE, at.file) if at.file else STORE, 0))

    def begin(self) -> None:
        """Is called once the request is in the history, so that its stores appear after it."""
        early, self._early = self._early, None
        for let_go in early or ():
            self.reach(let_go)

    def reach(self, let_go: ResumeStatement | None) -> None:
        """Takes the server's report of a store. If `let_go` is given, the server holds the statement until then."""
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
            call.pause = None
            self._recorder.note(How.PAUSES, self._task.worker, Request(STORE))
            call.paused_at, call.on_resuming = Point(STORE, call.counts[STORE, command], command), go_on
            call.line = self._recorder.line_of(self._task)
        else:
            go_on()
