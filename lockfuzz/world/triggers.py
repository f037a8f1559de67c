"""At this point of a call, do this.

A call carries triggers. Before each of its system calls, those whose point it is fire, each at most once.
To do something new at a point, subclass `Trigger`, give it a place in `FIRING_ORDER`, and make it in `triggers_of`.
"""

from collections.abc import Generator
from dataclasses import dataclass

from lockfuzz.data.history import Action
from lockfuzz.world.kernel.faults import errors_for
from lockfuzz.world.tasks import OpenCall, Site, Step, Trigger


@dataclass(frozen=True, slots=True)
class PauseTrigger(Trigger):
    def fire(self, call: OpenCall, site: Site) -> Generator[Step, int, str]:
        call.paused_at, call.line = site.point, site.line
        yield Step.PAUSE
        return ""


@dataclass(frozen=True, slots=True)
class FaultTrigger(Trigger):
    error: str

    def can_fire(self, name: str, detail: str) -> bool:
        return self.error in errors_for(name, detail)

    def fire(self, call: OpenCall, site: Site) -> Generator[Step, int, str]:
        call.faulted = True
        yield from ()
        return self.error


# A call that is paused at a point can still be failed there, by the action that resumes it.
FIRING_ORDER = (PauseTrigger, FaultTrigger)


def triggers_of(action: Action) -> dict[type[Trigger], Trigger]:
    triggers: list[Trigger] = []
    if action.pause:
        triggers.append(PauseTrigger(action.pause))
    if action.fault:
        triggers.append(FaultTrigger(action.fault.at, action.fault.error))
    return {type(trigger): trigger for trigger in triggers}
