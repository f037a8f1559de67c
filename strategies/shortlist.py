"""Plain uses of the hazards that are not promised. They are no part of the floor, and are planned with it.

What they break is short, and so quick to shrink. It then explains the same break in the search's long schedules.
"""

from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import replace
from itertools import dropwhile
from operator import itemgetter

from lockfuzz.data.history import Action, Point, Schedule
from lockfuzz.hazards import CALL_CHANGERS
from lockfuzz.hazards.base import PlainView
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.model import State
from lockfuzz.strategies.context import SearchContext
from lockfuzz.strategies.plays import CALLER, CAST, RIVAL, conclude, play


class ShortList:
    def __init__(self, search: SearchContext) -> None:
        self.search = search
        self.first_looks: deque[Schedule] = deque()  # one for each sort of action
        self.rest: deque[Schedule] = deque()
        self._planned: dict[bool, dict[str, dict[Hashable, Schedule]]] = {True: {}, False: {}}
        view = PlainView(State(search.executor.traits), CAST)
        ways = [each for each in CALL_CHANGERS if each.name in search.hazards and each.is_a_way_to_hold]
        self._ways = [change for each in ways for change in each.changes(view, Action("acquire", CALLER))]

    def add(self, hazard: str, sort: Hashable, schedule: Schedule, *, is_first: bool = False) -> None:
        """Only the first of each sort is kept."""
        self._planned[is_first].setdefault(hazard, {}).setdefault(sort, schedule)

    def add_actions(self, hazard: str, situation: Schedule, actions: Iterable[Action], death: Schedule) -> None:
        """`death` is the holder's, if that may come after an action."""
        firsts: dict[Hashable, Action] = {}
        for action in actions:
            if firsts.setdefault((action.kind, action.thread, action.slot, action.file), action) is not action:
                self.add(hazard, (situation, action.kind, action.how, action.seconds), (*situation, action))
                continue
            sequels: list[Schedule] = [()]
            if action.child:
                sequels += [(Action(kind, action.child),) for kind in ("release", "exit")] + [death]
            for sequel in sequels:
                schedule = (*situation, action, *sequel)
                self.add(hazard, schedule, schedule, is_first=True)
            if action.worker and situation[-1].kind == "acquire":  # the holder is still there
                for way in self._ways:
                    schedule = (replace(situation[0], **way), *situation[1:], action)
                    self.add(f"{hazard}, held another way", schedule, schedule)

    def share_out(self, part: int, parts: int) -> None:
        """Each hazard's list is spread over the whole.

        The last job has all the first looks, since it may take them in the middle of its sweep.
        """
        for is_first, queue in ((True, self.first_looks), (False, self.rest)):
            lists = (sorts.values() for sorts in self._planned[is_first].values())
            placed = [(number / len(own), each) for own in lists for number, each in enumerate(own)]
            schedules = [each for _, each in sorted(placed, key=itemgetter(0))]
            queue += (schedules if part == parts - 1 else []) if is_first else schedules[part::parts]

    def __bool__(self) -> bool:
        return bool(self.first_looks or self.rest)

    def run_one(self) -> None:
        """If a failed call goes on to repair or undo its work, a later schedule lets a rival in before that."""
        schedule = (self.first_looks or self.rest).popleft()
        with self.search.executor.trial() as trial:
            play(schedule, trial)
            own = [each for event in trial.history for each in event.syscalls if each.worker == CALLER]
            conclude(trial, self.search.hazards)
        self.search.finished(trial)
        if PAUSE not in self.search.hazards or any(action.pause for action in schedule):
            return
        after_the_fault = list(dropwhile(lambda each: not each.injected, own))[1:]
        if repair := next((Point(each.name, each.nth) for each in after_the_fault if each.writes and each.nth), None):
            paused = (replace(each, pause=repair) if each.fault else each for each in schedule)
            self.rest.append((*paused, Action("acquire", RIVAL)))
