"""Provides Redis or Valkey for targets that say `needs = "redis"`.

worker -> lockfuzz's relay, on loopback -> server, on a Unix socket
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import OUTAGE
from lockfuzz.data.settings import Workspace
from lockfuzz.data.target import Medium
from lockfuzz.world.host import Host
from lockfuzz.world.service import Service

MEDIUM = Medium(files=False, sessions=True, session_faults=("cut", "stall", OUTAGE))


@contextmanager
def open_service(host: Host, workspace: Workspace) -> Iterator[Service]:
    from lockfuzz.services.process import server_folder
    from lockfuzz.services.redis.relay import RedisRelay
    from lockfuzz.services.redis.server import RedisServer
    from lockfuzz.services.redis.service import Redis
    from lockfuzz.services.timekeeper import ServerClock

    if workspace.dsn or workspace.pooler:
        raise UsageError(
            "--dsn and --pooler are for PostgreSQL. A Redis server must be emptied before each schedule,"
            " and lockfuzz does that only to one that it has started."
        )
    with ExitStack() as stack:
        clock = stack.enter_context(closing(ServerClock()))
        server = stack.enter_context(RedisServer(stack.enter_context(server_folder()), host, clock))
        yield Redis(server, stack.enter_context(closing(RedisRelay(server))), MEDIUM)
