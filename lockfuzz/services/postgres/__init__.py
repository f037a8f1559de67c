"""PostgreSQL for targets that say `needs = "postgres"`.

    worker -> our relay -> (PgBouncer ->) server

The relay can cut or stall a connection, and knows when the server still owes an answer.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from lockfuzz.data.errors import UsageError
from lockfuzz.data.settings import Place
from lockfuzz.world.host import Host
from lockfuzz.world.sandbox import claim_folder, clear_leftovers, remove
from lockfuzz.world.service import Service

_LONGEST_PARENT = 50  # a Unix socket's path has room for about 100 bytes


@contextmanager
def open_service(host: Host, place: Place) -> Iterator[Service]:
    if not find_spec("psycopg"):
        raise UsageError('PostgreSQL targets need psycopg: pip install ".[postgres]" in a clone of lockfuzz.')
    from lockfuzz.services.postgres.database import Postgres
    from lockfuzz.services.postgres.servers import Cluster, Pooler

    with ExitStack() as stack:
        # Not in the sandbox: a socket's path must be short, and the server's user must be able to get here.
        parent = tempfile.gettempdir()
        parent = parent if len(parent) < _LONGEST_PARENT and _is_public(parent) else "/tmp"
        clear_leftovers(parent)
        folder, claim = claim_folder(parent)
        stack.callback(os.close, claim)
        stack.callback(remove, folder)
        cluster = None if place.dsn else stack.enter_context(Cluster(folder, host))
        database = stack.enter_context(Postgres(folder, host, cluster.dsn if cluster else place.dsn, cluster))
        if place.pooler:
            database.put_behind(stack.enter_context(Pooler(folder, host, database.login)))
        yield database


def _is_public(folder: str) -> bool:
    parent = os.path.dirname(folder)
    return bool(os.stat(folder).st_mode & 0o001) and (parent == folder or _is_public(parent))
