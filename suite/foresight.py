"""Runs random schedules on a target, and compares each with what was predicted of it before it ran.

Supervisor processes import this file too, in order to run `_measure`.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from random import Random

from lockfuzz.strategies.explorer.predict import Prediction

from lockfuzz.campaign.parallel import run_request
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.history import ANY, Point
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.strategies.actions import next_actions
from lockfuzz.strategies.explorer.learn import Knowledge
from lockfuzz.strategies.explorer.model import Opaque
from lockfuzz.trial.executor import Executor

WORKERS, LENGTHS, CHANCE_OF_A_PAUSE = "ABC", range(4, 11), 0.3
# Each kind of action is as likely as its weight here, however many variants it has. The others have the weight 1.
WEIGHTS = {"acquire": 4, "release": 4, "resume": 3, "work": 3}


@dataclass
class Round:
    """What one pass over the schedules has shown."""

    steps: int = 0
    predicted: int = 0
    nodes: int = 0
    mispredictions: list[str] = field(default_factory=list)
    unknown: Counter = field(default_factory=Counter)  # Counts why predictions have ended.


@dataclass
class Outcome:
    rounds: list[Round]
    answers_compared: int
    wrong_answers: Counter
    are_alike: bool
    has_erratic_sleeps: bool
    variation: tuple | None
    digits: set[int]  # The lengths of the workers' PIDs.


def _run_at_random(trial, random):
    state, lengths = trial.state, defaultdict(lambda: 4)
    for _ in range(random.choice(LENGTHS)):
        kinds = defaultdict(list)
        for action, _hazard in next_actions(state, WORKERS, ("crash", "clock")):
            kinds[action.kind].append(action)
        [kind] = random.choices(list(kinds), [WEIGHTS.get(each, 1) for each in kinds])
        action = random.choice(kinds[kind])
        if kind in (*CALL_KINDS, "resume") and random.random() < CHANCE_OF_A_PAUSE:
            action = replace(action, pause=Point(ANY, random.randint(1, lengths[kind])))
        lengths[kind] = max(lengths[kind], len(trial.step(action).syscalls))


def essence(event):
    """Returns what a prediction says of a step."""
    replies = [(each.worker, each.status, each.at and (each.at.syscall, each.at.nth)) for each in event.replies]
    syscalls = [(each.worker, each.thread, each.name, each.nth, each.error, each.writes) for each in event.syscalls]
    return event.time, replies, [each.worker for each in event.deaths], syscalls, bool(event.complaint)


def _compare(knowledge, executor, trial, result):
    """Predicts a run from what was known before it, then learns from it, and compares the two step by step."""
    trace, prediction = trial.world.trace, None
    digits = {len(entry.request.data) for entry in trace.entries if entry.request.name == "begin"}
    try:
        if len(digits) > 1 and knowledge.tree.vocabulary.has_pids:
            raise Opaque("PIDs of two lengths in one run")
        prediction = Prediction(knowledge, executor.traits, executor.host.sandbox, min(digits))
        for action in trial.schedule:
            prediction.step(action)
    except Opaque as unknown:
        result.unknown[str(unknown)] += 1
    paths = knowledge.add(trace)[1:]
    result.steps += len(trial.history)
    for number, path in enumerate(prediction.paths if prediction else ()):
        result.predicted += 1
        predicted, real = essence(prediction.history[number]), essence(trial.history[number])
        if predicted != real or path != paths[number]:
            what = f"predicted {predicted}, but got {real}" if predicted != real else "it left the tree"
            steps = ", ".join(f"{each.worker} {each.kind} {each.how}".strip() for each in trial.schedule[: number + 1])
            result.mispredictions.append(f"{steps}: {what}")
            break
    return digits


def _measure(fixture, report, schedules, seed, rounds, first):
    # A lock that fails its first experiments is searched on a ticking clock, but it can be predicted all the same.
    base = fixture.executor
    executor = Executor(base.launcher, base.service, replace(base.setup, needs_ticks=False), base.timing)
    knowledge, random, done, results, digits = Knowledge(), Random(seed), list(first), [], set()
    for _ in range(rounds):
        results.append(result := Round())
        for number in range(schedules):
            with executor.trial(still=True) as trial:
                if number < len(done):
                    for action in done[number]:
                        trial.step(action)
                else:
                    _run_at_random(trial, random)
                    done.append(trial.schedule)
            digits |= _compare(knowledge, executor, trial, result)
        result.nodes = knowledge.tree.size
    tree = knowledge.tree
    facts = tree.are_alike, tree.has_erratic_sleeps, tree.variation
    return Outcome(results, knowledge.answers_compared, knowledge.wrong_answers, *facts, digits)


def measure(target, schedules, *, seed=0, rounds=2, first=(), **options):
    """Runs that many random schedules under pause, crash and clock, and in each further round the same ones again.

    The schedules in `first` take the place of the first random ones.
    """
    plan = plan_check(target, options_from(**options), Config())
    return run_request(_measure, plan, schedules, seed, rounds, first)


def _traces(fixture, report, schedules):
    found = []
    for schedule in schedules:
        with fixture.executor.trial(still=True) as trial:
            for action in schedule:
                trial.step(action)
        found.append(trial.world.trace)
    return found


def traces(target, *schedules):
    return run_request(_traces, plan_check(target, options_from(), Config()), schedules)
