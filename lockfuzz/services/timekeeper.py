"""The timekeeper: a separate process that runs a server with the workers' virtual time as its wall clock.

The timekeeper traces the server as the supervisor traces a worker, but stops it only when it reads the time of day. If
the supervisor traced the server itself, it could never block for an answer from the server, since the server might be
stopped and waiting for the supervisor.
"""

import mmap
import os
import select
import signal
import struct
import sys
from contextlib import suppress

from lockfuzz.worker.confine import confine
from lockfuzz.world.intercept.times import tell_the_time
from lockfuzz.world.kernel import seccomp
from lockfuzz.world.kernel.memfd import memory_file
from lockfuzz.world.kernel.syscalls import BY_NUMBER
from lockfuzz.world.state.tasks import Entry, Task
from lockfuzz.world.watching.watchers import Tracer

_MOMENT = struct.Struct("q")


class ServerClock:
    """The server's time in nanoseconds since 1970, or 0 for the real time, in memory that the timekeeper shares."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = memory_file("clock") if descriptor is None else descriptor
        os.ftruncate(self.descriptor, _MOMENT.size)
        self._memory = mmap.mmap(self.descriptor, _MOMENT.size)
        # The view of one 64-bit integer makes each read and write a single access, so no reader sees half a value.
        self._moment = memoryview(self._memory).cast("q")

    def get(self) -> int:
        return self._moment[0]

    def set(self, moment: int) -> None:
        self._moment[0] = moment

    def close(self) -> None:
        self._moment.release()
        self._memory.close()
        os.close(self.descriptor)


def _become_the_server(gate: int, user: int, group: int, command: list[str]) -> None:
    if not os.read(gate, 1):  # The pipe has closed without a byte, so the timekeeper failed to start tracing.
        os._exit(1)
    if user != os.geteuid():
        os.setgroups([])
        os.setgid(group)
        os.setuid(user)
    if error := confine(seccomp.wall_clock_filter()):
        sys.exit(error)
    os.execv(command[0], command)


def main() -> None:
    descriptor, user, group, *command = sys.argv[1:]
    clock = ServerClock(int(descriptor))
    os.set_inheritable(clock.descriptor, False)
    gate, opener = os.pipe()
    server = os.fork()
    if not server:
        os.close(opener)
        _become_the_server(gate, int(user), int(group), command)

    def answer(task: Task, entry: Entry) -> None:
        if moment := clock.get():
            tell_the_time(task.tid, BY_NUMBER[entry[0]], entry[1:], moment)

    def pass_on(number: int, _: object) -> None:
        with suppress(ProcessLookupError):
            if server in tracer.tasks:
                os.kill(server, number)

    tracer = Tracer()
    tracer.intercept = answer
    tracer.seize(server)
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, pass_on)
    os.write(opener, b".")
    while server in tracer.tasks:
        select.select(tracer.descriptors(), [], [])
        tracer.drain()
