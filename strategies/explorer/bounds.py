"""Says which steps, pauses and faults the goal of a search allows next, and what each counts against."""

from collections.abc import Hashable
from enum import IntEnum
from typing import NamedTuple

from lockfuzz.data.history import WORKERS, Point
from lockfuzz.data.results import Claim
from lockfuzz.hazards import ACTION_KINDS, HAZARDS
from lockfuzz.hazards.base import View
from lockfuzz.hazards.clock import long_jump
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.state import CALL_KINDS, Sight
from lockfuzz.strategies.explorer.judge import Offer
from lockfuzz.strategies.explorer.runs import Move
from lockfuzz.strategies.explorer.steps import Mode, Situation, Trigger, Walk
from lockfuzz.strategies.explorer.tree import Node

# These actions count against a bound on a worker's calls. A holder's `work` has a bound of its own.
_COUNTED = frozenset(CALL_KINDS.keys() - {"work"} | {"exit"})


class Cost(IntEnum):
    """Kinds of lock, by how many real runs they need. The more they need, the lower their floor."""

    USUAL = 0
    KEEPS_TIME = 1  # Each length of jump, and each poll, shows it a time that it has not seen.
    LONG_CALLS = 2
    HIDDEN = 3


class Scouting(IntEnum):
    """A *scout* is a search that leaves out what costs most real runs, in order to go deeper. It claims nothing.

    In its schedules no call waits or is paused while it has a kernel lock, a holder works once and asks `held()` only
    when in doubt, and all jumps in time have one length.
    """

    NONE = 0
    ALL = 1
    HOLDERS = 2  # Only a worker that holds the lock is paused.
    TICKS = 3  # The clock ticks, so that no two readings are equal.


class Goal(NamedTuple):
    claim: Claim
    scouting: Scouting = Scouting.NONE

    def covers(self, other: "Goal") -> bool:
        is_as_wide = self.scouting <= other.scouting < Scouting.TICKS or self.scouting == other.scouting
        return is_as_wide and self.claim.covers(other.claim)


class Trail(NamedTuple):
    """A situation, and the shortest way to it."""

    at: Situation
    before: "Trail | None" = None
    move: Move | None = None
    pauses: int = 0
    faults: int = 0
    calls: tuple[int, ...] = ()  # How many calls each worker has made, if there is a bound on that.
    extra: int = 0  # How many of its last steps only test whether the lock is free.

    @property
    def moves(self) -> list[Move]:
        return [*self.before.moves, self.move] if self.before and self.move else []


class Allowance:
    def __init__(self, wanted: Goal, mode: Mode) -> None:
        self._goal, self._scouting = wanted
        self._mode, self._hazards = mode, frozenset(self._goal.hazards)
        self._failing = sorted(name for name in self._hazards if HAZARDS[name].at_points and name != PAUSE)
        self._errors: dict[Hashable, list[str]] = {}

    def menu(self, trail: Trail) -> list[Offer]:
        at, goal = trail.at, self._goal
        sight = (at.store.sight or (None if at.minds or trail.before else Sight())) if self._mode.counts else None
        menu = at.judge.menu(self._hazards, at.newcomer, self._mode.forgets, sight)
        if trail.faults >= goal.faults:
            menu = [offer for offer in menu if not offer.hazard or self.is_free(offer)]
        if self._scouting:
            menu = [offer for offer in menu if _is_scouted(offer, "crash" in goal.hazards)]
        return [offer for offer in menu if self._is_within_counts(trail, offer)] if goal.workers else menu

    def triggers(self, turns: list[tuple[int, Walk]], trail: Trail, offer: Offer, depth: int) -> list[Trigger]:
        """Returns each further pause or fault that may strike in the step that has just been played at that depth."""
        found = []
        assert trail.before
        # A pause in the last step could break something only through a call that waits or a thread that sleeps.
        has_a_future = depth + 1 != self._goal.steps or any(mind.node.flags for mind in trail.before.at.minds)
        for slot, walk in turns:
            may_pause = self._scouting is not Scouting.HOLDERS or offer.judge.state.is_holding(WORKERS[slot])
            if has_a_future and may_pause and trail.pauses < self._goal.pauses:
                sites = walk.pauses.keys() - walk.locked if self._scouting else walk.pauses
                found += [Trigger(slot, node.site) for node in walk.points if node.site and node.site in sites]
            for node in walk.points if self._failing and trail.faults < self._goal.faults else ():
                found += [Trigger(slot, node.site, each) for each in self._errors_at(node, slot, offer) if node.site]
        return found

    def calls_after(self, trail: Trail, offer: Offer) -> tuple[int, ...]:
        calls = trail.calls + (0,) * (offer.is_a_birth or bool(offer.action.child))
        return tuple(each + (slot == offer.slot and self._is_counted(offer)) for slot, each in enumerate(calls))

    def is_free(self, offer: Offer) -> bool:
        """A mount is no fault. Nor is a crash, a beat or a required call that may lead up to the lane's own hazard."""
        kind, is_in_a_lane = offer.action.kind, bool(self._goal.steps and self._mode.counts)
        is_required = kind in CALL_KINDS and any(offer.hazard in HAZARDS[name].requires for name in self._hazards)
        is_a_mount = ACTION_KINDS[kind].is_a_setting and not HAZARDS[offer.hazard].at_points
        return is_a_mount or (is_in_a_lane and (is_required or kind in ("crash", "beat")))

    def is_given_back(self, trail: Trail, offer: Offer) -> bool:
        """Beyond the floor, a pause in which the worker is killed counts as part of that fault."""
        call = offer.action.kind == "crash" and offer.judge.state.call_of(offer.action)
        return bool(call and call.paused_at and trail.pauses and max(self._goal.pauses, self._goal.faults) > 1)

    def _is_within_counts(self, trail: Trail, offer: Offer) -> bool:
        action, goal = offer.action, self._goal
        if offer.is_a_birth or action.child or offer.slot >= len(trail.calls):
            return len(trail.calls) < goal.workers
        if action.kind == "wait":
            call = trail.at.judge.state.call_of(action)
            return not (call and call.was_waited_for)
        return not self._is_counted(offer) or trail.calls[offer.slot] < goal.calls

    def _is_counted(self, offer: Offer) -> bool:
        return offer.action.kind in _COUNTED or offer.action.kind == offer.judge.state.traits.entry

    def _errors_at(self, node: Node, slot: int, offer: Offer) -> list[str]:
        assert node.site and node.request
        state = offer.judge.state
        call = state.calls.get((WORKERS[slot], node.site.thread))
        action = call.action if call else offer.action
        if (call and call.has_met_a_fault) or action.fault or action.kind not in CALL_KINDS.keys() - {"probe"}:
            return []
        key = node.request.outline, action.kind, action.thread, state.conditions.nfs_version
        if key not in self._errors:
            view = View(state, (), [(Point(node.site.name), node.request)])
            faults = (each.get("fault") for name in self._failing for each in HAZARDS[name].changes(view, action))
            self._errors[key] = [each.error for each in faults if each and each.at.syscall == node.site.name]
        return self._errors[key]


def _is_scouted(offer: Offer, may_probe: bool) -> bool:
    action, state = offer.action, offer.judge.state
    if action.kind in ("work", "check") and (hold := state.hold_of(action)):
        return not hold.works if action.kind == "work" else bool(hold.doubt)
    return action == long_jump(state.traits) if action.kind == "clock" else action.kind != "probe" or may_probe
