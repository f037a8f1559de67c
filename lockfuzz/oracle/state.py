"""Works out from a history alone who holds each resource, and which calls are under way.

A worker holds from the return of its acquire to the start of its last release, or to its death. After a failed release,
a lost session or an expired lease, the hold is *in doubt*: the worker may or may not still have the lock.

A lease counts from the start of the call, or of the background thread's turn, that took or last renewed it. If the
holder renews its lease by itself, the lease is not allowed to expire unless something held up the renewals.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from operator import attrgetter

from lockfuzz.data.history import BACKGROUND, OUTAGE, RESOURCES, Action, Event, File, Point, Reply, Syscall
from lockfuzz.data.target import Traits
from lockfuzz.oracle.journal import Journal

# The kind of call that each kind of action starts.
CALL_KINDS = {kind: kind for kind in ("acquire", "release", "check", "work", "beat")} | {"probe": "acquire"}
EXPIRED, LOST, RELEASE_FAILED = "expired", "lost", "release failed"  # Why a hold is in doubt.
_FAULTS_THAT_EXCUSE_EXPIRY = 2  # Between two renewals. A lock must survive a single fault.
_A_MOMENT = 0.001  # Seconds. A worker that only reads the clock moves it far less.
# A lock may round its times, so a lease may end early by this many seconds or this fraction of its length, whichever is
# less. More slack would hide real overlaps near the end of a lease.
_MOST_SLACK, _SHARE_OF_SLACK = 1.0, 0.25
_caller = attrgetter("thread", "slot", "resource")


def sure_seconds(lease: float) -> float:
    """Returns how long a lease of this length must keep rivals out."""
    return lease - min(_MOST_SLACK, lease * _SHARE_OF_SLACK)


@dataclass(eq=False, slots=True)
class Hold:
    by: Action  # The acquire that began the hold.
    moved: bool  # As in `Life`, when it began.
    renewed: float
    depth: int = 1  # Acquires that have not been released, including the first.
    doubt: str = ""
    releasing: bool = False  # Its last release is under way.
    held_up_until: float = -1.0  # When something beyond the holder's control last held up its renewals.
    needs_its_session: bool = True  # An advisory lock does, and a row in a table does not.
    faults: int = 0  # Since the last renewal.
    has_given_up: bool = False  # A release has failed, which may have stopped the lease's renewals.
    is_on_its_last_try: bool = False  # A release has failed in a way that a second one should mend.
    works: int = 0  # Calls of `work` that have begun.
    worked: int = 0  # Those that returned without refusing, which the release adds to `State.done`.

    @property
    def is_sure(self) -> bool:
        return not self.doubt and not self.releasing


@dataclass(eq=False, slots=True)
class Call:
    action: Action
    kind: str
    hold: Hold | None  # The caller's hold when the call began.
    moved: bool  # As in `Life`, when it began.
    excused: bool  # An excused call may raise an exception or wait for ever without breaking an invariant.
    after_loss: bool = False  # It began after the caller had lost its session, or its expired lease to a rival.
    lost_midway: bool = False  # The caller lost its session during the call.
    overlapped: bool = False  # Another call or step took place during the call.
    was_waited_for: bool = False
    has_met_a_fault: bool = False
    was_cut_short: bool = False  # It met a fault after which it can be retried, such as Ctrl-C or a lost connection.
    paused_at: Point | None = None
    began: float = 0.0
    held_up_until: float = -1.0
    has_written: bool = False

    @property
    def is_nested(self) -> bool:
        return self.kind == "acquire" and self.hold is not None


@dataclass(slots=True)
class Life:
    moved: bool = False  # The worker has changed directory.
    may_raise: bool = False  # The lock objects of a forked child, or of a troubled session, may rightly raise.
    is_child: bool = False
    is_beside: bool = False  # It runs the second lock, which `--beside` names.
    has_second_thread: bool = False
    inherited: list[Hold] = field(default_factory=list)  # The parent's holds at a fork, which it may try to release.


class State:
    """The workers, holds and calls of one schedule. Each step goes through `begin`, a hazard's `mark` and `finish`."""

    def __init__(self, traits: Traits) -> None:
        self.traits = traits
        self.time = 0.0
        self.living: dict[str, Life] = {}
        self.dead: list[str] = []
        self.holds: list[Hold] = []
        self.calls: dict[tuple[str, int], Call] = {}  # Those under way, by worker and thread.
        self.files: tuple[File, ...] = ()
        self.stalled: set[str] = set()  # Workers that cannot get through to the server or the disk.
        self.in_an_outage: set[str] = set()  # The stalled workers that fail at once, instead of hanging.
        self.tampered: set[str] = set()  # Files that something outside the lock has changed.
        self.begun: Counter[str] = Counter()  # Calls of `work`, for each resource.
        self.done: Counter[str] = Counter()  # Those that succeeded, and whose holder has released.
        self.pids_mislead = False  # One PID may stand for two workers, as in containers.
        self.cannot_lock = False  # The file system has no locks, so no acquire has to succeed.
        self.mount = ""  # If the folder is on NFS, this says how it is mounted.
        self.seconds_to_be_seen = 0.0  # How long NFS caches may hide what another worker has done.
        self.uncommitted = 0  # Creates, deletes and renames that a power cut could undo.
        self.unwritten: tuple[str, ...] = ()  # Files with data that a power cut could lose.
        self.other_users: set[str] = set()
        self.had_a_fault = False  # Such as a death in a hold or a call, an error or a jump in time, but no pause.
        self.had_a_pause = False
        # Until a writer acquires, a refused one may have left a mark that rightly keeps readers out.
        self.has_refused_a_writer = False
        self.last_change = 0.0  # The latest time at which a lease could have been taken or renewed.
        self.ever_won: set[str] = set()
        self.journal = Journal(traits.fates)  # It stays empty for a lock.

        # The rest describes only the latest step.
        self.elapsed = 0.0
        self.started: Call | None = None
        self.ended: list[tuple[Call, Reply]] = []
        self.entered: list[Hold] = []
        self.just_died: list[str] = []
        self.killed_calls: list[Call] = []
        self.may_have_given_up: list[str] = []  # Dead workers that had cause to end on purpose.
        self.expired_now = False
        self._has_worked_alone = False  # A `work` that does its own locking has returned.
        self._was_held_up = False  # A call was paused or a worker stalled when the step began.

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
        # This runs at every step, and `any` with a generator would take three times as long as the loop.
        for hold in self.holds:  # noqa: SIM110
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

    def is_open_to(self, contender: Action) -> bool:
        """Returns whether this acquire ought to succeed."""
        return _is_free(self, contender.resource) or (contender.shared and _admits_a_reader(self, contender))

    @property
    def had_a_fault_or_pause(self) -> bool:
        """A lock may need time to recover from either."""
        return self.had_a_fault or self.had_a_pause

    def may_be_broken(self, hold: Hold) -> bool:
        """Returns whether a rival may take over the hold, because its lease has run out and will not be renewed."""
        return hold.doubt == EXPIRED and (hold.has_given_up or not self.traits.renews)

    @property
    def has_won(self) -> bool:
        """Says whether any worker got the lock in the latest step."""
        return bool(self.entered) or self._has_worked_alone

    @property
    def any_paused(self) -> bool:
        return bool(self.calls) and any(call.paused_at for call in self.calls.values())

    def overlap(self, resource: str) -> list[Hold]:
        """Returns the sure holds on the resource if there are too many of them."""
        sure = [hold for hold in self.holds_on(resource) if hold.is_sure]
        if len(sure) < 2:
            return []
        writers = {_holder(self, hold.by) for hold in sure if not hold.by.shared}
        readers = {_holder(self, hold.by) for hold in sure if hold.by.shared}
        too_many = len(writers) > self.traits.capacity or (writers and readers - writers)
        return sure if too_many else []

    def excuse_worker(self, worker: str) -> None:
        """Allows the worker's current and future calls to fail, because its connection has been disrupted."""
        self.had_a_fault = True
        if worker in self.living:
            self.living[worker].may_raise = True
        for hold in self.holds:
            hold.is_on_its_last_try &= hold.by.worker != worker
        self.excuse_calls(worker)

    def set_outage(self, worker: str, *, lasts: bool) -> None:
        self.had_a_fault = True
        if lasts:
            self.stalled.add(worker)
            self.in_an_outage.add(worker)
        else:
            self.stalled.discard(worker)
            self.in_an_outage.discard(worker)

    def hinder_renewals(self, worker: str) -> None:
        """Records a fault that may make the worker's next renewal of its lease fail."""
        for hold in self.holds:
            if hold.by.worker == worker:
                hold.faults += 1
                if hold.faults >= _FAULTS_THAT_EXCUSE_EXPIRY:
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
            _start_call(self, action)
        elif action.kind == "resume":
            self.calls[action.worker, action.thread].paused_at = None
        elif action.kind == "wait":
            self.calls[action.worker, action.thread].was_waited_for = True

    def finish(self, event: Event) -> None:
        if self.started:
            self.started.began = max(self.time, event.called_at)
        self.elapsed, self.time, self.files = event.time - self.time, event.time, event.files
        self.uncommitted, self.unwritten = event.uncommitted, event.unwritten
        # A pause or a stall holds up every worker's renewals, because it may keep a mutex that any renewal needs.
        if self.elapsed > _A_MOMENT and (self._was_held_up or any(reply.at for reply in event.replies)):
            everyone: list[Hold | Call] = [*self.holds, *self.calls.values()]
            for waiting in everyone:
                waiting.held_up_until = self.time
        for name in event.lost:
            _lose_session(self, name)
        for syscall in event.syscalls:
            if syscall.injected:
                _note_fault(self, syscall)
            if syscall.writes:
                _note_write(self, syscall)
        for reply in event.replies:
            _note_reply(self, reply, event)
        self.just_died = []
        self.may_have_given_up = [each.worker for each in event.deaths if _has_cause_to_end(self, each.worker)]
        for death in event.deaths:
            _note_death(self, death.worker)
        if self.traits.lease_seconds:
            for hold in self.holds:
                _expire(self, hold, self.time)
        if event.action.kind not in ("probe", "wait") or self.has_won:
            self.last_change = self.time
        if self.traits.is_race:
            self.journal.add(event, {call.action.worker for call, _ in self.ended if call.excused})


