"""Supports `--beside`, which runs two different locks on one resource, by working out what is true of both locks."""

from dataclasses import replace

from lockfuzz.data.target import Lease
from lockfuzz.learning.steps import win
from lockfuzz.trial.executor import Executor, Setup


def imports_from(executor: Executor, folder: str) -> bool:
    """Returns whether a worker that has called the lock has imported from `folder`, or cannot be asked."""
    with executor.trial() as trial:
        win(trial, "A")
        return "A" not in trial.state.idle_workers or trial.ask("A", "has_imported_from", folder) is not False


def together(first: Setup, second: Setup) -> Setup:
    """Returns the setup for running two locks on one resource: `first`, assuming only what is true of both locks."""
    ours, theirs = first.traits, second.traits
    traits = replace(
        ours,
        has_beside=True,
        reentrant=ours.reentrant and theirs.reentrant,
        lease=_of_both(ours.lease, theirs.lease),
        timeout_seconds=max(ours.timeout_seconds, theirs.timeout_seconds),
        capacity=max(ours.capacity, theirs.capacity),
        has_shared=ours.has_shared and theirs.has_shared,
        has_held=ours.has_held and theirs.has_held,
        has_work=ours.has_work and theirs.has_work,
        is_durable=ours.is_durable and theirs.is_durable,
        has_background=ours.has_background or theirs.has_background,
        process_wide=ours.process_wide or theirs.process_wide,
        takes_path=ours.takes_path and theirs.takes_path,
        held_until_exit=ours.held_until_exit or theirs.held_until_exit,
        is_command=ours.is_command or theirs.is_command,
        is_a_driver=ours.is_a_driver or theirs.is_a_driver,
        is_a_context=ours.is_a_context or theirs.is_a_context,
    )
    return replace(first, traits=traits, can_win=first.can_win and second.can_win)


def _of_both(ours: Lease, theirs: Lease) -> Lease:
    if not (leases := [each for each in (ours, theirs) if each.seconds]):
        return Lease()
    seconds = [each.seconds for each in leases]
    return Lease(min(seconds), ours.is_declared, all(each.renews for each in leases), longest=max(seconds))
