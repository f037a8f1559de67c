"""What the oracle knows after each step of a history: who holds each resource, and which calls are under way.

A worker holds from the return of its acquire to the start of its last release, or to its death. After a failed release,
a lost session or an expired lease, the hold is *in doubt*: the worker may or may not still have the lock.

Only `transitions` and `effects` change a schedule's state. Invariants, hazards and searches read it.
"""

from collections.abc import Hashable
from copy import copy
from operator import attrgetter

from msgspec import Struct, field
from msgspec.structs import astuple, replace

from lockfuzz.data.history import Action, File, Point, Reply
from lockfuzz.data.target import Traits
from lockfuzz.oracle.journal import Journal

# The kind of call that each kind of action starts.
CALL_KINDS = {kind: kind for kind in ("acquire", "release", "check", "work", "beat")} | {"probe": "acquire"}
EXPIRED, LOST, RELEASE_FAILED = "expired", "lost", "release failed"  # Why a hold is in doubt.
_caller = attrgetter("thread", "slot", "resource")


class Hold(Struct, eq=False):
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
    worked: int = 0  # Those that returned without refusing, which the release adds to `Past.done`.

    @property
    def is_sure(self) -> bool:
        return not self.doubt and not self.releasing


class Call(Struct, eq=False):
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


class Life(Struct):
    moved: bool = False  # The worker has changed directory.
    may_raise: bool = False  # The lock objects of a forked child, or of a troubled session, may rightly raise.
    is_child: bool = False
    is_beside: bool = False  # It runs the second lock, which `--beside` names.
    has_second_thread: bool = False
    is_other_user: bool = False
    inherited: tuple[Action, ...] = ()  # The acquires of the parent's holds at a fork, which it may try to release.


class Conditions(Struct, frozen=True):
    """What hazards have left in force."""

    stalled: frozenset[str] = frozenset()  # Workers that cannot get through to the server or the disk.
    in_an_outage: frozenset[str] = frozenset()  # The stalled workers that fail at once, instead of hanging.
    tampered: frozenset[str] = frozenset()  # Files that something outside the lock has changed.
    pids_mislead: bool = False  # One PID may stand for two workers, as in containers.
    cannot_lock: bool = False  # The file system has no locks, so no acquire has to succeed.
    nfs_version: int = 0  # 0 for a local disk.
    seconds_to_be_seen: float = 0.0  # How long NFS caches may hide what another worker has done.


class Past(Struct):
    """What the steps so far add up to."""

    had_a_fault: bool = False  # Such as a death in a hold or a call, an error or a jump in time, but no pause.
    had_a_pause: bool = False
    # Until a writer acquires, a refused one may have left a mark that rightly keeps readers out.
    has_refused_a_writer: bool = False
    last_change: float = 0.0  # The latest time at which a lease could have been taken or renewed.
    ever_won: frozenset[str] = frozenset()
    begun: tuple[str, ...] = ()  # The resource of each call of `work`.
    done: tuple[str, ...] = ()  # The same for those that succeeded, and whose holder has released.

    @property
    def had_a_fault_or_pause(self) -> bool:
        """A lock may need time to recover from either."""
        return self.had_a_fault or self.had_a_pause

    def works_on(self, resource: str) -> tuple[int, int]:
        """Returns how many calls of `work` are done, and how many have begun."""
        return self.done.count(resource), self.begun.count(resource)


class Sight(Struct, frozen=True, cache_hash=True):
    """What a real run has last shown of the files, for the hazards that choose among them."""

    files: tuple[File, ...] = ()
    uncommitted: int = 0  # Creates, deletes and renames that a power cut could undo.
    unwritten: tuple[str, ...] = ()  # Files with data that a power cut could lose.


class Step(Struct):
    """What happened in the latest step."""

    was_held_up: bool = False  # A call was paused or a worker stalled when the step began.
    elapsed: float = 0.0
    started: Call | None = None
    ended: tuple[tuple[Call, Reply], ...] = ()
    entered: tuple[Hold, ...] = ()
    died: tuple[str, ...] = ()
    killed_calls: tuple[Call, ...] = ()
    may_have_given_up: tuple[str, ...] = ()  # Dead workers that had cause to end on purpose.
    has_ended_a_lease: bool = False
    has_won: bool = False  # A worker got the lock, or a `work` that does its own locking returned.


class State(Struct, eq=False):
    traits: Traits
    journal: Journal  # It stays empty for a lock.
    time: float = 0.0
    living: dict[str, Life] = field(default_factory=dict)
    dead: tuple[str, ...] = ()
    holds: list[Hold] = field(default_factory=list)
    calls: dict[tuple[str, int], Call] = field(default_factory=dict)  # Those under way, by worker and thread.
    conditions: Conditions = Conditions()
    past: Past = field(default_factory=Past)
    sight: Sight = Sight()
    step: Step = field(default_factory=Step)

    def copy(self) -> "State":
        """Returns a state that can take further steps without changing this one. Both have the same journal."""
        holds = {hold: copy(hold) for hold in self.holds}
        calls = {key: copy(call) for key, call in self.calls.items()}
        for call in calls.values():
            call.hold = call.hold and (holds.get(call.hold) or copy(call.hold))
        living = {name: copy(life) for name, life in self.living.items()}
        return replace(self, living=living, holds=list(holds.values()), calls=calls, past=copy(self.past))

    def value(self) -> Hashable:
        """Is equal for two states of one target if they differ only in their journal, sight, time or latest step."""
        calls = [(astuple(replace(call, hold=None)), call.hold and astuple(call.hold)) for call in self.calls.values()]
        living = frozenset([(name, astuple(life)) for name, life in self.living.items()])
        return living, self.dead, tuple(map(astuple, self.holds)), tuple(calls), self.conditions, astuple(self.past)

    @property
    def files(self) -> tuple[File, ...]:
        return self.sight.files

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

    @property
    def active_workers(self) -> list[str]:
        return [name for name in self.living if self.holds_or_calls(name)]

    def is_open_to(self, contender: Action) -> bool:
        """Returns whether this acquire ought to succeed."""
        return _is_free(self, contender.resource) or (contender.shared and _admits_a_reader(self, contender))

    def may_be_broken(self, hold: Hold) -> bool:
        """Returns whether a rival may take over the hold, because its lease has run out and will not be renewed."""
        return hold.doubt == EXPIRED and (hold.has_given_up or not self.traits.lease.renews)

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


def _is_free(state: State, resource: str) -> bool:
    for hold in state.holds:
        if hold.by.resource == resource and not state.may_be_broken(hold):
            return False
    if state.conditions.cannot_lock or state.conditions.stalled:
        return False
    return not any(call.paused_at or call.kind != "acquire" for call in state.calls.values())


def _admits_a_reader(state: State, reader: Action) -> bool:
    past = state.past
    if past.had_a_fault or past.has_refused_a_writer or state.conditions.cannot_lock or state.is_holding(reader.worker):
        return False
    only_readers_call = all(
        call.kind == "acquire" and call.action.shared and not call.paused_at for call in state.calls.values()
    )
    return only_readers_call and all(hold.by.shared for hold in state.holds_on(reader.resource))


def _holder(state: State, by: Action) -> object:
    return by.worker if state.traits.process_wide else (by.worker, by.thread, by.slot)
