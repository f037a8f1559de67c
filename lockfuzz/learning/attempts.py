"""Records how one way to call a target did in the basic experiment, and works out from replies how a lock refuses.

In the basic experiment, A acquires, B is refused or waits, A releases, and B acquires.
"""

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
    """Says how well the lock worked with one guess at how to call it, from worst to best.

    If no guess works, the search goes ahead with the best one, since the lock itself may be broken. Only FAILS means
    that the target cannot be called at all.
    """

    FAILS = 0
    NEVER_WINS = 1
    LETS_BOTH_IN = 2
    MISBEHAVES = 3
    WORKS = 4


@dataclass(frozen=True)
class Attempt:
    """Holds the result of trying one guess at how to call the lock."""

    recipe: Recipe
    grade: Grade
    last_call: str = ""  # This describes the call at which the experiment ended, such as "A's release".
    last_reply: Reply = field(default_factory=lambda: Reply("", ""))
    waits: bool = False  # This is true if the contender waited while A held the lock.
    returns_true: bool = False  # This is true if A's successful acquire returned True.
    touches_files: bool = False
    sleeps: bool = False
    seconds: float = 0.0  # The experiment took this many seconds of real time.
    output: tuple[str, ...] = ()  # These are the last lines that a driver printed before it failed.

    @property
    def outcome(self) -> str:
        reply = self.last_reply
        ending = f"raised {reply.detail}" if reply.status == "raised" else _ENDINGS.get(reply.status, "succeeded")
        return f"{self.last_call} {ending}"

    @property
    def rank(self) -> tuple[Grade, bool]:
        """Gives a sort key for choosing among the guessed ways to call the lock, where higher is better.

        A guess that only constructs the lock object lets two workers in without proving anything about the lock. So
        among the guesses that let two workers in, one that calls an acquire method ranks higher.
        """
        return self.grade, self.grade is Grade.LETS_BOTH_IN and bool(self.recipe.acquire)

    @property
    def is_an_adapter(self) -> bool:
        """Says whether the lock has lockfuzz's own interface: `target(path)`, `acquire()` giving True, `release()`."""
        return replace(self.recipe, work="") == Recipe() and self.returns_true


def is_mistake(reply: Reply) -> bool:
    """Returns whether the call failed because the guessed or given expression for it is wrong, and not the lock."""
    return reply.error == class_name(ExpressionError)


def with_busy(target: Target, recipe: Recipe, won: Reply, refused: Reply) -> Recipe | None:
    """Learns how the lock says "busy", such as by raising an exception or returning None, from a rival's reply.

    `won` is the reply to a successful acquire, and `refused` is the reply that the rival got while the lock was held.
    Returns a copy of `recipe` that recognizes such a refusal, or None if there is nothing new to learn.
    """
    if refused.status == "held" and refused.detail == "None" and won.detail != "None" and not recipe.none_is_busy:
        return replace(recipe, none_is_busy=True)
    if refused.status != "raised" or recipe.busy or target.busy or _MISTAKES.search(refused.error):
        return None
    if target.command or is_mistake(refused):  # A command never refuses by raising an exception.
        return None
    # If an acquire returns True on success, it probably returns False when the lock is busy. So an exception from it is
    # taken to mean "busy" only if the message has a word such as "held" or "timeout".
    if won.detail == "True" and not _SOUNDS_BUSY.search(refused.detail):
        return None
    return replace(recipe, busy=(refused.error,))
