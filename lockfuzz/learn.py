"""Finds out by experiment how to call a target, and what kind of lock it is.

The first experiment is always the same: A acquires, B is refused or waits, A releases, B acquires.
"""

import math
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Any

from . import guess
from .declared import declared_traits
from .errands import finish, reply_to, win
from .errors import CannotDrive, UsageError
from .hazards.base import idle_workers
from .hazards.passing_time import JUMPS
from .history import RESOURCES, WORKERS, Action, Reply
from .invariants import TRIES
from .lab import SHORT_PATIENCE, Lab, Trial
from .target import Recipe, Target
from .world.stage import Start

_MISTAKES = re.compile(r"(Name|Type|Attribute|Key|Index|ZeroDivision|UnboundLocal|Import|Syntax|Decode|NotFound)Error$")
_SOUNDS_BUSY = re.compile(
    r"(?i)busy|lock|held|use|running|already|time|exit|exist|unavailable|taken|own|another|acquir"
)
_PLAIN = Recipe()
_HUNG = "ran on without ending or sleeping"


class Outcome(IntEnum):
    """Of the first experiment. With no better way to call it, a lock that fails it is searched as it is."""

    FAILS = 0
    NEVER_WINS = 1
    LETS_BOTH_IN = 2
    MISBEHAVES = 3
    WORKS = 4


@dataclass(frozen=True)
class Attempt:
    recipe: Recipe
    outcome: Outcome
    story: str
    waits: bool = False
    returns_true: bool = False
    touches_files: bool = False


@dataclass(frozen=True)
class Learned:
    attempt: Attempt
    notes: tuple[str, ...]


