"""Puts into words what a campaign's search has covered, and what it has left out."""

from collections.abc import Iterator

from lockfuzz.data.results import RANDOM
from lockfuzz.data.target import WALL_CLOCK
from lockfuzz.data.words import count, shortened
from lockfuzz.hazards import HAZARDS
from lockfuzz.hazards.calls import MOST_WORKS
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.model import model_of
from lockfuzz.strategies.actions import MOST_WORKERS
from lockfuzz.strategies.context import SearchContext
from lockfuzz.strategies.default_search import MOST_CALLS_IN_MEMORY, MOST_MEGABYTES, DefaultSearch
from lockfuzz.strategies.explorer.search import MOST_WAITING, Search
from lockfuzz.strategies.explorer.steps import FIRST_TURNS
from lockfuzz.strategies.pace import PACE
from lockfuzz.trial.serial import UNDECIDED
from lockfuzz.world.kernel.requirements import TRACING_HELP


def covered_by(exhaustive: Search) -> str:
    goal = exhaustive.goal
    others = ", ".join(name for name in goal.hazards if name != PAUSE)
    parts = (
        count(goal.workers, "worker"),
        f"{count(goal.calls, 'call')} each (an exit counts as one)",
        count(goal.pauses, "pause"),
        f"{goal.faults} of {others}" if others else "no other hazard",
    )
    return f"every schedule on one resource with up to {', '.join(parts)}: {exhaustive.states:,} states."


def bounds_of(context: SearchContext, search: DefaultSearch) -> Iterator[str]:
    traits, counts, claims = context.executor.traits, context.counts, search.lanes.claims
    if traits.has_second_resource:
        yield "1 resource, and one try at a second"
    points = context.executor.host.points
    if points.focus:
        yield f"pauses and kills only at calls on {', '.join(points.focus)}"
    if search.survey.applies and not claims:
        yield "one of any places that the other operation could tell apart only by the clock or a folder's times"
    if points.private and (claims or counts.spent[RANDOM]):
        yield f"no pause or kill inside {', '.join(points.private)}, in which nothing was seen to be shared"
    if counts.waits:
        if not model_of(traits).is_one_call_each and context.settings.search != "exhaustive":
            yield f"{MOST_WAITING} calls waiting at once"
        yield f"a pause or fault in a waiting call's first {FIRST_TURNS} polls of a step, or its last"
    if search.runner.knowledge.latest and search.runner.knowledge.latest.start and WALL_CLOCK in traits.uses:
        yield "a clock that stands still between sleeps and jumps, except in random schedules"
    if counts.spent[RANDOM]:
        yield f"in a random schedule, {traits.capacity + MOST_WORKERS - 1} workers, {PACE}"
    if traits.has_work and not traits.operations:
        yield f"{MOST_WORKS} calls of work in a hold"
    for name in sorted(context.hazards & set(counts.tried)):
        yield from HAZARDS[name].bounds(traits)


def notes_on(context: SearchContext, search: DefaultSearch, usable: frozenset[str]) -> Iterator[str]:
    executor, knowledge = context.executor, search.runner.knowledge
    yield from context.counts.notes()
    yield from executor.host.blind_spots.denials()
    yield from executor.warnings.notes()
    traits, serial = executor.traits, executor.serial
    for number, example in serial.noise.items():
        name = "observe" if number is None else traits.operations[number]
        result = f"{name} {shortened(example, 200)}"
        yield f"Not compared, because it differs between serial runs: each * in `{result}`."
    if any(not hazards <= context.promised for hazards in executor.undecided):
        yield f"{UNDECIDED} That schedule uses a hazard that is not promised."
    if traits.operations and PAUSE not in usable:
        calls = "Operations" if model_of(traits).operations else "Calls of a work that locks for itself"
        yield f"{calls} can overlap only with the hazard pause."
    if search.is_too_long_for_memory:
        yield f"An operation makes over {MOST_CALLS_IN_MEMORY:,} system calls, so only random schedules go further."
    if search.is_out_of_memory:
        yield f"The systematic search ended when a job had grown by {MOST_MEGABYTES} MB."
    if gaps := knowledge.gaps:
        yield f"{count(gaps, 'step')} did not repeat, so the bounds above leave out what would follow."
    if knowledge.tree.varies or search.survey.varies:
        yield (
            "A process did not always do the same after the same system calls and answers. It may have threads or"
            " children that race, so a schedule that ran once may also end otherwise."
        )
    if executor.host.denial:
        yield f"Only whole calls were tried. To try the rest, {TRACING_HELP}."
