"""PostgreSQL for targets that say `needs = "postgres"`.

    worker -> our relay -> (PgBouncer ->) server

The relay can cut or stall a connection, and knows when the server still owes an answer.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ..errors import UsageError
from ..settings import Place
from ..world.sandbox import claim_folder, clear_leftovers, remove
from ..world.stage import Stage

if TYPE_CHECKING:
    from .database import Postgres


@contextmanager
def open_database(stage: Stage, place: Place) -> Iterator["Postgres"]:
    if not find_spec("psycopg"):
        raise UsageError('PostgreSQL targets need psycopg: pip install ".[postgres]" in a clone of lockfuzz.')
    from .database import Postgres
    from .servers import Cluster, Pooler

    with ExitStack() as stack:
        # Not in the sandbox: a socket's path must be short, and the server's user must be able to get here.
        parent = tempfile.gettempdir()
        parent = parent if len(parent) < 50 and _is_public(parent) else "/tmp"
        clear_leftovers(parent)
        folder, claim = claim_folder(parent)
        stack.callback(os.close, claim)
        stack.callback(remove, folder)
        cluster = None if place.dsn else stack.enter_context(Cluster(folder, stage))
        database = stack.enter_context(Postgres(folder, stage, cluster.dsn if cluster else place.dsn, cluster))
        if place.pooler:
            database.put_behind(stack.enter_context(Pooler(folder, stage, database.login)))
        yield database


def _is_public(folder: str) -> bool:
    parent = os.path.dirname(folder)
    return bool(os.stat(folder).st_mode & 0o001) and (parent == folder or _is_public(parent))