class Learner:
    def __init__(self, lab: Lab, target: Target, facts: guess.Facts) -> None:
        self.lab = lab
        self.target = target
        self.facts = facts
        self.tried: list[str] = []
        self.product: guess.Facts = {}

    def learn(self) -> Learned:
        lab = self.lab
        lab.traits = declared_traits(self.facts["declared"], {}, self.target)
        if self.facts["has_threads"]:  # they would not survive a fork
            lab.start = Start.LATE
        best = self._choose()
        if (start := self._start_that_agrees(best)) is not lab.start:
            lab.start = start
            best = self._choose()
        if best.outcome is Outcome.FAILS:
            raise self._cannot_drive()
        began = time.monotonic()
        self._experiment(best.recipe)
        enough = SHORT_PATIENCE + 10 * (time.monotonic() - began)
        lab.can_win = best.outcome is not Outcome.NEVER_WINS
        notes: list[str] = []
        if best.outcome is Outcome.WORKS:
            best = self._learn_timeout(best)
            notes = self._learn_traits(best)
        lab.patience = min(lab.patience, max(enough, 3 * lab.longest_call))
        lab.needs_tracer = (
            best.waits or best.outcome < Outcome.WORKS or bool(lab.traits.lease_seconds or lab.traits.needs or notes)
        )
        return Learned(best, tuple(notes))

    def _choose(self) -> Attempt:
        best, product = Attempt(_PLAIN, Outcome.FAILS, ""), {}
        self.tried = []
        may_vary = not (self.lab.traits.needs or self.facts["has_prepare"])
        for path_is in ("missing", "file", "folder") if may_vary else ("missing",):
            for call in guess.calls(self.target, self.facts):
                if path_is != "missing" and not self._takes_path(call):
                    continue
                for attempt in self._attempts(call, path_is):
                    if _rank(attempt) > _rank(best):
                        best, product = attempt, self.product
                    if best.outcome is Outcome.WORKS or (best.outcome > Outcome.NEVER_WINS and self._is_plain(best)):
                        return best
        self.product = product
        self._adopt(best.recipe)
        return best

    def _attempts(self, call: str, path_is: str) -> Iterator[Attempt]:
        self.product = {}
        self._adopt(Recipe(call, path_is=path_is))
        context = f" (path is a {path_is})" if path_is != "missing" else ""
        with self.lab.trial() as trial:
            world = trial.world
            path = world.database.address if world.database else world.sandbox.spell(RESOURCES[0], "", "")
            answer = world.order("A", "inspect", path)
            self._refuse_if_outside(trial)
        if answer is None:
            self.tried.append(f"{call}{context}: did not return, or ended its process")
            raise self._cannot_drive()
        status, detail, _, self.product = answer
        if status == "raised":
            self.tried.append(f"{call}{context}: raised {world.shareable(detail)}")
            return
        recipes = list(guess.recipes(self.target, self.facts, call, self.product, path_is))
        if not recipes:
            methods = "" if self.product["type"] in ("bool", "int", "str") else ", ".join(self.product["methods"])[:99]
            self.tried.append(
                f"{call}{context}: returned {self.product['type']}, with no known way to acquire and release"
                + f" among its methods {methods}" * bool(methods)
            )
        for recipe in recipes:
            attempt = self._experiment(recipe)
            self.tried.append(
                f"{'; '.join(filter(None, (call, recipe.acquire, recipe.release)))}{context}: {attempt.story}"
            )
            if attempt.story == f"A's acquire {_HUNG}":
                raise self._cannot_drive()
            if attempt.story.endswith(_HUNG):  # no need to sit through that again and again
                self.lab.patience = SHORT_PATIENCE
            # A call that did nothing to any file, or whose result has a method to call, was not the acquire.
            may_be_right = attempt.touches_files and not any(each.reusable for each in recipes)
            if recipe.acquire or may_be_right or attempt.outcome is Outcome.WORKS:
                yield attempt

    def _takes_path(self, *code: str) -> bool:
        return "{path}" in self.target.command if self.target.command else bool(re.search(r"\bpath\b", " ".join(code)))

    def _adopt(self, recipe: Recipe) -> None:
        stage, takes_path = self.lab.stage, self._takes_path(recipe.call, recipe.acquire)
        if not self.facts["has_prepare"] and (recipe.path_is != stage.recipe.path_is or not takes_path):
            stage.sandbox.forget_resources()
            stage.sandbox.remember(recipe.path_is, usual_folders=not takes_path)
        stage.recipe, stage.busy_was_learned = recipe, not self.target.busy
        declared = self.facts["declared"] | self.product.get("declared", {})
        traits = declared_traits(declared, self.product.get("methods", {}), self.target)
        self.lab.traits = replace(traits, takes_path=takes_path and not traits.needs)

    def _experiment(self, recipe: Recipe, start: Start | None = None) -> Attempt:
        self._adopt(recipe)
        with self.lab.trial(start=start) as trial:
            *holders, contender = WORKERS[: self.lab.traits.capacity + 1]
            modules = set(trial.world.order("A", "modules") or ())
            first = win(trial, holders[0])
            self._refuse_if_outside(trial)
            if first.status != "held":
                gave_up = first.status in ("busy", "waiting")
                return Attempt(recipe, Outcome.NEVER_WINS if gave_up else Outcome.FAILS, _story("A's acquire", first))
            self._note_imports(trial, "A", modules)
            for holder in holders[1:]:
                win(trial, holder)
            second = reply_to(trial, Action("acquire", contender))
            touches_files = any(event.syscalls for event in trial.history) or not trial.world.traced
            result = partial(
                Attempt,
                touches_files=touches_files,
                waits=second.status == "waiting",
                returns_true=first.detail == "True",
            )
            better = self._with_busy(recipe, first, second)
            if not better:
                if second.status not in ("busy", "waiting"):
                    outcome = Outcome.LETS_BOTH_IN if second.status == "held" else Outcome.MISBEHAVES
                    return result(recipe, outcome, _story("B's acquire beside A", second))
                released = finish(trial, Action("release", "A"))
                if released.status != "released":
                    return result(recipe, Outcome.MISBEHAVES, _story("A's release", released))
                third = win(trial, contender)
                self._note_imports(trial, contender, modules)
                outcome = Outcome.WORKS if third.status == "held" else Outcome.MISBEHAVES
                return result(recipe, outcome, _story("B's acquire after A's release", third))
        return self._experiment(better, start)

    def _note_imports(self, trial: Trial, worker: str, before: set[str]) -> None:
        """What a call imports, every forked worker would import again. The template can do it once."""
        if worker in idle_workers(trial.state) and trial.world.start is Start.FORKED:
            names = trial.world.order(worker, "modules") or ()
            stage = self.lab.stage
            stage.uses_random |= "random" in names
            stage.late_imports += tuple(name for name in names if name not in before and name not in stage.late_imports)

    def _with_busy(self, recipe: Recipe, won: Reply, refused: Reply) -> Recipe | None:
        """The recipe, told what a refusal looks like, if this reply is one that it did not know."""
        if refused.status == "held" and refused.detail == "None" != won.detail and not recipe.none_is_busy:
            return replace(recipe, none_is_busy=True)
        if refused.status != "raised" or recipe.busy or self.target.busy or _MISTAKES.search(refused.error):
            return None
        if won.detail == "True" and not _SOUNDS_BUSY.search(refused.detail):  # it could have said False
            return None
        return replace(recipe, busy=(refused.error,))

    def _learn_timeout(self, attempt: Attempt) -> Attempt:
        """A lock that waits may give up in the end, and how it does is its way to say busy."""
        traits = self.lab.traits
        if not attempt.waits or not self.lab.can_trace or traits.capacity > 1:
            return attempt
        self.lab.traits = replace(traits, timeout_seconds=JUMPS[-1])
        with self.lab.trial() as trial:
            won, refused = win(trial, "A"), finish(trial, Action("acquire", "B"))
        recipe = self._with_busy(attempt.recipe, won, refused) or attempt.recipe
        self._adopt(recipe)
        if refused.status != "waiting":
            self.lab.traits = replace(self.lab.traits, timeout_seconds=trial.state.time)
        return replace(attempt, recipe=recipe)

    def _start_that_agrees(self, attempt: Attempt) -> Start:
        """Forked workers share what the import computed. Where that shows, start them a slower way."""
        if attempt.outcome is Outcome.FAILS:
            return self.lab.start
        truth = self._experiment(attempt.recipe, Start.FRESH).outcome
        if truth is attempt.outcome:
            return self.lab.start
        return Start.LATE if self._experiment(attempt.recipe, Start.LATE).outcome is truth else Start.FRESH

    def _learn_traits(self, attempt: Attempt) -> list[str]:
        traits, notes = self.lab.traits, []
        if not traits.is_command and traits.capacity == 1:
            traits = replace(traits, reentrant=traits.reentrant or self._counts(Action("acquire", "A")))
            by_process = self._counts(Action("acquire", "A", slot=1)) and self._counts(Action("acquire", "A", thread=1))
            traits = replace(traits, process_wide=traits.process_wide or by_process)
        if not traits.lease_seconds and not traits.needs and (lease := self._measure_lease()):
            if self._is_plain(attempt) and not traits.is_command:
                notes.append(
                    f"A dead holder's lock frees after about {lease:g} s. If that is meant, declare lease_seconds."
                )
            else:
                traits = replace(traits, lease_seconds=lease)
        self.lab.traits = traits
        return notes

    def _counts(self, again: Action) -> bool:
        """Whether this second acquire succeeds, and its release leaves the first in force."""
        with self.lab.trial() as trial:
            win(trial, "A")
            if reply_to(trial, again).status != "held":
                return False
            released = finish(trial, replace(again, kind="release")).status == "released"
            return released and reply_to(trial, Action("acquire", "B")).status in ("busy", "waiting")

    def _measure_lease(self) -> float:
        if not self.lab.can_trace or self._frees_after(0) or not self._frees_after(JUMPS[-1]):
            return 0
        low, high = 0, 1
        while high < JUMPS[-1] and not self._frees_after(high + 0.01):
            low, high = high, high * 4
        while high - low > 1:
            middle = math.ceil((low + high) / 2)
            low, high = (low, middle) if self._frees_after(middle + 0.01) else (middle, high)
        return high

    def _frees_after(self, seconds: float) -> bool:
        with self.lab.trial() as trial:
            win(trial, "A")
            trial.step(Action("crash", "A", how="SIGKILL"))
            trial.step(Action("clock", seconds=seconds))
            for _ in range(TRIES):
                trial.step(Action("acquire", "B"))
                if trial.state.holds:
                    return True
            return False

    def _is_plain(self, attempt: Attempt) -> bool:
        return attempt.recipe == _PLAIN and attempt.returns_true

    def _refuse_if_outside(self, trial: Trial) -> None:
        recorder = trial.world.recorder
        inside = recorder.syscalls or any(event.syscalls for event in trial.history)
        if recorder.outside and not inside and not self.lab.traits.needs:
            trial.step(Action("release", "A"))
            raise UsageError(
                f"{self.target.name} keeps its lock outside the sandbox, at {recorder.outside[0]}. "
                "Let it take a path, or have it use HOME, TMPDIR, an XDG folder or the working folder."
            )

    def _cannot_drive(self) -> UsageError:
        tried = "".join(f"\n  {line}" for line in list(dict.fromkeys(self.tried))[:10])
        advice = "The command must run {hold} while it has the lock."
        if not self.target.command:
            advice = "Say how with --call, --acquire, --release and --busy, or write an adapter with `lockfuzz init`."
        return CannotDrive(f"cannot drive {self.target.name}. Tried:{tried}\n{advice}")


