"""Says which steps are worth drawing, from what a walk has just done.

Hypothesis draws evenly among the rules whose preconditions hold, and may have switched off those that would let a walk
get on. So a rule is withheld while it could only repeat what has just been seen. A walk with no other rule then ends.
"""

from lockfuzz.data.history import RESOURCES, Action, Event
from lockfuzz.oracle.state import CALL_KINDS, State

_GETS_ON = ("held", "released", "worked")
_MOST_QUIET, _MOST_QUIET_IF_LONG = 4, 12  # After so many quiet steps in a row, no new call begins.
_MOST_WAITING = 2  # Each waiting call may poll in every step, which costs more than the step itself.
_STEPS_BETWEEN_DEATHS = 2  # Otherwise few workers would live to see what a death has done.
PACE = (
    f"{_MOST_WAITING} waiting calls, {_MOST_QUIET} steps in a row that change nothing ({_MOST_QUIET_IF_LONG} in a long"
    f" one), and at least {_STEPS_BETWEEN_DEATHS} steps between deaths"
)


class Pace:
    """A step is *quiet* if it only makes or continues a call, and nothing is written, won or released."""

    def __init__(self, *, is_long: bool = False) -> None:
        """A long walk looks for state that builds up in a process. It repeats refusals, and no worker dies."""
        self.allows_everything = False
        self._is_long, self._quiet = is_long, 0
        self._writers: set[str] = set()  # The living workers whose latest try has not been quiet.
        self._unmoved: set[str] = set()  # The workers that have been paused since the last such step.
        self._has_tried_the_other = False
        # Once a walk has had its refusals, a held lock is tried only after a step that may have weakened it.
        self._refusals, self._has_news = 0, False
        self._since_a_death = _STEPS_BETWEEN_DEATHS

    def note(self, event: Event) -> None:
        action = event.action
        writers = {each.worker for each in event.syscalls if each.writes}
        writers |= {each.worker for each in event.replies if each.status in _GETS_ON}
        if writers or action.kind not in (*CALL_KINDS, "resume", "wait"):
            self._quiet, self._unmoved = 0, set()
        else:
            self._quiet += 1
        self._unmoved |= {each.worker for each in event.replies if each.at}
        self._has_news = not self._quiet and action.kind != "acquire"
        self._refusals += action.kind == "acquire" and not (action.pause or writers)
        if action.kind == "acquire":
            self._writers.discard(action.worker)
        self._writers = (self._writers | writers) - {each.worker for each in event.deaths}
        self._since_a_death = 0 if event.deaths else self._since_a_death + 1
        self._has_tried_the_other |= action.resource != RESOURCES[0]

    def note_a_change(self) -> None:
        """Takes note of something that has happened outside the walk's steps."""
        self._quiet, self._unmoved, self._has_news = 0, set(), True

    def allows(self, state: State, action: Action) -> bool:
        if self.allows_everything:
            return True
        if action.kind == "acquire" and sum(not call.paused_at for call in state.calls.values()) >= _MOST_WAITING:
            return False
        if action.kind == "resume":
            return action.worker not in self._unmoved or self._quiet > 2
        if action.kind in ("exit", "crash"):
            return not self._is_long and action.worker in self._writers and self._since_a_death >= _STEPS_BETWEEN_DEATHS
        if action.kind == "wait":
            return not any(call.was_waited_for for (name, _), call in state.calls.items() if name == action.worker)
        is_full = len(state.holds) >= state.traits.capacity and not action.shared
        if action.kind == "acquire" and not action.pause and is_full and self._refusals > 1 and not self._is_long:
            return self._has_news
        if action.kind in ("acquire", "probe", "check"):
            is_the_other_again = self._has_tried_the_other and action.resource != RESOURCES[0]
            return self._quiet < (_MOST_QUIET_IF_LONG if self._is_long else _MOST_QUIET) and not is_the_other_again
        return True
