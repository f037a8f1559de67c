"""Provides PostgreSQL for targets that say `needs = "postgres"`.

    worker -> lockfuzz's relay, on loopback -> (PgBouncer ->) server

The relay itself asks for a password, and knows when the server still owes an answer.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from importlib.util import find_spec

from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import OUTAGE
from lockfuzz.data.settings import Workspace
from lockfuzz.data.target import Medium
from lockfuzz.world.host import Host
from lockfuzz.world.service import Service

MEDIUM = Medium(files=False, sessions=True, session_faults=("terminate", "cut", "idle-timeout", "stall", OUTAGE))


@contextmanager
def open_service(host: Host, workspace: Workspace) -> Iterator[Service]:
    if not find_spec("psycopg"):
        raise UsageError('PostgreSQL targets need psycopg: pip install ".[postgres]" in a clone of lockfuzz.')
    from lockfuzz.services.postgres.backends import Backends
    from lockfuzz.services.postgres.database import Throwaway, UserServer
    from lockfuzz.services.postgres.relay import PostgresRelay
    from lockfuzz.services.postgres.servers import Cluster, Pooler
    from lockfuzz.services.postgres.service import Postgres
    from lockfuzz.services.process import server_folder
    from lockfuzz.services.timekeeper import ServerClock

    with ExitStack() as stack:
        folder = stack.enter_context(server_folder())
        server: UserServer | Throwaway
        if workspace.dsn:
            server = UserServer(host, workspace.dsn, pooler=workspace.pooler)
        else:
            clock = stack.enter_context(closing(ServerClock()))
            server = Throwaway(stack.enter_context(Cluster(folder, host, None if host.denial else clock)), clock)
        stack.enter_context(closing(server))
        medium = replace(MEDIUM, clock=not workspace.dsn, has_stores=not (workspace.dsn or workspace.pooler))
        pooler = stack.enter_context(Pooler(folder, host, server.login)) if workspace.pooler else None
        yield Postgres(host, stack.enter_context(closing(PostgresRelay(host, Backends(server, pooler)))), medium)
