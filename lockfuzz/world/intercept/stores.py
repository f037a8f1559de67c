"""Makes a pause point of each store: the moment at which a statement has its snapshot, and has yet to write."""

from lockfuzz.data.history import STORE, Point
from lockfuzz.world.recorder import Recorder
from lockfuzz.world.service import LetGo
from lockfuzz.world.tasks import Task
from lockfuzz.world.triggers import PauseTrigger


class StorePoints:
    """Follows the stores of one request. The worker's thread is not stopped there: it waits for the answer."""

    def __init__(self, recorder: Recorder, task: Task, command: str) -> None:
        self._recorder, self._task, self._call, self._command = recorder, task, task.call, command
        self._early: list[LetGo | None] | None = []  # These came before the request itself was recorded.

    @property
    def pause_at(self) -> int:
        """The number of the request's store at which the call is to pause, or 0."""
        trigger = self._call and self._call.triggers.get(PauseTrigger)
        if not self._call or not trigger or trigger.at.syscall != STORE or trigger.at.file not in ("", self._command):
            return 0
        return max(0, trigger.at.nth - self._call.counts.get((STORE, trigger.at.file) if trigger.at.file else STORE, 0))

    def begin(self) -> None:
        early, self._early = self._early, None
        for let_go in early or ():
            self.reach(let_go)

    def reach(self, let_go: LetGo | None) -> None:
        """With `let_go`, the server keeps the statement there until that is called."""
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
