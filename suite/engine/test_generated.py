"""Generated locks, each judged by an interleaver that shares no code with the engine."""

import re

import pytest
from generated import grammar, interleaver
from generated.compare import compare, lock_for
from helpers import SUITE

pytestmark = pytest.mark.slow

QUICK, NIGHTLY = range(24), range(24, 300)


@pytest.mark.parametrize("seed", [*QUICK, *(pytest.param(seed, marks=pytest.mark.nightly) for seed in NIGHTLY)])
def test_the_searches_agree_with_brute_force(seed, tmp_path):
    assert not compare(seed, tmp_path).disagreement


def test_the_interleaver_knows_sound_from_broken():
    def fault(acquire, release, *limits):
        parts = (grammar.parse(text) for text in (acquire, "close f", f"{release}, close f"))
        return interleaver.fault_of(grammar.Program(*parts), interleaver.Limits(*limits))

    assert fault("create f, trylock f!", "", 3, None, None, None) == ""
    assert fault("create f, trylock f!", "unlink f", 3, 2, 0, 0) == ""
    assert fault("create f, trylock f!", "unlink f", 3, 2, 1, 0) == "two holders"
    assert fault("mkdir d!", "rmdir d", 3, None, None, 0) == ""
    assert fault("mkdir d!", "rmdir d", 2, 1, 0, 1) == "nobody can have it"


def test_the_quick_seeds_have_both_kinds():
    faults = [bool(interleaver.fault_of(lock_for(seed), interleaver.Limits(3, 2, 1, seed % 2))) for seed in QUICK]
    assert len(QUICK) // 4 < sum(faults) < len(QUICK) * 3 // 4


def test_the_interleaver_imports_nothing_of_the_engine():
    for name in ("grammar", "interleaver"):
        assert not re.search(r"(?m)^ *(from|import) (lockfuzz|helpers)", (SUITE / f"generated/{name}.py").read_text())