def _is_free(state: State, resource: str) -> bool:
    for hold in state.holds:
        if hold.by.resource == resource and not state.may_be_broken(hold):
            return False
    if state.cannot_lock or state.stalled:
        return False
    return not any(call.paused_at or call.kind != "acquire" for call in state.calls.values())


def _admits_a_reader(state: State, reader: Action) -> bool:
    if state.had_a_fault or state.has_refused_a_writer or state.cannot_lock or state.is_holding(reader.worker):
        return False
    only_readers_call = all(
        call.kind == "acquire" and call.action.shared and not call.paused_at for call in state.calls.values()
    )
    return only_readers_call and all(hold.by.shared for hold in state.holds_on(reader.resource))


def _holder(state: State, by: Action) -> object:
    return by.worker if state.traits.process_wide else (by.worker, by.thread, by.slot)


def _start_call(state: State, action: Action) -> None:
    kind, hold = CALL_KINDS[action.kind], state.hold_of(action)
    if action.worker not in state.living:
        # A stalled connection or disk outlasts its worker, and affects a new one of the same name.
        state.living[action.worker] = Life(may_raise=action.worker in state.stalled, is_beside=action.beside)
    life = state.living[action.worker]
    state.pids_mislead |= bool(action.container)
    life.has_second_thread |= action.thread == 1
    if kind == "acquire":
        kind = state.traits.entry
    if kind == "acquire":
        already_holds = state.is_holding(action.worker) and any(
            each.by.worker == action.worker for each in state.holds_on(action.resource)
        )
        excused = (already_holds and not (hold and state.traits.reentrant)) or state.is_calling(action.worker)
    elif kind == "work":
        excused = bool(state.tampered) or state.is_calling(action.worker)
        state.begun[action.resource] += 1
        if hold:
            hold.works += 1
    else:
        excused = hold is None
        life.inherited = [each for each in life.inherited if each.by.resource != action.resource]
    doubt = hold.doubt if hold else ""
    call = Call(action, kind, hold, life.moved, excused or life.may_raise or bool(doubt))
    call.overlapped = bool(state.calls)
    call.after_loss = doubt == LOST or (doubt == EXPIRED and _has_successor(state, action))
    if hold and kind == "release" and hold.depth == 1:
        hold.releasing = True
    state.started = state.calls[action.worker, action.thread] = call


