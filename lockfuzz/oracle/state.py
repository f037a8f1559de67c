"""Works out from a history alone who holds each resource, and which calls are under way.

A worker holds from the return of its acquire to the start of its last release, or to its death. After a failed release,
a lost session or an expired lease, the hold is "in doubt": the worker may or may not still have the lock.

A lease counts from the start of the call, or of the background thread's turn, that took or last renewed it. If the
holder renews its lease by itself, the lease is not allowed to expire unless something held up the renewals.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from operator import attrgetter

from lockfuzz.data.history import BACKGROUND, OUTAGE, RESOURCES, Action, Event, File, Point, Reply, Syscall
from lockfuzz.data.target import Traits
from lockfuzz.oracle.journal import Journal

# This maps each kind of action that starts a call to the kind of call that it starts.
CALL_KINDS = {kind: kind for kind in ("acquire", "release", "check", "work", "beat")} | {"probe": "acquire"}
# These are the reasons why it can be uncertain whether a holder still has the lock.
EXPIRED, LOST, RELEASE_FAILED = "expired", "lost", "release failed"
# A lock that renews its lease may lose it after this many faults between two renewals. It must survive a single fault.
_FAULTS_THAT_EXCUSE_EXPIRY = 2
# A step counts as having let time pass if it moves the virtual clock by more than this many seconds. A worker that only
# reads the clock moves it far less.
_A_MOMENT = 0.001
# A lock may round its times, so a lease may end early by this many seconds or this fraction of its length, whichever is
# less. More slack would hide real overlaps near the end of a lease.
_MOST_SLACK, _SHARE_OF_SLACK = 1.0, 0.25
_caller = attrgetter("thread", "slot", "resource")


def sure_seconds(lease: float) -> float:
    """Returns the number of seconds for which a lease of this length must keep rivals out."""
    return lease - min(_MOST_SLACK, lease * _SHARE_OF_SLACK)


@dataclass(eq=False, slots=True)
class Hold:
    """Describes one caller's possession of a resource, from its acquire to its last release."""

    by: Action  # This is the acquire that began the hold.
    moved: bool  # This is true if the worker had changed directory before it acquired.
    renewed: float  # This is the time at which the lease was taken or last renewed.
    depth: int = 1  # This counts the nested acquires, including the first, that have not been released.
    doubt: str = ""  # If the holder may have lost the lock, this is the reason: EXPIRED, LOST or RELEASE_FAILED.
    releasing: bool = False  # This is true while the hold's last release is under way.
    # This is the latest time at which something beyond the holder's control, such as a pause, held up its renewals.
    held_up_until: float = -1.0
    # This is true if the lock ends with the holder's server session. An advisory lock does, and a row in a table does
    # not.
    needs_its_session: bool = True
    faults: int = 0  # This counts the faults that have hindered the holder's renewals since it last renewed.
    has_given_up: bool = False  # This is true once a release has failed, which may have stopped the lease's renewals.
    # This is true after a release has failed in a way that a second release should fix. If that one fails too, with no
    # injected fault, the worker stops counting as a holder and the lock is expected to be free.
    is_on_its_last_try: bool = False
    works: int = 0  # This counts the calls of `work` that have begun during the hold.
    # This counts the holder's calls of `work` that returned without refusing. They are added to `State.done` when the
    # holder releases.
    worked: int = 0

    @property
    def is_sure(self) -> bool:
        return not self.doubt and not self.releasing


@dataclass(eq=False, slots=True)
class Call:
    """Describes a call to the target that is under way or has just ended."""

    action: Action
    kind: str
    hold: Hold | None  # This is the hold that the caller had when the call began, if any.
    moved: bool  # This is true if the worker had changed directory before the call.
    excused: bool  # An excused call may raise an exception or wait for ever without breaking an invariant.
    # This is true if the call began after the caller had lost its session, or had lost its expired lease to a rival.
    after_loss: bool = False
    lost_midway: bool = False  # This is true if the caller's session was lost during the call.
    overlapped: bool = False  # This is true if another call or step took place while the call was under way.
    was_waited_for: bool = False
    has_met_a_fault: bool = False
    # This is true if the call met a fault after which it can be retried, such as Ctrl-C or a lost connection.
    was_cut_short: bool = False
    paused_at: Point | None = None
    began: float = 0.0
    held_up_until: float = -1.0
    has_written: bool = False

    @property
    def is_nested(self) -> bool:
        return self.kind == "acquire" and self.hold is not None


