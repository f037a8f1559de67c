"""Compares a real run with what the tree and the model predict of it.

Each request must be the one at its worker's node, and each answer the one that the model gives. Where two workers that
were told the same differ, these explanations are tried in turn:

1. They have come up with a new shape of token.
2. They act on their random numbers, so workers are not alike.
3. They ran in different jobs, which must then stop sharing their runs.
4. They were told something that the trace lacks, so the store is hidden from there on.
5. The process differs by itself, as racing threads do. What it did first then stands, and the verdict says so.
"""

from typing import NoReturn

from msgspec import structs

from lockfuzz.data.exchange import Request
from lockfuzz.strategies.explorer.minds import Cursor
from lockfuzz.strategies.explorer.renaming import Lesson, RealAtoms, atoms_in
from lockfuzz.strategies.explorer.tree import AT_REST, Node, Tree, Unknown, Witness
from lockfuzz.strategies.explorer.turns import Item

_TAKE_A_PID = ("begin", "kill", "reply")
UNSEEN = Request("unseen", is_opaque=True)  # Stands for whatever has made two workers differ.


class Corrected(Exception):
    """A node has been found to mean something else. The rest of the tree stands."""


class Differs(Exception):
    """A process has done something else than before, for no reason that lockfuzz can see."""


class Comparison:
    """Knows what one run's real PIDs, tokens and inodes are called in the model."""

    def __init__(self, tree: Tree, *, is_foreign: bool) -> None:
        self._tree, self._is_foreign = tree, is_foreign
        self._atoms = RealAtoms(tree.vocabulary)
        self._inodes: dict[int, int] = {}  # Maps the tracer's number for an inode to the model's.
        self._last_pid = 0
        # True in a step that signals a whole program. A runtime such as Java's handles the signal in one thread while
        # the others run on, so a difference there says nothing about random numbers or hidden inputs.
        self.may_race = False

    def meet(self, cursor: Cursor, item: Item, witness: Witness) -> Node:
        """Compares what a worker asks at a node with what others asked there."""
        node, request = cursor.node, item.request
        tokens: tuple[str, ...] = ()
        if request.name in AT_REST:
            self._note_a_rest(node, request.flags)
            request = Request(request.name)
        elif cursor.shared and not request.is_opaque and not (node.request and node.request.is_opaque):
            request, tokens = self._renamed(cursor, item, witness.seed)
        else:
            request = _outline(request)
        if node.request is None:
            node.request, node.witness = request, witness._replace(tokens=tokens)
        elif request != (_outline(node.request) if request.is_opaque else node.request):
            self._explain(cursor, request, witness)
        elif tokens and node.witness and node.witness.seed == witness.seed and node.witness.tokens not in ((), tokens):
            self._explain(cursor, request, witness)  # Random bytes would have been the same, so this is no token.
        if item.site and not (node.site and node.site.nth):  # A pause does not say how the request will be counted.
            node.site = item.site
        node.is_private |= item.is_private
        node.is_a_point |= item.is_a_point
        return node

    def _note_a_rest(self, node: Node, flags: int) -> None:
        if flags & ~node.flags and (node.request is None or node.request.name == "rest"):
            node.flags |= flags
            if node.request:
                raise Corrected

    def _renamed(self, cursor: Cursor, item: Item, seed: int) -> tuple[Request, tuple[str, ...]]:
        """Returns a real request as it is in the tree, and the tokens that are new in it."""
        request, atoms, tokens = item.request, self._atoms, list[str]()
        if not (request.path or request.data):
            return request, ()
        if request.name == "begin":
            self._check_the_pid(request.data)
            atoms.add(request.data, cursor.names.own_atom(is_a_pid=True))
        if request.name in _TAKE_A_PID:
            request = structs.replace(request, data=atoms.pid(request.data))
        for text in (request.path, request.data):
            for token in atoms.new_tokens(text, seed, cursor.names.atoms):
                if token in atoms.renamed(text):
                    atoms.add(token, cursor.names.own_atom(is_a_pid=False))
                    tokens.append(token)
        path, data = atoms.renamed(request.path), atoms.renamed(request.data)
        if any(each not in cursor.names.atoms for each in atoms_in(path) + atoms_in(data)):
            return _outline(request), ()  # It has a PID that the worker was not seen to be told.
        if cursor.node.request is None and request.name not in _TAKE_A_PID and (data or (item.changes and path)):
            writers, site = self._tree.writers, (request.name, item.site, len(path), len(data))
            self._tree.has_a_new_writer |= site not in writers and self._tree.are_alike
            writers.add(site)
        path, data = cursor.names.with_placeholders(path), cursor.names.with_placeholders(data)
        return structs.replace(request, path=path, data=data), tuple(tokens)

    def note_the_digits(self, pid: str) -> None:
        """The length of a PID changes as the machine runs. That matters only to a target that writes or reads one."""
        if self._last_pid:
            return
        tree, self._last_pid = self._tree, int(pid)
        if len(pid) != tree.digits and not (self._is_foreign and tree.digits):
            tree.digits = len(pid)
            if tree.vocabulary.has_pids:
                raise Corrected

    def _check_the_pid(self, pid: str) -> None:
        if self._tree.vocabulary.has_pids and (len(pid) != self._tree.digits or int(pid) < self._last_pid):
            raise Unknown
        self._last_pid = int(pid)

    def compare_answers(self, cursor: Cursor, item: Item) -> None:
        predicted, real = cursor.answer, item.answer
        if predicted.status and real.status:
            inode = self._inodes.setdefault(real.status.inode, predicted.status.inode)
            real = structs.replace(real, status=real.status._replace(inode=inode))
        elif real.data:
            real = structs.replace(real, data=(self._atoms.pid if real.span else self._atoms.renamed)(real.data))
        self._tree.answers_compared += 1
        if predicted != real:
            self._tree.wrong_answers.add(item.request.name)
            raise Lesson

    def _explain(self, cursor: Cursor, request: Request, witness: Witness) -> NoReturn:
        node = cursor.node
        assert node.request and node.witness
        if self._tree.are_alike and node.witness.seed != witness.seed:
            self._tree.vocabulary.learn_from(node.request, request)
        if self.may_race:
            raise Differs
        self.tell_apart(node.witness, witness)
        if not cursor.shared or node.request is UNSEEN:
            raise Differs
        node.request, node.edges, node.site, node.flags = UNSEEN, {}, None, 0
        raise Corrected

    def tell_apart(self, first: Witness, second: Witness) -> None:
        tree = self._tree
        if tree.are_alike and first.seed != second.seed:
            tree.tell_workers_apart()
            raise Lesson
        if first.is_foreign or second.is_foreign:
            tree.trusts_other_jobs = False
            raise Lesson


def _outline(request: Request) -> Request:
    """Keeps what can be compared of a request whose PIDs and tokens are not renamed."""
    if request.name in AT_REST:
        return request
    status = request.path if request.name == "reply" else ""
    return structs.replace(request.outline, path=status, is_opaque=True)
