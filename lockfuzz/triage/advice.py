"""Why a lock broke and how to mend it, read from the history. Where no pattern fits, there is no advice."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from lockfuzz.data.history import Syscall
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.model import CALL_KINDS

_REMOVALS = ("unlink", "rmdir", "rename")


class _Story:
    """The questions that the patterns ask."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.hazards = case.hazards
        self.two_holders = case.code == "one-holder"
        self.stuck = case.code == "frees-up"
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

    def removes(self, *during: str) -> list[Syscall]:
        return [each for kind, each in self.calls if kind in during and each.name in _REMOVALS and each.result == "ok"]

    def removes_a_rivals(self, *during: str) -> bool:
        """Whether a worker removes a file that a living rival was the last to write."""
        dead = {death.worker for event in self.case.history for death in event.deaths}
        removals, writers = self.removes(*during), {}
        for _, each in self.calls:
            if each.writes and each.name not in _REMOVALS:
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


@dataclass(frozen=True)
class Advice:
    fits: Callable[[_Story], object]
    why: str
    fix: str


ADVICE = {
    "deleted-under-holder": Advice(
        lambda s: s.two_holders and s.hazards == {"unlink"} and s.on_two_inodes,
        "the lock belongs to the file, and the path now names a different file.",
        "never delete a live lock file, or lock something that cannot be deleted.",
    ),
    "marker-deleted": Advice(
        lambda s: s.two_holders and s.hazards == {"unlink"} and not s.lock_kinds,
        "the file's existence is the lock, so deleting it frees the lock behind the holder's back.",
        "never delete a live lock file, or take a kernel lock on something that cannot be deleted.",
    ),
    "release-unlinks": Advice(
        lambda s: s.two_holders and s.hazards <= {"pause"} and s.on_two_inodes and s.removes("release"),
        "release deletes the file, so one contender locks the deleted file while another locks a new one.",
        "leave the file in place. Or delete it before unlocking, and after locking check that the path still names it.",
    ),
    "loser-cleans-up": Advice(
        lambda s: s.two_holders and not s.hazards and s.removes_a_rivals("exit"),
        "a process that does not hold the lock deletes the holder's file as it exits.",
        "clean up only what this process has acquired.",
    ),
    "stale-marker-race": Advice(
        lambda s: (
            s.two_holders
            and s.hazards == {"crash", "pause"}
            and s.removes_a_rivals("acquire")
            and not s.paused_before_writing
        ),
        "a contender judges the marker stale, and by the time it removes it, the marker is a live successor's.",
        "judge and remove the marker under a kernel lock, or use the kernel lock alone.",
    ),
    "empty-marker": Advice(
        lambda s: (
            s.two_holders
            and s.hazards <= {"pause", "clock"}
            and s.paused_before_writing
            and s.removes_a_rivals("acquire")
        ),
        "the marker is empty between its creation and its first write, and a contender takes that for stale.",
        "write the record to a temporary file, then link that into place.",
    ),
    "check-then-create": Advice(
        lambda s: (
            s.two_holders
            and s.hazards == {"pause"}
            and not s.lock_kinds
            and not s.removes_a_rivals("acquire", "release")
            and "release" not in s.kinds
            and s.creates_what_it_missed
        ),
        "both see that there is no file, and then both create it.",
        "make the check and the creation one step: O_CREAT | O_EXCL, link or mkdir.",
    ),
    "dead-holders-marker": Advice(
        lambda s: s.stuck and s.hazards == {"crash"} and not s.lock_kinds and s.dead_workers_file_stays,
        "the holder died, and nothing removes its marker.",
        "use a kernel lock, which dies with its process.",
    ),
    "recycled-pid": Advice(
        lambda s: s.stuck and "pid-reuse" in s.hazards,
        "the recorded PID is alive, but it is no longer the holder's.",
        "record the process's start time beside its PID and compare both, or use a kernel lock.",
    ),
    "fork-during-release": Advice(
        lambda s: s.stuck and s.hazards == {"fork", "pause", "thread"} and s.child_has_it,
        "one thread forks while another is releasing, so the child keeps a descriptor that it no longer knows of.",
        "release under a mutex, and have os.register_at_fork take that mutex before a fork.",
    ),
    "inherited-descriptor": Advice(
        lambda s: s.stuck and "fork" in s.hazards and s.child_has_it,
        "the child inherited the descriptor, and the lock lives as long as any copy of it.",
        "close the descriptor in the child, with os.register_at_fork.",
    ),
    "child-unlocks": Advice(
        lambda s: s.two_holders and s.hazards == {"fork"} and s.child_let_go,
        "the child inherited the lock object, and its release or exit frees the parent's lock.",
        "remember which PID acquired, and in any other process only close the descriptor.",
    ),
    "record-lock-dropped": Advice(
        lambda s: s.two_holders and s.hazards == {"same-process"} and s.lock_kinds == {"POSIX"} and "peek" in s.kinds,
        "closing any descriptor of a file drops all of the process's record locks (fcntl, lockf) on it.",
        "use flock or an open file description lock (F_OFD_SETLK).",
    ),
    "relative-path": Advice(
        lambda s: s.stuck and s.hazards == {"alias", "same-process"} and "chdir" in s.kinds,
        "the relative path is resolved again at release, from another directory.",
        "make the path absolute once, when the lock is made.",
    ),
    "unresolved-symlink": Advice(
        lambda s: (
            s.two_holders
            and s.hazards == {"alias"}
            and any(e.action.alias == "symlink" for e in s.case.history)
            and len({file.name for file in s.case.history[-1].files if not file.name.startswith("~")}) > 1
        ),
        "the lock file's name comes from the path as given, so two names for one resource get two locks.",
        "resolve the path with os.path.realpath first.",
    ),
    "uncounted-nesting": Advice(
        lambda s: s.two_holders and s.hazards == {"reenter"} and s.kinds.count("release") == 1,
        "the nested acquire succeeds but is not counted, so the first release frees the lock.",
        "count nested holds and unlock at zero, or refuse a nested acquire.",
    ),
    "threads-share-count": Advice(
        lambda s: s.two_holders and s.hazards == {"thread"} and len({e.action.worker for e in s.case.history}) == 1,
        "the lock object does not know which thread holds it, so a second thread passes for the holder.",
        'keep the hold for each thread, or declare holder_is = "process" if that is meant.',
    ),
    "shared-lock": Advice(
        lambda s: (
            s.case.code.startswith("one-holder")
            and not s.hazards
            and s.has("flock", "LOCK_SH")
            and not s.has("flock", "LOCK_EX")
        ),
        "the lock is taken with LOCK_SH, which any number of processes can have at once.",
        "use LOCK_EX.",
    ),
    "expired-holder-releases": Advice(
        lambda s: s.two_holders and s.hazards == {"clock"} and s.removes_a_rivals("release"),
        "a holder whose lease ran out removes its successor's marker on release.",
        "write a token into the marker, and under a kernel lock remove only one's own.",
    ),
}


def explain(case: Case) -> tuple[str, str]:
    story = _Story(case)
    return next(((advice.why, advice.fix) for advice in ADVICE.values() if advice.fits(story)), ("", ""))
