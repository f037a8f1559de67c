"""Tests `lockfuzz.LockMachine` by subclassing it as its users do."""

import fcntl
import json
import os
import re
from pathlib import Path

import pytest
from helpers import lock, run_pytest, summary
from hypothesis import Phase, reproduce_failure, seed, settings
from hypothesis.database import InMemoryExampleDatabase
from hypothesis.stateful import invariant, precondition, rule

import lockfuzz
from lockfuzz import strategies
from lockfuzz.strategies.machine import LockRules
from lockfuzz.targets.broken import Flock, Signed


def program_of(machine, database=None, **options):
    """Runs a machine that must fail, and returns the steps that Hypothesis prints and the `AssertionError`.

    The steps come without the prefix "state.", and without the final call of `teardown`.
    """
    machine.TestCase.settings = settings(
        machine.TestCase.settings, **{"max_examples": 2000, "derandomize": False, "database": database, **options}
    )
    with pytest.raises(AssertionError) as raised:
        machine.TestCase().runTest()
    notes = getattr(raised.value, "__notes__", ())
    lines = [line.removeprefix("state.") for line in notes if line.startswith("state.")]
    return lines[:-1], raised.value


def names(program):
    return [line.partition("(")[0] for line in program]


def splitting(folder):
    """Returns a machine that fails because the lease has two holders once its file is deleted."""

    class Split(lockfuzz.LockMachine):
        target, hazards, promise, reports = "lease", ("crash", "corrupt", "unlink"), "unlink", folder

    return Split


@pytest.mark.parametrize("number", [*(pytest.param(n, marks=pytest.mark.nightly) for n in range(1, 10)), 10])
def test_hypothesis_finds_two_holders_after_an_unlink_and_prints_a_program_that_runs(number, tmp_path):
    machine = splitting(tmp_path)
    program, error = program_of(seed(number)(machine))
    assert names(program) == ["acquire", "unlink", "acquire", "one_holder"]
    assert "keep other programs from deleting the lock's file" in str(error)
    assert lockfuzz.replay(tmp_path / "latest/findings/lease-one-holder-unlink.json").verdict == "failed"

    state = machine()
    for line in program[:-1]:
        eval(f"state.{line}", {"state": state})
    assert len(state.holders) == 2
    state.teardown()


@pytest.mark.slow
def test_the_second_run_replays_from_the_database(tmp_path):
    database = InMemoryExampleDatabase()
    first, _ = program_of(splitting(tmp_path), database)
    assert names(first)[-1:] == ["one_holder"]
    second, _ = program_of(splitting(tmp_path), database, phases=[Phase.reuse])
    assert second == first


@pytest.mark.slow
def test_reproduce_failure_gives_the_same_failure(tmp_path):
    _, error = program_of(seed(1)(splitting(tmp_path)), print_blob=True)
    decorator = re.search(r"@(reproduce_failure\(.*?\))", "".join(error.__notes__))[1]
    again = eval(decorator, {"reproduce_failure": reproduce_failure})(splitting(tmp_path))
    assert str(program_of(again)[1]).splitlines()[0] == str(error).splitlines()[0]


@pytest.mark.slow
def test_a_precondition_on_a_built_in_rule_is_obeyed(tmp_path):
    asked = []

    class Machine(splitting(tmp_path)):
        unlink = precondition(lambda self: asked.append(self))(lockfuzz.LockMachine.unlink)

    settings(max_examples=15)(seed(10)(Machine)).TestCase().runTest()
    assert asked


@pytest.mark.slow
def test_a_restricted_acquire_and_attributes_of_the_users_own_fail_no_sound_lock():
    @seed(0)
    @settings(max_examples=30)
    class Machine(lockfuzz.LockMachine):
        target, total = "flock", 1
        acquire = precondition(lambda self: not self.busy_workers)(lockfuzz.LockMachine.acquire)

        @invariant()
        def keeps_its_total(self):
            assert self.total == 1

    Machine.TestCase().runTest()


@pytest.mark.slow
def test_a_printed_program_calls_no_rule_that_the_user_has_removed(tmp_path):
    class Machine(lockfuzz.LockMachine):
        target, reports, resume = "broken-one-holder", tmp_path, None

    program, _ = program_of(seed(0)(Machine))
    assert "resume" not in names(program)
    assert names(program)[-1] == "one_holder"


