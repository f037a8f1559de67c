"""Plays a whole schedule in memory, so that shrinking need not run one that is known to break nothing."""

from dataclasses import replace

from lockfuzz.data.history import ANY, WORKERS, Point, Schedule
from lockfuzz.hazards import ACTION_KINDS
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.strategies.explorer.learn import Knowledge
from lockfuzz.strategies.explorer.steps import Mode, Stepper, Trigger
from lockfuzz.strategies.explorer.tree import Site, Unknown


def play(knowledge: Knowledge, schedule: Schedule) -> set[str]:
    """Returns the invariants that the schedule breaks. Raises `Unknown` if only a real run can tell."""
    stepper, names, broken = Stepper(knowledge.memory, Mode()), {"": ""}, set[str]()
    at = stepper.start(knowledge.first_store(Mode()))
    pauses: dict[int, Trigger] = {}
    for real in schedule:
        state = at.judge.state
        action = replace(real, worker=names.get(real.worker) or (real.worker and WORKERS[at.newcomer]))
        offer = at.judge.offer(action)
        if action.fault or not offer.is_modelled or not at.store.shared:
            raise Unknown
        if not ACTION_KINDS[action.kind].applies(state, action):
            continue
        if action.kind in (*CALL_KINDS, "resume"):
            names[real.worker] = action.worker
            pauses.pop(offer.slot, None)
        if action.pause:
            pauses[offer.slot] = Trigger(offer.slot, _site(action.pause, offer.action.thread))
        after = stepper.step(at, offer, tuple(pauses.values()))
        # The search leaves out a pause that equals a later one, but the two may differ in what the oracle says.
        passed = {(slot, node.site) for slot, walk in stepper.turns for node in walk.points}
        if not after or any(each[:2] in passed for each in pauses.values()):
            raise Unknown
        at, broken = after, broken.union(stepper.broken)
        names = {name: slot for name, slot in names.items() if not name or slot in at.judge.state.living}
    return broken


def _site(point: Point, thread: int) -> Site:
    if point.file or point.syscall == ANY:
        raise Unknown
    return Site(point.syscall, point.nth, thread)
