"""Moves the state over one step: `begin` takes its action, a hazard adds its `effects`, and `finish` ends it.

A lease counts from the start of the call, or of the background thread's turn, that took or last renewed it. If the
holder renews its lease by itself, the lease is not allowed to expire unless something held up the renewals.
"""

from msgspec.structs import replace

from lockfuzz.data.history import BACKGROUND, OUTAGE, RESOURCES, Action, Event, Reply, Syscall
from lockfuzz.oracle import effects
from lockfuzz.oracle.state import CALL_KINDS, EXPIRED, LOST, RELEASE_FAILED, Call, Hold, Life, Sight, State, Step

_A_MOMENT = 0.001  # Seconds. A worker that only reads the clock moves it far less.
# A lock may round its times, so a lease may end early by this many seconds or this fraction of its length, whichever is
# less. More slack would hide real overlaps near the end of a lease.
_MOST_SLACK, _SHARE_OF_SLACK = 1.0, 0.25


def sure_seconds(lease: float) -> float:
    """Returns how long a lease of this length must keep rivals out."""
    return lease - min(_MOST_SLACK, lease * _SHARE_OF_SLACK)


def begin(state: State, action: Action) -> None:
    state.step = Step(was_held_up=state.any_paused or bool(state.conditions.stalled))
    for call in state.calls.values():
        call.overlapped = True
    if action.kind in CALL_KINDS:
        _start_call(state, action)
    elif action.kind == "resume":
        state.calls[action.worker, action.thread].paused_at = None
    elif action.kind == "wait":
        state.calls[action.worker, action.thread].was_waited_for = True


def finish(state: State, event: Event) -> None:
    if state.step.started:
        state.step.started.began = max(state.time, event.called_at)
    state.step.elapsed, state.time = event.time - state.time, event.time
    state.sight = Sight(event.files, event.uncommitted, event.unwritten)
    # A pause or a stall holds up every worker's renewals, because it may keep a mutex that any renewal needs.
    if state.step.elapsed > _A_MOMENT and (state.step.was_held_up or any(reply.at for reply in event.replies)):
        everyone: list[Hold | Call] = [*state.holds, *state.calls.values()]
        for waiting in everyone:
            waiting.held_up_until = state.time
    for name in event.lost:
        _lose_session(state, name)
    for syscall in event.syscalls:
        if syscall.injected:
            _note_fault(state, syscall)
        if syscall.writes:
            _note_write(state, syscall, event)
    for reply in event.replies:
        _note_reply(state, reply, event)
    if event.deaths:
        _note_deaths(state, tuple(each.worker for each in event.deaths))
    if state.traits.lease.seconds:
        for hold in state.holds:
            _expire(state, hold, state.time)
    if event.action.kind not in ("probe", "wait") or state.step.has_won:
        state.past.last_change = state.time


def _start_call(state: State, action: Action) -> None:
    kind, hold = CALL_KINDS[action.kind], state.hold_of(action)
    if action.worker not in state.living:
        # A stalled connection or disk outlasts its worker, and affects a new one of the same name.
        state.living[action.worker] = Life(may_raise=action.worker in state.conditions.stalled, is_beside=action.beside)
    life = state.living[action.worker]
    if action.container:
        effects.confuse_pids(state)
    life.has_second_thread |= action.thread == 1
    if kind == "acquire":
        kind = state.traits.entry
    if kind == "acquire":
        already_holds = state.is_holding(action.worker) and any(
            each.by.worker == action.worker for each in state.holds_on(action.resource)
        )
        excused = (already_holds and not (hold and state.traits.reentrant)) or state.is_calling(action.worker)
    elif kind == "work":
        excused = bool(state.conditions.tampered) or state.is_calling(action.worker)
        state.past.begun += (action.resource,)
        if hold:
            hold.works += 1
    else:
        excused = hold is None
        life.inherited = tuple(by for by in life.inherited if by.resource != action.resource)
    doubt = hold.doubt if hold else ""
    call = Call(action, kind, hold, life.moved, excused or life.may_raise or bool(doubt))
    call.overlapped = bool(state.calls)
    call.after_loss = doubt == LOST or (doubt == EXPIRED and _has_successor(state, action))
    if hold and kind == "release" and hold.depth == 1:
        hold.releasing = True
    state.step.started = state.calls[action.worker, action.thread] = call


def _has_successor(state: State, action: Action) -> bool:
    """Returns whether other workers hold the action's resource, and leave no room for the action's worker."""
    rivals = [each for each in state.holds_on(action.resource) if each.by.worker != action.worker]
    return sum(each.is_sure and not (each.by.shared and action.shared) for each in rivals) >= state.traits.capacity


