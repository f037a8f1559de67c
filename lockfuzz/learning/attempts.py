"""Records how one recipe did in the basic experiment of `learner.py`, and learns from replies how a lock refuses."""

import re
from dataclasses import dataclass, field, replace
from enum import IntEnum

from lockfuzz.data.history import Reply
from lockfuzz.data.target import Recipe, Target
from lockfuzz.worker.adapter import ExpressionError, class_name

# These exception classes point to a programming error, and are never taken to mean that the lock is busy.
_MISTAKES = re.compile(r"(Name|Type|Attribute|Key|Index|ZeroDivision|UnboundLocal|Import|Syntax|Decode|NotFound)Error$")
_SOUNDS_BUSY = re.compile(
    r"(?i)busy|lock|held|use|running|already|time|exit|exist|unavailable|taken|own|another|acquir"
)
_ENDINGS = {
    "hung": "ran on without ending or sleeping",
    "died": "ended its process",
    "waiting": "waited for ever",
    "busy": "was refused",
}


class Grade(IntEnum):
    """If no recipe works, the search goes ahead with the best, since the lock may be broken. Only FAILS stops it."""

    FAILS = 0
    NEVER_WINS = 1
    LETS_BOTH_IN = 2
    MISBEHAVES = 3
    WORKS = 4


@dataclass(frozen=True)
class Attempt:
    recipe: Recipe
    grade: Grade
    last_call: str = ""  # The call at which the experiment ended, such as "A's release".
    last_reply: Reply = field(default_factory=lambda: Reply("", ""))
    waits: bool = False  # The contender waited while A held the lock.
    returns_true: bool = False  # A's successful acquire returned True.
    touches_files: bool = False
    seconds: float = 0.0  # Of real time.
    output: tuple[str, ...] = ()  # The last lines that a driver printed before it failed.

    @property
    def outcome(self) -> str:
        reply = self.last_reply
        ending = f"raised {reply.detail}" if reply.status == "raised" else _ENDINGS.get(reply.status, "succeeded")
        return f"{self.last_call} {ending}"

    @property
    def rank(self) -> tuple[Grade, bool]:
        """Higher is better. A recipe that only makes the lock object lets both in without proving anything."""
        return self.grade, self.grade is Grade.LETS_BOTH_IN and bool(self.recipe.acquire)

    @property
    def is_an_adapter(self) -> bool:
        """Says whether the lock has lockfuzz's own interface: `target(path)`, `acquire()` giving True, `release()`."""
        return replace(self.recipe, work="") == Recipe() and self.returns_true


def is_mistake(reply: Reply) -> bool:
    """Returns whether the call failed because the guessed or given expression for it is wrong, and not the lock."""
    return reply.error == class_name(ExpressionError)


def with_busy(target: Target, recipe: Recipe, won: Reply, refused: Reply) -> Recipe | None:
    """Returns a recipe that takes the rival's reply `refused` to mean "busy", or None if there is nothing to learn."""
    if refused.status == "held" and refused.detail == "None" and won.detail != "None" and not recipe.none_is_busy:
        return replace(recipe, none_is_busy=True)
    if refused.status != "raised" or recipe.busy or target.busy or _MISTAKES.search(refused.error):
        return None
    if target.command or is_mistake(refused):  # A command never refuses by raising an exception.
        return None
    # An acquire that returns True probably returns False when busy, so its exception must sound like a refusal.
    if won.detail == "True" and not _SOUNDS_BUSY.search(refused.detail):
        return None
    return replace(recipe, busy=(refused.error,))
