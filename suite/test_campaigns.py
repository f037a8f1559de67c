"""Defines the nightly searches of our own locks and of each published lock.

The nightly run selects each lock's `[all]` campaign, in which every schedule uses a few of all the hazards. The
campaigns for a single hazard are there for a closer look by hand, as with `-k "flufl and errno"`.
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
