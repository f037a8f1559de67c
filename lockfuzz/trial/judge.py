"""Finds a violation in a race whose results its operations give in no order when they run one at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from lockfuzz.data.history import History
from lockfuzz.data.target import Traits
from lockfuzz.hazards import SEMANTICS
from lockfuzz.oracle.checker import Case, Checker
from lockfuzz.oracle.invariants.operations import SERIALIZABLE
from lockfuzz.oracle.orders import TooManyOrders
from lockfuzz.trial.comparison import NO_ORDER, compared
from lockfuzz.trial.serial import SerialRuns
from lockfuzz.trial.trial import Trial


@dataclass(frozen=True)
class Judge:
    serial: SerialRuns
    undecided: set[frozenset[str]]
    mask: Callable[[str], str]

    def judge(self, trial: Trial, traits: Traits, *, thorough: bool, is_fresh: bool) -> None:
        journal, seconds = trial.state.journal, trial.state.time
        if journal.is_serial:
            self.serial.add_serial_schedule(journal)
        elif not self._may_be_serializable(trial, thorough=thorough, is_fresh=is_fresh):
            case = trial.case_of(SERIALIZABLE, NO_ORDER)
            if thorough:
                case = compared(case, self.serial.alternatives(journal.steps, seconds), traits, self.mask)
            trial.cases.append(replace(case, blind_spot=trial.blind_spot_under(case)))

    def break_in(self, history: History, traits: Traits, *, thorough: bool) -> Case | None:
        race = Checker(traits, SEMANTICS)
        for event in history:
            race.add(event)
        is_sound = (race.state.journal.is_serial and not thorough) or self._may_be_serializable(race, thorough=thorough)
        return None if is_sound else race.case_of(SERIALIZABLE, NO_ORDER)

    def _may_be_serializable(self, race: Checker, *, thorough: bool, is_fresh: bool = False) -> bool:
        try:
            return self.serial.explain(race.state.journal.steps, race.state.time, thorough=thorough, is_fresh=is_fresh)
        except TooManyOrders:
            self.undecided.add(frozenset(race.hazards))
            return True
