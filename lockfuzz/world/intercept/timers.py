"""Runs the workers' timers on the virtual clock: alarm, setitimer, POSIX timers and timerfd.

The supervisor keeps these timers itself, and does not set the kernel's.
"""

import fcntl
import re
import signal
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from lockfuzz.data.history import BlindSpot
from lockfuzz.worker.pidfd import can_copy_descriptors, copy_descriptor
from lockfuzz.world.intercept.times import read_time, write_time
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import UNTIMED_WAIT, Spec, as_int
from lockfuzz.world.scene import Scene
from lockfuzz.world.state.tasks import Entry, Task, Timer, TimerName, Worker
from lockfuzz.world.time.clock import CLOCKS, SECOND, Clock
from lockfuzz.world.watching.watchers import Tracer

TIMERFD = "anon_inode:[timerfd]"
_ABSOLUTE = 1
_SET_TICKS = 0x40085400  # The ioctl TFD_IOC_SET_TICKS sets a timerfd's count of expirations.
_MICROSECOND = 1000
_VALUE_OFFSET = 16  # In a struct itimerspec or itimerval, the time left is at this offset, after the interval.
_NO_COPY = BlindSpot(
    UNTIMED_WAIT.name,
    advice="lockfuzz needs the system call pidfd_getfd for a timerfd, and it fails here."
    " It needs Linux 5.6, and in Docker --cap-add=SYS_PTRACE.",
)

Ring = Callable[[int], None]  # Is called when a timer expires, with the number of expirations.


def timer_call(scene: Scene, task: Task, spec: Spec, arguments: Entry) -> None:
    assert task.worker
    clock = scene.clock
    timers, number = task.worker.timers, as_int(arguments[0])
    if spec.name == "alarm" or (spec.name.endswith("itimer") and number == signal.ITIMER_REAL):
        _itimer(scene.tracer, clock, task, spec, arguments)
    elif spec.name == "timer_delete":
        timers.pop(TimerName(task.pid, "timer", number), None)
    elif spec.name.startswith("timer"):
        kind, _, verb = spec.name.partition("_")
        name = TimerName(task.pid, kind, number)
        if verb == "settime":
            _set_time(scene, task, name, arguments)
        elif name in timers:
            _write_setting(clock, task.tid, arguments[1], timers[name])
            ptrace.skip(task.tid, 0)


def close_timerfd(scene: Scene, task: Task, descriptor: int) -> None:
    """Forgets a timerfd's timer. A running one would live on in a duplicate of the descriptor, as a blind spot."""
    assert task.worker
    timer = task.worker.timers.pop(TimerName(task.pid, "timerfd", descriptor), None)
    if timer and timer.deadline is not None:
        others = {number for number, what in procfs.open_files(task.pid).items() if what == TIMERFD} - {descriptor}
        if any(TimerName(task.pid, "timerfd", number) not in task.worker.timers for number in others):
            scene.blind_spots.note(UNTIMED_WAIT, "a timerfd that may live on in a copy of its descriptor", task.tid)


