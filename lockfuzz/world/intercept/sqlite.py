"""Recognises SQLite's shared memory, which lockfuzz trusts SQLite to guard with locks.

In WAL mode each connection maps an index, the `-shm` file, and keeps it consistent by taking many short locks on its
bytes. An application can tell only where a transaction begins and ends, so only the locks that mark those moments are
pause points. The offsets are from https://www.sqlite.org/walformat.html.
"""

import fcntl
import os

from lockfuzz.data.exchange import Request
from lockfuzz.world.kernel import procfs

INDEX_SUFFIX = "-shm"
_WRITE_LOCK, _READ_LOCKS = 120, range(123, 128)
_databases: set[str] = set()


def is_a_database_or_its_index(path: str) -> bool:
    """A path that has been a database still counts as one after a hazard has overwritten or deleted its file."""
    if procfs.read(database := path.removesuffix(INDEX_SUFFIX)).startswith("SQLite format 3\0"):
        _databases.add(database)
    return database in _databases


def is_upkeep_of_an_index(request: Request, path: str) -> bool:
    """Returns whether a call on a `-shm` file is only housekeeping. Without a `-wal` file, it is not SQLite's.

    A transaction is marked by any fcntl on the write lock, and by one that takes a read lock in shared mode.
    """
    if not os.path.exists(f"{path.removesuffix(INDEX_SUFFIX)}-wal"):
        return False
    if not request.span:
        return True
    kind, _, start, _ = request.span
    return start != _WRITE_LOCK and not (start in _READ_LOCKS and kind == fcntl.F_RDLCK)