@dataclass(slots=True)
class Life:
    """Holds what the oracle knows about one living worker."""

    moved: bool = False  # This is true once the worker has changed directory.
    # This is true if the worker is a forked child or has had trouble with its session, so that its lock objects may
    # rightly raise exceptions.
    may_raise: bool = False
    is_child: bool = False
    is_beside: bool = False  # This is true if the worker runs the second lock, which `--beside` names.
    has_second_thread: bool = False
    # In a forked child, these are the holds that its parent had at the fork. The child may try to release them.
    inherited: list[Hold] = field(default_factory=list)


class State:
    """Tracks the workers, holds and calls of one schedule. Each step updates it through `begin` and `finish`."""

    def __init__(self, traits: Traits) -> None:
        self.traits = traits
        self.time = 0.0
        self.living: dict[str, Life] = {}
        self.dead: list[str] = []
        self.holds: list[Hold] = []
        self.calls: dict[tuple[str, int], Call] = {}  # The calls under way are keyed by worker and thread.
        self.files: tuple[File, ...] = ()
        self.stalled: set[str] = set()  # These workers cannot get through to the server or the disk.
        # These are the stalled workers whose requests or writes fail at once, instead of hanging.
        self.in_an_outage: set[str] = set()
        self.tampered: set[str] = set()  # These files have been changed by something outside the lock.
        self.begun: Counter[str] = Counter()  # This counts the calls of `work` that have begun, for each resource.
        # This counts the calls of `work` that succeeded and whose holder has released, for each resource.
        self.done: Counter[str] = Counter()
        self.pids_mislead = False  # This is true once one PID may stand for two different workers, as in containers.
        self.cannot_lock = False  # This is true if the file system has no locks, so that no acquire has to succeed.
        self.mount = ""  # If the folder is on NFS, this says how it is mounted.
        # Because of NFS caches, a worker may need this many seconds to see what another worker has done.
        self.seconds_to_be_seen = 0.0
        self.uncommitted = 0  # A power cut could undo this many creates, deletes and renames.
        self.unwritten: tuple[str, ...] = ()  # These files have data that a power cut could lose.
        self.other_users: set[str] = set()
        self.just_died: list[str] = []  # These workers died in the latest step.
        # This is true once there has been a fault, such as a death during a hold or a call, an error or a jump in time.
        # A pause does not count.
        self.had_a_fault = False
        self.had_a_pause = False
        # This is true if a writer has been refused since a writer last acquired. The refused writer may have left a
        # mark that says it is waiting, which may rightly keep readers out.
        self.has_refused_a_writer = False
        # This is the latest time at which a lease could have been taken or renewed. Steps that only check whether the
        # lock is free, or wait for it, do not update this unless they get the lock.
        self.last_change = 0.0
        self.ever_won: set[str] = set()  # These resources have been acquired at least once.
        # This records the operations that `lockfuzz race` runs, and their results. It stays empty for a lock.
        self.journal = Journal(traits.fates)
        # This many seconds passed in the latest step. The fields below also describe only that step.
        self.elapsed = 0.0
        self.started: Call | None = None
        self.ended: list[tuple[Call, Reply]] = []
        self.entered: list[Hold] = []  # These holds began in the latest step.
        self.killed_calls: list[Call] = []
        # These workers died in the latest step after they may have lost the lock, or during a call that was allowed to
        # fail. They may have ended their process on purpose.
        self.may_have_given_up: list[str] = []
        self.expired_now = False  # This is true if a lease ran out in the latest step.
        # This is true if the latest step completed a call of a `work` function that acquires and releases the lock
        # itself.
        self._has_worked_alone = False
        self._was_held_up = False  # This is true if a call was paused or a worker stalled when the latest step began.

    def hold_of(self, action: Action) -> Hold | None:
        """Returns the hold that has the same worker, thread, lock object and resource as the action, if any."""
        for hold in self.holds:
            by = hold.by
            if by.worker == action.worker and _caller(by) == _caller(action):
                return hold
        return None

    def call_of(self, action: Action) -> Call | None:
        """Returns the call that is under way on the action's worker and thread, if any."""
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

    def is_free(self, resource: str) -> bool:
        """Returns whether no holder, fault or call under way gives the lock a reason to refuse this resource."""
        for hold in self.holds:
            if hold.by.resource == resource and not self.may_be_broken(hold):
                return False
        if self.cannot_lock or self.stalled:
            return False
        return not any(call.paused_at or call.kind != "acquire" for call in self.calls.values())

    def is_open_to(self, contender: Action) -> bool:
        """Returns whether this acquire ought to succeed.

        It ought to if the resource is free. A reader also ought to succeed while only other readers hold or call.
        """
        if not contender.shared or self.is_free(contender.resource):
            return self.is_free(contender.resource)
        if self.had_a_fault or self.has_refused_a_writer or self.cannot_lock or self.is_holding(contender.worker):
            return False
        only_readers_call = all(
            call.kind == "acquire" and call.action.shared and not call.paused_at for call in self.calls.values()
        )
        return only_readers_call and all(hold.by.shared for hold in self.holds_on(contender.resource))

    @property
    def had_a_fault_or_pause(self) -> bool:
        """Says whether there has been a fault or a pause, from which a lock may need time to recover."""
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

    def holder(self, hold: Hold) -> object:
        """Returns a key that identifies the hold's owner. Two holds with the same key are not rivals."""
        by = hold.by
        return by.worker if self.traits.process_wide else (by.worker, by.thread, by.slot)

    def overlap(self, resource: str) -> list[Hold]:
        """Returns the holds on the resource if it has too many holders, or else [].

        A holder that is releasing, or that may have lost the lock, does not count.
        """
        sure = [hold for hold in self.holds_on(resource) if hold.is_sure]
        if len(sure) < 2:
            return []
        writers = {self.holder(hold) for hold in sure if not hold.by.shared}
        readers = {self.holder(hold) for hold in sure if hold.by.shared}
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
        """Records a fault that may make the worker's next renewal of its lease fail.

        A lock must survive one such fault. After two with no renewal in between, its lease is allowed to run out.
        """
        for hold in self.holds:
            if hold.by.worker == worker:
                hold.faults += 1
                if hold.faults >= _FAULTS_THAT_EXCUSE_EXPIRY:
                    hold.held_up_until = self.time

    def excuse_calls(self, worker: str) -> None:
        """Allows the calls that the worker has under way to raise an exception or to wait for ever."""
        for call in self.calls.values():
            call.excused |= call.action.worker == worker

    def begin(self, action: Action) -> None:
        """Starts a new step: clears the fields about the previous step, and records any call that the action starts."""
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
        """Completes the step by applying the event's time, system calls, replies and deaths to the state."""
        if self.started:
            self.started.began = max(self.time, event.called_at)
        self.elapsed, self.time, self.files = event.time - self.time, event.time, event.files
        self.uncommitted, self.unwritten = event.uncommitted, event.unwritten
        # Time that passes during a pause or a stall holds up every worker's renewals, because the paused call may have
        # a mutex that any renewal needs.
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
        if self.traits.lease_seconds:
            for hold in self.holds:
                self._expire(hold, self.time)
        if event.action.kind not in ("probe", "wait") or self.has_won:
            self.last_change = self.time
        if self.traits.is_race:
            self.journal.add(event, {call.action.worker for call, _ in self.ended if call.excused})

    def _start_call(self, action: Action) -> None:
        kind, hold = CALL_KINDS[action.kind], self.hold_of(action)
        if action.worker not in self.living:
            # A stalled connection or disk stays stalled after its worker dies, so it affects a new worker of the same
            # name.
            self.living[action.worker] = Life(may_raise=action.worker in self.stalled, is_beside=action.beside)
        life = self.living[action.worker]
        self.pids_mislead |= bool(action.container)
        life.has_second_thread |= action.thread == 1
        if kind == "acquire":
            kind = self.traits.entry
        if kind == "acquire":
            already_holds = self.is_holding(action.worker) and any(
                each.by.worker == action.worker for each in self.holds_on(action.resource)
            )
            excused = (already_holds and not (hold and self.traits.reentrant)) or self.is_calling(action.worker)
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
        """Returns whether other workers hold the action's resource, and leave no room for the action's worker."""
        rivals = [each for each in self.holds_on(action.resource) if each.by.worker != action.worker]
        return sum(each.is_sure and not (each.by.shared and action.shared) for each in rivals) >= self.traits.capacity

    def _note_write(self, syscall: Syscall) -> None:
        """Records a write. A holder's write between calls, or from its background thread, renews its lease."""
        if self.is_holding(syscall.worker):
            self.last_change = syscall.time
        if syscall.nth and (call := self.calls.get((syscall.worker, syscall.thread))):
            call.has_written = True
        if syscall.nth and syscall.thread != BACKGROUND:
            return
        # If the written file is named after a resource, as `app.lock` is after `app.db`, only the lease on that
        # resource is renewed. Otherwise all of the worker's leases are.
        named = [name for name in RESOURCES if name.partition(".")[0] in syscall.file] or RESOURCES
        for hold in self.holds:
            if hold.by.worker == syscall.worker and hold.by.resource in named:
                self._renew(hold, syscall.since or syscall.time, syscall.time)

    def _note_fault(self, syscall: Syscall) -> None:
        if call := self.calls.get((syscall.worker, syscall.thread)):
            call.has_met_a_fault = True
            call.was_cut_short |= syscall.fault not in ("", OUTAGE)
        # If the lock lives in a server, an injected fault means that the worker has lost a connection.
        if self.traits.medium.sessions:
            self.excuse_worker(syscall.worker)
        if syscall.thread == BACKGROUND or self.traits.medium.sessions:
            self.hinder_renewals(syscall.worker)

    def _renew(self, hold: Hold, began: float, written: float) -> None:
        """Records a renewal of the hold's lease that started at the time `began` and was stored at the time `written`.

        The lease then counts from `began`. If it had already run out by `written`, the holder may have lost the lock,
        so the hold is marked as expired.
        """
        self._expire(hold, written)
        hold.renewed = max(hold.renewed, began)
        if (hold.by.worker, BACKGROUND) not in self.calls:
            hold.faults = 0

    def _expire(self, hold: Hold, time: float) -> None:
        """Marks the hold as expired if its lease has run out by `time` and the holder was not expected to renew it."""
        lease = self.traits.lease_seconds
        has_an_excuse = not self.traits.renews or hold.has_given_up or hold.held_up_until >= hold.renewed
        is_over = lease and time - hold.renewed > sure_seconds(lease)
        if is_over and has_an_excuse and hold.doubt in ("", RELEASE_FAILED):
            hold.doubt = EXPIRED
            self.expired_now = self.had_a_fault = True

    def _note_reply(self, reply: Reply, event: Event) -> None:
        """Updates the calls under way and the holders from one reply of a worker, such as "held" or "released"."""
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
                # If the session was lost during the acquire, the worker may not have the lock, unless the server
                # confirms that it does.
                doubt = LOST if call.lost_midway and reply.worker not in event.granted else ""
                hold = Hold(call.action, call.moved, call.began, doubt=doubt, held_up_until=call.held_up_until)
                hold.needs_its_session = bool(doubt) or reply.worker in event.granted
                self._enter(hold)
        elif reply.status in ("held", "yes"):
            if reply.status == "held":
                hold.depth += 1
            if call.has_written and not self.traits.renews:
                self._renew(hold, call.began, self.time)
            # The holder lost the lock along with its session, but the server has now granted it again, so a new hold
            # begins.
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
        """Records that a release failed, so that the worker may or may not still have the lock.

        After an I/O error, a lock may be unable to release at all. After Ctrl-C or a lost connection, a second release
        is expected to free the lock. If that one fails too, with no fault to blame, the worker stops counting as a
        holder.
        """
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
        """Returns whether the worker had a good reason to exit: it may have lost the lock, or its call may be failing.

        Exiting is a sound response to losing a lock, and many programs respond to any error in that way.
        """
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