def _has_successor(state: State, action: Action) -> bool:
    """Returns whether other workers hold the action's resource, and leave no room for the action's worker."""
    rivals = [each for each in state.holds_on(action.resource) if each.by.worker != action.worker]
    return sum(each.is_sure and not (each.by.shared and action.shared) for each in rivals) >= state.traits.capacity


def _note_write(state: State, syscall: Syscall) -> None:
    """A holder's write between calls, or from its background thread, renews its lease."""
    if state.is_holding(syscall.worker):
        state.last_change = syscall.time
    if syscall.nth and (call := state.calls.get((syscall.worker, syscall.thread))):
        call.has_written = True
    if syscall.nth and syscall.thread != BACKGROUND:
        return
    # A file that is named after a resource, as `app.lock` is after `app.db`, renews only that resource's lease.
    named = [name for name in RESOURCES if name.partition(".")[0] in syscall.file] or RESOURCES
    for hold in state.holds:
        if hold.by.worker == syscall.worker and hold.by.resource in named:
            _renew(state, hold, syscall.since or syscall.time, syscall.time)


def _note_fault(state: State, syscall: Syscall) -> None:
    if call := state.calls.get((syscall.worker, syscall.thread)):
        call.has_met_a_fault = True
        call.was_cut_short |= syscall.fault not in ("", OUTAGE)
    # If the lock lives in a server, an injected fault means that the worker has lost a connection.
    if state.traits.medium.sessions:
        state.excuse_worker(syscall.worker)
    if syscall.thread == BACKGROUND or state.traits.medium.sessions:
        state.hinder_renewals(syscall.worker)


