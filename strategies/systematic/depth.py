"""Measures the cost and the depth of a schedule, which set the order in which the systematic search tries it.

Depth 1 is the sweep. A schedule of the sweep has up to 4 whole steps, and then one paused call, during which the other
workers take up to 4 steps. One of its steps may be a SIGKILL, and one may be the end of a lease. Each pause, fault or
step that a schedule has beyond those adds 1 to its depth. (The sweep does try any one fault instead of the pause, as
`edges` arranges, but it takes no step after that fault.)

Trying schedules in order of their number of pauses follows the iterative preemption bounding of CHESS (Musuvathi and
Qadeer, 2007). Unlike CHESS, this search counts faults in the same bound, and bounds the steps too. Otherwise a lock
whose files keep changing, such as a queue of tickets, would never finish its first depth.
"""

from typing import NamedTuple

from lockfuzz.data.results import DEEPEST, SWEEP_STEPS

SWEEP = 1


class Cost(NamedTuple):
    """Counts the steps, pauses and faults that a schedule has used. The lower each count, the more can still follow."""

    # This counts how many of the `SWEEP_STEPS` steps that add nothing to the depth have been used. The count starts
    # afresh at each pause. For a semaphore it starts below zero, which allows more steps.
    steps: int = 0
    pauses: int = 0
    # This counts the steps since the first pause. They add to the schedule's `depth` only if it has several pauses.
    raced: int = 0
    kills: int = 0
    kills_in_a_call: int = 0  # This counts the kills in the middle of a call, which `kills` includes too.
    jumps: int = 0  # This counts the clock jumps that end a lease.
    faults: int = 0  # This counts the uses of hazards other than pauses, plain kills and jumps that end a lease.
    # This is added to the schedule's depth. It counts the steps beyond `SWEEP_STEPS`, and the penalties for steps that
    # the search puts off because they are unlikely to show anything new.
    extra: int = 0

    @property
    def depth(self) -> int:
        """Returns the schedule's level in the search's order, in which lower levels are tried first.

        The shortest schedules have depth 1. Each pause, fault or step beyond what those may have adds 1.
        """
        races = self.pauses - 1 + self.raced if self.pauses > 1 else 0
        deaths = max(self.kills - 1, min(self.kills_in_a_call, self.pauses, 1))
        return SWEEP + races + deaths + max(0, self.jumps - 1) + self.faults + self.extra

    @property
    def size(self) -> int:
        """Returns a number that orders the schedules of one depth. Those with smaller numbers are tried first.

        It counts pauses, kills, clock jumps and faults, and also steps if the schedule has a fault. A kill inside a
        call counts twice, because the call must be paused in order to be killed. Such a schedule thus comes after those
        with only a pause.
        """
        uses = self.pauses + self.kills + self.kills_in_a_call + self.jumps + self.faults
        return uses + (self.steps if self.faults else 0)

    def is_within(self, other: "Cost") -> bool:
        """Returns whether none of this cost's counts is greater than the other cost's."""
        return all(map(int.__le__, self, other))

    def with_step(self) -> "Cost":
        """Returns the cost after one more step with no pause. Each step beyond `SWEEP_STEPS` adds 1 to the depth."""
        is_extra = self.steps >= SWEEP_STEPS
        return self._replace(
            steps=self.steps + (not is_extra),
            raced=min(DEEPEST, self.raced + bool(self.pauses)),
            extra=self.extra + is_extra,
        )

    def with_pause(self, spare_steps: int) -> "Cost":
        """Returns the cost after one more pause, which restarts the count of steps that add nothing to the depth."""
        return self._replace(steps=-spare_steps, pauses=self.pauses + 1)

    def with_steps_left(self, left: int) -> "Cost":
        """Returns this cost, changed so that at most `left` more steps can follow without adding to the depth."""
        return self._replace(steps=max(self.steps, SWEEP_STEPS - left))

    def with_resume(self) -> "Cost":
        """Returns the cost after a paused call resumes, so that any further step adds to the schedule's depth.

        Further steps can wait, because the checks that close every schedule already test the state that the call
        leaves.
        """
        return self._replace(steps=SWEEP_STEPS)

    def with_kill_in_a_call(self, steps_left: int) -> "Cost":
        """Returns the cost after a kill in the middle of a call, with only `steps_left` more steps at this depth.

        Few steps are needed, because the checks that close every schedule already test the state that the kill leaves.
        """
        steps = SWEEP_STEPS - steps_left
        return self._replace(steps=steps, kills=self.kills + 1, kills_in_a_call=self.kills_in_a_call + 1)

    def plus(self, **more: int) -> "Cost":
        return self._replace(**{name: getattr(self, name) + amount for name, amount in more.items()})
