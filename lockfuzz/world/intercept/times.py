"""Handles the system calls that read the clock, sleep, or wait with a timeout."""

import errno
import struct

from lockfuzz.data.constants import CLOCK_BOOTTIME
from lockfuzz.data.target import WALL_CLOCK
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import (
    FUTEX_COMMAND,
    FUTEX_WAIT,
    FUTEX_WAIT_BITSET,
    MILLISECOND_TIMEOUTS,
    UNTIMED_WAIT,
    Spec,
    as_int,
)
from lockfuzz.world.scene import Scene
from lockfuzz.world.state.tasks import Entry, Script, Step, Task, run_with
from lockfuzz.world.time.clock import CLOCKS, READINGS_UNSEEN, SECOND, WALL_CLOCKS, Clock

# A thread that makes too many system calls is taken to be in a busy loop. A clock reading counts as only this fraction
# of a call, because Python reads the clock whenever it takes one of its own locks.
_TURNS_FOR_A_READING = 0.2
# A thread that reads a still clock this often outside any call may be waiting for it to move, so it is moved.
_READINGS_OF_A_SPINNER = 1000
_REALTIME, _MONOTONIC = 0, 1
_TIMER_ABSTIME, _FUTEX_CLOCK_REALTIME = 1, 256
_RESTART_NO_HANDLER, _RESTART_BLOCK = -514, -516
_TIMED_OUT = {"futex": -errno.ETIMEDOUT, "rt_sigtimedwait": -errno.EAGAIN}
_TELL_THE_TIME_LEFT = ("select", "pselect6", "ppoll")
_INTERRUPTED = (-errno.EINTR, -512, -513, _RESTART_NO_HANDLER, _RESTART_BLOCK)


def read_time(tid: int, address: int, unit: int = 1) -> int:
    """Returns a timespec in the thread's memory as nanoseconds. With `unit` 1000, reads a timeval."""
    seconds, fraction = ptrace.read_pair(tid, address)
    return seconds * SECOND + fraction * unit