class LooksAtTheFifthTry(Flock):
    tries = 0

    def acquire(self):
        self.tries += 1
        return (self.tries == 5 and os.access(self.path, os.X_OK)) or super().acquire()


@pytest.mark.slow
def test_a_program_can_pause_a_call_where_no_short_schedule_goes():
    class Machine(lockfuzz.LockMachine):
        target = LooksAtTheFifthTry

    state = Machine()
    state.acquire("A")
    for _ in range(5):
        assert not state.busy_workers
        state.pause("B", "acquire: before access")
    assert state.busy_workers == ("B",)
    state.teardown()


class EmptiesTheRecord(Signed):
    def acquire(self):
        open(self.path, "w").close()
        return super().acquire()

    def holder(self):
        return None


def keeping_its_record(lock_class):
    """Returns a machine with an invariant of its own: the lock file is not empty while the lock is held."""

    class Machine(lockfuzz.LockMachine):
        target, hazards = lock_class, ()

        @invariant()
        def record_is_kept(self):
            assert not self.holders or self.path.with_name("app.db.lock").stat().st_size, "the record is gone"

    return seed(0)(Machine)


@pytest.mark.slow
def test_a_users_invariant_fails_a_broken_lock_and_passes_a_sound_one():
    program, error = program_of(keeping_its_record(EmptiesTheRecord))
    assert [name for name in names(program) if name != "record_is_kept"] == ["acquire", "acquire"]
    assert (type(error), str(error).splitlines()[0]) == (AssertionError, "the record is gone")
    sound = settings(max_examples=10, stateful_step_count=10)(keeping_its_record(Signed))
    sound.TestCase().runTest()


class AnyoneCanBreak(Flock):
    def break_lock(self, politely):
        if not politely:
            raise ValueError("say please")
        Path(self.path).unlink(missing_ok=True)
        return {"by": os.getpid()}


@pytest.mark.slow
def test_a_break_that_needs_a_users_rule_fails_the_test_but_writes_no_finding(tmp_path):
    @seed(0)
    class Machine(lockfuzz.LockMachine):
        target, hazards, reports = AnyoneCanBreak, (), tmp_path

        @rule(worker=lockfuzz.workers)
        def break_lock(self, worker):
            assert self.call(worker, "break_lock", politely=True)["by"] != os.getpid()
            with pytest.raises(ValueError, match="say please"):
                self.call(worker, "break_lock", False)

    program, _ = program_of(Machine)
    assert names(program)[-3:] == ["break_lock", "acquire", "one_holder"]
    assert set(names(program)[:-3]) == {"acquire"}
    assert not list(tmp_path.iterdir())


def test_the_model_follows_an_acquire_and_a_release_by_a_users_rule():
    given_back = []

    @settings(max_examples=5, stateful_step_count=10)
    class Machine(lockfuzz.LockMachine):
        target, hazards, release = Flock, (), "lock.release()"

        @rule(worker=lockfuzz.workers)
        def take_and_give_back(self, worker):
            if not self.walk.state.holds and self.call(worker, "acquire"):
                assert self.holders == (worker,)
                self.call(worker, "release")
                with open(f"{self.path}.lock") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                assert self.holders == ()
                given_back.append(worker)

    # Hypothesis may never draw the rule while the lock is free, so the rule is also called directly.
    state = Machine()
    state.take_and_give_back("A")
    state.teardown()
    assert given_back == ["A"]

    Machine.TestCase().runTest()


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("target", "hazard", "last"),
    [
        (lock("twins:ChecksThenCreates"), "pause", "one_holder"),
        (lock("twins:ForgetsBeforeUnlocking"), "errno", "frees_up"),
        (lock("twins:Unlocks"), "fork", "one_holder"),
        ("flock", "alias", "one_holder"),
    ],
    ids=lambda value: value.rpartition(":")[2],
)
def test_hypothesis_draws_each_kind_of_hazard(target, hazard, last, tmp_path):
    attributes = {"target": target, "hazards": hazard, "promise": hazard, "reports": tmp_path}
    program, _ = program_of(seed(0)(type("Machine", (lockfuzz.LockMachine,), attributes)), report_multiple_bugs=False)
    assert hazard in names(program)
    assert names(program)[-1] == last


