"""Finds out by experiment how to call a lock, and what kind of lock it is.

Each guess at how to call the lock is a `Recipe`, and is graded by the same basic experiment: A acquires, B is refused
or waits, A releases, and B acquires. Further experiments with the best recipe then find the lock's traits, such as
whether it is reentrant or has a lease.
"""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from lockfuzz.data.errors import CannotDrive, UsageError
from lockfuzz.data.history import RESOURCES, WORKERS, Action, Reply
from lockfuzz.data.target import BY_EXITING, Medium, Recipe, Target, Traits
from lockfuzz.data.words import joined
from lockfuzz.hazards.clock import JUMPS
from lockfuzz.learning import driver, guess
from lockfuzz.learning.attempts import Attempt, Grade, is_mistake, with_busy
from lockfuzz.learning.declared import declared_traits
from lockfuzz.learning.guarded import rivals_reply, unused_work, work_of
from lockfuzz.learning.never_wins import what_its_acquire_did
from lockfuzz.learning.steps import finish, reply_to, win
from lockfuzz.learning.traits import (
    acts_between_calls,
    counts_nested_holds,
    inspect_calls,
    measure_lease,
    outlasts_its_lease,
)
from lockfuzz.trial.executor import Executor, Setup
from lockfuzz.trial.trial import Trial
from lockfuzz.worker.adapter import class_name
from lockfuzz.worker.command import CannotRunCommand
from lockfuzz.worker.extras import MISTAKE
from lockfuzz.world.confinement.network import NO_SERVER
from lockfuzz.world.host import Host
from lockfuzz.world.launch.launcher import Start

_MOST_TRIES_SHOWN = 10


@dataclass(frozen=True)
class Learned:
    setup: Setup
    waits: bool  # An acquire waits while the lock is busy, and is not refused.
    notes: tuple[str, ...]
    doubts: tuple[str, ...]  # Why a search that finds nothing might prove nothing.


