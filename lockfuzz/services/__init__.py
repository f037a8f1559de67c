"""The servers that a target can ask for with `needs`. Each implements `world.service.Service` and is listed here."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from lockfuzz.data.settings import Workspace
from lockfuzz.data.target import Medium
from lockfuzz.services import postgres, redis
from lockfuzz.world.host import Host
from lockfuzz.world.service import Service


@dataclass(frozen=True)
class Provider:
    """Describes one kind of server, and says how to start it."""

    medium: Medium  # This says what a throwaway server of this kind supports, which decides the hazards that apply.
    open: Callable[[Host, Workspace], AbstractContextManager[Service]]


PROVIDERS = {
    "postgres": Provider(postgres.MEDIUM, postgres.open_service),
    "redis": Provider(redis.MEDIUM, redis.open_service),
}


def medium_of(needs: object) -> Medium:
    """Returns the features of the place where a lock keeps its state, which decide the hazards that apply.

    That place is the server that `needs` names, such as "redis", and otherwise the sandbox's files.
    """
    return PROVIDERS[needs].medium if isinstance(needs, str) and needs in PROVIDERS else Medium()
