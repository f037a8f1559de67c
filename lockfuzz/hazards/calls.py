"""Defines the ordinary actions, which need no hazard: calling the lock, waiting for it, and exiting normally."""

from dataclasses import replace
from functools import lru_cache
from typing import ClassVar

from lockfuzz.data.history import BODY_RAISES, LOOK, RESOURCES, Action
from lockfuzz.data.words import joined
from lockfuzz.hazards.base import ActionKind
from lockfuzz.oracle.invariants.base import LONG_WAIT
from lockfuzz.oracle.model import model_of
from lockfuzz.oracle.state import LOST, State
from lockfuzz.world.world import World

# After a fault, this many extra seconds pass before each try to acquire. Many locks wait a moment before they clear
# away a half-written lock file.
GRACE = 2.5
_LONGEST_SLEEP = 86400  # Seconds. A wait grows with the call's sleeps between polls, up to sleeps this long.
_SLEEPS_IN_A_WAIT = 3  # A wait is long enough for the waiting call to poll at least this many times.
# A call that polls with no timeout is woken punctually this many times, and then ever later, to save real time.
_POLLS_BEFORE_SKIPPING = 10
# One with a timeout gets more, since its timeout may be a count of tries, which skipped polls would never reach.
MOST_POLLS = 700
MOST_WORKS = 2  # In one hold. Two calls are enough to show what the first leaves behind for the second.
_call = lru_cache(maxsize=4096)(Action)  # The same few actions come up at every step.


def on_resource(verb: str, action: Action) -> str:
    resource = "" if action.resource == RESOURCES[0] else action.resource
    return joined(" ", (verb, "shared" if action.shared else "", resource))


def as_holder(kind: str, by: Action) -> Action:
    """Returns a call of this kind by the worker, thread and lock object that made the acquire `by`."""
    return _call(kind, by.worker, by.resource, by.thread, by.slot, by.shared, by.alias)


class Acquire(ActionKind):
    """Tries to take the lock. A target with no separate acquire runs a whole operation instead, as in a race."""

    kind = "acquire"

    def applies(self, state: State, action: Action) -> bool:
        traits = state.traits
        if state.call_of(action) or (action.shared and not traits.has_shared):
            return False
        if not 0 <= action.operation < max(1, len(traits.operations)):
            return False
        holds_or_calls = state.holds_or_calls(action.worker)
        is_second = holds_or_calls or action.thread or action.resource != RESOURCES[0]
        if (traits.held_until_exit and is_second) or (action.beside and not traits.has_beside):
            return False
        hold = state.hold_of(action)
        if hold and (hold.doubt not in ("", LOST) or hold.by.shared != action.shared):
            return False
        life = state.living.get(action.worker)
        if traits.is_a_driver and (action.resource != RESOURCES[0] or (life and action.alias and not holds_or_calls)):
            return False  # A driver keeps the path that it was started with.
        if action.thread and state.is_calling(action.worker) and not (life and life.has_second_thread):
            return False  # The worker's second thread does not exist yet, and only an idle first thread can start it.
        if not holds_or_calls:
            return True
        # A lock object that is in use cannot be given a new path, so all its users must name the resource alike. A
        # relative path counts as the same only if the worker has not changed directory in between.
        users = [(each.by, each.moved) for each in state.holds] + [(c.action, c.moved) for c in state.calls.values()]
        return all(
            other.alias == action.alias and (other.alias != "relative" or bool(life and life.moved) == moved)
            for other, moved in users
            if (other.worker, other.slot, other.resource) == (action.worker, action.slot, action.resource)
        )

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        if action.worker in state.living and (action.container or action.beside):
            # `container` and `beside` only affect how a worker is started, and this worker is already running.
            action = replace(action, container="", beside=False)
        world.call("acquire", action)
        return replace(action, kind="work") if state.traits.operations and action.kind == "acquire" else action

    def label(self, action: Action) -> str:
        label = on_resource("acquire", action)
        return f"{label} via {action.alias}" if action.alias else label


def seconds_before_a_probe(state: State) -> float:
    """Lets any lease run out, but only while nobody holds, so that the delay is no use of the `clock` hazard."""
    if model_of(state.traits).may_need_time(state) and all(map(state.may_be_broken, state.holds)):
        return state.traits.lease.seconds_to_expire + state.conditions.seconds_to_be_seen + GRACE
    return 0.0


class Probe(Acquire):
    """Makes an acquire that ought to succeed, in order to check that the lock can still be taken."""

    kind = "probe"

    def applies(self, state: State, action: Action) -> bool:
        is_plain = not (action.fault or state.hold_of(action))
        return is_plain and state.is_open_to(action) and super().applies(state, action)

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        if seconds := seconds_before_a_probe(state):
            world.pass_time(seconds, until_a_call_ends=True)
        return super().perform(world, state, action)


