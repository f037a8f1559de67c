"""Who holds what, and which calls are under way, worked out from a history alone.

A worker holds from the return of its acquire to the start of its last release, or its death.
After a failed release, a lost session or a lease that ran out, it only *may* hold.

A lease counts from the start of the call, or of the background thread's turn, that took or last renewed it.
One that its holder renews by itself does not run out, unless something held up the renewals.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from operator import attrgetter

from lockfuzz.data.history import BACKGROUND, OUTAGE, RESOURCES, Action, Event, File, Point, Reply, Syscall
from lockfuzz.data.target import Traits
from lockfuzz.oracle.journal import Journal

CALL_KINDS = {kind: kind for kind in ("acquire", "release", "check", "work", "beat")} | {"probe": "acquire"}
EXPIRED, LOST, RELEASE_FAILED = "expired", "lost", "release failed"
_FAULTS_THAT_LAST = 2  # between two renewals. One is for the lock to get over
_A_MOMENT = 0.001  # seconds. Reading the clock moves it far less
# A lease is taken to end this much early, since a lock may round its times.
# More would hide real overlaps near the end of a lease.
_MOST_SLACK, _SHARE_OF_SLACK = 1.0, 0.25
_caller = attrgetter("thread", "slot", "resource")


def sure_seconds(lease: float) -> float:
    """For how long a lease of this length must keep rivals out."""
    return lease - min(_MOST_SLACK, lease * _SHARE_OF_SLACK)


@dataclass(eq=False, slots=True)
class Hold:
    by: Action  # the acquire that began it
    moved: bool  # whether the worker had changed directory by then
    renewed: float
    depth: int = 1
    doubt: str = ""
    releasing: bool = False
    held_up_until: float = -1.0  # when its renewals were last kept back, by something that it cannot help
    needs_its_session: bool = True  # as an advisory lock does, and a row does not
    faults: int = 0  # in its background, since it last renewed
    has_given_up: bool = False  # a release has failed, and may have stopped the renewals
    is_on_its_last_try: bool = False  # if the next release fails with no cause, there is nothing more that it can do
    works: int = 0  # the calls of `work` that it has begun
    worked: int = 0  # those that returned and did not refuse. They are done once it has released

    @property
    def is_sure(self) -> bool:
        return not self.doubt and not self.releasing


@dataclass(eq=False, slots=True)
class Call:
    action: Action
    kind: str
    hold: Hold | None  # the caller's own, if it has one
    moved: bool
    excused: bool  # it may raise, or wait for ever
    after_loss: bool = False
    lost_midway: bool = False
    overlapped: bool = False
    was_waited_for: bool = False
    has_met_a_fault: bool = False
    was_cut_short: bool = False  # by something that leaves it able to try again
    paused_at: Point | None = None
    began: float = 0.0
    held_up_until: float = -1.0
    has_written: bool = False

    @property
    def is_nested(self) -> bool:
        return self.kind == "acquire" and self.hold is not None


@dataclass(slots=True)
class Life:
    moved: bool = False
    may_raise: bool = False  # it was forked or lost a session, so its lock objects may rightly complain
    is_child: bool = False
    is_beside: bool = False
    has_second_thread: bool = False
    inherited: list[Hold] = field(default_factory=list)


class State:
    def __init__(self, traits: Traits) -> None:
        self.traits = traits
        self.time = 0.0
        self.living: dict[str, Life] = {}
        self.dead: list[str] = []
        self.holds: list[Hold] = []
        self.calls: dict[tuple[str, int], Call] = {}
        self.files: tuple[File, ...] = ()
        self.stalled: set[str] = set()  # These workers cannot get through to the server or the disk.
        self.in_an_outage: set[str] = set()  # These of them fail at once.
        self.tampered: set[str] = set()  # the files that something outside the lock has changed
        self.begun: Counter[str] = Counter()  # calls of `work`, by resource
        self.done: Counter[str] = Counter()
        self.pids_mislead = False  # one number may mean two workers
        self.cannot_lock = False  # the file system has no locks, so nobody need win
        self.mount = ""  # If the folder is on NFS, this says how it is mounted.
        self.seconds_to_be_seen = 0.0  # A worker may need so long to see what another has done.
        self.uncommitted = 0  # This and the next are those of the latest event.
        self.unwritten: tuple[str, ...] = ()
        self.other_users: set[str] = set()
        self.just_died: list[str] = []
        self.had_a_fault = False  # A death, an error, a jump in time or any other hazard but a pause counts as one.
        self.had_a_pause = False
        self.has_refused_a_writer = False  # This is since a writer last won. It may have left word that it waits.
        self.last_change = 0.0
        self.ever_won: set[str] = set()
        self.journal = Journal(traits.temporary_names)  # It stays empty unless the target is a race.
        # About the latest step only.
        self.elapsed = 0.0
        self.started: Call | None = None
        self.ended: list[tuple[Call, Reply]] = []
        self.entered: list[Hold] = []
        self.killed_calls: list[Call] = []
        self.may_have_given_up: list[str] = []  # These died with a lock that was in doubt, or in a call that may fail.
        self.expired_now = False
        self._has_worked_alone = False
        self._was_held_up = False

    def hold_of(self, action: Action) -> Hold | None:
        for hold in self.holds:
            by = hold.by
            if by.worker == action.worker and _caller(by) == _caller(action):
                return hold
        return None

    def call_of(self, action: Action) -> Call | None:
        return self.calls.get((action.worker, action.thread))

    def holds_on(self, resource: str) -> list[Hold]:
        return [hold for hold in self.holds if hold.by.resource == resource]

    def is_holding(self, worker: str) -> bool:
        for hold in self.holds:  # noqa: SIM110 (every step asks, and a generator costs three times as much)
            if hold.by.worker == worker:
                return True
        return False

    def is_calling(self, worker: str) -> bool:
        return bool(self.calls) and any(name == worker for name, _ in self.calls)

    def holds_or_calls(self, worker: str) -> bool:
        return self.is_holding(worker) or self.is_calling(worker)

    @property
    def idle_workers(self) -> list[str]:
        return [name for name in self.living if not self.is_calling(name)]

    def is_free(self, resource: str) -> bool:
        """Whether a contender for this resource has nobody to lose to."""
        for hold in self.holds:
            if hold.by.resource == resource and not self.may_be_broken(hold):
                return False
        if self.cannot_lock or self.stalled:
            return False
        return not any(call.paused_at or call.kind != "acquire" for call in self.calls.values())

    def is_open_to(self, contender: Action) -> bool:
        """Whether this acquire ought to win. A reader has nobody to lose to while there are only other readers."""
        if not contender.shared or self.is_free(contender.resource):
            return self.is_free(contender.resource)
        if self.had_a_fault or self.has_refused_a_writer or self.cannot_lock or self.is_holding(contender.worker):
            return False
        only_readers_call = all(
            call.kind == "acquire" and call.action.shared and not call.paused_at for call in self.calls.values()
        )
        return only_readers_call and all(hold.by.shared for hold in self.holds_on(contender.resource))

    @property
    def unclean(self) -> bool:
        """Whether something has happened that a lock may need time to get over."""
        return self.had_a_fault or self.had_a_pause

    def may_be_broken(self, hold: Hold) -> bool:
        """A lease that has run out, and that its holder will not take up again."""
        return hold.doubt == EXPIRED and (hold.has_given_up or not self.traits.renews)

    @property
    def has_won(self) -> bool:
        """Whether anyone got the lock in the latest step."""
        return bool(self.entered) or self._has_worked_alone

    @property
    def any_paused(self) -> bool:
        return bool(self.calls) and any(call.paused_at for call in self.calls.values())

    def holder(self, hold: Hold) -> object:
        """Holds that give the same answer are not rivals."""
        by = hold.by
        return by.worker if self.traits.process_wide else (by.worker, by.thread, by.slot)

    def overlap(self, resource: str) -> list[Hold]:
        """The sure holders of a resource, if there are more than it allows."""
        sure = [hold for hold in self.holds_on(resource) if hold.is_sure]
        if len(sure) < 2:
            return []
        writers = {self.holder(hold) for hold in sure if not hold.by.shared}
        readers = {self.holder(hold) for hold in sure if hold.by.shared}
        too_many = len(writers) > self.traits.capacity or (writers and readers - writers)
        return sure if too_many else []

    def excuse_worker(self, worker: str) -> None:
        """From now on, this worker's calls may pass on what happened to its connection."""
        self.had_a_fault = True
        if worker in self.living:
            self.living[worker].may_raise = True
        for hold in self.holds:
            hold.is_on_its_last_try &= hold.by.worker != worker
        self.excuse_calls(worker)

    def set_outage(self, worker: str, *, lasts: bool) -> None:
        self.had_a_fault = True
        for workers in (self.stalled, self.in_an_outage):
            (workers.add if lasts else workers.discard)(worker)

    def hinder_renewals(self, worker: str) -> None:
        """Its next renewal may fail. One such failure is for the lock to get over."""
        for hold in self.holds:
            if hold.by.worker == worker:
                hold.faults += 1
                if hold.faults >= _FAULTS_THAT_LAST:
                    hold.held_up_until = self.time

    def excuse_calls(self, worker: str) -> None:
        for call in self.calls.values():
            call.excused |= call.action.worker == worker

    def begin(self, action: Action) -> None:
        self.started, self.ended, self.entered, self.killed_calls = None, [], [], []
        self.expired_now = self._has_worked_alone = False
        self._was_held_up = self.any_paused or bool(self.stalled)
        for call in self.calls.values():
            call.overlapped = True
        if action.kind in CALL_KINDS:
            self._start_call(action)
        elif action.kind == "resume":
            self.calls[action.worker, action.thread].paused_at = None
        elif action.kind == "wait":
            self.calls[action.worker, action.thread].was_waited_for = True

    def finish(self, event: Event) -> None:
        if self.started:
            self.started.began = max(self.time, event.called_at)
        self.elapsed, self.time, self.files = event.time - self.time, event.time, event.files
        self.uncommitted, self.unwritten = event.uncommitted, event.unwritten
        # A call that is paused may have a mutex that anyone's renewal needs.
        if self.elapsed > _A_MOMENT and (self._was_held_up or any(reply.at for reply in event.replies)):
            everyone: list[Hold | Call] = [*self.holds, *self.calls.values()]
            for waiting in everyone:
                waiting.held_up_until = self.time
        for name in event.lost:
            self._lose_session(name)
        for syscall in event.syscalls:
            if syscall.injected:
                self._note_fault(syscall)
            if syscall.writes:
                self._note_write(syscall)
        for reply in event.replies:
            self._note_reply(reply, event)
        self.just_died = []
        self.may_have_given_up = [each.worker for each in event.deaths if self._has_cause_to_end(each.worker)]
        for death in event.deaths:
            self._note_death(death.worker)
        for hold in self.holds if self.traits.lease_seconds else ():
            self._expire(hold, self.time)
        if event.action.kind not in ("probe", "wait") or self.has_won:
            self.last_change = self.time
        if self.traits.is_race:
            self.journal.add(event, {call.action.worker for call, _ in self.ended if call.excused})

    def _start_call(self, action: Action) -> None:
        kind, hold = CALL_KINDS[action.kind], self.hold_of(action)
        if action.worker not in self.living:
            # A stall outlasts its worker, and meets the next one of that name.
            self.living[action.worker] = Life(may_raise=action.worker in self.stalled, is_beside=action.beside)
        life = self.living[action.worker]
        self.pids_mislead |= bool(action.container)
        life.has_second_thread |= action.thread == 1
        if kind == "acquire":
            kind = self.traits.entry
        if kind == "acquire":
            beside_itself = self.is_holding(action.worker) and any(
                each.by.worker == action.worker for each in self.holds_on(action.resource)
            )
            excused = (beside_itself and not (hold and self.traits.reentrant)) or self.is_calling(action.worker)
        elif kind == "work":
            excused = bool(self.tampered) or self.is_calling(action.worker)
            self.begun[action.resource] += 1
            if hold:
                hold.works += 1
        else:
            excused = hold is None
            if life.inherited:
                life.inherited = [each for each in life.inherited if each.by.resource != action.resource]
        doubt = hold.doubt if hold else ""
        call = Call(action, kind, hold, life.moved, excused or life.may_raise or bool(doubt))
        call.overlapped = bool(self.calls)
        call.after_loss = doubt == LOST or (doubt == EXPIRED and self._has_successor(action))
        if hold and kind == "release" and hold.depth == 1:
            hold.releasing = True
        self.started = self.calls[action.worker, action.thread] = call

    def _has_successor(self, action: Action) -> bool:
        rivals = [each for each in self.holds_on(action.resource) if each.by.worker != action.worker]
        return sum(each.is_sure and not (each.by.shared and action.shared) for each in rivals) >= self.traits.capacity

    def _note_write(self, syscall: Syscall) -> None:
        if self.is_holding(syscall.worker):
            self.last_change = syscall.time
        if syscall.nth and (call := self.calls.get((syscall.worker, syscall.thread))):
            call.has_written = True
        if syscall.nth and syscall.thread != BACKGROUND:
            return
        named = [name for name in RESOURCES if name.partition(".")[0] in syscall.file] or RESOURCES
        for hold in self.holds:  # a heartbeat
            if hold.by.worker == syscall.worker and hold.by.resource in named:
                self._renew(hold, syscall.since or syscall.time, syscall.time)

    def _note_fault(self, syscall: Syscall) -> None:
        if call := self.calls.get((syscall.worker, syscall.thread)):
            call.has_met_a_fault = True
            call.was_cut_short |= syscall.fault not in ("", OUTAGE)
        if self.traits.medium.sessions:  # its connection has gone
            self.excuse_worker(syscall.worker)
        if syscall.thread == BACKGROUND or self.traits.medium.sessions:
            self.hinder_renewals(syscall.worker)

    def _renew(self, hold: Hold, began: float, written: float) -> None:
        self._expire(hold, written)
        hold.renewed = max(hold.renewed, began)
        if (hold.by.worker, BACKGROUND) not in self.calls:
            hold.faults = 0

    def _expire(self, hold: Hold, time: float) -> None:
        lease = self.traits.lease_seconds
        has_an_excuse = not self.traits.renews or hold.has_given_up or hold.held_up_until >= hold.renewed
        is_over = lease and time - hold.renewed > sure_seconds(lease)
        if is_over and has_an_excuse and hold.doubt in ("", RELEASE_FAILED):
            hold.doubt = EXPIRED
            self.expired_now = self.had_a_fault = True

    def _note_reply(self, reply: Reply, event: Event) -> None:
        call = self.calls[reply.worker, reply.thread]
        self.had_a_fault |= reply.faulted or reply.status in ("raised", "hung")
        self.had_a_pause |= reply.status == "paused"
        if call.kind == "acquire" and not call.action.shared and reply.status in ("held", "busy"):
            self.has_refused_a_writer = reply.status == "busy"
        if reply.status in ("paused", "waiting"):
            call.paused_at = reply.at
            return
        del self.calls[reply.worker, reply.thread]
        self.ended.append((call, reply))
        hold = call.hold
        if call.kind == "work":
            self._note_work(call, reply)
        elif hold is None:
            if reply.status == "held":
                doubt = LOST if call.lost_midway and reply.worker not in event.granted else ""
                hold = Hold(call.action, call.moved, call.began, doubt=doubt, held_up_until=call.held_up_until)
                hold.needs_its_session = bool(doubt) or reply.worker in event.granted
                self._enter(hold)
        elif reply.status in ("held", "yes"):
            if reply.status == "held":
                hold.depth += 1
            if call.has_written and not self.traits.renews:
                self._renew(hold, call.began, self.time)
            if hold.doubt == LOST and reply.worker in event.granted:
                self.holds.remove(hold)
                self._enter(replace(hold, doubt="", depth=1))
        elif reply.status == "no" or (reply.status == "released" and hold.depth == 1):
            self.had_a_fault |= reply.status == "no"
            if reply.status == "released":
                self.done[hold.by.resource] += hold.worked
            self.holds.remove(hold)
        elif reply.status == "released":
            hold.depth -= 1
        elif call.kind == "release":
            self._note_failed_release(call, hold, reply)

    def _note_failed_release(self, call: Call, hold: Hold, reply: Reply) -> None:
        """After an I/O error a lock may be past helping. After Ctrl-C or a lost connection, it must try again."""
        if hold.is_on_its_last_try and not reply.faulted and not self.stalled:
            self.holds.remove(hold)
            return
        hold.doubt, hold.releasing, hold.has_given_up = hold.doubt or RELEASE_FAILED, False, True
        may_retry = self.traits.medium.sessions or call.was_cut_short
        hold.is_on_its_last_try = may_retry and hold.doubt == RELEASE_FAILED and not self.stalled

    def _note_work(self, call: Call, reply: Reply) -> None:
        if reply.status == "worked" and call.hold:
            call.hold.worked += 1
        elif reply.status == "worked":
            self.done[call.action.resource] += 1
            self.ever_won.add(call.action.resource)
            self._has_worked_alone = True

    def _enter(self, hold: Hold) -> None:
        self.holds.append(hold)
        self.entered.append(hold)
        self.ever_won.add(hold.by.resource)

    def _lose_session(self, worker: str) -> None:
        self.excuse_worker(worker)
        for hold in self.holds:
            if hold.by.worker == worker and hold.needs_its_session:
                hold.doubt = LOST
        for call in self.calls.values():
            call.lost_midway |= call.action.worker == worker

    def _has_cause_to_end(self, worker: str) -> bool:
        """To end its process is a sound answer to losing a lock, and many programs answer any error that way."""
        holds = [hold for hold in self.holds if hold.by.worker == worker]
        for hold in holds:
            self._expire(hold, self.time)
        calls = (call for call in self.calls.values() if call.action.worker == worker)
        return any(hold.doubt for hold in holds) or any(call.excused or call.has_met_a_fault for call in calls)

    def _note_death(self, worker: str) -> None:
        self.had_a_fault |= self.holds_or_calls(worker)
        self.killed_calls += [self.calls.pop(thread_key) for thread_key in list(self.calls) if thread_key[0] == worker]
        self.holds = [hold for hold in self.holds if hold.by.worker != worker]
        self.living.pop(worker, None)
        self.other_users.discard(worker)
        self.dead.append(worker)
        self.just_died.append(worker)
