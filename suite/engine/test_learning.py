"""Checks that lockfuzz works out how to call locks of many shapes, with no adapter."""

import fcntl

import pytest
from helpers import acquire, check_floor, lock, release, run_schedule, step

import lockfuzz

pytestmark = pytest.mark.slow

ROUND = acquire("A"), acquire("B"), release("A"), acquire("B")
# These are the replies to ROUND from a lock that refuses while it is held, and from a lock that waits.
REFUSES = ["A held", "B busy", "A released", "B held"]
WAITS = ["A held", "B waiting", "A released, B held"]


@pytest.mark.parametrize(
    ("target", "said"),
    [
        ("shapes:descriptor_or_none", REFUSES),
        ("shapes:file_or_exit", REFUSES),
        ("shapes:AcquiresWhenMade", REFUSES),
        ("shapes:in_a_folder", REFUSES),
        ("shapes:on_an_existing_file", REFUSES),
        ("shapes:in_the_home_folder", REFUSES),
        ("shapes:blocking_context", WAITS),
        ("shapes:async_context", WAITS),
    ],
)
def test_a_lock_of_each_shape_is_driven_without_an_adapter(target, said):
    assert run_schedule(lock(target), *ROUND).said[: len(said)] == said


@pytest.mark.parametrize(
    ("target", "said"),
    [
        ("lockfuzz.targets.lease:acquire", REFUSES),
        ("filelock:FileLock", REFUSES),
        ("portalocker:Lock", REFUSES),
        ("fasteners:InterProcessLock", REFUSES),
        ("zc.lockfile:LockFile", REFUSES),
        ("locket:lock_file", WAITS),
    ],
)
def test_a_published_lock_is_driven_without_an_adapter_and_its_traits_are_learned(target, said):
    pytest.importorskip(target.partition(":")[0])
    run = run_schedule(target, *ROUND)
    assert run.said[: len(said)] == said
    assert run.traits.reentrant == target.startswith(("lockfuzz", "filelock"))
    assert run.traits.process_wide == target.startswith("lockfuzz")


def test_a_late_timeout_is_learned_to_mean_busy():
    run = run_schedule(lock("shapes:PollsThenGivesUp"), acquire("A"), acquire("B"), step("clock", seconds=400))
    assert (run.said[-1], run.broken) == ("B busy", [])


@pytest.mark.parametrize(
    "options",
    [
        {"target": lock("shapes:goes_ahead_after_many_tries")},
        {"target": None, "command": "(flock -w 90 9; {hold}) 9>{path}"},
    ],
    ids=["count", "alarm"],
)
def test_a_wait_reaches_a_long_timeout_after_which_the_lock_goes_ahead(options):
    options = dict(options)
    run = run_schedule(options.pop("target"), acquire("A"), acquire("B"), step("wait", "B"), **options)
    assert run.broken == [("one-holder",)]


@pytest.mark.parametrize("name", ["decorator", "is_no_lock"])
def test_a_target_that_is_not_a_lock_is_wrong_usage_and_not_a_bug(name):
    with pytest.raises(lockfuzz.UsageError, match="cannot drive"):
        lockfuzz.check(lock(f"shapes:{name}"), jobs=1)


def test_flags_say_how_to_call_a_lock_with_unusual_methods():
    flags = {"acquire": "begin(os.getpid())", "release": "end", "busy": "KeyError"}
    assert run_schedule(lock("shapes:OddlyNamed"), *ROUND, **flags).said == REFUSES


def test_a_lock_that_excludes_nobody_is_a_bug_and_not_wrong_usage():
    result = lockfuzz.check(lock("shapes:locks_nothing"), hazards=[], until_bug=True, jobs=1)
    assert [(bug.invariant, len(bug.schedule)) for bug in result.bugs] == [("one-holder", 2)]


def test_the_error_for_a_target_that_cannot_be_driven_says_what_was_tried():
    with pytest.raises(lockfuzz.UsageError, match=r"(?s)cannot drive.*no known way to acquire.*--acquire"):
        lockfuzz.check(lock("shapes:OddlyNamed"), jobs=1)


def test_a_file_is_imported_as_part_of_its_package(tmp_path):
    package = tmp_path / "src" / "app"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("from lockfuzz.targets.broken import Flock\n")
    (package / "lock.py").write_text("import app\nfrom . import Flock as Lock\n")
    assert run_schedule(f"{package}/lock.py:Lock", *ROUND).said == REFUSES


def test_a_class_defined_inside_a_test_is_checked_with_the_current_values_of_its_closure():
    operation = fcntl.LOCK_SH

    class Local:
        def __init__(self, path):
            self.path = path

        def acquire(self):
            self.file = open(self.path, "w")  # noqa: SIM115
            fcntl.flock(self.file, operation)
            return True

        def release(self):
            self.file.close()

    result = lockfuzz.check(Local, hazards=[], until_bug=True, jobs=1)
    assert result.bugs[0].invariant == "one-holder"
    operation = fcntl.LOCK_EX
    assert lockfuzz.replay(result.bugs[0], Local).passed


def test_a_misspelt_promise_on_a_class_is_refused_with_a_suggestion(tmp_path):
    (tmp_path / "odd.py").write_text(
        "from lockfuzz.targets.broken import Flock\nclass Odd(Flock):\n    promises = {'frok'}\n"
    )
    with pytest.raises(lockfuzz.UsageError, match="Did you mean 'fork'"):
        lockfuzz.check(f"{tmp_path}/odd.py:Odd", jobs=1)


@pytest.mark.parametrize(
    ("target", "flags", "words"),
    [
        ("flock", {"release": "unlok"}, "no attribute 'unlok'"),
        ("flock", {"release": "release(1, 2)"}, "positional argument"),
        ("broken-one-holder-per-inode", {"release": "os.close(descriptor)"}, "'descriptor' is not defined"),
        (lock("shapes:AcquiresWhenMade"), {"busy": "Takn"}, "--busy names 'Takn'"),
    ],
)
def test_a_mistake_in_an_expression_is_wrong_usage_and_not_a_bug(target, flags, words):
    with pytest.raises(lockfuzz.UsageError, match=words):
        lockfuzz.check(target, jobs=1, **flags)


@pytest.mark.parametrize("release", ["let_go(path)", "let_go", "_current.release()", "_current.release"])
def test_an_expression_sees_the_current_values_of_the_modules_globals(release):
    assert run_schedule(lock("subtle:grab"), *ROUND, release=release).said == REFUSES


def test_an_exception_that_was_only_assumed_to_mean_busy_is_named_in_a_note():
    result = check_floor(lock("subtle:RaisesTwoWays"), hazards=[], schedules=20)
    assert [note.split()[0] for note in result.notes] == ["subtle.OutOfOrder"]


@pytest.mark.parametrize(
    ("otherwise", "said"),
    [("exit 1", "B busy"), ("kill -SEGV $$", "B raised"), ("sh -c 'kill -ABRT $$'; exit $?", "B raised")],
)
def test_a_command_that_dies_is_not_busy(otherwise, said):
    command = f"exec 9>{{path}}; flock -n 9 || {{ {otherwise}; }}; {{hold}}"
    assert run_schedule(None, *ROUND[:2], command=command).said[-1] == said


def test_prepare_runs_before_each_schedule(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTSIDE", str(log := tmp_path / "prepared"))
    target = lock("subtle:PreparedAfresh")
    run_schedule(target, *ROUND, allow=log)
    before = log.read_text()
    assert run_schedule(target, *ROUND, allow=log).said == REFUSES
    assert log.read_text() == before + "app.db\nother.db\n"
