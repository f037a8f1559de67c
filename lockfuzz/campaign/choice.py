"""Decides which hazards a check may use and which the lock must survive, and explains why a hazard was not tried."""

from collections.abc import Container

from lockfuzz.data.errors import UsageError
from lockfuzz.data.results import UNTIL_BUG
from lockfuzz.data.settings import Settings
from lockfuzz.data.target import Traits
from lockfuzz.hazards import HAZARDS
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.model import model_of

_NEEDS_A_PAUSE = "without the hazard pause, no fault can strike inside an operation"
_NOTHING_TO_AFFECT = "no schedule that ran had anything for such a fault to affect"


class HazardChoice:
    def __init__(self, settings: Settings, traits: Traits, denial: str) -> None:
        """`denial` says why tracing is denied on this machine, and is empty if it is allowed."""
        fitting = frozenset(name for name, hazard in HAZARDS.items() if hazard.fits(traits))
        by_default = {name for name in fitting if HAZARDS[name].is_promised(traits)}
        named = {*traits.promises, *settings.promise}
        implied = {other for name in named - settings.no_promise for other in HAZARDS[name].requires}
        self.promised = frozenset({*by_default, *named, *implied} - settings.no_promise)
        usual = frozenset(name for name in fitting if not HAZARDS[name].is_asked_for_by or name in self.promised)
        self._asked = usual if settings.hazards is None else settings.hazards
        self._is_by_default = settings.hazards is None
        if settings.with_promised:
            self._asked |= self.promised & fitting
        self._asked |= {name for name in fitting if HAZARDS[name].is_asked_for_by in self._asked}
        self._asked |= {name for name in fitting if HAZARDS[name].is_always_on}
        self._asked |= {other for name in self._asked & fitting for other in HAZARDS[name].requires}
        unproved = [name for name in self._asked & fitting if HAZARDS[name].is_asked_for_by]
        if settings.search == "exhaustive" and unproved:
            raise UsageError(
                f"--search exhaustive cannot prove anything about {min(unproved)}. Use the default search."
            )
        unfit = set(HAZARDS) - fitting
        self._why_not = dict.fromkeys(unfit, f"it does not apply to this kind of {model_of(traits).noun}")
        if denial:
            denied = [name for name in self._asked & fitting if HAZARDS[name].needs_tracer]
            self._why_not |= dict.fromkeys(denied, f"tracing is denied ({denial})")
        if settings.until_bug:
            unpromised = self._asked & fitting - self.promised
            self._why_not |= dict.fromkeys(unpromised, UNTIL_BUG)
        self.usable = self._asked - set(self._why_not)
        self._traits: Traits | None = None
        self._relevant = self.usable
        self._lacks_pauses = bool(traits.operations) and PAUSE not in self.usable
        self._unfit = {name for name in unfit if not HAZARDS[name].matters_but_cannot_be_tried(traits)}

    def that_can_matter(self, traits: Traits) -> frozenset[str]:
        """Returns the hazards that the search may use and that can affect the kind of lock that `traits` describes."""
        if traits is not self._traits:
            self._traits, self._relevant = traits, frozenset(n for n in self.usable if HAZARDS[n].can_matter(traits))
        return self._relevant

    def inapplicable(self, idle: frozenset[str]) -> set[str]:
        """The `idle` hazards are those for which the search has met no state in which they could strike."""
        return self._unfit if self._lacks_pauses else self._unfit | idle

    def not_tried(self, tried: Container[str], idle: frozenset[str], *, has_stopped: bool) -> dict[str, str]:
        """Returns each hazard that was asked for but not tried, with the reason. `has_stopped` is for --until-bug."""
        needless = self.inapplicable(idle) - self.promised if self._is_by_default else set()
        why_not = self._why_not | dict.fromkeys(idle, _NEEDS_A_PAUSE if self._lacks_pauses else _NOTHING_TO_AFFECT)
        otherwise = UNTIL_BUG if has_stopped else "the search ended before any schedule used it"
        return {name: why_not.get(name, otherwise) for name in sorted(self._asked - needless) if name not in tried}