def _renew(state: State, hold: Hold, began: float, written: float) -> None:
    """The lease counts from `began`. But if it had run out before the renewal was `written`, it may be lost."""
    _expire(state, hold, written)
    hold.renewed = max(hold.renewed, began)
    if (hold.by.worker, BACKGROUND) not in state.calls:
        hold.faults = 0


def _expire(state: State, hold: Hold, time: float) -> None:
    lease = state.traits.lease_seconds
    has_an_excuse = not state.traits.renews or hold.has_given_up or hold.held_up_until >= hold.renewed
    is_over = lease and time - hold.renewed > sure_seconds(lease)
    if is_over and has_an_excuse and hold.doubt in ("", RELEASE_FAILED):
        hold.doubt = EXPIRED
        state.expired_now = state.had_a_fault = True


def _note_reply(state: State, reply: Reply, event: Event) -> None:
    call = state.calls[reply.worker, reply.thread]
    state.had_a_fault |= reply.faulted or reply.status in ("raised", "hung")
    state.had_a_pause |= reply.status == "paused"
    if call.kind == "acquire" and not call.action.shared and reply.status in ("held", "busy"):
        state.has_refused_a_writer = reply.status == "busy"
    if reply.status in ("paused", "waiting"):
        call.paused_at = reply.at
        return
    del state.calls[reply.worker, reply.thread]
    state.ended.append((call, reply))
    hold = call.hold
    if call.kind == "work":
        _note_work(state, call, reply)
    elif hold is None:
        if reply.status == "held":
            # After a lost session, only the server can confirm that the worker has the lock.
            doubt = LOST if call.lost_midway and reply.worker not in event.granted else ""
            hold = Hold(call.action, call.moved, call.began, doubt=doubt, held_up_until=call.held_up_until)
            hold.needs_its_session = bool(doubt) or reply.worker in event.granted
            _enter(state, hold)
    elif reply.status in ("held", "yes"):
        if reply.status == "held":
            hold.depth += 1
        if call.has_written and not state.traits.renews:
            _renew(state, hold, call.began, state.time)
        # The server has granted the lost lock again, so a new hold begins.
        if hold.doubt == LOST and reply.worker in event.granted:
            state.holds.remove(hold)
            _enter(state, replace(hold, doubt="", depth=1))
    elif reply.status == "no" or (reply.status == "released" and hold.depth == 1):
        state.had_a_fault |= reply.status == "no"
        if reply.status == "released":
            state.done[hold.by.resource] += hold.worked
        state.holds.remove(hold)
    elif reply.status == "released":
        hold.depth -= 1
    elif call.kind == "release":
        _note_failed_release(state, call, hold, reply)


