"""Applies the rulings to every process of the run, with the tracer or without it."""

import errno
import shlex
from collections.abc import Sequence

from lockfuzz.data.history import BlindSpot
from lockfuzz.world.blind_spots import BlindSpots
from lockfuzz.world.confinement.files import OutsideFiles
from lockfuzz.world.confinement.network import Network
from lockfuzz.world.confinement.refusal import Refusals
from lockfuzz.world.confinement.ruling import Ruling, script_for
from lockfuzz.world.confinement.signals import addressee_in, answer_for_a_stranger, signal_in
from lockfuzz.world.kernel import procfs
from lockfuzz.world.kernel.syscalls import BY_NUMBER, KEEP_TO_THE_RUN, NAMES, blind_spot_of
from lockfuzz.world.paths import locate
from lockfuzz.world.sandbox import Sandbox
from lockfuzz.world.source_lines import SourceLines
from lockfuzz.world.tasks import Entry, Script, Task

_UNREADABLE = BlindSpot("a process whose memory lockfuzz may not read", outlasts=True)


class Guard:
    def __init__(self, sandbox: Sandbox, private: Sequence[str], allow: Sequence[str]) -> None:
        """`allow` has absolute paths, and addresses such as HOST:PORT."""
        self.source_lines = SourceLines(f"{sandbox.scratch}/traceback")
        self.blind_spots = BlindSpots(self.source_lines)
        self.refusals = Refusals(self.source_lines)
        self.files = OutsideFiles(sandbox, self.refusals, private, [each for each in allow if each.startswith("/")])
        self.network = Network(self.files, [each for each in allow if not each.startswith("/")], self.blind_spots)
        self.can_trace = True
        self.has_needed_the_tracer = False  # The target has made a call that is denied unless it is traced.
        self._sandbox = sandbox

    def rule_on(self, tid: int, entry: Entry) -> Ruling | None:
        """For a call that no schedule records. Returns None if it may go ahead."""
        spec, arguments = BY_NUMBER.get(entry[0]), entry[1:]
        if spec is None:
            self.blind_spots.note(blind_spot_of(entry[0]), NAMES.get(entry[0], ""), tid)
            if NAMES.get(entry[0]) in KEEP_TO_THE_RUN:
                return None
            return Ruling(-errno.EPERM if entry[0] in NAMES else -errno.ENOSYS)
        if spec.name == "fsync" and self._sandbox.contains(locate(tid, spec.files[0], arguments).path):
            return Ruling(0)  # It would only make `prepare` slow.
        if spec.family in ("file", "path"):
            return self.files.rule_on(tid, spec, arguments, [locate(tid, place, arguments) for place in spec.files])
        if spec.family in ("socket", "send"):
            return self.network.rule_on(tid, spec, arguments)
        if signal_in(spec, arguments):
            own = procfs.process_of(tid)
            if (pid := addressee_in(tid, own, spec, arguments)) != own:
                self.has_needed_the_tracer = True
                return Ruling(answer_for_a_stranger(pid))
        return None

    def intercept(self, task: Task, entry: Entry) -> Script | None:
        """The tracer's script for a call that no schedule records, as in an import or a `prepare`."""
        ruling = self.rule_on(task.tid, entry)
        return ruling and script_for(task.tid, ruling, entry[1:], is_exec="execve" in NAMES.get(entry[0], ""))

    def answer_untraced(self, tid: int, entry: Entry) -> int | None:
        """The result for a call of a process that has no tracer, or None to let it go ahead."""
        try:
            ruling = self.rule_on(tid, entry)
        except PermissionError:
            return self.answer_unreadable(entry)
        if ruling is None or ruling.result is not None:
            return ruling.result if ruling else None
        self.has_needed_the_tracer = True
        path = next((value for _, value in ruling.arguments if isinstance(value, bytes) and b"/" in value), b"")
        if self.can_trace or BY_NUMBER[entry[0]].name == "connect":
            return -errno.EACCES
        shown = self._sandbox.name_outside(path.strip(b"\1\0").decode(errors="replace"))
        advice = (
            "Only the tracer can give it a file in the sandbox instead, and tracing is denied here."
            f" If the file has no part in the lock and may really be changed, pass --allow {shlex.quote(shown)}."
        )
        return self.refusals.refuse(tid, f"write to {shown}, which is outside the sandbox", advice).result

    def answer_unreadable(self, entry: Entry) -> int | None:
        """The same, for a process whose memory is closed to us, so that the call could mean any file."""
        self.blind_spots.note(_UNREADABLE)
        spec = BY_NUMBER.get(entry[0])
        can_do_harm = spec is None or spec.family == "socket" or any(path is not None for _, path in spec.files)
        return -errno.EACCES if can_do_harm and not self.files.allows("") else None
