"""Cuts the trace of a real step into turns, in a form that is the same in every job."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from lockfuzz.data.exchange import OK, ONLY_LOOK, WAITS, Answer, Request
from lockfuzz.data.history import BACKGROUND, LINE, STORE, Action, Event, Reply, Syscall
from lockfuzz.data.points import Points
from lockfuzz.oracle.state import Sight
from lockfuzz.strategies.explorer.judge import WITH_A_TURN
from lockfuzz.strategies.explorer.steps import Mode, Phase
from lockfuzz.strategies.explorer.tree import Fact, Site
from lockfuzz.world.record.trace import IS_WAITING, LOST, SLEEPS, Happening, How, Reading, Snapshot, TracedStep
from lockfuzz.world.steps.workers import VERIFIER

_LOOKS = ONLY_LOOK | {"listdir", "read", "seek", "share", "getxattr"}
_REST, _GONE = Request("rest"), Request("gone")
RETRIES = "retries"


class Item(Struct, gc=False):
    """One request of a real worker. The last of a turn is the one before which it is paused, or else its rest."""

    request: Request
    time: int
    answer: Answer = OK
    reading: Reading = Reading.NONE
    facts: tuple[Fact, ...] = ()
    site: Site | None = None
    is_a_point: bool = False
    is_private: bool = False
    changes: bool = False  # False if the request is sure to have left all that workers share as it was.
    is_paused: bool = False


@dataclass
class Turn:
    worker: str
    cause: str
    time: int
    items: list[Item] = field(default_factory=list)


class RealStep(NamedTuple):
    action: Action
    turns: dict[Phase, list[Turn]] | None  # None if the action found nothing to act on.
    ends: dict[Phase, int]  # When the phases with a plan ended.
    seeds: dict[str, int]
    sight: Sight


@dataclass(eq=False)
class Run:
    mode: Mode
    start: Snapshot | None
    origin: int
    uses: frozenset[str] = frozenset()
    steps: list[RealStep] = field(default_factory=list)
    planned: int = 0  # In a race, the steps after this many are the schedule's ending.
    has_other_seeds: bool = False
    is_random: bool = False
    is_foreign: bool = False


def anywhere(text: str, root: str) -> str:
    """Replaces the part of the sandbox's path that differs from job to job."""
    return text.replace(root, "/".ljust(len(root), "_"))


def snapshot_anywhere(snapshot: Snapshot, root: str) -> Snapshot:
    return {anywhere(path, root): (status, text and anywhere(text, root)) for path, (status, text) in snapshot.items()}


def real_step(step: TracedStep, root: str, points: Points, *, is_traced: bool) -> RealStep:
    action, event = step.action, step.event
    if event is None:
        return RealStep(action, None, {}, {}, Sight())
    called_at = next((each.time for each in step.entries if each.how is How.CALLS), step.time)
    ends = {Phase.BEFORE: called_at, Phase.AFTER: step.time}
    turns: defaultdict[Phase, list[Turn]] = defaultdict(list)
    for phase, turn in _turns(step, event, root, points):
        if phase is Phase.BIRTH and turn.worker == VERIFIER:
            ends[Phase.AFTER] = min(ends[Phase.AFTER], turn.time)
        # A runtime's own timers wake a thread at times that do not repeat, and most often it just sleeps on.
        if turn.cause not in ("wakes", "beats") or any(each.request.name != "rest" for each in turn.items):
            turns[phase].append(turn)
    if action.kind in WITH_A_TURN and not turns[Phase.OWN]:
        turns[Phase.OWN].append(Turn(action.worker, "", called_at))
    if not is_traced:
        for turn in turns[Phase.OWN]:
            turn.items.insert(0, Item(LOST, turn.time, changes=True))
    _add_the_ends(turns, step, event)
    seeds = {each.worker: each.cause for each in step.entries if each.how is How.BORN and isinstance(each.cause, int)}
    return RealStep(action, dict(turns), ends, seeds, Sight(event.files, event.uncommitted, event.unwritten))


