"""The first search of a race, and its floor: two operations, one of which is paused or killed at one place.

A real program makes thousands of calls, and a budget buys only some tens of its runs, so the order matters. First come
the serial runs, which show what is shared. Then the operations run in *lockstep*, changing over before their changes to
shared paths, which fires every check-then-act at once. Then each shared path gets one place before any gets a second.
One more run pauses both operations if the second makes the very change before which the first is paused, or if it
overwrites a file that the first has written and will read back.

A *place* is the moment before one of the calls that an operation makes when it runs alone. A run settles its own place,
and also the neighbours from which the other workers could not have told it, as `footprints` explains. So a folder that
nobody shares costs no run, and neither does a long stretch under a lock.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import combinations_with_replacement, pairwise, product, takewhile
from typing import NamedTuple

from lockfuzz.data.errors import UsageError
from lockfuzz.data.exchange import Request
from lockfuzz.data.history import ANY, Action, Point, Syscall
from lockfuzz.data.points import Points
from lockfuzz.data.results import Surveyed
from lockfuzz.hazards.pause import PAUSE, resumes
from lockfuzz.oracle.model import model_of
from lockfuzz.strategies.closings import Closings
from lockfuzz.strategies.context import SearchContext
from lockfuzz.strategies.endings import take_step
from lockfuzz.strategies.explorer.sharing import Exchange
from lockfuzz.strategies.shared_paths import SharedPaths
from lockfuzz.triage.reducer import with_named_files
from lockfuzz.trial.footprints import Access, Footprint, accesses_in
from lockfuzz.trial.race_ending import close_the_race, end_the_race
from lockfuzz.trial.trial import Trial

# An operation with more places than this is *long*. Its floor is one pause and one kill on each shared path.
MOST_PLACES = 100
KILL = "crash"
_CHANGEOVERS = 2  # In lockstep, a worker is paused before this many calls of each name on each shared path.
_CHANGING = frozenset(("write", "truncate", "mkdir", "rename", "link", "symlink", "unlink", "rmdir", "send", "store"))
_NEVER = Point(ANY, 0)


class _Settled(NamedTuple):
    """What one job tells the others, when it begins a run at `place` and again when the run has settled `places`."""

    line: Hashable
    checksum: int
    place: int
    kind: tuple[str, ...]  # The place's shared path, and its call's name and source line.
    places: range = range(0)
    is_missed: bool = False


class _Line:
    """The places at which one operation can be paused, or killed, while another runs."""

    def __init__(self, pair: tuple[int, int], hazard: str, calls: list[Syscall], points: Points) -> None:
        self.pair, self.hazard, self.calls = pair, hazard, calls
        self.key = pair, hazard
        # A place means the same to two jobs only if the operation has made the same calls in both.
        self.checksum = _checksum(calls)
        self.open = {place for place, call in enumerate(calls) if points.allows(call.file, call.other, call.subject)}
        self.size = len(self.open)
        self.begun: set[int] = set()
        self.tried: set[str] = set()  # Shared paths.
        self.groups: list[str] = []
        self.subjects = calls  # For each place, the call that gives it its group.

    def group(self, shared: SharedPaths) -> None:
        """A kill belongs to the shared path that it leaves changed, and is made just before the next change."""
        groups = self.groups = list(map(shared.group_of, self.calls))
        if self.hazard == KILL:
            changes = [n for n, call in enumerate(self.calls) if groups[n] and _changes(call.request)]
            before = dict(zip([*changes[1:], len(groups) - 1], changes, strict=False))
            self.groups = [groups[before[place]] if place in before else "" for place in range(len(groups))]
            self.subjects = [self.calls[before.get(place, place)] for place in range(len(groups))]

    def kind(self, place: int) -> tuple[str, ...]:
        return self.groups[place], self.subjects[place].name, self.subjects[place].line

    def point(self, place: int, shared: SharedPaths) -> Point:
        """A file that is not shared may have another name in each run."""
        call = self.calls[place]
        if not shared.is_shared(call.file):
            return Point(call.name, call.nth)
        nth = sum((each.name, each.file) == (call.name, call.file) for each in self.calls[: place + 1])
        return Point(call.name, nth, call.file)


def _checksum(calls: list[Syscall]) -> int:
    return zlib.crc32(" ".join(call.name for call in calls).encode())


def _changes(request: Request) -> bool:
    return request.name in _CHANGING or request.creates or request.empties


class Survey:
    def __init__(self, search: SearchContext, hand_in: Callable[[Trial], None]) -> None:
        self._search, self._executor, self._hand_in = search, search.executor, hand_in
        self._shared = SharedPaths(self._executor.host.sandbox.name_of)
        self._closings = Closings()
        self._exchange = Exchange(search.settings.shared_runs, _Settled)
        self._lines: list[_Line] = []
        self._tries: Counter[Hashable] = Counter()
        self._missed = self._runs = 0
        model = model_of(self._executor.traits)
        self.applies = model.is_one_call_each and PAUSE in search.hazards & search.promised
        self.is_over = not self.applies
        self._has_begun = self.varies = False
        self._is_long = model.race.calls_alone > MOST_PLACES
        self._turns = self._all_turns()

    @property
    def has_the_floor(self) -> bool:
        return self.is_over or (self._has_begun and self._is_long and not self._untried())

    def seconds_to_the_floor(self) -> float:
        left, size = sum(len(line.open) for line in self._lines), sum(line.size for line in self._lines)
        runs = len(self._untried()) * 2 if self._is_long else round(left * (self._runs + 1) / (size - left + 1))
        return runs / self._search.settings.job[1] * self._executor.timing.slowest_schedule

    def summary(self) -> Surveyed | None:
        if not self._has_begun:
            return None
        places, left = sum(line.size for line in self._lines), sum(len(line.open) for line in self._lines)
        hazards = tuple(sorted({line.hazard for line in self._lines}))
        return Surveyed(self._shared.listed(self._untried()), hazards, places, places - left - self._missed)

    def go_on(self) -> Closings | None:
        """Runs for as long as it may. Once the survey has ended, returns the closings that it has seen to pass."""
        while not self.is_over and self._search.should_continue():
            self.is_over = next(self._turns, True) is True
        return self._closings if self.applies and self.is_over else None

    def _all_turns(self) -> Iterator[None]:
        search, host = self._search, self._executor.host
        operations, (job, jobs) = range(len(self._executor.traits.operations)), search.settings.job
        for pair in product(operations, operations):
            self._run_serially(pair, is_the_last=pair == (operations[-1],) * 2)
            yield
        for pair in list(combinations_with_replacement(operations, 2))[job::jobs]:
            self._run_in_lockstep(pair)
            yield
        while chosen := self._choose():
            points = self._run(*chosen)
            yield
            for point in points:
                if self._search.should_continue():
                    self._pause_both(*chosen, point)
                    yield
        host.points = Points(host.points.focus, self._shared.private_folders)

    def _run_serially(self, pair: tuple[int, int], *, is_the_last: bool) -> None:
        points = self._executor.host.points
        with self._executor.trial(detailed=True, whole=True) as trial:
            for worker, operation in zip("AB", pair, strict=True):
                middle = len(trial.history)
                take_step(trial, Action("work", worker, operation=operation))
                take_step(trial, Action("wait", worker))
            end = len(trial.history)
            close_the_race(trial)
        own = _accesses_of("A", trial, 0, middle)
        calls = [each.point for each in own if each.point]
        lines = [_Line(pair, name, calls, points) for name in (PAUSE, KILL) if name in self._search.hazards]
        self._lines += [line for line in lines if line.hazard in self._search.promised]
        passed = _passed(reversed(own), Footprint(_accesses(trial, middle, end)).conflicts_with)
        # One place stays open, so that even operations which share nothing are seen to overlap.
        lines[0].open -= set(range(len(calls) - passed, len(calls))) - {min(lines[0].open, default=0)}
        self._has_begun = is_the_last
        self._finish(trial)
        if is_the_last and points.focus and not any(line.size for line in self._lines):
            names = ", ".join(each.name for each in self._shared.listed(set())) or "nothing"
            raise UsageError(f"--focus matches no path that an operation uses when it runs alone. They share: {names}")

    def _run_in_lockstep(self, pair: tuple[int, int]) -> None:
        pauses, points = Counter[Hashable](), self._executor.host.points

        def wants_a_pause(worker: str, request: Request, file: str, other: str) -> bool:
            group = _changes(request) and points.allows(file, other) and self._shared.group_of_names(file, other)
            pauses[key := (worker, group, request.name)] += 1
            return bool(group) and pauses[key] <= _CHANGEOVERS

        with self._executor.trial(whole=True) as trial:
            trial.world.recorder.wants_a_pause = wants_a_pause
            for worker, operation in zip("AB", pair, strict=True):
                take_step(trial, Action("work", worker, operation=operation, pause=_NEVER))
            last = "B"
            while not trial.has_hung and (paused := [each.worker for each in resumes(trial.state)]):
                last = min(paused, key=lambda worker: worker == last)
                take_step(trial, Action("resume", last, pause=_NEVER))
            trial.world.recorder.wants_a_pause = None
            for event, action in zip(trial.history, with_named_files(tuple(trial.history)), strict=True):
                event.action = action
            end_the_race(trial)
        self._finish(trial)

    def _choose(self) -> tuple[_Line, int] | None:
        for news in self._exchange.receive():
            self._hear(news)

        def rank(choice: tuple[_Line, int]) -> tuple[int, ...]:
            line, place = choice
            group, call = line.groups[place], line.subjects[place]
            if not group:  # The end of a private stretch settles all of it.
                return place in line.begun, 1, self._tries[line.key], -place
            turn = self._tries[line.key, group] * (1 + (line.hazard == KILL))
            kind = self._tries[line.key, line.kind(place)]
            is_dull = self._shared.is_only_on_the_way(call), not _changes(call.request)
            return place in line.begun, 0, turn, self._tries[line.key], is_dull[0], kind, is_dull[1], place

        return min(((line, place) for line in self._lines for place in line.open), key=rank, default=None)

    def _hear(self, news: _Settled) -> None:
        line = next(each for each in self._lines if each.key == news.line)
        if news.places:
            line.tried.add(news.kind[0])
        else:
            self._tries.update([line.key, (line.key, news.kind[0]), (line.key, news.kind)])
        if news.checksum == line.checksum:
            self._missed += news.is_missed and news.place in line.open
            line.begun.add(news.place)
            line.open.difference_update(news.places)

    def _tell(self, news: _Settled) -> None:
        self._exchange.send(news)
        self._hear(news)

    def _pause_both(self, line: _Line, place: int, second: Point) -> None:
        points = line.point(place, self._shared), second
        with self._executor.trial(whole=True) as trial:
            for worker, operation, point in zip("AB", line.pair, points, strict=True):
                take_step(trial, Action("work", worker, operation=operation, pause=point))
            end_the_race(trial, self._closings.is_known)
        self._closings.note(trial)
        self._finish(trial)

    def _run(self, line: _Line, place: int) -> list[Point]:
        """Returns the points at which the second operation is worth a pause too."""
        self._tell(news := _Settled(line.key, line.checksum, place, line.kind(place)))
        first, second = line.pair
        with self._executor.trial(whole=True) as trial:
            take_step(trial, Action("work", "A", operation=first, pause=line.point(place, self._shared)))
            take_step(trial, Action("wait", "A"))
            is_reached, paused = trial.state.any_paused, len(trial.history)
            if line.hazard == KILL:
                take_step(trial, Action("crash", "A", how="SIGKILL"))
            rival = len(trial.history)
            take_step(trial, Action("work", "B", operation=second))
            resumed = len(trial.history)
            end_the_race(trial, self._closings.is_known)
        before, after = _accesses_of("A", trial, 0, paused), _accesses_of("A", trial, paused, None)
        known = self._closings.note(trial)
        if not is_reached or trial.has_hung:
            back = on = 0
        elif line.hazard == KILL:
            later = Footprint((*_accesses(trial, rival, None), known))
            back, on = _passed(reversed(before), lambda each: each.outlasts_a_kill and later.notices(each)), 0
        else:
            conflicts = Footprint(_accesses_of("B", trial, rival, resumed)).conflicts_with
            back, on = _passed(reversed(before), conflicts), _passed(_shifted(after), conflicts)
        self._runs += 1
        self.varies |= _checksum([each.point for each in before if each.point]) != _checksum(line.calls[:place])
        self._finish(trial)
        self._tell(news._replace(places=range(place - back, place + on + 1), is_missed=not is_reached))
        if line.hazard == KILL or trial.cases or rival == resumed:
            return []
        call, theirs = line.calls[place], [each for each in trial.history[rival].syscalls if each.worker == "B"]
        is_repeated = call.writes and any(each.writes and each.gist[:2] == call.gist[:2] for each in theirs)
        is_new = self._tries[line.key, news.kind] == 1 and self._shared.is_shared(call.file)
        points = [Point(call.name, 1, call.file)] * (is_repeated and is_new)
        for change, following in _overwrites(before, theirs, after):
            self._tries[key := (line.key, self._shared.group_of(change), "read back")] += 1
            points += [Point(following.name, following.nth)] * (self._tries[key] == 1)
        return points

    def _finish(self, trial: Trial) -> None:
        assert trial.world.trace
        is_new = trial.hazards <= {PAUSE} and self._shared.add(trial.world.trace)
        for line in self._lines:
            if is_new or not line.groups:
                line.group(self._shared)
        self._hand_in(trial)

    def _untried(self) -> set[str]:
        """Returns the shared paths that have places left in some line, and no run yet."""
        open_groups = ({line.groups[place] for place in line.open} - line.tried for line in self._lines)
        return set[str]().union(*open_groups) - {""}


def _accesses(trial: Trial, first: int, end: int | None) -> Iterator[Access]:
    """Yields the accesses in a range of the history's steps."""
    assert trial.world.trace
    return accesses_in([step for step in trial.world.trace.steps if step.event][first:end])