def _note_failed_release(state: State, call: Call, hold: Hold, reply: Reply) -> None:
    """After an I/O error, a lock may be unable to release at all.

    After Ctrl-C or a lost connection, a second release should free it. If that one fails too, with no fault to blame,
    the worker stops counting as a holder.
    """
    if hold.is_on_its_last_try and not reply.faulted and not state.stalled:
        state.holds.remove(hold)
        return
    hold.doubt, hold.releasing, hold.has_given_up = hold.doubt or RELEASE_FAILED, False, True
    may_retry = state.traits.medium.sessions or call.was_cut_short
    hold.is_on_its_last_try = may_retry and hold.doubt == RELEASE_FAILED and not state.stalled


def _note_work(state: State, call: Call, reply: Reply) -> None:
    if reply.status == "worked" and call.hold:
        call.hold.worked += 1
    elif reply.status == "worked":
        state.done[call.action.resource] += 1
        state.ever_won.add(call.action.resource)
        state._has_worked_alone = True


def _enter(state: State, hold: Hold) -> None:
    state.holds.append(hold)
    state.entered.append(hold)
    state.ever_won.add(hold.by.resource)


def _lose_session(state: State, worker: str) -> None:
    state.excuse_worker(worker)
    for hold in state.holds:
        if hold.by.worker == worker and hold.needs_its_session:
            hold.doubt = LOST
    for call in state.calls.values():
        call.lost_midway |= call.action.worker == worker


def _has_cause_to_end(state: State, worker: str) -> bool:
    """Exiting is a sound response to losing a lock, and many programs respond to any error in that way."""
    holds = [hold for hold in state.holds if hold.by.worker == worker]
    for hold in holds:
        _expire(state, hold, state.time)
    calls = (call for call in state.calls.values() if call.action.worker == worker)
    return any(hold.doubt for hold in holds) or any(call.excused or call.has_met_a_fault for call in calls)


def _note_death(state: State, worker: str) -> None:
    state.had_a_fault |= state.holds_or_calls(worker)
    state.killed_calls += [state.calls.pop(thread_key) for thread_key in list(state.calls) if thread_key[0] == worker]
    state.holds = [hold for hold in state.holds if hold.by.worker != worker]
    state.living.pop(worker, None)
    state.other_users.discard(worker)
    state.dead.append(worker)
    state.just_died.append(worker)