class Learner:
    """Runs the experiments on one lock, and keeps its best guess so far at how to run the lock in `setup`."""

    def __init__(self, executor: Executor, target: Target, facts: guess.Facts) -> None:
        self._base = executor
        self.target = target
        self.facts = facts
        self.tried: list[str] = []  # Each attempt, for the error if none works.
        self.doubts: list[str] = []
        self.product: guess.Facts = {}  # About the object that calling the target returned.
        self.work = work_of(target, facts)
        # Threads that the import starts would not survive a fork.
        start = Start.LATE if facts["has_threads"] else Start.FORKED
        medium = executor.service.medium if executor.service else Medium()
        self.setup = Setup(declared_traits(facts["declared"], {}, target, medium), start=start)

    @property
    def executor(self) -> Executor:
        return self._base.with_setup(self.setup)

    @property
    def traits(self) -> Traits:
        return self.setup.traits

    @property
    def _declared(self) -> guess.Facts:
        return {**self.facts["declared"], **self.product.get("declared", {})}

    def learn(self) -> Learned:
        """Raises UsageError if the lock cannot be called."""
        best = self._choose()
        if (start := self._start_that_agrees(best)) is not self.setup.start:
            self.setup = replace(self.setup, start=start)
            best = self._choose()
        if best.grade is Grade.FAILS:
            if self.target.command and not self.target.is_a_driver:
                self.tried += what_its_acquire_did(self.executor)[1:]
            raise self._cannot_drive()
        if best.grade is Grade.NEVER_WINS:
            self.doubts += filter(None, (*what_its_acquire_did(self.executor), self._about_real_files()))
        self._adopt(best.recipe)
        notes: list[str] = []
        if best.grade is Grade.WORKS:
            best = self._learn_timeout(best)
            notes = self._learn_traits(best)
            self._learn_background()
        if best.grade > Grade.NEVER_WINS and self._base.can_trace:
            self._assume(python=inspect_calls(self.executor))
        if self.work:
            self._try_work()
        if self.target.is_a_driver and best.grade is Grade.WORKS:
            driver.try_each_call(self.executor)
        self._base.timing.calibrate(best.seconds)
        if not self.work and (unused := unused_work(self.facts)):
            notes.append(unused)
        setup = replace(self.setup, can_win=best.grade is not Grade.NEVER_WINS)
        return Learned(setup, best.waits, tuple(notes), tuple(self.doubts))

    def _choose(self) -> Attempt:
        """Tries the likely ways to call the target, stopping at one that works. Adopts and returns the best attempt."""
        best, product = Attempt(Recipe(), Grade.FAILS), {}
        self.tried = []
        may_vary = self.traits.medium.files and not self.facts["has_prepare"]
        kinds_of_path = ("missing", "file", "folder") if may_vary else ("missing",)
        for path_is in kinds_of_path:
            for call in guess.calls(self.target, self.facts, self.traits.medium):
                if path_is != "missing" and not self._takes_path(call):
                    continue
                for attempt in self._attempts(call, path_is):
                    if attempt.rank > best.rank:
                        best, product = attempt, self.product
                    if best.grade is Grade.WORKS or (best.grade > Grade.NEVER_WINS and best.is_an_adapter):
                        return best
        self.product = product
        self._adopt(best.recipe)
        return best

    def _attempts(self, call: str, path_is: str) -> Iterator[Attempt]:
        """Tries each way to acquire and release the result of the expression `call`. Yields the plausible attempts."""
        context = f" (path is a {path_is})" if path_is != "missing" else ""
        recipes = self._recipes(call, path_is, context)
        for recipe in recipes:
            began = time.monotonic()
            attempt = replace(self._experiment(recipe), seconds=time.monotonic() - began)
            if attempt.grade is Grade.FAILS and attempt.last_reply.error == class_name(CannotRunCommand):
                raise UsageError(f"cannot run {self.target.name}: {attempt.last_reply.detail.partition(': ')[2]}")
            code = joined("; ", (call, recipe.acquire, recipe.release))
            way = f"the {self.target.command_flag}" if self.target.command else code
            outcome = f"{way}{context}: {attempt.outcome}"
            is_a_last_resort = (recipe.acquire, recipe.release) == ("", BY_EXITING) and not self.target.release
            if is_a_last_resort and attempt.grade is Grade.LETS_BOTH_IN and not attempt.touches_files:
                outcome = f"{call}{context}: {guess.no_known_way(self.product)}"
            self.tried.append("\n    ".join((outcome, *attempt.output)))
            if attempt.last_reply.status == "hung":
                if attempt.grade is Grade.FAILS:
                    raise self._cannot_drive()
                self._base.timing.saw_hang()
            # A guess with no separate acquire assumes that evaluating `call`, such as `target(path)`, takes the lock.
            # That is implausible if it touched no file, or if it returned an object that has an acquire method.
            may_be_right = attempt.touches_files and not any(each.reusable for each in recipes)
            if recipe.acquire or may_be_right or attempt.grade is Grade.WORKS:
                yield attempt

    def _recipes(self, call: str, path_is: str, context: str) -> list[Recipe]:
        """Evaluates `call`, such as `target(path)`, in a worker, and guesses how to acquire and release its result."""
        if self.target.is_a_driver:
            self.product = {"methods": self.facts["methods"]}
            return [Recipe(path_is=path_is, work=self.work)]
        self.product = {}
        alone = Recipe(call, "", "", True, guess.busy_names(self.target), False, path_is, self.work)
        if self.work and not self.facts["is_class"]:
            return [replace(alone, call="target", work=call)]
        self._adopt(Recipe(call, path_is=path_is))
        with self.executor.trial() as trial:
            answer = trial.ask("A", "inspect", trial.world.address_of(RESOURCES[0]))
        if answer is None:
            self.tried.append(f"{call}{context}: did not return, or ended its process")
            raise self._cannot_drive()
        status, detail, _, self.product = answer
        if status == "raised":
            self.tried.append(f"{call}{context}: raised {trial.world.shareable(detail)}")
            return []
        if self.work and not guess.has_acquire(self.target, self.product):
            return [alone]
        guesses = guess.recipes(self.target, self.facts, call, self.product, path_is)
        return [replace(each, work=self.work) for each in guesses]

    def _takes_path(self, *code: str) -> bool:
        return "{path}" in self.target.command if self.target.command else bool(re.search(r"\bpath\b", " ".join(code)))

    def _adopt(self, recipe: Recipe) -> None:
        """Calls the lock by `recipe` from now on, and forgets the traits that earlier experiments measured."""
        traits = declared_traits(self._declared, self.product.get("methods", {}), self.target, self.traits.medium)
        traits = replace(
            traits,
            takes_path=traits.medium.files and self._takes_path(recipe.call, recipe.acquire, recipe.work),
            operations=() if recipe.release else ("work",),
            is_a_context=bool(recipe.release_after_an_error),
            held_until_exit=recipe.release == BY_EXITING or bool(self.target.ready),
        )
        calling = replace(self.setup.calling, recipe=recipe, busy_was_learned=not self.target.busy)
        self.setup = replace(self.setup, traits=traits, calling=calling)

    def _assume(self, **traits: Any) -> None:
        self.setup = replace(self.setup, traits=replace(self.traits, **traits))

    def _experiment(self, recipe: Recipe, start: Start | None = None) -> Attempt:
        """Grades one recipe. If B's reply shows how the lock says "busy", the recipe is extended and graded again."""
        self._adopt(recipe)
        if self.traits.operations:
            with self.executor.trial(start=start) as trial:
                reply = finish(trial, Action("work", "A"))
            return Attempt(recipe, Grade.WORKS if reply.status == "worked" else Grade.FAILS, "A's work", reply)
        notes_imports = (start or self.setup.start) is Start.FORKED and not self.target.command
        with self.executor.trial(start=start) as trial:
            *holders, contender = WORKERS[: self.traits.capacity + 1]
            modules = set((notes_imports and trial.ask("A", "modules")) or ())
            first = win(trial, holders[0])
            if first.status != "held":
                gave_up = first.status in ("busy", "waiting") and not self.target.ready
                failure = Attempt(recipe, Grade.NEVER_WINS if gave_up else Grade.FAILS, "A's acquire", first)
                return driver.checked(trial, failure)
            if notes_imports:
                self._note_imports(trial, "A", modules)
            for holder in holders[1:]:
                win(trial, holder)
            second = reply_to(trial, Action("acquire", contender))
            if self.target.ready and second.status == "held" and contender in trial.state.dead:
                raise UsageError(
                    f"a second instance prints a line that matches --ready {self.target.ready!r}, and then ends."
                    " If that line is its refusal, narrow the pattern, as with ^ for the start of a line."
                )
            touches_files = any(event.syscalls for event in trial.history) or not trial.world.traced
            better = with_busy(self.target, recipe, first, second)
            if not better:
                self._check_busy_names(trial, second)
                ending = self._hand_over(trial, first, second)
                if notes_imports:
                    self._note_imports(trial, contender, modules)
                attempt = Attempt(
                    recipe,
                    *ending,
                    waits=second.status == "waiting",
                    returns_true=first.detail == "True",
                    touches_files=touches_files,
                )
                return driver.checked(trial, attempt)
        return self._experiment(better, start)

    def _hand_over(self, trial: Trial, first: Reply, second: Reply) -> tuple[Grade, str, Reply]:
        """Has A release and the contender acquire. Returns the grade, the call that decided it, and its reply."""
        while_held = f"{second.worker}'s acquire while A holds"
        if second.status == "held" and first.detail != "True":
            # The guessed call may be no acquire at all, so a release could free a lock that belongs to someone else.
            return Grade.LETS_BOTH_IN, while_held, second
        released = finish(trial, Action("release", "A"))
        # If --release raises on its first plain use, a mistake in the flag is far likelier than a bug in the lock.
        is_given_and_raises = self.target.release and released.status == "raised" and second.status != "held"
        if is_mistake(released) or is_given_and_raises:
            return Grade.FAILS, "A's release", released
        if second.status not in ("busy", "waiting"):
            grade = Grade.LETS_BOTH_IN if second.status == "held" else Grade.MISBEHAVES
            return Grade.FAILS if is_mistake(second) else grade, while_held, second
        if released.status != "released":
            return Grade.MISBEHAVES, "A's release", released
        third = win(trial, second.worker)
        grade = Grade.WORKS if third.status == "held" else Grade.MISBEHAVES
        return grade, f"{second.worker}'s acquire after A's release", third

    def _try_work(self) -> None:
        """Calls `work` with no rival, where a failure is no finding. If `work` locks, learns how it says "busy"."""
        self._assume(has_work=True)
        with self.executor.trial() as trial:
            if not self.traits.operations:
                win(trial, "A")
            reply = finish(trial, Action("work", "A"))
            finish(trial, Action("release", "A"))
        for event in trial.history:
            if event.complaint.startswith(MISTAKE):
                raise UsageError(f"{self.target.name}: its {event.complaint}")
        if reply.status == "refused":
            self.doubts.append("Its work refuses even a sole holder, so the guarded data may never have changed.")
        if reply.status == "raised":
            raise UsageError(f"{self.target.name}: with no rival and no hazard, its work raises {reply.detail}")
        refused = rivals_reply(self.executor) if self.traits.operations else None
        recipe = self.setup.calling.recipe
        if refused and (better := with_busy(self.target, recipe, Reply("A", "worked", detail="True"), refused)):
            self.setup = replace(self.setup, calling=replace(self.setup.calling, recipe=better))

    def _check_busy_names(self, trial: Trial, refused: Reply) -> None:
        if refused.status == "raised" and self.target.busy:
            names = trial.ask(refused.worker, "unknown_exceptions", self.setup.calling.recipe.busy)
            if names:
                raise UsageError(f"--busy names {names[0]!r}, which is no exception. A refusal raises {refused.error}.")

    def _note_imports(self, trial: Trial, worker: str, before: set[str]) -> None:
        """Notes what the worker's calls have imported, so that the template can import it once for all workers."""
        if worker in trial.state.idle_workers:
            names, calling = trial.ask(worker, "modules") or (), self.setup.calling
            late = dict.fromkeys((*calling.late_imports, *(name for name in names if name not in before)))
            calling = replace(calling, late_imports=tuple(late))
            self.setup = replace(self.setup, calling=calling)

    def _learn_timeout(self, attempt: Attempt) -> Attempt:
        """Finds out when a waiting acquire times out, if it does, and takes the sign of that to mean "busy"."""
        if not attempt.waits or not self._base.can_trace or self.traits.capacity > 1:
            return attempt
        self._assume(timeout_seconds=JUMPS[-1])
        with self.executor.trial() as trial:
            won, refused = win(trial, "A"), finish(trial, Action("acquire", "B"))
        recipe = with_busy(self.target, attempt.recipe, won, refused) or attempt.recipe
        self._adopt(recipe)
        if refused.status != "waiting":
            self._assume(timeout_seconds=trial.state.time)
        return replace(attempt, recipe=recipe)

    def _start_that_agrees(self, attempt: Attempt) -> Start:
        """Returns the fastest way to start workers under which `attempt` gets the grade that fresh interpreters give.

        Forked workers share whatever the target's import computed, which can change how the lock behaves.
        """
        if attempt.grade is Grade.FAILS or self.target.command:
            return self.setup.start
        fresh_grade = self._experiment(attempt.recipe, Start.FRESH).grade
        if fresh_grade is attempt.grade:
            return self.setup.start
        return Start.LATE if self._experiment(attempt.recipe, Start.LATE).grade is fresh_grade else Start.FRESH

    def _learn_traits(self, attempt: Attempt) -> list[str]:
        """Finds out whether the lock is reentrant, is held by a whole process, or has a lease. Returns any notes.

        An adapter must declare its lease, so one that is measured for it is only mentioned, and not assumed.
        """
        traits, executor, again = self.traits, self.executor, Action("acquire", "A")
        if traits.operations:
            return []
        if not traits.is_command and not traits.held_until_exit and traits.capacity == 1:
            self._assume(reentrant=traits.reentrant or counts_nested_holds(executor, again))
            others = replace(again, slot=1), replace(again, thread=1)
            if traits.is_in_python and all(counts_nested_holds(executor, other) for other in others):
                self._assume(process_wide=True)
        if traits.lease.seconds or not traits.medium.clock or not (lease := measure_lease(executor)):
            return []
        if attempt.is_an_adapter and not traits.is_command:
            return [f"A dead holder's lock frees after about {lease:g} s. If this is a lease, declare lease_seconds."]
        self._assume(lease=replace(traits.lease, seconds=lease))
        return []

    def _learn_background(self) -> None:
        """Finds out whether a holder has a thread that acts between calls, and whether it renews its own lease."""
        if self.traits.operations or not self._base.can_trace:
            return
        self._assume(has_background=True)  # Without this, the action that wakes the thread would be skipped.
        self._assume(has_background=acts_between_calls(self.executor))
        if self.traits.lease.seconds and self.traits.medium.clock and type(self._declared.get("renews")) is not bool:
            self._assume(lease=replace(self.traits.lease, renews=outlasts_its_lease(self.executor)))

    def _about_real_files(self) -> str:
        """A lock with a fixed path refuses every worker for as long as a real process on this machine holds it."""
        paths = list(self._base.host.guard.files.looked_at)
        if not paths:
            return ""
        return (
            f"Its acquire found {', '.join(paths)}, outside the sandbox. If that is the lock of a running process,"
            " pass --private with that path or its folder, and the workers get an empty one."
        )

    def _cannot_drive(self) -> UsageError:
        tried = "".join(f"\n  {line}" for line in list(dict.fromkeys(self.tried))[:_MOST_TRIES_SHOWN])
        advice = "The command must run {hold} while it has the lock."
        if self.target.ready:
            advice = f"The program must print a line that matches {self.target.ready!r}, and flush it."
        elif self.target.is_a_driver:
            advice = "A driver answers acquire with yes, or with no if the lock is busy. It ends when its input does."
        elif not self.target.command:
            advice = "Say how with --call, --acquire, --release and --busy, or write an adapter with `lockfuzz init`."
        advice = joined("\n", (*hints(self._base.host, otherwise=advice), self._about_real_files()))
        if not self.work and (unused := unused_work(self.facts)):
            advice = f"{unused} {advice}"
        return CannotDrive(f"cannot drive {self.target.name}. Tried:{self._base.host.shareable(tried)}", advice)


def hints(host: Host, otherwise: str = "") -> list[str]:
    """Says what a target that fails with no rival has missed or been denied. `otherwise` is for an unknown cause."""
    causes = [NO_SERVER] if host.guard.network.has_missed_a_server else []
    causes += [f"It uses {spot.name}. {spot.advice}".strip() for spot in host.blind_spots if spot.outlasts]
    return [*(causes or filter(None, [otherwise])), *host.blind_spots.denials()]