def _rank(attempt: Attempt) -> tuple[Outcome, bool]:
    """Making a lock object lets everyone in, so among those that do, prefer one that calls something."""
    return attempt.outcome, attempt.outcome is Outcome.LETS_BOTH_IN and bool(attempt.recipe.acquire)


def _story(call: str, reply: Reply) -> str:
    endings = {
        "raised": f"raised {reply.detail}",
        "hung": _HUNG,
        "died": "ended its process",
        "waiting": "waited for ever",
        "busy": "was refused",
    }
    return f"{call} {endings.get(reply.status, 'succeeded')}"


def describe(lab: Lab, attempt: Attempt, name: str) -> str:
    """What was learned, in a line."""
    recipe, traits = attempt.recipe, lab.traits
    busy = [kind.rpartition(".")[2] for kind in recipe.busy] or ["None" if recipe.none_is_busy else "False"]
    code = "; ".join(
        filter(None, (f"lock = {recipe.call.replace('target(', f'{name}(', 1)}", recipe.acquire, recipe.release))
    )
    parts: list[Any] = [
        not traits.is_command and code.replace("module.", ""),
        "waits when busy" if attempt.waits else not traits.is_command and f"busy is {' or '.join(busy)}",
        not traits.is_command and ("reentrant" if traits.reentrant else "not reentrant"),
        traits.process_wide and "held by the whole process",
        traits.lease_seconds and f"a lease of {traits.lease_seconds:g} s",
        traits.capacity > 1 and f"{traits.capacity} holders at a time",
        traits.has_shared and "readers or one writer",
        recipe.path_is != "missing" and f"wants an existing {recipe.path_is}",
        not traits.takes_path and not traits.needs and "takes no path",
        lab.start is not Start.FORKED and f"each worker is {lab.start.value}",
    ]
    return "; ".join(filter(None, parts)) or "ends without running {hold} when busy"
