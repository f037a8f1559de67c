"""Tests what a pass claims: random real schedules inside its bounds must neither break the lock nor leave its tree.

Supervisor processes import this file too, in order to run the functions that take a `fixture`.
"""

import time
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from random import Random

from helpers import stopping_at_the_floor

from lockfuzz.campaign.campaign import Campaign
from lockfuzz.campaign.parallel import run_request
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.history import ANY, RESOURCES, WORKERS, Point
from lockfuzz.data.target import SIGNALS
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.strategies.actions import keeps_time, next_actions
from lockfuzz.strategies.explorer.follower import Follower
from lockfuzz.strategies.explorer.learn import Knowledge
from lockfuzz.strategies.explorer.runs import MODELLED, run_of
from lockfuzz.strategies.explorer.search import MOST_WAITING
from lockfuzz.strategies.explorer.steps import Mode
from lockfuzz.triage.known import fits

CHANCE_OF_A_PAUSE = 0.4
# Each kind of action is as likely as its weight here, however many variants it has. The others have the weight 1.
WEIGHTS = {"acquire": 4, "release": 4, "resume": 3, "work": 3}


@dataclass
class Outcome:
    result: object
    cost: str
    are_alike: bool
    wrong_answers: set
    schedules: int = 0
    steps: int = 0
    breaks: list = field(default_factory=list)
    surprises: list = field(default_factory=list)  # The schedules that have left the tree.
    has_new_digits: bool = False  # Workers whose PIDs have another length write other bytes.


class Strict(Follower):
    """Notes the first step of a run that shows anything new."""

    news = None

    def _grow(self, cursor, label, item=None):
        if label not in cursor.node.edges and self.news is None:
            self.news = self.done
        super()._grow(cursor, label, item)


def _choices(state, claim, faults):
    """Lists the next actions inside the claim and its `Bounds` line, by kind."""
    kinds = defaultdict(list)
    newcomer = next(name for name in WORKERS if name not in (*state.living, *state.dead))
    for action, hazard in next_actions(state, [newcomer], claim.hazards):
        remembers = claim.forgets and action.worker in state.living and not state.holds_or_calls(action.worker)
        if not (remembers or action.resource != RESOURCES[0] or (hazard and faults == claim.faults)):
            kinds[action.kind].append((action, hazard))
    return kinds


def _run_at_random(trial, claim, random, lengths):
    """Returns how many of the first steps the tree must have. It lacks those that equal others, as SIGTERM may."""
    state, pauses, faults, in_the_tree = trial.state, 0, 0, claim.steps
    for number in range(claim.steps):
        if sum(not call.paused_at for call in state.calls.values()) > MOST_WAITING:
            break
        kinds = _choices(state, claim, faults)
        [kind] = random.choices(list(kinds), [WEIGHTS.get(each, 1) for each in kinds])
        action, hazard = random.choice(kinds[kind])
        if kind in (*CALL_KINDS, "resume") and pauses < claim.pauses and random.random() < CHANCE_OF_A_PAUSE:
            action, pauses = replace(action, pause=Point(ANY, random.randint(1, lengths[kind]))), pauses + 1
        faults += bool(hazard)
        is_a_twin = kind == "probe" and not keeps_time(state.traits)
        if is_a_twin or (action.how == "SIGTERM" and SIGNALS not in state.traits.uses):
            in_the_tree = min(in_the_tree, number)
        lengths[kind] = max(lengths[kind], min(60, len(trial.step(action).syscalls)))
    return in_the_tree


def _text(schedule):
    return ", ".join(f"{a.worker} {a.kind} {a.how or a.seconds or a.pause or ''}".strip() for a in schedule)


def _measure(fixture, report, settings, schedules, is_brief):
    campaign = Campaign(fixture, settings, time.monotonic(), report)
    with stopping_at_the_floor() if is_brief else nullcontext():
        result = campaign.run()
    executor, knowledge = campaign.executor, campaign.search.runner.knowledge
    tree, random, lengths = knowledge.tree, Random(settings.seed), defaultdict(lambda: 4)
    outcome = Outcome(result, campaign.search.lanes.cost.name, tree.are_alike, tree.wrong_answers)
    claims = [each for each in result.claims if each.steps and MODELLED.issuperset(each.hazards)]
    digits, corrections = tree.digits, knowledge.corrections
    for _ in range(schedules if result.passed else 0):
        claim = random.choice(claims)
        with executor.trial(still=True) as trial:
            in_the_tree = _run_at_random(trial, claim, random, lengths)
        outcome.schedules, outcome.steps = outcome.schedules + 1, outcome.steps + len(trial.history)
        news = [
            c for c in trial.cases if c.hazards <= campaign.promised and not any(fits(f.key, c) for f in result.bugs)
        ]
        outcome.breaks += [f"{case.code}: {_text(case.schedule)}" for case in news]
        run = run_of(trial, Mode(claim.forgets))
        del run.steps[in_the_tree:]
        follower = knowledge.add(run, Strict)
        outcome.has_new_digits |= tree.vocabulary.has_pids and (tree.digits != digits or not follower.at)
        has_left = follower.news is not None or knowledge.corrections != corrections or not follower.at
        if has_left and not (outcome.has_new_digits or trial.cases):
            outcome.surprises.append(f"step {follower.news} of {_text(trial.schedule)}")
        corrections = knowledge.corrections
    return outcome


def measure(target, count, *, is_brief=False, **options):
    """Checks a target under its promised hazards, and then runs that many random schedules inside what it claims."""
    options = options_from(**{"schedules": 0, "budget": 300, "hazards": [], **options})
    plan = plan_check(target, options, Config())
    return run_request(_measure, plan, replace(plan.settings, with_promised=not options["hazards"]), count, is_brief)


def _learn_from(fixture, report, schedules):
    executor = fixture.executor
    knowledge, found = Knowledge(executor.traits), []
    for schedule in schedules:
        trial = executor.run(schedule, still=True)
        at = knowledge.add(run_of(trial, Mode())).at
        entries = [entry for step in trial.world.trace.steps for entry in step.entries]
        found.append(
            Learned(entries, trial.world.trace.size, bool(at and at.store.shared), knowledge.tree.wrong_answers)
        )
    return found


@dataclass
class Learned:
    entries: list
    size: int
    is_modelled: bool  # True if the model has followed the whole run.
    wrong_answers: set


def learn_from(target, *schedules):
    return run_request(_learn_from, plan_check(target, options_from(), Config()), schedules)
