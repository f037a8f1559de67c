"""Tries every interleaving of a generated lock's instructions on a simulated file system.

No real process runs and there is no partial-order reduction, so the verdict is an independent check of lockfuzz's
searches.
"""

from functools import partial
from itertools import islice
from typing import NamedTuple

from generated.grammar import WAIT

DEAD = -1  # This value replaces the PID of any process that has ended.
_ON_A_DESCRIPTOR = ("close", "lock", "trylock", "unlock", "fstat", "sign", "clear", "read")
_OPENS = ("open", "create", "exclusive")


TWO_HOLDERS = "two holders"


class Limits(NamedTuple):
    """Bounds the interleavings that are tried. None means no limit.

    If `calls` is None, a new process replaces each process that ends.
    """

    workers: int
    calls: int | None
    pauses: int | None
    crashes: int | None
    steps: int | None = None  # A step is a call, a resume, an exit or a crash.
    forgets: bool = False  # If true, a process that is idle again makes no further call.
    waiting: int | None = None  # An interleaving ends once more calls than this are blocked.


class Broken(Exception):
    pass


class Process:
    def __init__(self):
        self.status = "unborn"  # The other statuses are idle, running, holds, paused, blocked and gone.
        self.part, self.at, self.calls = "", 0, 0
        self.times = self.size = 0
        self.descriptors, self.pid, self.inode = {}, None, None
        self.has_held = self.was_refused = False

    def copy(self):
        other = Process()
        vars(other).update(vars(self), descriptors=dict(self.descriptors))
        return other


