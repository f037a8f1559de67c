"""Adds real runs to the tree, and compares each with what the tree and the model predict of it.

Each request must be the one at its worker's node, and each answer the one that the model gives.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from msgspec.structs import replace

from lockfuzz.data.exchange import WAITS, Request
from lockfuzz.data.history import CANCEL, CTRL_C, LINE, Action
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.strategies.explorer import model
from lockfuzz.strategies.explorer.model import Opaque, Shared
from lockfuzz.strategies.explorer.renaming import MOST_ATOMS, Aliases, Atoms, Lesson
from lockfuzz.strategies.explorer.tree import Birth, Node, Tree
from lockfuzz.world.trace import AT_REST, REST, Happening, How, Snapshot, Trace

# The first runs are kept, up to about this many bytes in all, so that a lesson does not cost what they have shown.
_MOST_KEPT = 10 * 2**20
_MODELLED = frozenset((*CALL_KINDS, "resume", "wait", "exit", "crash", "clock", "look"))
# The model lacks these actions, but a worker learns of them only by answers, so it still keeps to its tree.
_SEEN_IN_ANSWERS = frozenset(("unlink", "corrupt", "no-locks"))

Path = list[tuple[int, Node | None]]  # Each worker that moved in a step, and its new node. None means no node.


def is_modelled(action: Action) -> bool:
    return action.kind in _MODELLED and not action.fault and _is_plain(action)


def _is_plain(action: Action) -> bool:
    """Returns whether the action involves one thread of an ordinary worker, and interrupts it only at a request."""
    interrupts = (action.pause and action.pause.syscall == LINE) or (
        action.fault and action.fault.error in (CTRL_C, CANCEL)
    )
    return not (interrupts or action.thread == 1 or action.alias or action.container or action.beside)


class Knowledge:
    """All that the real runs of one target have shown."""

    def __init__(self) -> None:
        self.tree = Tree()
        self.latest: Trace | None = None
        self.answers_compared = 0
        self.wrong_answers: Counter[str] = Counter()  # Counts the model's mistakes, by the name of the request.
        self._kept: list[Trace] = []
        self._bytes_kept = 0
        self._follower: _Follower | None = None
        self._start: tuple[Snapshot, Shared] | None = None

    def add(self, trace: Trace) -> list[Path]:
        """Learns from a run, or from its continuation. Returns the path of each of its steps through the tree."""
        if trace is not self.latest or not self._follower:
            self._keep(self.latest)
            self.latest, self._follower = trace, _Follower(self, trace, self.start_of(trace))
        follower = self._follower
        try:
            follower.go_on()
        except Lesson:
            follower.paths[-1].append((0, None))
            self._grow_again(trace)
        return follower.paths

    def start_of(self, trace: Trace) -> Shared:
        if not self._start or self._start[0] is not trace.start:
            self._start = trace.start, model.start(trace.start, trace.origin)
        return self._start[1]

    def _keep(self, trace: Trace | None) -> None:
        if trace and self._bytes_kept + trace.size <= _MOST_KEPT:
            self._kept.append(trace)
            self._bytes_kept += trace.size

    def _grow_again(self, latest: Trace) -> None:
        while True:
            self.tree.note_a_lesson()
            try:
                for trace in self._kept:
                    _Follower(self, trace, None).go_on()
                self._follower = _Follower(self, latest, self.start_of(latest))
                self._follower.go_on()
            except Lesson:
                continue
            return


@dataclass(slots=True)
class _Cursor:
    """Where one worker of a real run is in the tree."""

    birth: Birth
    aliases: Aliases
    node: Node
    time: int
    is_stopped: bool = False
    is_woken: bool = False  # True after the end of a sleep that the tree leaves out.
    is_killed: bool = False


class _Follower:
    """Takes one run through the tree and the model, for as long as each of them can follow."""

    def __init__(self, knowledge: Knowledge, trace: Trace, shared: Shared | None) -> None:
        self.paths: list[Path] = [[]]
        self._knowledge, self._tree, self._trace, self._shared = knowledge, knowledge.tree, trace, shared
        self._atoms = Atoms()
        self._cursors: dict[int, _Cursor] = {}
        self._inodes: dict[int, int] = {}  # Maps the tracer's number for an inode to the model's.
        self._done = 0
        self._is_over = False

    def go_on(self) -> None:
        entries, first = self._trace.entries, self._done
        self._done = len(entries)
        for entry in entries[first:]:
            if entry.how is How.STEP:
                self._begin_a_step(entry.cause)
            if self._is_over:
                return
            if entry.how is How.BORN:
                self._add_a_worker(entry)
            elif entry.how is How.IS_LOST:
                self._shared = None
            if self._shared and entry.how in (How.ASKS, How.ASKS_AGAIN, How.IS_KILLED, How.BORN):
                self._compare_with_the_model(self._shared, entry)
            if (cursor := self._cursors.get(entry.worker)) and not self._follow(cursor, entry):
                del self._cursors[entry.worker]
                self.paths[-1] += [(entry.worker, None)]
            elif not cursor and entry.request.name == "begin":
                self._atoms.pids.append(entry.request.data)

    def _begin_a_step(self, action: Hashable) -> None:
        assert isinstance(action, Action)
        self.paths.append([])
        if not is_modelled(action):
            self._shared = None
            self._is_over |= not (_is_plain(action) and (action.kind in _MODELLED or action.kind in _SEEN_IN_ANSWERS))

    def _add_a_worker(self, entry: Happening) -> None:
        tree, birth = self._tree, Birth(entry.worker, entry.time, len(entry.request.data))
        if node := tree.grow(tree.root, tree.first_edge(birth), birth):
            aliases = Aliases(tree.vocabulary, self._atoms, birth.number)
            self._cursors[birth.number] = _Cursor(birth, aliases, node, birth.time)

    def _compare_with_the_model(self, shared: Shared, entry: Happening) -> None:
        if (now := self._trace.origin + entry.time) != shared.now:
            shared = replace(shared, now=now)
        try:
            answer, self._shared = model.step(shared, entry.worker, entry.request)
        except Opaque:
            self._shared = None
            return
        self._knowledge.answers_compared += 1
        if answer != entry.answer and answer.status and (real := entry.answer.status):
            is_new = real.inode not in self._inodes and answer.status.inode not in self._inodes.values()
            if is_new:
                self._inodes[real.inode] = answer.status.inode
            if answer.status == (real[0], self._inodes.get(real.inode), *real[2:]):
                return
        if answer != entry.answer:
            self._knowledge.wrong_answers[entry.request.name] += 1
            self._shared = None

    def _follow(self, cursor: _Cursor, entry: Happening) -> bool:
        """Moves a worker along the tree. Returns False if it has left the tree."""
        how = entry.how
        if how is How.IS_KILLED:
            cursor.is_killed |= cursor.is_stopped
            return True
        if cursor.is_killed:  # A child has outlived its worker.
            return False
        if how is How.ASKS or how is How.BORN:
            if cursor.is_stopped and cursor.node.request and cursor.node.request.name in AT_REST:
                cursor.node.is_erratic |= not cursor.is_woken
                return False
            return self._meet(cursor, entry) and self._move(cursor, entry, cursor.aliases.renamed_answer(entry.answer))
        if how is How.STOPS:
            if cursor.is_stopped:  # Another thread has gone on during a pause, or a sleep was left out.
                cursor.node.is_erratic |= not cursor.is_woken
                return cursor.is_woken and entry.request == REST
            is_known = self._meet(cursor, entry)
            cursor.is_stopped = True
            return is_known
        if how is How.ASKS_AGAIN:
            return entry.answer.error == WAITS or (cursor.is_stopped and self._move(cursor, entry, entry.answer))
        if how is How.IS_MOVED and isinstance(entry.cause, int) and self._tree.has_erratic_sleeps:
            cursor.is_woken = True
            return True
        if how is How.IS_MOVED:
            # An order beside a paused thread gives the worker two requests at once, and a node has only one.
            is_at_rest = cursor.node.request is not None and cursor.node.request.name in AT_REST
            is_free = is_at_rest or entry.cause == "SIGTERM"
            return cursor.is_stopped and is_free and self._move(cursor, entry, entry.cause)
        return False

    def _meet(self, cursor: _Cursor, entry: Happening) -> bool:
        request: Request = entry.request
        if request.name == "begin" and self._tree.vocabulary.has_pids and len(request.data) != cursor.birth.digits:
            return False
        request = cursor.aliases.renamed_request(request)
        if cursor.is_stopped and request != cursor.node.request:
            cursor.node.is_erratic = True
            return False
        sleepers = entry.cause if isinstance(entry.cause, tuple) else ()
        expected = cursor.node.request
        is_known = self._tree.meet(cursor.node, cursor.birth, request, entry.shown, sleepers)
        # Once the model has lost track, a worker may have been told something that the trace does not show.
        # Other bytes in the same call can come from a PID or a monotonic time that was not recognised.
        if not is_known and expected and expected.name != request.name and self._shared and not self._tree.variation:
            self._tree.variation = expected, request
        return is_known and len(cursor.aliases.known) < MOST_ATOMS

    def _move(self, cursor: _Cursor, entry: Happening, cause: Hashable) -> bool:
        node = self._tree.grow(cursor.node, (entry.time - cursor.time, cause), cursor.birth)
        if node:
            cursor.node, cursor.time, cursor.is_stopped, cursor.is_woken = node, entry.time, False, False
            self.paths[-1].append((entry.worker, node))
        return node is not None