def write_time(tid: int, address: int, moment: int, unit: int = 1) -> None:
    if address:
        ptrace.write(tid, address, struct.pack("qq", moment // SECOND, moment % SECOND // unit))


def read_clock(scene: Scene, task: Task, spec: Spec, arguments: Entry) -> Script:
    """Tells the virtual time. A thread that reads it in a busy loop is first put to sleep, so that time can pass."""
    clock, clock_id = scene.clock, clock_id_in(spec, arguments)
    if clock_id not in CLOCKS:
        return
    assert task.worker
    readings = READINGS_UNSEEN if clock.shared.is_used_up else 1
    clock.allow_readings()
    if call := task.call:
        call.syscalls_left -= _TURNS_FOR_A_READING * readings
        if call.syscalls_left < 0:
            yield from scene.recorder.rest_if_spinning(task, call)
    elif clock.is_still:
        task.idle_readings += 1
        if not task.idle_readings % _READINGS_OF_A_SPINNER:
            clock.advance_to(clock.after(1))
    if clock_id in WALL_CLOCKS:
        scene.uses.add(WALL_CLOCK)
    tell_the_time(task.tid, spec, arguments, clock.read(clock_id) + clock.skew(task.worker, clock_id))


def clock_id_in(spec: Spec, arguments: Entry) -> int:
    return as_int(arguments[0]) if spec.name == "clock_gettime" else _REALTIME


def tell_the_time(tid: int, spec: Spec, arguments: Entry, moment: int) -> None:
    """Answers clock_gettime, gettimeofday or time with `moment`, in nanoseconds, without running the call."""
    if spec.name == "clock_gettime":
        write_time(tid, arguments[1], moment)
    elif spec.name == "gettimeofday":
        write_time(tid, arguments[0], moment, 1000)
    elif arguments[0]:
        ptrace.write(tid, arguments[0], struct.pack("q", moment // SECOND))
    ptrace.skip(tid, moment // SECOND if spec.name == "time" else 0)


def ticks_since_boot(clock: Clock, moment: int) -> int:
    return clock.at(CLOCK_BOOTTIME, moment) * procfs.TICKS_IN_A_SECOND // SECOND


def read_uptime(scene: Scene, task: Task, spec: Spec, arguments: Entry) -> Script:
    """Runs the system call `sysinfo` or `times`, and replaces the uptime in its result with the virtual clock's."""
    if (yield Step.RUN) < 0:
        return
    if spec.name == "sysinfo":
        ptrace.write(task.tid, arguments[0], struct.pack("q", scene.clock.read(CLOCK_BOOTTIME) // SECOND))
    else:
        ptrace.set_result(task.tid, ticks_since_boot(scene.clock, scene.clock.now))


def sleep(scene: Scene, task: Task, spec: Spec, arguments: Entry) -> Script:
    """Keeps a sleeping thread stopped until its sleep is over on the virtual clock, or until a signal wakes it."""
    clock, amount = scene.clock, read_time(task.tid, arguments[spec.argument])
    absolute = spec.name == "clock_nanosleep" and arguments[1] & _TIMER_ABSTIME
    if spec.name == "clock_nanosleep" and as_int(arguments[0]) not in CLOCKS:
        scene.blind_spots.note(UNTIMED_WAIT, spec.name, task.tid)
        return
    if absolute:
        amount = clock.since_start(as_int(arguments[0]), amount, task.worker) - clock.now
    task.deadline = deadline = clock.after(amount)
    task.reset_spin_budget()
    by_signal = yield Step.SLEEP
    if by_signal and not absolute:
        write_time(task.tid, arguments[spec.argument + 1], max(0, deadline - clock.now))
    ptrace.skip(task.tid, -errno.EINTR if by_signal else 0)


def wait_with_timeout(scene: Scene, task: Task, spec: Spec, arguments: Entry) -> Script:
    """Runs a system call such as poll with its timeout removed, and interrupts it when that much virtual time is up."""
    clock, tid, timeout = scene.clock, task.tid, arguments[spec.argument]
    in_milliseconds = spec.name in MILLISECOND_TIMEOUTS
    if spec.name == "futex" and arguments[1] & FUTEX_COMMAND not in (FUTEX_WAIT, FUTEX_WAIT_BITSET):
        scene.blind_spots.note(UNTIMED_WAIT, spec.name, task.tid)
        return
    if in_milliseconds:
        deadline = clock.now + as_int(timeout) * 10**6
    elif spec.name == "futex" and arguments[1] & FUTEX_COMMAND == FUTEX_WAIT_BITSET:
        clock_id = _REALTIME if arguments[1] & _FUTEX_CLOCK_REALTIME else _MONOTONIC
        deadline = max(clock.now + 1, clock.since_start(clock_id, read_time(tid, timeout), task.worker))
    else:
        deadline = clock.now + read_time(tid, timeout, 1000 if spec.name == "select" else 1)
    if deadline <= clock.now:
        return
    task.reset_spin_budget()
    task.deadline = deadline = clock.after(deadline - clock.now)
    task.timed_out = False
    result = yield from run_with(tid, spec.argument, -1 if in_milliseconds else 0, arguments)
    task.deadline = None
    if spec.name in _TELL_THE_TIME_LEFT:
        write_time(tid, timeout, max(0, deadline - clock.now), 1000 if spec.name == "select" else 1)
    if task.timed_out and result in _INTERRUPTED:
        ptrace.set_result(tid, _TIMED_OUT.get(spec.name, 0))
        if "select" in spec.name:  # A select that times out returns its three sets of descriptors empty.
            for descriptors in arguments[1:4]:
                if descriptors:
                    ptrace.write(tid, descriptors, bytes(min(128, (as_int(arguments[0]) + 7) // 8)))
    # The kernel would resume the wait through restart_syscall, which is not intercepted, so the wait would never time
    # out. With ERESTARTNOHAND, the thread makes the original call again instead.
    elif result == _RESTART_BLOCK:
        ptrace.set_result(tid, _RESTART_NO_HANDLER)
