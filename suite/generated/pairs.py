"""Generates pairs of small operations from a seed, and decides by brute force whether they are serializable.

Each instruction is at most one system call, and every interleaving of the instructions is tried. This file shares no
code with the engine.
"""

from itertools import combinations_with_replacement, permutations, product
from random import Random
from typing import NamedTuple

from generated.grammar import BUSY, WAIT, parse

DATA = ("a", "b")
REFUSED = "refused"


def _part(pick):
    """Returns the text of a few instructions that read or update a data file.

    The file `t` is the worker's own temporary file. An operation has one current value: `read` loads it, `mark` appends
    the worker's letter, `fill` sets it to "x", `forget` empties it, and `tell` adds it to the result.
    """
    file, other = pick(("a", "b"), ("a", "b"), ("b", "a"))
    read, replace = f"open {file}>1, read {file}", f"create t, write t, rename {file}"
    return pick(
        f"{read}, tell",
        f"{read}, mark, {replace}",
        f"{read}, mark, create {file}, write {file}",
        f"extend {file}, append {file}",
        f"forget, mark, {replace}",
        f"absent {file}>5, forget, fill, {replace}, {read}, tell",
        f"absent {file}>4, forget, fill, create {file}, write {file}, {read}, tell",
        f"open {other}>4, read {other}, {replace}",
        f"unlink {file}",
    )


def _operation(pick, guard):
    parts = [_part(pick) for _ in range(pick(1, 1, 2))]
    enter, leave = pick(guard, guard, guard, guard, ("", ""))
    inside = pick(len(parts), len(parts), len(parts), 1)
    return tuple(parse(", ".join([enter, *parts[:inside], leave, *parts[inside:]])))


def pair(seed):
    random = Random(seed)

    def pick(*choices):
        return random.choice(choices)

    flock = "extend g, lock g", "unlock g"
    guard = pick(("", ""), flock, flock, ("mkdir d!", "rmdir d"), ("mkdir d~", "rmdir d"))
    return _operation(pick, guard), _operation(pick, guard)


def source(operations):
    lines = [f"    return run({[tuple(each) for each in code]}, path, worker)\n" for code in operations]
    functions = (f"def {name}(path, worker):\n{line}" for name, line in zip(("first", "second"), lines, strict=True))
    return "\n".join(["from generated.pair_runtime import observe, run\n", *functions])


class Run(NamedTuple):
    """Holds the state of one operation in one process. All fields but `code` and `worker` change as it runs."""

    code: tuple
    worker: str
    at: int = 0
    value: str = ""
    told: tuple = ()
    descriptors: frozenset = frozenset()  # Each item pairs a file's name with the inode that was opened.

    @property
    def has_ended(self):
        return self.at >= len(self.code)


class Disk(NamedTuple):
    """Holds the state of the simulated folder.

    An inode is identified by the worker, instruction and attempt that made it, so that equivalent states are equal.
    """

    names: frozenset = frozenset()
    contents: frozenset = frozenset()
    locked_by: str = ""

    def observed(self):
        names, contents = dict(self.names), dict(self.contents)
        return tuple(contents.get(names[name], "") if name in names else None for name in DATA)


def _step(disk, run, attempt):
    """Runs one instruction, and returns the new disk and the new run. Returns None if the instruction must wait."""
    name, file, on_failure = run.code[run.at]
    names, contents, descriptors = dict(disk.names), dict(disk.contents), dict(run.descriptors)
    path = f"t{run.worker}" if file == "t" else file
    value, told, locked_by, succeeds = run.value, run.told, disk.locked_by, True
    if name in ("open", "absent", "unlink", "rmdir", "mkdir"):
        succeeds = (path in names) == (name not in ("absent", "mkdir"))
    if name in ("create", "extend", "mkdir") and succeeds:
        names.setdefault(path, (run.worker, run.at, attempt))
    if name in ("open", "create", "extend") and succeeds:
        descriptors[file] = names[path]
    if name == "create":
        contents[names[path]] = ""
    elif name in ("unlink", "rmdir"):
        names.pop(path, None)
    elif name == "rename":
        names[path] = names.pop(f"t{run.worker}")
    elif name == "read":
        value = contents.get(descriptors[file], "")
    elif name in ("write", "append"):
        old = contents.get(descriptors[file], "")
        contents[descriptors[file]] = value + old[len(value) :] if name == "write" else old + run.worker
    elif name in ("mark", "fill", "forget"):
        value = {"mark": value + run.worker, "fill": "x", "forget": ""}[name]
    elif name == "tell":
        told += (value,)
    elif name in ("lock", "unlock"):
        if name == "lock" and locked_by:
            return None
        locked_by = run.worker if name == "lock" else ""
    if not succeeds and on_failure == WAIT:
        return None
    at = run.at + 1 + (0 if succeeds else on_failure)
    if not succeeds and on_failure == BUSY:
        at, told = len(run.code), REFUSED
    after = Run(run.code, run.worker, at, value, told, frozenset(descriptors.items()))
    return Disk(frozenset(names.items()), frozenset(contents.items()), locked_by), after


