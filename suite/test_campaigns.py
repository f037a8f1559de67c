"""The night's search: a campaign for each hazard of our own locks, and of each published one."""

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
