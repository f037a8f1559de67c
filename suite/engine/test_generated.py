"""Compares the engine's verdicts on generated locks and pairs of operations with those of the interleaver.

The interleaver is a brute-force checker in suite/generated/ that shares no code with the engine.
"""

import re

import pytest
from generated import grammar, interleaver, pairs
from generated.compare import (
    compare_default_search,
    compare_exhaustive_search,
    compare_race,
    fault_in_the_floor,
    lock_for,
)
from helpers import SUITE

pytestmark = pytest.mark.slow

QUICK = range(48)


def seeds(quick):
    """Returns 300 seeds as test parameters. All but the first `quick` of them run only nightly."""
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.nightly) for seed in range(quick, 300))]


@pytest.mark.parametrize("seed", seeds(len(QUICK)))
def test_the_default_search_agrees_with_brute_force(seed, tmp_path):
    assert not compare_default_search(seed, tmp_path).disagreement


@pytest.mark.parametrize("seed", seeds(16))
def test_the_exhaustive_search_agrees_with_brute_force(seed, tmp_path):
    assert not compare_exhaustive_search(seed, tmp_path)


@pytest.mark.parametrize("seed", seeds(20))
def test_a_race_agrees_with_brute_force(seed, tmp_path):
    _, disagreement = compare_race(seed, tmp_path)
    assert not disagreement


def test_the_interleaver_of_pairs_knows_sound_from_broken():
    def fault(text, *, may_kill=False):
        return pairs.fault_of([tuple(grammar.parse(text))], may_kill=may_kill)

    update = "open a>1, read a, mark, create t, write t, rename a"
    in_place = "extend g, lock g, open a>1, read a, mark, create a, write a, unlock g"
    assert fault(update) == "not serializable"
    assert fault(f"extend g, lock g, {update}, unlock g", may_kill=True) == ""
    assert fault(in_place) == ""
    assert fault(in_place, may_kill=True) == "not serializable"
    assert fault(f"mkdir d!, {update}, rmdir d") == ""
    assert fault(f"mkdir d!, {update}, rmdir d", may_kill=True) == "nobody gets through"


def test_the_interleaver_knows_sound_from_broken():
    def fault(acquire, release, *limits):
        parts = (grammar.parse(text) for text in (acquire, "close f", f"{release}, close f"))
        return interleaver.fault_of(grammar.Program(*parts), interleaver.Limits(*limits))

    assert fault("create f, trylock f!", "", 3, None, None, None) == ""
    assert fault("create f, trylock f!", "unlink f", 3, 2, 0, 0) == ""
    assert fault("create f, trylock f!", "unlink f", 3, 2, 1, 0) == "two holders"
    assert fault("create f, trylock f!", "unlink f", 4, None, 1, 0, 5) == "two holders"
    assert fault("create f, trylock f!", "unlink f", 4, None, 1, 0, 4) == ""
    assert fault("create f, trylock f!, first>2, fstat f, same f!", "unlink f", 3, 2, 1, 0) == ""
    assert fault("create f, trylock f!, first>2, fstat f, same f!", "unlink f", 3, 3, 1, 0) == "two holders"
    assert fault("mkdir d~", "rmdir d", 3, None, None, 0) == ""
    assert fault("mkdir d!", "rmdir d", 3, None, None, 0) == ""
    assert fault("mkdir d!", "rmdir d", 2, 1, 0, 1) == "nobody can have it"


def test_the_quick_seeds_give_sound_and_broken_locks_and_use_every_feature():
    assert len(QUICK) // 2 <= sum(bool(fault_in_the_floor(seed)) for seed in QUICK) <= len(QUICK) - 8
    locks = [lock_for(seed) for seed in QUICK]
    instructions = [each for lock in locks for code in lock for each in code]
    assert {"dead", "lock", "first", "third", "worn"} <= {each.name for each in instructions}
    assert any(each.on_failure == grammar.WAIT for each in instructions)
    assert any(lock.at_exit for lock in locks)


def test_the_interleaver_imports_nothing_of_the_engine():
    for name in ("grammar", "interleaver", "pairs"):
        assert not re.search(r"(?m)^ *(from|import) (lockfuzz|helpers)", (SUITE / f"generated/{name}.py").read_text())
