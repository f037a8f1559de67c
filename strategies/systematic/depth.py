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

    # This counts the steps used of the sweep's allowance, which starts afresh at each pause. For a semaphore the count
    # starts below zero, which allows more steps.
    steps: int = 0
    pauses: int = 0
    # This counts the steps since the first pause. They add to the depth only in a schedule with several pauses.
    raced: int = 0
    kills: int = 0
    kills_in_a_call: int = 0  # This counts the kills in the middle of a call, which `kills` includes too.
    jumps: int = 0  # This counts the clock jumps that end a lease.
    faults: int = 0  # This counts the uses of hazards other than pauses, plain kills and jumps that end a lease.
    extra: int = 0  # This is added to the depth, for steps beyond the sweep's allowance and for moves that are put off.

    @property
    def depth(self) -> int:
        """Returns the depth of the schedule, which is 1 within the sweep and 1 more for each thing beyond it."""
        races = self.pauses - 1 + self.raced if self.pauses > 1 else 0
        deaths = max(self.kills - 1, min(self.kills_in_a_call, self.pauses, 1))
        return SWEEP + races + deaths + max(0, self.jumps - 1) + self.faults + self.extra

    @property
    def size(self) -> int:
        """Returns the rank of the schedule within its depth, where smaller schedules are tried first.

        The size counts pauses, kills, jumps and faults, and counts steps only in a schedule with a fault. A kill inside
        a call counts twice, because it takes a pause as well. It thus comes after the schedules with only a pause.
        """
        uses = self.pauses + self.kills + self.kills_in_a_call + self.jumps + self.faults
        return uses + (self.steps if self.faults else 0)

    def is_within(self, other: "Cost") -> bool:
        """Returns whether none of this cost's counts is greater than the other cost's."""
        return all(map(int.__le__, self, other))

    def with_step(self) -> "Cost":
        """Returns the cost after one more whole step. A step beyond the sweep's allowance adds to the depth."""
        is_extra = self.steps >= SWEEP_STEPS
        return self._replace(
            steps=self.steps + (not is_extra),
            raced=min(DEEPEST, self.raced + bool(self.pauses)),
            extra=self.extra + is_extra,
        )

    def with_pause(self, spare_steps: int) -> "Cost":
        """Returns the cost after one more pause, which gives the other workers a fresh allowance of steps."""
        return self._replace(steps=-spare_steps, pauses=self.pauses + 1)

    def with_steps_left(self, left: int) -> "Cost":
        """Returns the cost with at most `left` more steps allowed before the depth grows."""
        return self._replace(steps=max(self.steps, SWEEP_STEPS - left))

    def with_resume(self) -> "Cost":
        """Returns the cost after a resume, with no steps left at this depth.

        The schedule's ending already tests the state that the resumed call leaves.
        """
        return self._replace(steps=SWEEP_STEPS)

    def with_kill_in_a_call(self, steps_left: int) -> "Cost":
        """Returns the cost after a kill in the middle of a call, with only `steps_left` more steps at this depth.

        Few steps are needed, because the schedule's ending already tests the state that the kill leaves.
        """
        steps = SWEEP_STEPS - steps_left
        return self._replace(steps=steps, kills=self.kills + 1, kills_in_a_call=self.kills_in_a_call + 1)

    def plus(self, **more: int) -> "Cost":
        return self._replace(**{name: getattr(self, name) + amount for name, amount in more.items()})
