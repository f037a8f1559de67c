"""Applies the rules of confinement to every process of the run, whether it is traced or not."""

import errno
from collections.abc import Sequence

from lockfuzz.data.history import BlindSpot
from lockfuzz.data.words import for_a_shell
from lockfuzz.world.confinement.file_rules import FileRules
from lockfuzz.world.confinement.files import OutsideFiles
from lockfuzz.world.confinement.network import Network
from lockfuzz.world.confinement.processes import Aim, aim_of, rule_on_a_change_of
from lockfuzz.world.confinement.refusal import Refusals
from lockfuzz.world.confinement.ruling import Ruling, script_for
from lockfuzz.world.confinement.signals import addressee_in, answer_for_an_outside_process, signal_in
from lockfuzz.world.kernel import procfs
from lockfuzz.world.kernel.syscalls import BY_NUMBER, DENIED, KEEP_TO_THE_RUN, NAMES, blind_spot_of
from lockfuzz.world.sandbox.sandbox import Sandbox
from lockfuzz.world.state.paths import locate
from lockfuzz.world.state.tasks import Entry, Script, Task
from lockfuzz.world.watching.blind_spots import BlindSpots
from lockfuzz.world.watching.source_lines import SourceLines

_UNREADABLE = BlindSpot("a process whose memory lockfuzz may not read", outlasts=True)


class Guard:
    """Decides whether a system call may go ahead, so that the target changes nothing outside the run."""

    def __init__(self, sandbox: Sandbox, private: Sequence[str], allow: Sequence[str]) -> None:
        """`private` has the paths given with --private. `allow` has absolute paths, and addresses such as HOST:PORT."""
        self.source_lines = SourceLines(f"{sandbox.scratch}/traceback")
        self.blind_spots = BlindSpots(self.source_lines)
        self.refusals = Refusals(self.source_lines)
        rules = FileRules(sandbox, self.refusals, [each for each in allow if each.startswith("/")])
        self.files = OutsideFiles(sandbox, rules, private)
        addresses = [each for each in allow if not each.startswith("/")]
        self.network = Network(self.files, rules, addresses, self.blind_spots)
        self._sandbox = sandbox

    def rule_on(self, tid: int, entry: Entry) -> Ruling | None:
        """Decides on a call that is only confined, and never paused or recorded. Returns None to allow it."""
        spec, arguments = BY_NUMBER.get(entry[0]), entry[1:]
        if (name := NAMES.get(entry[0], "")) in DENIED:
            self.blind_spots.denied.add(name)
            return Ruling(-errno.EPERM)
        if spec is None:
            self.blind_spots.note(blind_spot_of(entry[0]), name, tid)
            if name in KEEP_TO_THE_RUN:
                return None
            return Ruling(-errno.EPERM if name else -errno.ENOSYS)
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
                return Ruling(answer_for_an_outside_process(pid))
        return None

    def intercept(self, task: Task, entry: Entry) -> Script | None:
        """Returns the handler that confines a call outside any schedule's control, as during an import."""
        ruling = self.rule_on(task.tid, entry)
        return ruling and script_for(task.tid, ruling, entry[1:], is_exec="execve" in NAMES.get(entry[0], ""))

    def answer_untraced(self, tid: int, entry: Entry) -> int | None:
        """Returns the call's result, or None to allow it. Only a tracer can redirect a call, so such a call fails."""
        try:
            ruling = self.rule_on(tid, entry)
        except PermissionError:
            return self.answer_unreadable(tid, entry)
        if ruling is None or ruling.result is not None:
            return ruling.result if ruling else None
        path = next((value for _, value in ruling.arguments if isinstance(value, bytes) and b"/" in value), b"")
        if BY_NUMBER[entry[0]].name == "connect":
            return -errno.EACCES
        # The path may be part of a socket address, which starts with the two bytes of AF_UNIX.
        shown = self._sandbox.name_outside(path.strip(b"\1\0").decode(errors="replace"))
        advice = (
            "Only the tracer can give it a file in the sandbox instead, and tracing is denied here."
            f" If the file has no part in the lock and may really be changed, pass --allow {for_a_shell(shown)}."
        )
        return self.refusals.refuse(tid, f"write to {shown}, which is outside the sandbox", advice).result

    def answer_unreadable(self, tid: int, entry: Entry) -> int | None:
        """Decides on a call of a process whose memory cannot be read. Returns an error, or None to allow it.

        Nobody can tell where its paths and addresses lead, so each call that takes one fails, except with `--allow /`.
        """
        self.blind_spots.note(_UNREADABLE)
        spec, arguments = BY_NUMBER.get(entry[0]), entry[1:]
        if self.files.allows(""):
            return None
        if spec is None or spec.family == "socket" or spec.name == "ioctl":
            return -errno.EACCES
        if any(path_at is not None for _, path_at in spec.files):
            return -errno.EACCES
        try:
            aim = aim_of(tid, spec, arguments)
        except PermissionError:
            return -errno.EACCES
        if signal_in(spec, arguments):
            aim = Aim(addressee_in(tid, procfs.process_of(tid), spec, arguments))
        ruling = aim and rule_on_a_change_of(aim.pid)
        return ruling.result if ruling else None