class Machine:
    """Holds one state of the simulation: the processes, the files and the kernel locks."""

    def __init__(self, lock, limits):
        self.lock, self.limits = lock, limits
        # These are the lock's instruction names. A flag that no instruction reads is left unset, so that more states
        # are equal.
        self.uses = {each.name for code in lock for each in code}
        # The extra, last process is used only to check that a free lock can be acquired.
        self.processes = [Process() for _ in range(limits.workers + 1)]
        # `names` maps a file name to its inode. `contents` maps an inode to the PID that is written in it, and `owners`
        # maps an inode to the PID that has locked it.
        self.names, self.contents, self.owners = {}, {}, {}
        self.callers = ()  # These are the PIDs of the processes that are in a call, the oldest call first.
        self.pauses = self.crashes = self.inodes = self.steps = self.size = 0

    def copy(self):
        other = Machine.__new__(Machine)
        vars(other).update(vars(self), processes=[each.copy() for each in self.processes])
        other.names, other.contents, other.owners = dict(self.names), dict(self.contents), dict(self.owners)
        return other

    def key(self):
        """Returns a hashable form of the state. Inodes are renumbered, so that equivalent states get equal keys."""
        numbers = {None: None}

        def inode(old):
            return numbers.setdefault(old, len(numbers)), self.contents.get(old), self.owners.get(old)

        names = tuple((name, inode(each)) for name, each in sorted(self.names.items()))
        processes = tuple(
            (
                p.status,
                p.part,
                p.at,
                p.calls,
                p.times,
                p.size,
                p.pid,
                p.has_held,
                p.was_refused,
                inode(p.inode),
                *((f, inode(i)) for f, i in sorted(p.descriptors.items())),
            )
            for p in self.processes
        )
        return names, processes, self.callers, self.pauses, self.crashes, self.size

    def successors(self):
        """Yields a function for each step within the limits, which gives the states that the step can lead to."""
        limits, processes = self.limits, self.processes[:-1]
        active = sum(each.status in ("holds", "paused", "blocked") for each in processes)
        is_crowded = limits.waiting is not None and sum(each.status == "blocked" for each in processes) > limits.waiting
        if self.steps == limits.steps or is_crowded:
            return
        for pid, process in enumerate(processes):
            may_call = limits.calls is None or process.calls < limits.calls
            if may_call and (
                process.status in ("unborn", "holds") or (process.status == "idle" and not limits.forgets)
            ):
                yield partial(self.after_a_step().call, pid)
            if process.status == "idle" and may_call:
                yield partial(self.after_a_step().exit, pid)
            if process.status == "paused":
                yield partial(self.after_a_step().run, pid, may_pause_here=False)
            if process.status not in ("unborn", "gone") and active and self.crashes != limits.crashes:
                for die in [Machine.end, Machine.exit] if process.status == "holds" else [Machine.end]:
                    crashed = self.after_a_step()
                    crashed.crashes += limits.crashes is not None
                    yield partial(die, crashed, pid)
            if process.status == "unborn":
                break

    def after_a_step(self):
        other = self.copy()
        other.steps += 1
        return other

    def exit(self, pid):
        """Runs the lock's exit code and ends the process. Exit code is not a call, so it is never paused."""
        self.begin(self.processes[pid], "at_exit")
        at = 0
        while at < len(self.lock.at_exit):
            name, file, on_failure = self.lock.at_exit[at]
            at += 1 if self.do(pid, name, file) else 1 + on_failure
        return self.end(pid)

    def call(self, pid):
        process = self.processes[pid]
        process.calls += self.limits.calls is not None
        self.callers += (pid,)
        self.begin(process, "release" if process.status == "holds" else "acquire")
        process.status = "running"
        return self.run(pid, may_pause_here=True)

    def begin(self, process, part):
        process.part, process.at, process.pid, process.inode, process.size = part, 0, None, None, 0

    def end(self, pid):
        """Ends the process at once, as SIGKILL does, and returns the states that follow once its waiters have run."""
        calls = self.processes[pid].calls
        process = self.processes[pid] = Process()
        process.status, process.calls = "unborn" if self.limits.calls is None else "gone", calls
        self.callers = tuple(each for each in self.callers if each != pid)
        self.owners = {inode: owner for inode, owner in self.owners.items() if owner != pid}
        self.contents = {inode: DEAD if named == pid else named for inode, named in self.contents.items()}
        for other in self.processes:
            other.pid = DEAD if other.pid == pid else other.pid
        return self.settle()

    def run(self, pid, *, may_pause_here):
        """Yields each state in which the process has finished, paused or blocked, and its waiters have then run."""
        process = self.processes[pid]
        while process.part:
            code = getattr(self.lock, process.part)
            if process.at >= len(code):
                self.finish(pid, process)
                break
            name, file, on_failure = code[process.at]
            if self.is_system_call(pid, name, file):
                if may_pause_here and self.pauses != self.limits.pauses:
                    paused = self.copy()
                    paused.processes[pid].status = "paused"
                    paused.pauses += self.limits.pauses is not None
                    yield from paused.settle()
                    if self.limits.pauses is None and all(each.status != "blocked" for each in self.processes):
                        # Pauses are unlimited, so resuming the paused copy covers every way to go on from here.
                        return
                may_pause_here = True
                if self.must_wait(pid):
                    process.status = "blocked"
                    break
            if self.do(pid, name, file):
                process.at += 1
            elif on_failure >= 0:
                process.at += 1 + on_failure
            elif on_failure == WAIT:  # The instruction has no system call, and can never succeed.
                process.status = "blocked"
                break
            elif process.part == "acquire":
                self.begin(process, "refusal")
            else:
                process.at = len(code)
        yield from self.settle()

    def finish(self, pid, process):
        if process.part == "acquire" and any(each.status == "holds" for each in self.processes):
            raise Broken(TWO_HOLDERS)
        process.status = "holds" if process.part == "acquire" else "idle"
        process.has_held |= process.part == "acquire" and "first" in self.uses
        process.was_refused |= process.part == "refusal" and "unrefused" in self.uses
        self.begin(process, "")
        self.callers = tuple(each for each in self.callers if each != pid)

    def settle(self):
        """Lets each blocked process that can go on run, the oldest call first, and returns the resulting states."""
        for pid in self.callers:
            process = self.processes[pid]
            if process.status == "blocked" and not self.must_wait(pid):
                process.status = "running"
                polls = getattr(self.lock, process.part)[process.at].name != "lock"
                return self.run(pid, may_pause_here=polls and self.limits.pauses is not None)
        return [self]

    def must_wait(self, pid):
        process = self.processes[pid]
        name, file, on_failure = getattr(self.lock, process.part)[process.at]
        return (name == "lock" or on_failure == WAIT) and not self.copy().do(pid, name, file)

    def is_system_call(self, pid, name, file):
        process = self.processes[pid]
        if name in _ON_A_DESCRIPTOR or name in _OPENS:
            return (file in process.descriptors) == (name in _ON_A_DESCRIPTOR)
        return name not in ("mine", "first", "unrefused", "third", "worn") and (
            name != "dead" or process.pid not in (None, pid)
        )

    def do(self, pid, name, file):
        """Performs one instruction for the process, and returns whether the instruction succeeded."""
        process, there = self.processes[pid], self.names.get(file)
        if name in _ON_A_DESCRIPTOR:
            return file in process.descriptors and self.do_with(pid, name, file, process.descriptors[file])
        if name in _OPENS:
            if file not in process.descriptors:
                if (name == "exclusive" and there) or (name == "open" and not there):
                    return False
                process.descriptors[file] = there or self.make(file)
            return True
        if name in ("mkdir", "symlink"):
            if not there:
                self.contents[self.make(file)] = pid if name == "symlink" else None
            return not there
        # A rename acts as an unlink, since no instruction reads the file under its new name.
        if name in ("unlink", "rmdir", "rename"):
            return self.names.pop(file, None) is not None
        if name == "readlink":
            process.pid = self.contents[there] if there else process.pid
            return bool(there)
        if name == "third":
            process.times = (process.times + 1) % 3
        elif name == "size":
            process.size = self.size
        elif name == "grow":
            self.size = min(process.size + 1, 2)
        answers = {
            "third": not process.times,
            "size": True,
            "grow": True,
            "worn": process.size == 2,
            "absent": not there,
            "first": not process.has_held,
            "unrefused": not process.was_refused,
            "same": bool(there) and there == process.inode,
            "mine": process.pid == pid,
            "dead": process.pid in (None, DEAD),
        }
        return answers[name]

    def do_with(self, pid, name, file, inode):
        process = self.processes[pid]
        if name in ("lock", "trylock"):
            return self.owners.setdefault(inode, pid) == pid
        if name in ("close", "unlock") and self.owners.get(inode) == pid:
            del self.owners[inode]
        if name == "close":
            del process.descriptors[file]
        elif name == "fstat":
            process.inode = inode
        elif name in ("sign", "clear"):
            self.contents[inode] = pid if name == "sign" else None
        elif name == "read":
            process.pid = self.contents.get(inode)
            return process.pid is not None
        return True

    def make(self, file):
        self.inodes += 1
        self.names[file] = self.inodes
        return self.inodes

    def check_progress(self):
        """Raises `Broken` if nobody holds or is paused, and yet a call is blocked or a contender cannot win."""
        statuses = {each.status for each in self.processes}
        if statuses & {"holds", "paused"}:
            return
        if "blocked" in statuses:
            raise Broken("a call waits for ever")
        for pid, process in enumerate(self.processes):
            may_try = process is self.processes[-1] or (process.status == "idle" and not self.limits.forgets)
            if may_try and not self.wins(pid):
                raise Broken("nobody can have it")

    def wins(self, pid, tries=3):
        machine = self.copy()
        machine.limits = self.limits._replace(pauses=machine.pauses)
        for _ in range(tries):
            [machine] = machine.call(pid)
            if machine.processes[pid].status != "idle":
                return machine.processes[pid].status == "holds"
        return False


def can_be_acquired(lock):
    return Machine(lock, Limits(1, 1, 0, 0)).wins(0, tries=1)


def breaks(lock, limits, most_states=None):
    """Yields what breaks in the lock within the limits, each with the number of steps to it, the shortest first.

    A lock that is stuck after so many steps needs a few more to show it. With `most_states`, the search stops early.
    """
    start = Machine(lock, limits)
    seen, queue = {start.key()}, [start]
    for machine in islice(queue, most_states):
        try:
            machine.check_progress()
        except Broken as broken:
            yield str(broken), machine.steps
        for step in machine.successors():
            try:
                for successor in step():
                    if (key := successor.key()) not in seen:
                        seen.add(key)
                        queue.append(successor)
            except Broken as broken:
                yield str(broken), machine.steps + 1


def fault_of(lock, limits, most_states=None):
    """Returns what breaks in the lock within the limits, or an empty string if nothing does."""
    return next(breaks(lock, limits, most_states), ("", 0))[0]
