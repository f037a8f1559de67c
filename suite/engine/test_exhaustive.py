"""The exhaustive search, and its reduction against none."""

from dataclasses import replace

import pytest
from helpers import keys, lock

import lockfuzz
from lockfuzz.api import options_from
from lockfuzz.config import Config
from lockfuzz.plan import plan_check
from lockfuzz.runner import run_check
from lockfuzz.settings import Bounds


def exhaust(target, hazards, bounds):
    options = options_from(
        hazards=hazards,
        no_promise=["pause", "crash", "reenter"],
        search="exhaustive",
        budget=600,
        bounds=bounds,
    )
    return run_check(plan_check(target, options, Config()), keep_bench=True)


@pytest.mark.parametrize(
    ("target", "hazards", "bounds", "found"),
    [
        ("broken-clean-calls", ["pause"], Bounds(workers=2, calls=1, pauses=1), ("clean-calls", "pause")),
        ("broken-frees-up", ["crash"], Bounds(workers=2, calls=1), ("frees-up", "crash")),
        ("broken-names-holder", [], Bounds(workers=2, calls=2), ("names-holder",)),
        (
            lock("twins:ChecksThenCreates"),
            ["pause"],
            Bounds(workers=2, calls=1, pauses=1),
            ("one-holder", "pause"),
        ),
    ],
    ids=["clean-calls", "frees-up", "names-holder", "check-then-create"],
)
def test_the_reduction_finds_the_same_from_fewer_schedules(target, hazards, bounds, found):
    reduced, unreduced = (exhaust(target, hazards, replace(bounds, reduce=each)) for each in (True, False))
    assert reduced.exhausted
    assert unreduced.exhausted
    assert found in keys(reduced) == keys(unreduced)
    assert reduced.schedules < unreduced.schedules


def test_it_finds_a_race_and_says_what_it_covered():
    result = exhaust("broken-one-holder", ["pause"], Bounds(workers=2, calls=2, pauses=1))
    assert keys(result) == set()
    assert "2 workers, 2 calls each" in result.covered
    assert keys(exhaust("broken-one-holder", ["pause"], Bounds(workers=3, calls=2, pauses=1))) == {
        ("one-holder", "pause")
    }


def test_cut_short_it_claims_nothing():
    result = lockfuzz.check("flock", search="exhaustive", schedules=2, hazards=["pause"], budget=300)
    assert (result.exhausted, result.covered) == (False, "")
    assert "claims nothing" in str(result)
