"""The main loop of a worker, and of the process from which workers are forked. It does what the supervisor orders.

An order is a marshalled tuple: the name of a method of `OrderLoop`, followed by its arguments. Each thread of a worker
has its own socket to the supervisor, and carries out one order at a time.
"""

from __future__ import annotations

import _socket
import _thread
import faulthandler
import gc
import marshal
import os
import sys

from . import CHANNELS, MESSAGE_BYTES, TRACEBACK_DESCRIPTOR, TRACEBACK_SIGNAL
from .adapter import Adapter, Loaded, Waiter, class_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .exits import QuickExit
    from .lines import Lines

_DESCRIPTOR_SPACE = _socket.CMSG_SPACE(8)


class Process:
    """The state that the threads of one worker share."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.setup: dict[str, Any] = {}
        self.loaded: Loaded | None = None
        self.locks: dict[tuple[str, int], Adapter] = {}
        # Lock objects and event loops that have been replaced are kept alive here, so that their finalizers do not run
        # at a moment that the schedule did not choose.
        self.retired: list[object] = []
        self.quick_exit: QuickExit | None = None


process = Process()


class OrderLoop:
    """Carries out the supervisor's orders on one thread of a worker.

    An order names a public method other than `serve`, and gives its arguments. The method's return value is sent back
    to the supervisor, unless it is None.
    """

    def __init__(self, thread: int) -> None:
        self.thread = thread
        self.channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, CHANNELS[thread])
        self.waiter = Waiter()
        self.received: list[int] = []  # These are the file descriptors from the latest order that carried any.
        self.tid = _thread.get_native_id()
        self.lines: Lines | None = None

    def serve(self) -> None:
        while True:
            self.waiter.idle_until_readable(self.channel.fileno())
            message, extra, _, _ = self.channel.recvmsg(MESSAGE_BYTES, _DESCRIPTOR_SPACE)
            if not message:
                os._exit(0)
            if extra:
                self.received = memoryview(extra[0][2]).cast("i").tolist()
            order, *arguments = marshal.loads(message)
            answer = getattr(self, order)(*arguments)
            if answer is None:
                continue
            if _thread.get_native_id() != self.tid:  # The target has forked, and its child has returned here.
                os._exit(0)
            # The second item tells the supervisor whether this thread will be completely idle until the supervisor's
            # next message. It will not be if it runs an event loop or watches a program that holds the lock.
            self.channel.send(marshal.dumps((answer, self.waiter.loop is None and self.waiter.program < 0)))

    def load(self, request: dict[str, Any]) -> dict[str, Any]:
        from .loading import load

        process.loaded, facts = load(request)
        self._import(request.get("imports", ()))
        return facts

    def prepare(self, paths: list[str], folder: str) -> str:
        from .loading import prepare

        assert process.loaded
        self.chdir(folder)  # The last schedule may have replaced the working folder.
        return prepare(process.loaded.target, paths)

    def prepare_as_given(self, path: str, folder: str) -> str:
        from .loading import prepare_as_given

        assert process.loaded
        self.chdir(folder)
        return prepare_as_given(process.loaded.prepare, path)

    def unknown_exceptions(self, names: tuple[str, ...], modules: tuple[str, ...] = ()) -> list[str]:
        """Returns those of the given names that belong to no exception class, even once `modules` are imported."""
        self._import(modules)
        known, kinds = set[str](), [BaseException]
        while kinds:
            kind = kinds.pop()
            known |= {kind.__name__, class_name(kind)}
            kinds += type.__subclasses__(kind)
        return [name for name in names if name not in known]

    def configure(self, setup: dict[str, Any], is_a_template: bool) -> bool:
        """Stores the settings that say how to call the target, and imports the modules that the calls will need."""
        process.setup = setup
        # `confine` and `extras` are imported here, before workers are forked from this process, so that each worker
        # need not import them again.
        if setup["untraced"]:
            from . import confine  # noqa: F401
        if setup["work"]:
            from . import extras  # noqa: F401
        self._import(setup["imports"])
        if is_a_template and process.loaded:
            from .exits import QuickExit

            gc.unfreeze()
            process.quick_exit = QuickExit()
        # The garbage collector never visits frozen objects, so a forked worker copies fewer pages and exits sooner.
        gc.freeze()
        return True

    def confine(self, program: bytes) -> str:
        from .confine import confine

        return confine(program)

    def confine_untraced(self, program: bytes, seccomp_number: int) -> str | None:
        """Installs a seccomp filter that sends notifications, for a process that has no tracer.

        On failure this returns an error message. On success it sends the answer itself, with the filter's listening
        file descriptor attached.
        """
        from .confine import confine_with_a_listener

        listener = confine_with_a_listener(program, seccomp_number)
        if isinstance(listener, str):
            return listener
        rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.to_bytes(4, sys.byteorder)
        self.channel.sendmsg([marshal.dumps(("", True))], [rights])
        os.close(listener)
        return None

    def spawn(self, container: tuple[bytes, str] | None) -> tuple[int, int, int] | None:
        """Forks a new worker from this process.

        The parent sends no answer. The new worker answers, on the socket that the supervisor sent with this request.
        """
        self.reap(-1)
        if os.fork():
            self._close_received()
            return None
        self._take_channel(CHANNELS[0])
        # The worker enters its working folder again, because the previous schedule may have replaced the folder that it
        # inherited. It does so at once, because the new schedule may remove the folder.
        self.chdir(process.setup["folder"])
        return self.begin(container)

    def reap(self, pid: int) -> int:
        """Waits for the given child and returns its exit status.

        With a PID of -1, reaps all children that have ended.
        """
        try:
            if pid > 0:
                return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            pass
        return 0

    def begin(self, container: tuple[bytes, str] | None = None) -> tuple[int, int, int]:
        """Turns this process into a worker, and returns the IDs by which it introduces itself to the supervisor.

        For a worker in a simulated container, `container` has a seccomp filter and a host name. The filter lets the
        tracer answer the system calls that ask for the worker's identity.
        """
        process.pid = self.tid = _thread.get_native_id()
        if os.getpgrp() != process.pid:
            os.setpgid(0, 0)
        if process.setup["untraced"]:
            from .confine import die_with_the_parent

            die_with_the_parent()
        if container:
            self._enter_container(*container)
        if process.loaded is None:
            self.load(process.setup["request"])
        return self._greeting()

    def become_a_driver(self, path: str) -> None:
        assert process.loaded
        process.loaded.target(path, *self.received)

    def fork(self) -> Any:
        """Forks a new worker from this worker, through an intermediate process that exits at once.

        As with a daemon, the double fork orphans the child. The supervisor adopts it, and can reap it whatever the
        parent worker is doing.
        """
        middle = os.fork()
        if middle:
            self._close_received()
            try:  # noqa: SIM105
                os.waitpid(middle, 0)
            except ChildProcessError:
                pass
            return True
        middle = os.getpid()
        if os.fork():
            os._exit(0)
        # A worker with no tracer has the kernel kill it when its parent dies. It must not arrange that until the
        # intermediate process of the double fork has exited, or that exit would kill it.
        if process.setup["untraced"]:
            from .confine import wait_for_the_end_of

            wait_for_the_end_of(middle)
        self._take_channel(CHANNELS[0])
        os.closerange(CHANNELS[1], CHANNELS[1] + 1)
        # The inherited event loop shares its epoll set with the parent, so the child neither uses nor frees it.
        process.retired.append(self.waiter)
        self.waiter = Waiter()
        return self.begin()

    def add_thread(self) -> bool:
        """Starts the worker's second thread, which takes its orders from the socket that came with this order."""
        import threading

        def run() -> None:
            loop = OrderLoop(1)
            loop.channel.send(marshal.dumps((loop._greeting(), True)))
            loop.serve()

        self._take_channel(CHANNELS[1])
        threading.Thread(target=run, daemon=True).start()
        return True

    def call(
        self,
        kind: str,
        resource: str,
        slot: int,
        path: str,
        shared: bool,
        line: int,
        fault: str,
        cancel_at: int,
        body_raises: bool,
    ) -> tuple[Any, ...]:
        """Makes one call, such as an acquire, on a lock object, and returns what `Adapter.perform` returns.

        `resource` names what the lock protects, and `slot` is 0 or 1 for the worker's first or second lock object for
        it. If `line` is not 0, the tracer can pause the call before the `line`-th source line that it runs. `fault`
        names the fault that the tracer will inject, if any. If `cancel_at` is not 0, the call is cancelled at its
        `cancel_at`-th await.
        """
        self.waiter.awaits, self.waiter.cancel_at, self.waiter.caller = 0, cancel_at, (resource, slot)
        assert process.loaded
        lock = process.locks.get((resource, slot))
        if lock is None or (kind == "acquire" and lock.path != path):
            process.retired.append(lock)
            lock = process.locks[resource, slot] = Adapter(process.loaded, process.setup, path)
        if fault in ("interrupt", "cancel") and not self.thread:
            from .interrupts import expect_interrupt

            expect_interrupt(self.waiter, cancels=fault == "cancel")
        if line and not self.lines:
            from .lines import Lines

            self.lines = Lines()
        if self.lines:
            self.lines.follow(line)
        if kind == "release" and process.setup["exits"]:
            del lock
            self.exit(has_descriptors=True)
        answer = lock.perform(kind, shared, self.thread, self.waiter, body_raises=body_raises)
        self.waiter.program = getattr(lock.lock, "lockfuzz_ended", -1) if process.setup["request"]["ready"] else -1
        return answer

    def operate(self, number: int, path: str, worker: str) -> tuple[Any, ...]:
        """Runs one of the functions or commands that `lockfuzz race` tests against each other, chosen by its index."""
        assert process.loaded
        if self.lines:
            self.lines.follow()
        answer: tuple[Any, ...] = process.loaded.target(number, path, worker, self.waiter, process.setup["busy"])
        return answer

    def look(self, path: str) -> tuple[str, str]:
        """Runs the user's `observe`, which reads the state that the operations of `lockfuzz race` have left.

        Returns the name of the file that has its result, and its error message if any.
        """
        assert process.loaded
        answer: tuple[str, str] = process.loaded.target.observe(path, self.waiter)
        return answer

    def count_lines(self) -> int:
        return self.lines.count if self.lines else 0

    def count_awaits(self) -> int:
        return self.waiter.awaits

    def has_imported_from(self, folder: str) -> bool:
        files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        return any(str(file).startswith(folder + "/") for file in files)

    def verify(self, path: str, done: int, begun: int) -> str:
        from .extras import verify

        assert process.loaded
        return verify(process.loaded.target, self.waiter, path, done, begun)

    def invoke(self, resource: str, path: str, request: bytes) -> tuple[str, bytes, str]:
        """Calls a method of this worker's lock object, for a rule of a user's `LockMachine`."""
        from .extras import invoke

        assert process.loaded
        adapter = process.locks.setdefault((resource, 0), Adapter(process.loaded, process.setup, path))
        holds = adapter.holds[0]
        return invoke(lambda: holds[-1][0] if holds else adapter.lock_object(self.waiter), self.waiter, request)

    def inspect(self, path: str) -> tuple[Any, ...]:
        from .shapes import inspect_lock_object

        assert process.loaded
        lock = process.locks["", 0] = Adapter(process.loaded, process.setup, path)
        return inspect_lock_object(lock, self.waiter)

    def peek(self, path: str) -> bool:
        """Opens and closes a file, as unrelated code in the process might. Returns whether the file could be opened."""
        try:
            os.close(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))
        except OSError:
            return False
        return True

    def chdir(self, path: str) -> bool:
        try:
            os.chdir(path)
        except OSError:
            return False
        return True

    def write_output_to(self, path: str) -> bool:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        for number, stream in enumerate((sys.stdout, sys.stderr), 1):
            os.dup2(descriptor, number)
            if reconfigure := getattr(stream, "reconfigure", None):
                reconfigure(line_buffering=True)
        os.close(descriptor)
        return True

    def seed(self, number: int) -> None:
        """Seeds `random`, so that a lock that backs off at random does the same in every run of a schedule."""
        if random := sys.modules.get("random"):
            random.seed(number)

    def modules(self) -> list[str]:
        return list(sys.modules)

    def is_async(self) -> bool:
        return self.waiter.loop is not None

    def collect(self) -> int:
        return gc.collect()

    def exit(self, has_descriptors: bool) -> None:
        """Ends the worker as a Python program ends normally.

        `has_descriptors` says whether the worker may have open file descriptors beyond those that it started with.
        """
        from .exits import run_exit_handlers

        if self.lines:
            self.lines.follow()
        run_exit_handlers()
        if process.quick_exit and not (has_descriptors or self.lines):
            process.quick_exit.exit_if_safe(is_known_to_be=process.setup["exits_quietly"])
        # The lock objects are freed first, as in a real program, while the modules that their finalizers use are still
        # intact.
        process.locks.clear()
        process.retired.clear()
        gc.unfreeze()
        sys.exit(0)

    def _enter_container(self, program: bytes, host_name: str) -> None:
        if platform := sys.modules.get("platform"):
            vars(platform)["_uname_cache"] = None
        if host_name:
            os.environ["HOSTNAME"] = host_name
        self.confine(program)

    def _import(self, names: tuple[str, ...]) -> None:
        """Imports in advance the modules that the target would otherwise import during its first call."""
        if not process.loaded:
            return
        for name in names:
            try:  # noqa: SIM105
                __import__(name)
            except Exception:
                pass

    def _greeting(self) -> tuple[int, int, int]:
        """Starts following source lines if the settings ask for that, and returns this thread's first message.

        The message has the PID, the thread ID, and the address of the buffer with the current source line (or 0).
        """
        if process.setup["lines"]:
            from .lines import Lines

            self.lines = Lines()
            self.lines.follow()
        return process.pid, _thread.get_native_id(), self.lines.address if self.lines else 0

    def _take_channel(self, descriptor: int) -> None:
        """Moves the socket that the supervisor has just sent to this process to the given file descriptor number."""
        os.dup2(self.received[0], descriptor, inheritable=False)
        self._close_received()

    def _close_received(self) -> None:
        # `closerange` is used because the tracer stops a worker at `close`, but not at a `close_range` of one.
        os.closerange(self.received[0], self.received[0] + 1)


def main() -> None:
    for descriptor in (CHANNELS[0], TRACEBACK_DESCRIPTOR):
        os.set_inheritable(descriptor, False)
    faulthandler.register(TRACEBACK_SIGNAL, TRACEBACK_DESCRIPTOR, all_threads=False)
    OrderLoop(0).serve()
