# Fails for as long as this schedule breaks the lock.
#
# one-holder (needs: pause): A and B hold app.db at once.
#
#      A                               B
#   1  acquire -> paused before flock
#   2                                  acquire -> held
#   3                                  release
#   4  resume -> held
#   5                                  acquire -> held

from pathlib import Path

import lockfuzz

FINDING = {
    "format": 1,
    "target": "their_lock.py:UnlinksOnClose",
    "invariant": "one-holder",
    "hazards": ["pause"],
    "schedule": [
        {"kind": "acquire", "worker": "A", "pause": {"syscall": "flock", "file": "app.db.lock"}},
        {"kind": "acquire", "worker": "B"},
        {"kind": "release", "worker": "B"},
        {"kind": "resume", "worker": "A"},
        {"kind": "acquire", "worker": "B"},
    ],
}


def test_one_holder_under_pause():
    replay = lockfuzz.replay(FINDING, str(Path(__file__).parent / "their_lock.py:UnlinksOnClose"))
    assert replay.passed, str(replay)
