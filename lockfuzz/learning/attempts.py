"""What the first experiment showed of one way to call a target, and what its replies say about how it refuses."""

import re
from dataclasses import dataclass, field, replace
from enum import IntEnum

from lockfuzz.data.history import Reply
from lockfuzz.data.target import Recipe, Target
from lockfuzz.worker.adapter import ExpressionError, class_name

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
    """With no better way to call it, a lock that fails the experiment is searched as it is."""

    FAILS = 0
    NEVER_WINS = 1
    LETS_BOTH_IN = 2
    MISBEHAVES = 3
    WORKS = 4


@dataclass(frozen=True)
class Attempt:
    recipe: Recipe
    grade: Grade
    last_call: str = ""  # where the experiment ended, in words
    last_reply: Reply = field(default_factory=lambda: Reply("", ""))
    waits: bool = False
    returns_true: bool = False
    touches_files: bool = False
    sleeps: bool = False
    seconds: float = 0.0  # The experiment took so long in real time.
    output: tuple[str, ...] = ()  # These are the last lines that a driver printed before it failed.

    @property
    def story(self) -> str:
        reply = self.last_reply
        ending = f"raised {reply.detail}" if reply.status == "raised" else _ENDINGS.get(reply.status, "succeeded")
        return f"{self.last_call} {ending}"

    @property
    def rank(self) -> tuple[Grade, bool]:
        """Making a lock object lets everyone in, so among those that do, prefer one that calls something."""
        return self.grade, self.grade is Grade.LETS_BOTH_IN and bool(self.recipe.acquire)

    @property
    def is_plain(self) -> bool:
        """Whether the target has the form of an adapter."""
        return replace(self.recipe, work="") == Recipe() and self.returns_true


def is_mistake(reply: Reply) -> bool:
    return reply.error == class_name(ExpressionError)


def with_busy(target: Target, recipe: Recipe, won: Reply, refused: Reply) -> Recipe | None:
    """The recipe, told what a refusal looks like, if this reply is one that it did not know."""
    if refused.status == "held" and refused.detail == "None" != won.detail and not recipe.none_is_busy:
        return replace(recipe, none_is_busy=True)
    if refused.status != "raised" or recipe.busy or target.busy or _MISTAKES.search(refused.error):
        return None
    if target.command or is_mistake(refused):  # a command's refusal is never an exception
        return None
    if won.detail == "True" and not _SOUNDS_BUSY.search(refused.detail):  # it could have said False
        return None
    return replace(recipe, busy=(refused.error,))
