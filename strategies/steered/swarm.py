"""Swarm testing: each schedule uses only a few hazards, so that they meet often and an easy one hides nothing."""

from dataclasses import dataclass
from random import Random

from lockfuzz.data.history import RESOURCES, WORKERS
from lockfuzz.strategies.context import SearchContext

# How many unpromised hazards a schedule has, with weights. More of them find limits; fewer leave room for bugs.
_UNPROMISED = (0, 1, 2, 3, 99)
_UNPROMISED_WEIGHTS = (38, 22, 20, 16, 4)
_MOST_PROMISED = 3  # of more than these, a schedule mostly has a sample
_CHANCE_OF_A_SAMPLE = 0.9
_CHANCE_OF_EACH_PROMISED = 0.7  # high, so that they meet; below 1, so that each is also seen alone
_CHANCE_OF_AN_OVERDUE_HAZARD = 0.5  # higher tries every hazard sooner, and makes the first schedules alike
_CHANCE_OF_TWO_RESOURCES = 0.15  # a second one halves the contention
_WORKER_COUNTS = (2, 2, 3, 3, 3, 3, 4)  # most races need three, and each costs a fork


@dataclass(frozen=True, slots=True)
class Swarm:
    hazards: tuple[str, ...]
    workers: tuple[str, ...]
    resources: tuple[str, ...]
    first: str = ""  # a hazard that is overdue


def choose_swarm(search: SearchContext, random: Random) -> Swarm:
    promised, others = sorted(search.hazards & search.promised), sorted(search.hazards - search.promised)
    if len(promised) > _MOST_PROMISED and random.random() < _CHANCE_OF_A_SAMPLE:
        hazards = random.sample(promised, random.randint(1, _MOST_PROMISED + 1))
    else:
        hazards = [name for name in promised if random.random() < _CHANCE_OF_EACH_PROMISED]
    count = random.choices(_UNPROMISED, _UNPROMISED_WEIGHTS)[0]
    hazards += random.sample(others, min(count, len(others)))
    untried = search.untried()
    first = random.choice(untried) if untried and random.random() < _CHANCE_OF_AN_OVERDUE_HAZARD else ""
    traits = search.executor.traits
    return Swarm(
        tuple(sorted({*hazards, first} - {""})),
        WORKERS[: max(random.choice(_WORKER_COUNTS), traits.capacity + 1)],
        RESOURCES[: 2 if traits.has_second_resource and random.random() < _CHANCE_OF_TWO_RESOURCES else 1],
        first,
    )
