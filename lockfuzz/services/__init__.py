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
    medium: Medium  # Of a throwaway server.
    open: Callable[[Host, Workspace], AbstractContextManager[Service]]


PROVIDERS = {
    "postgres": Provider(postgres.MEDIUM, postgres.open_service),
    "redis": Provider(redis.MEDIUM, redis.open_service),
}


def medium_of(needs: object) -> Medium:
    """Returns the features of the server that `needs` names, or else of files. They decide which hazards apply."""
    return PROVIDERS[needs].medium if isinstance(needs, str) and needs in PROVIDERS else Medium()
