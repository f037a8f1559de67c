"""Tests the lease with a Hypothesis state machine. To test a lock of your own, copy this file and change `target`."""

import pytest
from hypothesis import settings
from hypothesis.stateful import invariant

import lockfuzz


@settings(max_examples=25)
class LeaseMachine(lockfuzz.LockMachine):
    """Drives the lease with the rules acquire, release, crash, corrupt, unlink and reenter.

    The machine checks all of lockfuzz's invariants, and the two below. Deleting the lease file gives the lease two
    holders, which is reported as a limit. With `promise = "unlink"`, it would fail the test.
    """

    target = "lease"
    hazards = ("crash", "corrupt", "unlink", "reenter")

    @invariant()
    def one_holder_per_inode(self):
        inodes = [inode for _, inode in self.kernel_locks]
        assert len(inodes) == len(set(inodes))

    @invariant()
    def released_on_the_last_count(self):
        """A worker has its kernel lock for exactly as long as it has acquired more often than released."""
        assert {worker for worker, _ in self.kernel_locks} == {name for name, depth in self.depths.items() if depth}


TestLease = LeaseMachine.TestCase


class LeaseMachineAtNight(LeaseMachine):
    pass


TestLeaseAtNight = pytest.mark.nightly(LeaseMachineAtNight.TestCase)
TestLeaseAtNight.settings = settings(TestLease.settings, max_examples=3000, stateful_step_count=80, derandomize=False)
