"""How deep a schedule is. Depth 1 is the sweep, and each thing that a schedule has beyond the sweep adds 1.

A schedule of the sweep has up to 4 whole steps, then one paused call, during which the others take up to 4
steps, and then two more steps. One of its steps may be a SIGKILL, and one may be the end of a lease. Bounding the
pauses is the idea of CHESS (Musuvathi and Qadeer, 2007). Here the steps are bounded too, since a lock whose files keep
changing, such as a queue of tickets, would otherwise never finish its first depth.
"""

from typing import NamedTuple

from lockfuzz.data.results import DEEPEST, SWEEP_STEPS

SWEEP = 1


class Cost(NamedTuple):
    """What a schedule has used up. Less of each is better."""

    steps: int = 0  # Those since a call was last paused or resumed. A semaphore starts below zero.
    pauses: int = 0
    raced: int = 0  # The steps since the first pause. They count only in a schedule with several pauses.
    kills: int = 0
    kills_in_a_call: int = 0
    jumps: int = 0
    faults: int = 0  # The uses of any other hazard.
    extra: int = 0

    @property
    def depth(self) -> int:
        races = self.pauses - 1 + self.raced if self.pauses > 1 else 0
        deaths = max(self.kills - 1, min(self.kills_in_a_call, self.pauses, 1))
        return SWEEP + races + deaths + max(0, self.jumps - 1) + self.faults + self.extra

    @property
    def size(self) -> int:
        """Within one depth, smaller schedules are tried first. Steps count only around a fault.

        A kill inside a call takes a pause as well, so it comes after the races that need no more than the pause.
        """
        uses = self.pauses + self.kills + self.kills_in_a_call + self.jumps + self.faults
        return uses + (self.steps if self.faults else 0)

    def is_within(self, other: "Cost") -> bool:
        return all(map(int.__le__, self, other))

    def with_step(self) -> "Cost":
        is_extra = self.steps >= SWEEP_STEPS
        return self._replace(
            steps=self.steps + (not is_extra),
            raced=min(DEEPEST, self.raced + bool(self.pauses)),
            extra=self.extra + is_extra,
        )

    def with_pause(self, spare_steps: int) -> "Cost":
        return self._replace(steps=-spare_steps, pauses=self.pauses + 1)

    def with_steps_left(self, left: int) -> "Cost":
        return self._replace(steps=max(self.steps, SWEEP_STEPS - left))

    def with_resume(self) -> "Cost":
        """What a race leaves is tried by the schedule's ending, so the sweep takes no step after it."""
        return self._replace(steps=SWEEP_STEPS)

    def with_kill_in_a_call(self, steps_left: int) -> "Cost":
        """What such a death leaves is tried by the schedule's ending, so the sweep takes few steps after it."""
        steps = SWEEP_STEPS - steps_left
        return self._replace(steps=steps, kills=self.kills + 1, kills_in_a_call=self.kills_in_a_call + 1)

    def plus(self, **more: int) -> "Cost":
        return self._replace(**{name: getattr(self, name) + amount for name, amount in more.items()})
