"""Marks that skip a test if it needs a program that is missing and that pip cannot install."""

import shutil
from importlib.util import find_spec

import pytest

from lockfuzz.services.redis.server import MISSING, find_server


def _needs_postgres_program(name):
    if not find_spec("psycopg"):
        return pytest.mark.skip(reason="psycopg is not installed")
    from lockfuzz.services.postgres.servers import find_program, missing_program

    return pytest.mark.skipif(not find_program(name), reason=missing_program(name))


def needs_program(name):
    return pytest.mark.skipif(not shutil.which(name), reason=f"{name} is not installed")


needs_postgres = _needs_postgres_program("initdb")
needs_pgbouncer = _needs_postgres_program("pgbouncer")


needs_redis = pytest.mark.skipif(not find_server(), reason=MISSING)


def needs_service(name):
    return {"postgres": needs_postgres, "redis": needs_redis}[name]
