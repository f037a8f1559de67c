"""A campaign for each hazard of each bundled lock. What each is expected to show is in expected/, with the reason.

These are short: they keep the expected findings true and search a little around them. The nightly profile
gives each campaign real time.
"""

from importlib.util import find_spec
from pathlib import Path

import pytest
from requirements import needs_postgres

import lockfuzz

EXPECTED = Path(__file__).parent / "expected"


def campaigns(target, module="lockfuzz", schedules=2):
    folder = EXPECTED / target  # none for a lock that is expected to show nothing
    test = lockfuzz.campaigns(target, expected=folder if folder.is_dir() else EXPECTED, schedules=schedules)
    return pytest.mark.skipif(not find_spec(module), reason=f"{module} is not installed")(test)


test_lease = campaigns("lease", schedules=4)
test_lease_anchored = campaigns("lease-anchored", schedules=4)

test_filelock = campaigns("filelock", "filelock")
test_filelock_soft = campaigns("filelock-soft", "filelock")
test_filelock_rw = campaigns("filelock-rw", "filelock")
test_portalocker = campaigns("portalocker", "portalocker")
test_portalocker_rlock = campaigns("portalocker-rlock", "portalocker")
test_portalocker_temporary = campaigns("portalocker-temporary", "portalocker")
test_portalocker_semaphore = campaigns("portalocker-semaphore", "portalocker")
test_fasteners = campaigns("fasteners", "fasteners")
test_fasteners_rw = campaigns("fasteners-rw", "fasteners")
test_zc_lockfile = campaigns("zc-lockfile", "zc")
test_locket = campaigns("locket", "locket")
test_flufl_lock = campaigns("flufl-lock", "flufl")
test_pid = campaigns("pid", "pid")

test_scheduler_lock = needs_postgres(campaigns("scheduler-lock"))
test_sqlalchemy_dlock = needs_postgres(campaigns("sqlalchemy-dlock", "sqlalchemy_dlock", schedules=1))
test_pals = needs_postgres(campaigns("pals", "pals", schedules=1))
