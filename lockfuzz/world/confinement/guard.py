"""Applies the rules of confinement to every process of the run, whether it is traced or not."""

import errno
from collections.abc import Sequence

from lockfuzz.data.history import BlindSpot
from lockfuzz.data.words import for_a_shell
from lockfuzz.world.blind_spots import BlindSpots
from lockfuzz.world.confinement.files import OutsideFiles
from lockfuzz.world.confinement.network import Network
from lockfuzz.world.confinement.processes import Aim, aim_of, rule_on_a_change_of
from lockfuzz.world.confinement.refusal import Refusals
from lockfuzz.world.confinement.ruling import Ruling, script_for
from lockfuzz.world.confinement.signals import addressee_in, answer_for_an_outside_process, signal_in
from lockfuzz.world.kernel import procfs
from lockfuzz.world.kernel.syscalls import BY_NUMBER, DENIED, KEEP_TO_THE_RUN, NAMES, blind_spot_of
from lockfuzz.world.paths import locate
from lockfuzz.world.sandbox import Sandbox
from lockfuzz.world.source_lines import SourceLines
from lockfuzz.world.tasks import Entry, Script, Task

_UNREADABLE = BlindSpot("a process whose memory lockfuzz may not read", outlasts=True)


class Guard:
    """Decides whether a system call may go ahead, so that the target changes nothing outside the run."""

    def __init__(self, sandbox: Sandbox, private: Sequence[str], allow: Sequence[str]) -> None:
        """`private` has the paths given with --private. `allow` has absolute paths, and addresses such as HOST:PORT."""
        self.source_lines = SourceLines(f"{sandbox.scratch}/traceback")
        self.blind_spots = BlindSpots(self.source_lines)
        self.refusals = Refusals(self.source_lines)
        self.files = OutsideFiles(sandbox, self.refusals, private, [each for each in allow if each.startswith("/")])
        self.network = Network(self.files, [each for each in allow if not each.startswith("/")], self.blind_spots)
        self.can_trace = True
        # This turns True once the target makes a system call that lockfuzz can let succeed only under the tracer, such
        # as sending a signal to another process.
        self.has_needed_the_tracer = False
        self._sandbox = sandbox

    def rule_on(self, tid: int, entry: Entry) -> Ruling | None:
        """Decides on a system call that is only confined, and never paused or recorded, such as one during an import.

        Returns the result or the changed arguments to give the call, or None if the call may go ahead as it is.
        """
        spec, arguments = BY_NUMBER.get(entry[0]), entry[1:]
        if (name := NAMES.get(entry[0])) in DENIED:
            self.blind_spots.denied.add(name)
            return Ruling(-errno.EPERM)
        if spec is None:
            self.blind_spots.note(blind_spot_of(entry[0]), NAMES.get(entry[0], ""), tid)
            if NAMES.get(entry[0]) in KEEP_TO_THE_RUN:
                return None
            return Ruling(-errno.EPERM if entry[0] in NAMES else -errno.ENOSYS)
        if aim := aim_of(tid, spec, arguments):
            return rule_on_a_change_of(aim.pid)
        if spec.name == "fsync" and self._sandbox.contains(locate(tid, spec.files[0], arguments).path):
            # Report success without syncing, since a real fsync would only slow down the target's setup.
            return Ruling(0)
        if spec.family in ("file", "path"):
            return self.files.rule_on(tid, spec, arguments, [locate(tid, each, arguments) for each in spec.files])
        if spec.family in ("socket", "send"):
            return self.network.rule_on(tid, spec, arguments)
        if signal_in(spec, arguments):
            own = procfs.process_of(tid)
            if (pid := addressee_in(tid, own, spec, arguments)) != own:
                self.has_needed_the_tracer = True
                return Ruling(answer_for_an_outside_process(pid))
        return None

    def intercept(self, task: Task, entry: Entry) -> Script | None:
        """Returns the handler that confines a system call made outside any schedule's control, as during an import.

        Returns None if the call may go ahead as it is.
        """
        ruling = self.rule_on(task.tid, entry)
        return ruling and script_for(task.tid, ruling, entry[1:], is_exec="execve" in NAMES.get(entry[0], ""))

    def answer_untraced(self, tid: int, entry: Entry) -> int | None:
        """Decides on a system call of a process that has no tracer. Returns the result to give it, or None to allow it.

        Only a tracer can change a call's arguments, so a call whose path or address would have to be redirected fails
        with EACCES.
        """
        try:
            ruling = self.rule_on(tid, entry)
        except PermissionError:
            return self.answer_unreadable(tid, entry)
        if ruling is None or ruling.result is not None:
            return ruling.result if ruling else None
        self.has_needed_the_tracer = True
        path = next((value for _, value in ruling.arguments if isinstance(value, bytes) and b"/" in value), b"")
        if self.can_trace or BY_NUMBER[entry[0]].name == "connect":
            return -errno.EACCES
        # The path may be part of a socket address, which starts with the two bytes of AF_UNIX.
        shown = self._sandbox.name_outside(path.strip(b"\1\0").decode(errors="replace"))
        advice = (
            "Only the tracer can give it a file in the sandbox instead, and tracing is denied here."
            f" If the file has no part in the lock and may really be changed, pass --allow {for_a_shell(shown)}."
        )
        return self.refusals.refuse(tid, f"write to {shown}, which is outside the sandbox", advice).result

    def answer_unreadable(self, tid: int, entry: Entry) -> int | None:
        """Decides on a system call of a process whose memory cannot be read. Returns an error, or None to allow it.

        The supervisor cannot tell where a path or a socket address leads without reading it. So a file call that takes
        a path fails with EACCES, as do bind, connect, listen, ioctl and any call that lockfuzz does not support.
        Nothing fails if the user has passed `--allow /`.
        """
        self.blind_spots.note(_UNREADABLE)
        spec, arguments = BY_NUMBER.get(entry[0]), entry[1:]
        if self.files.allows(""):
            return None
        if (
            spec is None
            or spec.family == "socket"
            or spec.name == "ioctl"
            or any(at is not None for _, at in spec.files)
        ):
            return -errno.EACCES
        try:
            aim = aim_of(tid, spec, arguments)
        except PermissionError:
            return -errno.EACCES
        if signal_in(spec, arguments):
            aim = Aim(addressee_in(tid, procfs.process_of(tid), spec, arguments))
        ruling = aim and rule_on_a_change_of(aim.pid)
        return ruling.result if ruling else None
