"""Each schedule uses only a few hazards, so that they meet each other often and an easy one hides nothing."""

from dataclasses import dataclass
from random import Random

from lockfuzz.history import RESOURCES, WORKERS

from .arena import Arena

_UNPROMISED = (0, 1, 2, 3, 99)
_UNPROMISED_WEIGHTS = (38, 22, 20, 16, 4)
_MOST_PROMISED = 3
_WORKER_COUNTS = (2, 2, 3, 3, 3, 3, 4)


@dataclass(frozen=True, slots=True)
class Theme:
    hazards: tuple[str, ...]
    workers: tuple[str, ...]
    resources: tuple[str, ...]
    first: str = ""  # a hazard that is overdue


def choose_theme(arena: Arena, random: Random) -> Theme:
    promised, others = sorted(arena.hazards & arena.promised), sorted(arena.hazards - arena.promised)
    if len(promised) > _MOST_PROMISED and random.random() < 0.9:
        hazards = random.sample(promised, random.randint(1, _MOST_PROMISED + 1))
    else:
        hazards = [name for name in promised if random.random() < 0.7]
    count = random.choices(_UNPROMISED, _UNPROMISED_WEIGHTS)[0]
    hazards += random.sample(others, min(count, len(others)))
    untried = arena.untried()
    first = random.choice(untried) if untried and random.random() < 0.5 else ""
    traits = arena.lab.traits
    return Theme(
        tuple(sorted({*hazards, first} - {""})),
        WORKERS[: max(random.choice(_WORKER_COUNTS), traits.capacity + 1)],
        RESOURCES[: 2 if traits.takes_path and random.random() < 0.15 else 1],
        first,
    )
