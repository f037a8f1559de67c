"""Handles the system calls that read the clock, sleep, or wait with a timeout."""

import errno
import signal
import struct

from lockfuzz.world.clock import SECOND, Clock
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import FUTEX_COMMAND, FUTEX_WAIT_BITSET, MILLISECOND_TIMEOUTS, Spec, as_int
from lockfuzz.world.recorder import Recorder
from lockfuzz.world.tasks import TURNS_BEFORE_SPINNING, Entry, Script, Step, Task, run_with

_TURNS_FOR_A_READING = 0.2  # towards being taken for a busy loop. Python reads the clock at every lock of its own
_REALTIME, _MONOTONIC = 0, 1
_TIMER_ABSTIME, _FUTEX_CLOCK_REALTIME = 1, 256
_RESTART_NO_HANDLER, _RESTART_BLOCK = -514, -516
_INTERRUPTED = (-errno.EINTR, -512, -513, _RESTART_NO_HANDLER, _RESTART_BLOCK)


def _read_time(tid: int, address: int, unit: int = 1) -> int:
    seconds, fraction = ptrace.read_pair(tid, address)
    return seconds * SECOND + fraction * unit


def _write_time(tid: int, address: int, moment: int, unit: int = 1) -> None:
    if address:
        ptrace.write(tid, address, struct.pack("qq", moment // SECOND, moment % SECOND // unit))


def _is_no_spin(task: Task) -> None:
    if call := task.call:
        call.turns_left = TURNS_BEFORE_SPINNING


def read_clock(recorder: Recorder, task: Task, spec: Spec, arguments: Entry) -> Script:
    clock, tid, result = recorder.clock, task.tid, 0
    if spec.name == "clock_gettime" and not clock.controls(as_int(arguments[0])):
        return
    if call := task.call:
        yield from recorder.rest_if_spinning(task, call, _TURNS_FOR_A_READING)
    if spec.name == "clock_gettime":
        _write_time(tid, arguments[1], clock.read(as_int(arguments[0])))
    elif spec.name == "gettimeofday":
        _write_time(tid, arguments[0], clock.read(), 1000)
    else:
        result = clock.read() // SECOND
        if arguments[0]:
            ptrace.write(tid, arguments[0], struct.pack("q", result))
    ptrace.skip(tid, result)


def sleep(clock: Clock, task: Task, spec: Spec, arguments: Entry) -> Script:
    amount = _read_time(task.tid, arguments[spec.argument])
    absolute = spec.name == "clock_nanosleep" and arguments[1] & _TIMER_ABSTIME
    if absolute and not clock.controls(as_int(arguments[0])):
        return
    deadline = task.deadline = clock.since_start(as_int(arguments[0]), amount) if absolute else clock.now + amount
    _is_no_spin(task)
    by_signal = yield Step.SLEEP
    if by_signal and not absolute:
        _write_time(task.tid, arguments[spec.argument + 1], max(0, deadline - clock.now))
    ptrace.skip(task.tid, -errno.EINTR if by_signal else 0)


def set_alarm(clock: Clock, task: Task, spec: Spec, arguments: Entry) -> None:
    """Keep a timer that fires by signal ourselves. `flock -w` and `signal.alarm` time out by one."""
    assert task.worker
    timer, number, interval, delay = -1, int(signal.SIGALRM), 0, as_int(arguments[0]) * SECOND
    if spec.name == "setitimer" and arguments[0] != signal.ITIMER_REAL:
        return
    if spec.name == "timer_settime":
        timer = as_int(arguments[0])
        number, clock_id = procfs.timer(task.pid, timer)
        if not clock.controls(clock_id):
            return
    if spec.name != "alarm":
        setting, unit = arguments[spec.argument], 1000 if spec.name == "setitimer" else 1
        interval, delay = (_read_time(task.tid, setting + offset, unit) for offset in (0, 16))
        if delay and spec.name == "timer_settime" and arguments[1] & _TIMER_ABSTIME:
            delay = max(1, clock.since_start(clock_id, delay) - clock.now)
        if earlier := arguments[spec.argument + 1]:
            ptrace.write(task.tid, earlier, bytes(32))
    alarm = Task(task.pid, task.pid, task.worker, deadline=clock.now + delay if delay else None)
    alarm.alarm, task.worker.alarms[task.pid, timer] = (number, interval), alarm
    ptrace.skip(task.tid, 0)


def wait_with_timeout(clock: Clock, task: Task, spec: Spec, arguments: Entry) -> Script:
    """Let the kernel wait for ever, and interrupt it when the workers' clock reaches the deadline."""
    tid, timeout = task.tid, arguments[spec.argument]
    in_milliseconds = spec.name in MILLISECOND_TIMEOUTS
    if in_milliseconds:
        deadline = clock.now + as_int(timeout) * 10**6
    elif spec.name == "futex" and arguments[1] & FUTEX_COMMAND == FUTEX_WAIT_BITSET:
        clock_id = _REALTIME if arguments[1] & _FUTEX_CLOCK_REALTIME else _MONOTONIC
        deadline = max(clock.now + 1, clock.since_start(clock_id, _read_time(tid, timeout)))
    else:
        deadline = clock.now + _read_time(tid, timeout, 1000 if spec.name == "select" else 1)
    if deadline <= clock.now:
        return
    _is_no_spin(task)
    task.deadline, task.timed_out = deadline, False
    result = yield from run_with(tid, spec.argument, -1 if in_milliseconds else 0, arguments)
    task.deadline = None
    if task.timed_out and result in _INTERRUPTED:
        ptrace.set_result(tid, -errno.ETIMEDOUT if spec.name == "futex" else 0)
        for descriptors in arguments[1:4] if "select" in spec.name else ():
            if descriptors:
                ptrace.write(tid, descriptors, bytes(min(128, (as_int(arguments[0]) + 7) // 8)))
    elif result == _RESTART_BLOCK:  # that kind of restart would not come back here, and so never time out
        ptrace.set_result(tid, _RESTART_NO_HANDLER)