def _turns(step: TracedStep, event: Event, root: str, points: Points) -> list[tuple[Phase, Turn]]:
    action = step.action
    actor = action.worker if action.kind in WITH_A_TURN else ""
    phase = Phase.BEFORE if any(each.how is How.CALLS for each in step.entries) else Phase.AFTER
    unborn = {each.worker for each in step.entries if each.how is How.BORN} - {action.child}
    found: list[tuple[Phase, Turn]] = []
    going: dict[str, Turn] = {}
    # These workers are being ended, which may take several orders and sleeps. All of that is one turn.
    ending = {VERIFIER, actor} if action.kind in ("exit", "crash") else {VERIFIER}
    is_resumed, has_verified = action.kind == "resume", False
    for entry in step.entries:
        name = entry.worker
        if entry.how is How.CALLS:
            phase = Phase.AFTER
            continue
        if name == VERIFIER and has_verified and entry.how is How.BORN:
            unborn.add(going.pop(name).worker)
        if (turn := going.get(name)) is None:
            cause = {How.WAKES: "beats" if entry.cause else "wakes", How.ASKS_AGAIN: RETRIES}.get(entry.how, "stirs")
            last = found[-1][1] if found else None
            if name in unborn:
                own_phase = Phase.BIRTH
            elif name == VERIFIER:
                own_phase, has_verified = Phase.VERIFY, True
            elif name == actor and phase is Phase.AFTER:
                own_phase, actor, cause = Phase.OWN, "", ""
            elif cause == "stirs" and last and last.worker == name and last.items and not last.items[-1].is_paused:
                own_phase = None  # Such as a garbage collection that closes a file.
            else:
                own_phase = phase
            if own_phase:
                found.append((own_phase, Turn(name, cause, entry.time)))
            turn = going[name] = found[-1][1]
        if entry.how is not How.WAKES:
            item = _item(entry, event, root)
            if isinstance(call := entry.fact, Syscall):
                item.is_a_point &= points.allows(call.file, call.other, call.subject)
            if is_resumed and item.site and name == action.worker:
                item.is_a_point = is_resumed = False
            _append(turn, item)
            if item.is_paused and item.site and item.site.name == LINE:  # The order has told the worker where to stop.
                paused = Item(Request("reply", "paused"), item.time, facts=(Fact("reply", "paused", item.site.thread),))
                turn.items[-1:] = paused, Item(_REST, item.time)
        if entry.how is How.RESTS and name in unborn:
            unborn.remove(going.pop(name).worker)
        elif _is_a_vain_retry(entry, turn) or (entry.how in (How.RESTS, How.PAUSES) and name not in ending):
            del going[name]
    return found


def _is_a_vain_retry(entry: Happening, turn: Turn) -> bool:
    return entry.how is How.ASKS_AGAIN and entry.answer.error == WAITS and turn.cause == RETRIES


def _append(turn: Turn, item: Item) -> None:
    items = turn.items
    if items and items[-1].request.name == "rest":
        item.reading = max(item.reading, items.pop().reading)
    if items and item.request.name == STORE:
        items[-1].changes = True
    if not (items and item.request is LOST and items[-1].request is LOST and not item.reading):
        items.append(item)


