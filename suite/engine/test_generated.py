"""Generated locks, each judged by an interleaver that shares no code with the engine."""

import re

import pytest
from generated import grammar, interleaver
from generated.compare import compare_default_search, compare_exhaustive_search, fault_in_the_sweep, lock_for
from helpers import SUITE

pytestmark = pytest.mark.slow

QUICK = range(48)


def seeds(quick):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.nightly) for seed in range(quick, 300))]


@pytest.mark.parametrize("seed", seeds(len(QUICK)))
def test_the_sweep_and_the_default_search_agree_with_brute_force(seed, tmp_path):
    assert not compare_default_search(seed, tmp_path).disagreement


@pytest.mark.parametrize("seed", seeds(16))
def test_the_exhaustive_search_agrees_with_brute_force(seed, tmp_path):
    assert not compare_exhaustive_search(seed, tmp_path)


def test_the_interleaver_knows_sound_from_broken():
    def fault(acquire, release, *limits):
        parts = (grammar.parse(text) for text in (acquire, "close f", f"{release}, close f"))
        return interleaver.fault_of(grammar.Program(*parts), interleaver.Limits(*limits))

    assert fault("create f, trylock f!", "", 3, None, None, None) == ""
    assert fault("create f, trylock f!", "unlink f", 3, 2, 0, 0) == ""
    assert fault("create f, trylock f!", "unlink f", 3, 2, 1, 0) == "two holders"
    assert fault("create f, trylock f!", "unlink f", 4, None, 1, 0, 4) == "two holders"
    assert fault("create f, trylock f!, first>2, fstat f, same f!", "unlink f", 3, 2, 1, 0) == ""
    assert fault("create f, trylock f!, first>2, fstat f, same f!", "unlink f", 3, 3, 1, 0) == "two holders"
    assert fault("mkdir d~", "rmdir d", 3, None, None, 0) == ""
    assert fault("mkdir d!", "rmdir d", 3, None, None, 0) == ""
    assert fault("mkdir d!", "rmdir d", 2, 1, 0, 1) == "nobody can have it"


def test_the_quick_seeds_have_both_kinds_and_every_feature():
    assert len(QUICK) // 2 <= sum(bool(fault_in_the_sweep(seed)) for seed in QUICK) <= len(QUICK) - 8
    locks = [lock_for(seed) for seed in QUICK]
    instructions = [each for lock in locks for code in lock for each in code]
    assert {"dead", "lock", "first"} <= {each.name for each in instructions}
    assert any(each.on_failure == grammar.WAIT for each in instructions)
    assert any(lock.at_exit for lock in locks)


def test_the_interleaver_imports_nothing_of_the_engine():
    for name in ("grammar", "interleaver"):
        assert not re.search(r"(?m)^ *(from|import) (lockfuzz|helpers)", (SUITE / f"generated/{name}.py").read_text())