def _itimer(tracer: Tracer, clock: Clock, task: Task, spec: Spec, arguments: Entry) -> None:
    """Answers alarm, setitimer or getitimer, which share one real-time timer for each process."""
    assert task.worker
    name, tid = TimerName(task.pid, "itimer"), task.tid
    earlier, ring = task.worker.timers.get(name), partial(_send, tracer, task.pid, 0, signal.SIGALRM, 0)
    if spec.name == "alarm":
        left = _time_left(clock, earlier)
        # alarm returns the seconds left, rounded as the kernel rounds them: to the nearest, but never down to 0.
        ptrace.skip(tid, left and max(1, (left + SECOND // 2) // SECOND))
        _start(clock, task, name, as_int(arguments[0]) * SECOND, 0, ring)
        return
    if spec.name == "setitimer":
        interval, delay = (read_time(tid, arguments[1] + offset, _MICROSECOND) for offset in (0, _VALUE_OFFSET))
        _start(clock, task, name, delay, interval, ring)
    _write_setting(clock, tid, arguments[2 if spec.name == "setitimer" else 1], earlier, _MICROSECOND)
    ptrace.skip(tid, 0)


def _set_time(scene: Scene, task: Task, name: TimerName, arguments: Entry) -> None:
    """Handles timer_settime or timerfd_settime. A timer that has to be left to the kernel is a blind spot."""
    assert task.worker
    clock = scene.clock
    found = _posix_timer(scene.tracer, name) if name.kind == "timer" else _timerfd(task.worker, name)
    if found is None or found[0] not in CLOCKS:
        spot = _NO_COPY if name.kind == "timerfd" and not can_copy_descriptors() else UNTIMED_WAIT
        scene.blind_spots.note(spot, f"{name.kind}_settime", task.tid)
        return
    clock_id, ring = found
    interval, delay = (read_time(task.tid, arguments[2] + offset) for offset in (0, _VALUE_OFFSET))
    if delay and arguments[1] & _ABSOLUTE:
        delay = max(1, clock.since_start(clock_id, delay, task.worker) - clock.now)
    _write_setting(clock, task.tid, arguments[3], task.worker.timers.get(name))
    _start(clock, task, name, delay, interval, ring)
    ptrace.skip(task.tid, 0)


def _start(clock: Clock, task: Task, name: TimerName, delay: int, interval: int, ring: Ring) -> None:
    assert task.worker
    # Only a timerfd keeps its interval while it is disarmed.
    interval = interval if delay or name.kind == "timerfd" else 0
    task.worker.timers[name] = Timer(task.worker, task.call, clock.now + delay if delay else None, interval, ring)


def _time_left(clock: Clock, timer: Timer | None) -> int:
    return max(_MICROSECOND, timer.deadline - clock.now) if timer and timer.deadline is not None else 0


def _write_setting(clock: Clock, tid: int, address: int, timer: Timer | None, unit: int = 1) -> None:
    if address:
        write_time(tid, address, timer.interval if timer else 0, unit)
        write_time(tid, address + _VALUE_OFFSET, _time_left(clock, timer), unit)


def _posix_timer(tracer: Tracer, name: TimerName) -> tuple[int, Ring] | None:
    """Returns a POSIX timer's clock ID and a function that sends its signal, or None if /proc does not list it."""
    found = procfs.timer(name.pid, name.number)
    return (found.clock_id, partial(_send, tracer, name.pid, found.tid, found.number, found.value)) if found else None


def _send(tracer: Tracer, pid: int, tid: int, number: int, value: int, times: int) -> None:
    if number:
        tracer.send(pid, number, tid=tid, timer_value=value)


def _timerfd(worker: Worker, name: TimerName) -> tuple[int, Ring] | None:
    """Returns a timerfd's clock ID and a function that makes it expire, or None if the kernel denies access to it.

    Also clears the timerfd's count of expirations, as setting the timer would.
    """
    try:
        with open(copy_descriptor(name.pid, name.number), "rb", buffering=0) as timer:
            clock_id = _about_timerfd(name, "clockid")
            if not _can_set_ticks() or ptrace.libc.timerfd_settime(timer.fileno(), 0, bytes(32), None):
                return None
    except OSError:
        return None
    return clock_id, partial(_add_ticks, worker, name)


def _add_ticks(worker: Worker, name: TimerName, times: int) -> None:
    if procfs.open_files(name.pid).get(name.number) != TIMERFD:  # An exec has closed the timerfd.
        del worker.timers[name]
        return
    with suppress(OSError), open(copy_descriptor(name.pid, name.number), "rb", buffering=0) as timer:
        fcntl.ioctl(timer, _SET_TICKS, struct.pack("Q", _about_timerfd(name, "ticks") + times))


def _about_timerfd(name: TimerName, what: str) -> int:
    found = re.search(rf"{what}: (\d+)", procfs.read(f"/proc/{name.pid}/fdinfo/{name.number}"))
    return int(found[1]) if found else 0


@cache
def _can_set_ticks() -> bool:
    with suppress(OSError), open(ptrace.libc.timerfd_create(time.CLOCK_MONOTONIC, 0), "rb", buffering=0) as timer:
        fcntl.ioctl(timer, _SET_TICKS, struct.pack("Q", 1))
        return True
    return False