def _accesses_of(worker: str, trial: Trial, first: int, end: int | None) -> list[Access]:
    return [each for each in _accesses(trial, first, end) if each.worker == worker]


def _overwrites(before: list[Access], theirs: list[Syscall], after: list[Access]) -> Iterable[tuple[Syscall, Syscall]]:
    """Returns a rival's last change to each file that a pause has kept from being read back, and its next call."""
    written = {call.other or call.file for each in before if (call := each.point) and call.writes}
    uses = (call for each in reversed(after) if (call := each.point) and (call.writes or call.name == "read"))
    files = {file for file, first in {call.file: call for call in uses}.items() if not first.writes} & written
    changes = (pair for pair in pairwise(each for each in theirs if each.nth) if pair[0].writes)
    return {file: pair for pair in changes if (file := pair[0].other or pair[0].file) in files}.values()


def _passed(accesses: Iterator[Access], conflicts: Callable[[Access], bool]) -> int:
    """Counts the points that come before the first conflict."""
    return sum(bool(each.point) for each in takewhile(lambda each: not conflicts(each), accesses))


def _shifted(accesses: list[Access]) -> Iterator[Access]:
    """A pause that moves on reaches a point before it passes that point's call."""
    for number, each in enumerate(accesses):
        if number and each.point:
            yield Access(each.worker, (), (), each.point)
        yield each._replace(point=None)
