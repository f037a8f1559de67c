"""Takes orders from the supervisor, one at a time for each thread."""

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
    """What the threads of one worker share."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.setup: dict[str, Any] = {}
        self.loaded: Loaded | None = None
        self.locks: dict[tuple[str, int], Adapter] = {}
        # A lock object that was replaced stays alive, so that no finalizer runs unasked.
        self.retired: list[object] = []
        self.quick_exit: QuickExit | None = None


process = Process()


class OrderLoop:
    """One thread of a worker, and its channel."""

    def __init__(self, thread: int) -> None:
        self.thread = thread
        self.channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, CHANNELS[thread])
        self.waiter = Waiter()
        self.received: list[int] = []  # These descriptors came with the latest order that had any.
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
            if _thread.get_native_id() != self.tid:  # the target forked, and its child came back here
                os._exit(0)
            self.channel.send(marshal.dumps((answer, self.waiter.loop is None and self.waiter.program < 0)))

    def load(self, request: dict[str, Any]) -> dict[str, Any]:
        from .loading import load

        process.loaded, facts = load(request)
        self._import(request.get("imports", ()))
        return facts

    def prepare(self, paths: list[str], folder: str) -> str:
        from .loading import prepare

        assert process.loaded
        self.chdir(folder)  # The last schedule may have replaced it.
        return prepare(process.loaded.target, paths)

    def unknown_exceptions(self, names: tuple[str, ...]) -> list[str]:
        known, kinds = set[str](), [BaseException]
        while kinds:
            kind = kinds.pop()
            known |= {kind.__name__, class_name(kind)}
            kinds += type.__subclasses__(kind)
        return [name for name in names if name not in known]

    def configure(self, setup: dict[str, Any], is_a_template: bool) -> bool:
        process.setup = setup
        if setup["untraced"]:
            from . import confine  # noqa: F401 (once here, and not in every worker)
        if setup["work"]:
            from . import extras  # noqa: F401 (likewise)
        self._import(setup["imports"])
        if is_a_template and process.loaded:
            from .exits import QuickExit

            gc.unfreeze()
            process.quick_exit = QuickExit()
        # Frozen objects are never visited again, so a fork copies fewer pages and exits sooner.
        gc.freeze()
        return True

    def confine(self, program: bytes) -> str:
        from .confine import confine

        return confine(program)

    def confine_untraced(self, program: bytes, seccomp_number: int) -> str | None:
        """On success, the answer carries the filter's listener."""
        from .confine import confine_with_a_listener

        listener = confine_with_a_listener(program, seccomp_number)
        if isinstance(listener, str):
            return listener
        rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.to_bytes(4, sys.byteorder)
        self.channel.sendmsg([marshal.dumps(("", True))], [rights])
        os.close(listener)
        return None

    def spawn(self, container: tuple[bytes, str] | None) -> tuple[int, int, int] | None:
        """Fork a worker from this template."""
        self.reap(-1)
        if os.fork():
            self._close_received()
            return None
        self._take_channel(CHANNELS[0])
        self.chdir(process.setup["folder"])  # The last schedule may have replaced it, and this one may remove it.
        return self.begin(container)

    def reap(self, pid: int) -> int:
        try:
            if pid > 0:
                return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            pass
        return 0

    def begin(self, container: tuple[bytes, str] | None = None) -> tuple[int, int, int]:
        """Become a worker. A container is a filter that lets the tracer answer for it, and its host name."""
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
        """Fork as a daemon does, so that the supervisor reaps the child whatever its parent is doing."""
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
        if process.setup["untraced"]:  # Such a worker dies with its parent.
            from .confine import outlive

            outlive(middle)
        self._take_channel(CHANNELS[0])
        os.closerange(CHANNELS[1], CHANNELS[1] + 1)
        process.retired.append(self.waiter)  # The epoll set of its loop is the parent's.
        self.waiter = Waiter()
        return self.begin()

    def add_thread(self) -> bool:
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
        """It is to stop before that line, unless that is 0, and to meet that fault, perhaps at an await."""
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
        """Run an operation of a race."""
        assert process.loaded
        if self.lines:
            self.lines.follow()
        answer: tuple[Any, ...] = process.loaded.target(number, path, worker, self.waiter, process.setup["busy"])
        return answer

    def look(self, path: str) -> tuple[str, str]:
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
        from .extras import invoke

        assert process.loaded
        adapter = process.locks.setdefault((resource, 0), Adapter(process.loaded, process.setup, path))
        holds = adapter.holds[0]
        return invoke(lambda: holds[-1][0] if holds else adapter.lock_object(self.waiter), self.waiter, request)

    def inspect(self, path: str) -> tuple[Any, ...]:
        from .shapes import inspect_product

        assert process.loaded
        lock = process.locks["", 0] = Adapter(process.loaded, process.setup, path)
        return inspect_product(lock, self.waiter)

    def peek(self, path: str) -> bool:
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
        """A lock that backs off at random then does the same in every run of a schedule."""
        if random := sys.modules.get("random"):
            random.seed(number)

    def modules(self) -> list[str]:
        return list(sys.modules)

    def is_async(self) -> bool:
        return self.waiter.loop is not None

    def collect(self) -> int:
        return gc.collect()

    def exit(self, has_descriptors: bool) -> None:
        from .exits import run_exit_handlers

        if self.lines:
            self.lines.follow()
        run_exit_handlers()
        if process.quick_exit and not (has_descriptors or self.lines):
            process.quick_exit.take_if_it_is_the_same()
        # A program's own objects are freed while the modules that their finalizers use are still whole.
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
        """Now, what the target would import in its first call."""
        for name in names if process.loaded else ():
            try:  # noqa: SIM105
                __import__(name)
            except Exception:
                pass

    def _greeting(self) -> tuple[int, int, int]:
        if process.setup["lines"]:
            from .lines import Lines

            self.lines = Lines()
            self.lines.follow()
        return process.pid, _thread.get_native_id(), self.lines.address if self.lines else 0

    def _take_channel(self, descriptor: int) -> None:
        os.dup2(self.received[0], descriptor, inheritable=False)
        self._close_received()

    def _close_received(self) -> None:
        os.closerange(self.received[0], self.received[0] + 1)  # unlike close, not a traced call


def main() -> None:
    for descriptor in (CHANNELS[0], TRACEBACK_DESCRIPTOR):
        os.set_inheritable(descriptor, False)
    faulthandler.register(TRACEBACK_SIGNAL, TRACEBACK_DESCRIPTOR, all_threads=False)
    OrderLoop(0).serve()