def _note_write(state: State, syscall: Syscall, event: Event) -> None:
    """A holder's write between calls, or from its background thread, renews its lease."""
    if state.is_holding(syscall.worker):
        state.past.last_change = syscall.time
    if syscall.nth and (call := state.calls.get((syscall.worker, syscall.thread))):
        call.has_written = True
    is_in_a_call = syscall.nth and syscall.thread != BACKGROUND
    if is_in_a_call or _may_be_half_done(state, syscall.worker, event):
        return
    # A file that is named after a resource, as `app.lock` is after `app.db`, renews only that resource's lease.
    named = [name for name in RESOURCES if name.partition(".")[0] in syscall.file] or RESOURCES
    for hold in state.holds:
        if hold.by.worker == syscall.worker and hold.by.resource in named:
            _renew(state, hold, syscall.since or syscall.time, syscall.time)


def _may_be_half_done(state: State, worker: str, event: Event) -> bool:
    """A background turn that meets a fault, or that does not end in this step, may have written only a draft."""
    if not (turn := state.calls.get((worker, BACKGROUND))):
        return False
    has_ended = any(turn.action.is_by(reply) and reply.status == "rested" for reply in event.replies)
    return not has_ended or turn.has_met_a_fault or any(e.injected and turn.action.is_by(e) for e in event.syscalls)


def _note_fault(state: State, syscall: Syscall) -> None:
    if call := state.calls.get((syscall.worker, syscall.thread)):
        call.has_met_a_fault = True
        call.was_cut_short |= syscall.fault not in ("", OUTAGE)
    # If the lock lives in a server, an injected fault means that the worker has lost a connection.
    if state.traits.medium.sessions:
        effects.excuse_worker(state, syscall.worker)
    if syscall.thread == BACKGROUND or state.traits.medium.sessions:
        effects.hinder_renewals(state, syscall.worker)


def _renew(state: State, hold: Hold, began: float, written: float) -> None:
    """The lease counts from `began`. But if it had run out before the renewal was `written`, it may be lost."""
    _expire(state, hold, written)
    hold.renewed = max(hold.renewed, began)
    if (hold.by.worker, BACKGROUND) not in state.calls:
        hold.faults = 0


def _expire(state: State, hold: Hold, time: float) -> None:
    lease = state.traits.lease.seconds
    has_an_excuse = not state.traits.lease.renews or hold.has_given_up or hold.held_up_until >= hold.renewed
    is_over = lease and time - hold.renewed > sure_seconds(lease)
    if is_over and has_an_excuse and hold.doubt in ("", RELEASE_FAILED):
        hold.doubt = EXPIRED
        state.step.has_ended_a_lease = state.past.had_a_fault = True


def _note_reply(state: State, reply: Reply, event: Event) -> None:
    call = state.calls[reply.worker, reply.thread]
    state.past.had_a_fault |= reply.faulted or reply.status in ("raised", "hung")
    state.past.had_a_pause |= reply.status == "paused"
    if call.kind == "acquire" and not call.action.shared and reply.status in ("held", "busy"):
        state.past.has_refused_a_writer = reply.status == "busy"
    if reply.status in ("paused", "waiting"):
        call.paused_at = reply.at
        return
    del state.calls[reply.worker, reply.thread]
    state.step.ended += ((call, reply),)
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
        if call.has_written and not state.traits.lease.renews:
            _renew(state, hold, call.began, state.time)
        # The server has granted the lost lock again, so a new hold begins.
        if hold.doubt == LOST and reply.worker in event.granted:
            state.holds.remove(hold)
            _enter(state, replace(hold, doubt="", depth=1))
    elif reply.status == "no" or (reply.status == "released" and hold.depth == 1):
        state.past.had_a_fault |= reply.status == "no"
        if reply.status == "released":
            state.past.done += (hold.by.resource,) * hold.worked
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
    if hold.is_on_its_last_try and not reply.faulted and not state.conditions.stalled:
        state.holds.remove(hold)
        return
    hold.doubt, hold.releasing, hold.has_given_up = hold.doubt or RELEASE_FAILED, False, True
    may_retry = state.traits.medium.sessions or call.was_cut_short
    hold.is_on_its_last_try = may_retry and hold.doubt == RELEASE_FAILED and not state.conditions.stalled


def _note_work(state: State, call: Call, reply: Reply) -> None:
    if reply.status == "worked" and call.hold:
        call.hold.worked += 1
    elif reply.status == "worked":
        state.past.done += (call.action.resource,)
        _win(state, call.action.resource)


def _enter(state: State, hold: Hold) -> None:
    state.holds.append(hold)
    state.step.entered += (hold,)
    _win(state, hold.by.resource)


def _win(state: State, resource: str) -> None:
    state.step.has_won = True
    state.past.ever_won |= {resource}


def _lose_session(state: State, worker: str) -> None:
    effects.excuse_worker(state, worker)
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


def _note_deaths(state: State, workers: tuple[str, ...]) -> None:
    state.step.died = workers
    state.step.may_have_given_up = tuple(worker for worker in workers if _has_cause_to_end(state, worker))
    state.dead += workers
    for worker in workers:
        state.past.had_a_fault |= state.holds_or_calls(worker)
        state.step.killed_calls += tuple(state.calls.pop(key) for key in list(state.calls) if key[0] == worker)
        state.holds = [hold for hold in state.holds if hold.by.worker != worker]
        state.living.pop(worker, None)