def _alone(disk, run, attempt=0):
    """Runs an operation on its own, and returns the disk and the result, which is None if it would wait for ever."""
    while not run.has_ended:
        if not (after := _step(disk, run, attempt)):
            return disk, None
        disk, run = after
    return disk, run.told


def _endings(disk, runs, may_kill):
    """Yields each way in which the concurrent runs can end: the disk, their results, and the index of a killed run.

    A killed run starts again from its first instruction. The index is None if no run was killed.
    """
    start = disk, tuple(runs), None
    seen, stack = {start}, [start]
    while stack:
        disk, now, killed = stack.pop()
        successors = []
        for number, run in enumerate(now):
            if not run.has_ended and (after := _step(disk, run, int(killed == number))):
                next_disk, next_run = after
                successors.append((next_disk, (*now[:number], next_run, *now[number + 1 :]), killed))
            if may_kill and killed is None and run.at and not run.has_ended:
                unlocked = disk._replace(locked_by="") if disk.locked_by == run.worker else disk
                successors.append((unlocked, (*now[:number], runs[number], *now[number + 1 :]), number))
        if all(run.has_ended or not _step(disk, run, 0) for run in now):
            yield disk, [run.told if run.has_ended else None for run in now], killed
        stack += [each for each in successors if each not in seen]
        seen.update(successors)


def _is_serializable(start, runs, disk, results, killed):
    """Returns whether some serial order of the runs that were not refused gives these results and this disk."""
    counted = [(run, result) for run, result in zip(runs, results, strict=True) if result != REFUSED]
    candidates = [counted]
    if killed is not None:
        # The killed attempt may have taken effect too, with a result that nobody saw.
        candidates.append([*counted, (runs[killed], None)])
    for steps in candidates:
        for order in permutations(steps):
            serial = start
            for attempt, (run, wanted) in enumerate(order):
                serial, result = _alone(serial, run, attempt)
                if wanted not in (None, result):
                    break
            else:
                if serial.observed() == disk.observed():
                    return True
    return False


def fault_of(operations, *, may_kill):
    """Returns what breaks when the operations run concurrently, or an empty string if nothing does.

    First, up to two operations run one after the other. Then two or three run side by side. With `may_kill`, one of two
    concurrent operations may be killed.
    """
    for together, before in ((2, 0), (2, 1), (2, 2), (3, 0), (3, 1)):
        for first, codes in product(
            product(operations, repeat=before), combinations_with_replacement(operations, together)
        ):
            start = Disk()
            for code, worker in zip(first, "AB", strict=False):
                start, _ = _alone(start, Run(code, worker))
            runs = [Run(code, worker) for code, worker in zip(codes, "CDE", strict=False)]
            for disk, results, killed in _endings(start, runs, may_kill and together == 2):
                if None in results or any(_alone(disk, Run(code, "F"))[1] in (None, REFUSED) for code in operations):
                    return "nobody gets through"
                # If a killed operation is refused when it runs again, its half-done work is not yet repaired, so this
                # ending is not judged.
                if killed is not None and results[killed] == REFUSED:
                    continue
                if not _is_serializable(start, runs, disk, results, killed):
                    return "not serializable"
    return ""
