"""The `thread` hazard: a second thread of a worker uses the same lock object as the first."""

from dataclasses import replace
from typing import ClassVar

from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import BACKGROUND, Action, Change
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import InProcessHazard, View

# A lock's own background thread, such as a heartbeat, can only be woken ("beat") or resumed after a pause.
_IN_THE_BACKGROUND = ((BACKGROUND, "beat"), (BACKGROUND, "resume"))


class Thread(InProcessHazard):
    name = "thread"
    summary = "a second thread of a worker uses the same lock object"
    plain: ClassVar[Change] = {"thread": 0}
    drawn = ("worker",)

    def fits(self, traits: Traits) -> bool:
        return super().fits(traits) and not traits.held_until_exit

    def bounds(self, traits: Traits) -> list[str]:
        return ["2 threads in a worker"]

    def validate(self, action: Action) -> None:
        if action.thread not in (0, 1) and (action.thread, action.kind) not in _IN_THE_BACKGROUND:
            raise UsageError("thread must be 0 or 1")

    def changed(self, call: Action) -> bool:
        return call.thread == 1

    def actions(self, view: View) -> list[Action]:
        state = view.state
        users = [hold.by for hold in state.holds] + [call.action for call in state.calls.values()]
        users = [by for by in users if by.thread != BACKGROUND]
        calls = [Action("acquire", by.worker, by.resource, 1 - by.thread, by.slot, by.shared, by.alias) for by in users]
        return [call for call in calls if not state.hold_of(call)]

    def changes(self, view: View, call: Action) -> list[Change]:
        return [{"thread": 1}] if call.kind == "acquire" and not view.state.hold_of(replace(call, thread=1)) else []


HAZARD = Thread()