class Wait(ActionKind):
    """Lets time pass for a waiting call, long enough for the call to reach its own timeout if it has one."""

    kind = "wait"
    words = "keep waiting"

    def applies(self, state: State, action: Action) -> bool:
        call = state.call_of(action)
        return call is not None and call.action.resource == action.resource and not state.any_paused

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        sleep = world.waker.next_wake(world.workers.thread(action.worker, action.thread))
        lease = state.traits.lease.seconds_to_expire if state.past.had_a_fault_or_pause else 0
        delays = lease + state.conditions.seconds_to_be_seen
        seconds = LONG_WAIT + 1 + delays + _SLEEPS_IN_A_WAIT * min(sleep, _LONGEST_SLEEP)
        timeout = state.traits.timeout_seconds
        polls = (MOST_POLLS if timeout else _POLLS_BEFORE_SKIPPING) + world.pacer.allowance.sleeps
        world.pass_time(max(seconds, timeout + 1), until_a_call_ends=True, exact_polls=polls)
        return action


class Release(ActionKind):
    kind = "release"
    hows: ClassVar[tuple[str, ...]] = ("", BODY_RAISES)

    def _acquire_of(self, state: State, action: Action) -> Action | None:
        """Returns the acquire that the action refers to: the caller's own, or else one that it inherited in a fork."""
        if hold := state.hold_of(action):
            return hold.by
        life = state.living.get(action.worker)
        inherited = life.inherited if life and not action.thread else ()
        return next((by for by in inherited if (by.resource, by.slot) == (action.resource, action.slot)), None)

    def applies(self, state: State, action: Action) -> bool:
        return not state.call_of(action) and self._acquire_of(state, action) is not None

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        by = self._acquire_of(state, action)
        assert by
        if (action.shared, action.alias) != (by.shared, by.alias):
            action = replace(action, shared=by.shared, alias=by.alias)
        world.call(self.kind, action)
        return action

    def label(self, action: Action) -> str:
        return on_resource("the with block raises; release" if action.how else "release", action)


class Check(Release):
    """Calls the lock's `held()`, which says whether the holder believes that it still has the lock."""

    kind = "check"
    hows = ("",)

    def applies(self, state: State, action: Action) -> bool:
        return state.traits.has_held and state.hold_of(action) is not None and not state.call_of(action)

    def label(self, action: Action) -> str:
        return on_resource("held()", action)


class Work(Release):
    """Has a holder call the target's `work`. If the target has no separate acquire, it does the same as `Acquire`."""

    kind = "work"
    hows = ("",)

    def applies(self, state: State, action: Action) -> bool:
        if state.traits.operations:
            return Acquire().applies(state, action)
        hold = state.hold_of(action)
        return state.traits.has_work and hold is not None and not hold.by.shared and not state.call_of(action)

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        if state.traits.operations:
            return Acquire().perform(world, state, action)
        return super().perform(world, state, action)

    def label(self, action: Action) -> str:
        return on_resource("work", action)


class Look(ActionKind):
    """Runs the user's `--observe` code, which reads what the operations have stored, while none of them is running."""

    kind = LOOK
    words = "observe"
    needs_worker = False

    def applies(self, state: State, action: Action) -> bool:
        has_observe = model_of(state.traits).race.has_observe
        return has_observe and not (state.calls or state.conditions.stalled or state.journal.owed)

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        result, _, files = world.inspector.look()
        # No program can keep its data right while something outside overwrites it. So the result is discarded if the
        # user's `observe` code used a file that a hazard has corrupted, deleted or replaced.
        if state.conditions.tampered.isdisjoint(files):
            temporaries = state.journal.temporaries.among(state.files)
            results = (result, *(world.inspector.look(without=each)[0] for each in temporaries))
            world.replies.results += [("", text) for text in results]
        return action


class Observe(ActionKind):
    """Adds a step for the effects of a rule that the user added to the state machine. In a replay it does nothing."""

    kind = "observe"
    words = "a rule of your own"
    needs_worker = False

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        return action


class Exit(ActionKind):
    kind = "exit"

    def applies(self, state: State, action: Action) -> bool:
        return action.worker in state.living and not state.holds_or_calls(action.worker)

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        world.workers.end(action.worker, "exit")
        return action


ACTION_KINDS = (Acquire(), Probe(), Wait(), Release(), Check(), Work(), Look(), Observe(), Exit())


def next_calls(state: State, worker: str, resource: str) -> list[Action]:
    """Returns the calls that a well-behaved worker could make next, on any of its threads and lock objects."""
    life = state.living.get(worker)
    calls = _calls_as_a_holder(state, worker) if state.is_holding(worker) else []
    if (worker, 0) not in state.calls:
        if life and life.inherited:
            calls += [replace(as_holder("release", by), worker=worker) for by in life.inherited]
        if not state.hold_of(_call("acquire", worker, resource)):
            calls += model_of(state.traits).entries(worker, resource)
    return calls


def _calls_as_a_holder(state: State, worker: str) -> list[Action]:
    holds = [hold for hold in state.holds if hold.by.worker == worker and not state.call_of(hold.by)]
    calls = [as_holder("release", hold.by) for hold in holds]
    if state.traits.is_a_context:
        calls += [replace(release, how=BODY_RAISES) for release in calls]
    if state.traits.has_held:
        calls += [as_holder("check", hold.by) for hold in holds]
    if state.traits.has_work:
        calls += [as_holder("work", hold.by) for hold in holds if hold.works < MOST_WORKS and not hold.by.shared]
    return calls
