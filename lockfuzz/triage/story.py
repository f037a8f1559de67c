"""The questions that advice asks of a history."""

from collections import defaultdict

from lockfuzz.data.history import BACKGROUND, Syscall
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.state import CALL_KINDS

_REMOVALS = ("unlink", "rmdir", "rename")
_CLAIMS = ("flock", "fcntl", "mkdir", "link", "symlink", "bind", "send")


class Story:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.hazards = case.hazards
        self.two_holders = case.code == "one-holder"
        self.stuck = case.code == "frees-up"
        self.loses_data = case.code in ("guarded-data", "serializable")
        self.kinds = [event.action.kind for event in case.history]
        self.final_locks = case.history[-1].locks
        self.lock_kinds = {lock.kind for event in case.history for lock in event.locks}
        self.on_two_inodes = len({lock.inode for lock in self.final_locks}) > 1
        self.children = {event.action.child for event in case.history}
        # Each system call, with the kind of call or step that its worker was in.
        self.calls: list[tuple[str, Syscall]] = []
        doing: dict[str, str] = {}
        for event in case.history:
            action = event.action
            if action.kind in (*CALL_KINDS, "exit", "crash"):
                doing[action.worker] = CALL_KINDS.get(action.kind, "exit")
            self.calls += [(doing.get(syscall.worker, ""), syscall) for syscall in event.syscalls]

    def _inodes_of(self, *names: str) -> set[int]:
        return {each.inode for _, each in self.calls if each.name in names}

    def was_told(self, truth: str, *names: str) -> bool:
        """Whether one of these system calls got an answer that only NFS gives, for this reason."""
        return any(truth in each.truth and (not names or each.name in names) for _, each in self.calls)

    @property
    def lost_writes(self) -> set[str]:
        """The kinds of system call that a power cut has undone."""
        return {each.name for event in self.case.history for each in event.lost_writes}

    def removes(self, *during: str) -> list[Syscall]:
        return [each for kind, each in self.calls if kind in during and each.name in _REMOVALS and each.result == "ok"]

    def removes_a_rivals(self, *during: str) -> bool:
        """Whether a worker removes a file that a living rival was the last to write."""
        dead = {death.worker for event in self.case.history for death in event.deaths}
        removals, writers = self.removes(*during), {}
        for _, each in self.calls:
            if each.writes and each.name not in (*_REMOVALS, "utime"):
                writers[each.inode] = each.worker
            elif each in removals and writers.get(each.inode, each.worker) not in (each.worker, *dead):
                return True
        return False

    @property
    def creates_what_it_missed(self) -> bool:
        """Whether two workers each find no such file, and then make it."""
        missed, makers = set(), defaultdict(set)
        for _, each in self.calls:
            if each.result == "ENOENT":
                missed.add((each.worker, each.file))
            elif each.result == "ok":
                made = each.detail.removeprefix("to ") if each.name == "rename" else each.file
                is_careless = each.name == "rename" or ("O_CREAT" in each.detail and "O_EXCL" not in each.detail)
                if is_careless and (each.worker, made) in missed:
                    makers[made].add(each.worker)
        return any(len(workers) > 1 for workers in makers.values())

    @property
    def overwrites_an_empty_marker(self) -> bool:
        """Whether a worker finds nothing in a rival's file, and makes it its own."""
        reads = {(each.worker, each.inode): each.result for _, each in reversed(self.calls) if each.name == "read"}
        emptied = ((each.worker, each.inode) for _, each in self.calls if "O_TRUNC" in each.detail)
        return not self.lock_kinds and any(reads.get(each) == "0 bytes" for each in emptied)

    @property
    def dead_workers_file_stays(self) -> bool:
        dead = {death.worker for event in self.case.history for death in event.deaths}
        made = {each.inode for _, each in self.calls if each.worker in dead and each.writes}
        is_untraced = not self.calls and bool(self.case.history[-1].files)
        return is_untraced or any(file.inode in made for file in self.case.history[-1].files)

    def has(self, name: str, detail: str = "") -> bool:
        return any(each.name == name and detail in each.detail for _, each in self.calls)

    @property
    def paused_before_writing(self) -> bool:
        return any(r.at and r.at.syscall == "write" for event in self.case.history for r in event.replies)

    @property
    def child_has_it(self) -> bool:
        return any(lock.worker in self.children for lock in self.final_locks)

    @property
    def child_let_go(self) -> bool:
        by_child = (each for _, each in self.calls if each.worker in self.children)
        return any("LOCK_UN" in each.detail or each.name in _REMOVALS for each in by_child)

    @property
    def misses_what_it_removes(self) -> bool:
        return any(
            kind == "release" and each.name in _REMOVALS and each.result == "ENOENT" for kind, each in self.calls
        )

    @property
    def background_was_failed(self) -> bool:
        return any(each.injected and each.thread == BACKGROUND for _, each in self.calls)

    def met(self, fault: str, during: str) -> bool:
        return any(kind == during and each.fault == fault for kind, each in self.calls)

    @property
    def fails_to_start_a_thread(self) -> bool:
        return any(each.name == "thread" and each.injected for _, each in self.calls)

    def paused_before_sending(self, *commands: str) -> bool:
        points = (reply.at for event in self.case.history for reply in event.replies if reply.at)
        return any(point.syscall == "send" and point.file in commands for point in points)

    def sends(self, during: str, *commands: str) -> bool:
        return any(kind == during and each.name == "send" and each.file in commands for kind, each in self.calls)

    @property
    def reads_what_is_unfinished(self) -> bool:
        """Whether an operation is paused in a write to a file, and another then reads that file and never writes it."""
        points = [reply.at for event in self.case.history for reply in event.replies if reply.at]
        unfinished = {point.file for point in points if point.syscall == "write"}
        readers = {
            (each.worker, each.file) for _, each in self.calls if each.name == "read" and each.file in unfinished
        }
        last = self.case.history[-1].action.worker
        writers = {(each.worker, each.file) for each in self.case.history[-1].syscalls if each.name == "write"}
        return any(worker == last for worker, _ in readers - writers)

    @property
    def takes_no_lock(self) -> bool:
        return not any(each.name in _CLAIMS or "O_EXCL" in each.detail for _, each in self.calls)

    @property
    def replaces_what_it_locks(self) -> bool:
        locked = {f"to {each.file}" for _, each in self.calls if each.name in ("flock", "fcntl")}
        return any(each.name == "rename" and each.detail in locked for _, each in self.calls)

    @property
    def writes_after_unlocking(self) -> bool:
        """Within one call, whether or not that write was reached."""
        locked = self._inodes_of("flock", "fcntl")
        for event in self.case.history:
            # A lock that outlives a close has other descriptors, as in a shell's children, so no close tells its end.
            closed = {(each.worker, each.inode) for each in event.syscalls if each.name == "close"}
            locked -= {lock.inode for lock in event.locks if (lock.worker, lock.inode) in closed}
        has_unlocked: set[str] = set()
        for event in self.case.history:
            if event.action.kind in CALL_KINDS:
                has_unlocked.discard(event.action.worker)
            for each in event.syscalls:
                if each.name == "write" and each.worker in has_unlocked:
                    return True
                closes_it = each.name == "close" and each.inode in locked
                removes_it = each in self.removes("release") and each.name != "rename"
                if "LOCK_UN" in each.detail or "F_UNLCK" in each.detail or closes_it or removes_it:
                    has_unlocked.add(each.worker)
            if any(r.at and r.at.syscall == "write" and r.worker in has_unlocked for r in event.replies):
                return True
        return False

    @property
    def leaves_a_file_empty(self) -> bool:
        """Whether a data file that `work` has emptied is still empty at a death, or at the end."""
        works = (each for kind, each in self.calls if kind == "work")
        emptied = {each.inode for each in works if each.name == "truncate" or "O_TRUNC" in each.detail}
        only_locked = self._inodes_of("flock", "fcntl") - self._inodes_of("read", "write")
        emptied -= only_locked
        last_states = (event for event in self.case.history if event.deaths or event is self.case.history[-1])
        return any(file.empty and file.inode in emptied for event in last_states for file in event.files)

    @property
    def leaves_an_empty_marker(self) -> bool:
        made = {each.inode for _, each in self.calls if "O_EXCL" in each.detail and each.result == "ok"}
        return any(file.empty and file.inode in made for file in self.case.history[-1].files)

    @property
    def reads_an_empty_file(self) -> bool:
        return any(each.name == "read" and each.result == "0 bytes" for each in self.case.history[-1].syscalls)

    @property
    def loser_writes(self) -> bool:
        last = self.case.history[-1]
        refused = {reply.worker for reply in last.replies if reply.names == reply.worker}
        return any(each.name == "write" and each.worker in refused for each in last.syscalls)

    @property
    def resources_share_a_file(self) -> bool:
        used: defaultdict[str, set[str]] = defaultdict(set)
        for event in self.case.history:
            used[event.action.resource] |= {each.file for each in event.syscalls if each.name in (*_CLAIMS, "open")}
        return len(used) > 1 and bool(set.intersection(*used.values()))

    @property
    def opens_more_than_it_closes(self) -> bool:
        last = [each.name for each in self.case.history[-1].syscalls if each.result == "ok"]
        return last.count("open") > last.count("close")