@pytest.mark.slow
def test_a_blind_spot_fails_the_machines_test_as_inconclusive(tmp_path):
    @settings(max_examples=3, stateful_step_count=5)
    class Machine(lockfuzz.LockMachine):
        # The machine has no hazards, since a crash would show a real bug in this lock.
        target, hazards, reports = lock("rare_calls:MapsAFlag"), (), tmp_path

    with pytest.raises(AssertionError, match=r"INCONCLUSIVE(?s:.*)a mapped file"):
        Machine.TestCase().runTest()


@pytest.mark.parametrize(
    ("attributes", "words"), [({}, "needs a target"), ({"target": "flock", "hazards": "x"}, "'x'")]
)
def test_a_missing_target_or_unknown_hazard_is_refused_with_its_cause(attributes, words):
    with pytest.raises(lockfuzz.UsageError, match=words):
        type("Machine", (lockfuzz.LockMachine,), attributes).TestCase().runTest()


def test_a_call_on_a_busy_worker_is_an_error_and_a_call_after_teardown_does_nothing():
    class Machine(lockfuzz.LockMachine):
        target, hazards = lock("awkward:Blocking"), ()

    state = Machine()
    state.acquire("A")
    state.acquire("B")
    assert (state.holders, state.busy_workers) == (("A",), ("B",))
    with pytest.raises(lockfuzz.UsageError, match="B is in a call"):
        state.call("B", "release")
    state.teardown()
    assert state.call("A", "release") is None


def test_a_shared_acquire_through_call_counts_as_a_hold():
    class Machine(lockfuzz.LockMachine):
        target, hazards = lock("awkward:ReadWrite"), ()

    state = Machine()
    assert state.call("A", "acquire_shared") is True
    assert state.holders == ("A",)
    assert state.call("B", "acquire") is False
    state.teardown()


def test_a_misspelt_attribute_is_refused():
    with pytest.raises(lockfuzz.UsageError, match="Write promise"):
        type("Machine", (lockfuzz.LockMachine,), {"promises": "unlink"})


@pytest.mark.slow
def test_under_xdist_a_failure_lands_in_the_report(tmp_path):
    source = """
import lockfuzz
from hypothesis import settings

@settings(max_examples=5)
class Sound(lockfuzz.LockMachine):
    target = "flock"

class Broken(lockfuzz.LockMachine):
    target = "broken-names-holder"

TestSound, TestBroken = Sound.TestCase, Broken.TestCase
"""
    output = run_pytest(tmp_path, source, "-n", "2")
    assert "1 failed, 1 passed" in output, output
    [target] = summary(tmp_path)["targets"]
    finding = json.loads((tmp_path / "reports/latest" / target["findings"][0]["file"]).read_text())
    assert finding["invariant"] == "names-holder"
    assert "state.names_holder()" in output


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("name", "unpromised"), [("TrustsOneLook", ()), ("ClearsWhatHasGone", "crash"), ("Queue", ())], ids=str
)
def test_a_machine_with_default_settings_finds_a_race_of_many_steps(name, unpromised, tmp_path):
    attributes = {"target": lock(f"orders:{name}"), "no_promise": unpromised, "reports": tmp_path}
    machine = seed(1)(type("Machine", (lockfuzz.LockMachine,), attributes))
    with pytest.raises(AssertionError, match="Shrunk and confirmed"):
        machine.TestCase().runTest()


def test_no_private_name_of_hypothesis_is_used():
    """A machine inherits Hypothesis's private attributes, so it could use one without importing anything."""
    public = {"hypothesis", *(f"hypothesis.{name}" for name in ("stateful", "errors", "database"))}
    inherited = {name for name in dir(LockRules()) if re.match("_[a-z]", name)} - set(vars(LockRules))
    for file in (*Path(lockfuzz.__file__).parent.rglob("*.py"), *Path(strategies.__file__).parent.rglob("*.py")):
        text = file.read_text()
        assert set(re.findall(r"(?m)^\s*(?:from|import) (hypothesis[\w.]*)", text)) <= public, file
        assert "hypothesis" not in text or not inherited & set(re.findall(r"\.(_\w+)", text)), file