def _item(entry: Happening, event: Event, root: str) -> Item:
    request, answer, fact = entry.request, entry.answer, entry.fact
    if root in request.path or root in request.data:
        request = replace(request, path=anywhere(request.path, root), data=anywhere(request.data, root))
    if root in answer.data:
        answer = replace(answer, data=anywhere(answer.data, root))
    item = Item(request, entry.time, answer, entry.reading, is_paused=entry.how is How.PAUSES)
    has_failed = answer.error not in ("", WAITS) and request.name not in ("send", "close")
    is_a_look = request.name in _LOOKS or request.tests_a_lock or (request.name == "kill" and not request.flags)
    is_a_look |= request.name == "send" and bool(request.flags)
    item.changes = not (has_failed or is_a_look or request.name == "begin")
    if item.is_paused:
        threads = (each.thread for each in event.replies if each.at and each.worker == entry.worker)
        item.site = Site(request.name, 0, next(threads, 0))
    elif isinstance(fact, Reply):
        item.request = Request("reply", fact.status, data=request.data if fact.names else "")
        item.facts, item.changes = (_reply(fact, event, request.data if fact.result else ""),), False
    elif isinstance(fact, Syscall):
        item.site = Site(fact.name, fact.nth, fact.thread) if fact.nth else None
        item.is_a_point, item.is_private = entry.how is How.ASKS and bool(fact.nth), fact.is_private
        item.changes &= not (fact.is_private or (request.name == "open" and not fact.writes))
        item.changes &= entry.how is not How.ASKS_AGAIN or answer.error != WAITS
        item.facts = tuple(_facts_of(fact))
    elif request.name == "verdict":
        item.facts, item.changes = (Fact("complaint"),) * request.flags, False
    elif request.name in ("log", "thread") or answer.error == WAITS:
        item.changes = False
    return item


def _facts_of(syscall: Syscall) -> Iterator[Fact]:
    if syscall.injected:
        yield Fact("fault", syscall.fault, syscall.thread, bool(syscall.nth))
    if syscall.writes or (syscall.request.creates and not syscall.error):
        renewed = syscall.file if not syscall.nth or syscall.thread == BACKGROUND else ""
        yield Fact("write" if syscall.writes else "open", renewed, syscall.thread, bool(syscall.nth))


def _reply(reply: Reply, event: Event, result: str = "") -> Fact:
    is_granted = reply.worker in event.granted
    return Fact("reply", reply.status, reply.thread, reply.descriptors, reply.faulted, is_granted, result)


def _add_the_ends(turns: defaultdict[Phase, list[Turn]], step: TracedStep, event: Event) -> None:
    """Adds what the supervisor found out only after the workers had come to rest, and ends each turn with a rest."""
    traced = {id(entry.fact) for entry in step.entries}
    late = [
        *((each, Request("lost session"), Fact("lost session")) for each in event.lost),
        *(
            (each.worker, Request("reply", each.status), _reply(each, event, each.result))
            for each in event.replies
            if id(each) not in traced and each.status not in ("waiting", "paused", "rested")
        ),
        *((each.worker, Request("death"), Fact("death", "", 0, each.status, each.stray)) for each in event.deaths),
    ]
    last = {turn.worker: turn for phase in Phase for turn in turns[phase]}
    for name, request, fact in late:
        if name not in last or (last[name].items and last[name].items[-1].is_paused):
            last[name] = Turn(name, "stirs", step.time)
            turns[Phase.AFTER].append(last[name])
        items = last[name].items
        at = len(items) - bool(items and items[-1].request.name == "rest")
        items.insert(at, Item(request, items[-1].time if items else last[name].time, facts=(fact,)))
    waiting = {each.worker for each in event.replies if each.status == "waiting"}
    dead = {each.worker for each in event.deaths}
    for phase, some in turns.items():
        for turn in some:
            items, is_last = turn.items, turn is last[turn.worker]
            end = items[-1] if items else Item(_GONE, turn.time)
            if phase is Phase.VERIFY or (is_last and turn.worker not in step.present):
                _append(turn, Item(_GONE, end.time))
            elif is_last and turn.worker in dead:  # It has left a child behind, which may do anything at any time.
                _append(turn, Item(Request("rest", flags=SLEEPS | IS_WAITING), end.time))
            elif not (end.is_paused or end.request.name == "rest" or end.answer.error == WAITS):
                _append(turn, Item(replace(_REST, flags=IS_WAITING * (turn.worker in waiting)), end.time))
