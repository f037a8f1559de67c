"""The night's search of our own locks, and of each published one.

The night runs each lock's campaign with all hazards, whose schedules each take a few of them. The campaigns for a
single hazard are for looking closer: `-k "flufl and errno"`.
"""

import pytest
from bundled import MAY_BREAK, accepted, marks, promises

import lockfuzz
from lockfuzz.targets import BUNDLED

pytestmark = pytest.mark.nightly


def campaigns(target):
    test = lockfuzz.campaigns(target, promise=promises(target), accepted=accepted(target))
    for mark in marks(target):
        test = mark(test)
    return test


for name in BUNDLED:
    if name in MAY_BREAK or BUNDLED[name].distribution:
        globals()[f"test_{name.replace('-', '_')}"] = campaigns(name)
