"""Tests `--driver`, through which lockfuzz calls a lock that is written in any language."""

import re
import shlex
import subprocess
import sys

import pytest
from helpers import (
    SUITE,
    acquire,
    check,
    check_floor,
    check_within,
    cli,
    command_line,
    denying,
    keys,
    kill,
    probes,
    release,
    run_pytest,
    run_schedule,
    step,
    summary,
)
from requirements import needs_postgres, needs_program, needs_redis

import lockfuzz
from lockfuzz.cli.starters import STARTERS

slow = pytest.mark.slow


def driver(name):
    """Returns the command that runs the named lock of suite/locks/driver.py as a driver."""
    return f"{shlex.join([sys.executable, '-S', str(SUITE / 'locks/driver.py'), name])} {{path}}"


def script(acquiring="flock -n 9 && echo yes || echo no", releasing="echo yes", first_line="{}", other=":"):
    """Returns a shell driver for a flock. Each argument replaces one part of the script."""
    calls = f"acquire) exec 9>{{path}}; {acquiring};; release) exec 9>&-; {releasing};; *) {other};;"
    return f"echo '{first_line}'; while read -r call rest; do case $call in {calls} esac; done"


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("cat", "waits without printing its first line"),
        ("printf '{}'; cat", r"flush it.* Its output:\n  \{\}"),
        ("echo no such module >&2; exit 3", "ends with status 3 before it prints its first line.*\n  no such module"),
        ("no-such-program {path}", "status 127.*\n.*no-such-program: not found"),
        ("echo Welcome; cat", "prints 'Welcome' as its first line, which must be a JSON object"),
        ("echo '[]'; cat", "must be a JSON object"),
        ("yes | tr -d '\\n'", "a line of more than 65,536 bytes"),
        (script(first_line='{"lease_second": 3}'), "Did you mean 'lease_seconds'"),
        (script(first_line='{"lease_seconds": "3"}'), "must be a number of seconds"),
        (script(first_line='{"calls": ["hold"]}'), "unknown call 'hold'"),
        (script(first_line='{"calls": "held"}'), "must be a list"),
        (script(first_line='{"calls": ["work"]}'), "no use without verify"),
        (script(first_line='{"calls": ["held"]}'), "does not answer `held`"),
        (script(first_line='{"calls": ["held"]}', other="echo error unknown"), "answers `held` with 'error unknown'"),
        (script(first_line='{"calls": ["prepare"]}', other="echo error no room"), "prepare fails: no room"),
        (script("echo true"), "prints 'true' in answer to `acquire`"),
        (script("echo why >&2; echo yes; echo done"), "prints 'done' though no call is under way.*\n  why"),
        (script("flock -n 9 && echo yes"), "does not answer `acquire`"),
        (script(releasing=":"), "does not answer `release`"),
        (script("echo out of memory >&2; exit 1"), "A's acquire ended its process\n +out of memory"),
        (script(releasing="echo error not mine"), "A's release raised error not mine"),
        ("flock {path} {hold}", "is for --command"),
    ],
    ids=lambda each: re.sub(r"\W+", " ", each)[-30:],
)
@slow
def test_a_driver_that_breaks_the_protocol_is_refused_with_the_cause(program, message):
    with pytest.raises(lockfuzz.UsageError, match=message):
        check(None, driver=program, hazards="none", schedules=1)


def test_a_silent_driver_is_wrong_usage(tmp_path):
    done = cli(tmp_path, "check", "--driver", "echo starting >&2; cat", "--jobs", 1)
    assert done.returncode == 2
    assert "Its output:\n  starting" in done.stderr


@slow
def test_a_byte_order_mark_crlf_and_stray_whitespace_from_a_driver_are_accepted():
    acquiring = r"flock -n 9 && printf '\nyes\r\n' || printf ' no \r\n'"
    program = rf"printf '\357\273\277'; {script(acquiring)}; echo goodbye"
    run = run_schedule(None, acquire("A"), acquire("B"), step("exit", "B"), release("A"), driver=program)
    assert run.said == ["A held", "B busy", "", "A released"]


@pytest.mark.parametrize(
    ("name", "schedule", "broken"),
    [
        ("Flock", [acquire("A"), kill("A"), *probes("B")], []),
        ("LeavesAChild", [acquire("A"), kill("A"), *probes("B")], [("frees-up", "crash")]),
        ("Flock", [acquire("A"), *[acquire("B")] * 4], []),
        ("ForgetsItsCount", [acquire("A"), acquire("A"), release("A"), acquire("B")], [("last-release", "reenter")]),
        ("Shared", [acquire("A", shared=True), acquire("B", shared=True), acquire("C")], []),
        ("ReadersTakeNothing", [acquire("A", shared=True), acquire("B")], [("one-holder",)]),
        ("Lease", [acquire("A"), step("clock", seconds=40), acquire("B"), step("check", "A")], []),
        ("EndsWhenItHasLost", [acquire("A"), step("clock", seconds=40), acquire("B"), step("check", "A")], []),
        (
            "NeverAsks",
            [acquire("A"), step("clock", seconds=40), acquire("B"), step("check", "A")],
            [("knows-loss", "clock")],
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
@slow
def test_a_driver_is_checked_against_the_same_invariants_as_an_adapter(name, schedule, broken):
    run = run_schedule(None, *schedule, driver=driver(name))
    assert run.said[0] == "A held"
    assert run.broken == broken


def test_a_crash_also_kills_the_program_behind_a_wrapper_shell():
    run = run_schedule(None, acquire("A"), acquire("B"), kill("A"), driver=f"{driver('Waits')}; true")
    assert run.said == ["A held", "B waiting", "B held"]


@pytest.mark.parametrize("form", ["{}", "A='b c' B= {} 2>/dev/null", "cd / && {}; true"])
@slow
def test_a_drivers_pid_and_descriptors_are_followed_however_it_is_started(form):
    reuse = step("reuse-pid", "A")
    run = run_schedule(
        None, acquire("A"), acquire("B"), kill("A"), reuse, *probes("B"), driver=form.format(driver("PidFile"))
    )
    assert run.history[1].replies[0].names == "A"
    assert ("frees-up", "crash", "pid-reuse") in run.broken
    leaking = run_schedule(None, acquire("A"), *[acquire("B")] * 4, driver=form.format(driver("Leaks")))
    assert leaking.broken == [("no-leak",)]


@slow
def test_a_driver_renews_its_lease_in_the_background():
    run = run_schedule(None, acquire("A"), step("clock", seconds=100), acquire("B"), driver=driver("Renews"))
    assert run.traits.lease.renews
    assert run.traits.has_background
    assert run.said[-1] == "B busy"


@slow
def test_a_driver_that_dies_in_a_search_gives_a_finding_with_its_last_output():
    [finding] = check(None, driver=driver("Panics"), hazards="none", until_bug=True).findings
    assert finding.invariant == "clean-calls"
    assert finding.message.endswith("dies in its release, with status 1. Its output: panic: the second release")


@pytest.mark.parametrize(("name", "found"), [("Counter", set()), ("CachesItsCounter", {("guarded-data",)})])
@slow
def test_a_driver_guards_data_that_it_has_prepared(name, found):
    result = check_floor(None, driver=driver(name), hazards="none", schedules=20, until_bug=True)
    assert keys(result) == found
    assert result.passed or "an update was lost" in str(result)


@pytest.mark.parametrize(
    ("name", "server"),
    [
        pytest.param("KeyWithAScript", "redis", marks=needs_redis),
        pytest.param("AdvisoryLock", "postgres", marks=needs_postgres),
    ],
)
@slow
def test_the_flag_needs_gives_a_driver_a_server_that_keeps_what_was_prepared(name, server):
    command = f"{sys.executable} {SUITE}/locks/driver.py {name} {{path}}"  # This one can import installed packages.
    run = run_schedule(None, acquire("A"), acquire("B"), release("A"), acquire("B"), driver=command, needs=server)
    assert run.said == ["A held", "B busy", "A released", "B held"]


@needs_redis
@slow
def test_a_drivers_first_line_can_ask_for_a_server():
    result = check(None, driver=driver("Key"), hazards="clock", until_bug=True)
    assert keys(result) == {("one-holder", "clock")}


@slow
def test_a_driver_runs_beside_another_driver_or_a_python_lock():
    for other, said in ((driver("Waits"), "B waiting"), ("lease", "B held")):
        run = run_schedule(None, acquire("A"), acquire("B", beside=True), driver=driver("Flock"), beside=other)
        assert run.said[1] == said


@slow
def test_without_a_tracer_a_drivers_whole_calls_are_still_tried(tmp_path):
    arguments = "check", "--driver", driver("ReadersTakeNothing"), "--until-bug", "--jobs", 1
    assert cli(tmp_path, *arguments, prefix=denying("ptrace")).returncode == 1


@slow
def test_a_configured_drivers_finding_is_replayed_and_exported(tmp_path):
    (tmp_path / "lock.sh").write_text(script(releasing='rm -f "$1"; echo yes').replace("{path}", '"$1"'))
    (tmp_path / "pyproject.toml").write_text('[tool.lockfuzz]\ntargets = [{driver = "sh lock.sh {path}"}]')
    assert cli(tmp_path, "check", "--until-bug", "--hazards", "pause", "--jobs", 1).returncode == 1
    finding = f"reports/latest/{summary(tmp_path)['targets'][0]['findings'][0]['file']}"
    assert cli(tmp_path, "replay", finding).returncode == 1

    (tmp_path / "pyproject.toml").unlink()
    assert "Give it with --driver" in cli(tmp_path, "replay", finding).stderr
    assert cli(tmp_path, "export", finding, "--driver", "sh lock.sh {path}", "-o", "exported.py").returncode == 0
    output = run_pytest(tmp_path, (tmp_path / "exported.py").read_text())
    assert "1 failed" in output
    assert "It breaks again" in output
    (tmp_path / "lock.sh").write_text(script().replace("{path}", '"$1"'))
    assert "1 passed" in run_pytest(tmp_path, (tmp_path / "exported.py").read_text())


@slow
def test_pytest_campaigns_and_a_machine_take_a_driver(tmp_path):
    source = f"""
import lockfuzz
test_sound = lockfuzz.campaigns(driver={script()!r}, hazards=["crash"], schedules=1)
class Machine(lockfuzz.LockMachine):
    driver, hazards = {driver("ReadersTakeNothing")!r}, ()
TestMachine = Machine.TestCase
"""
    output = run_pytest(tmp_path, source)
    assert "1 failed, 2 passed" in output
    assert "state.acquire_shared(" in output


# Each language has the program that it needs, the statement that closes the lock file in its starter driver's release,
# and a statement that deletes the lock file, which the test inserts before the closing one.
LANGUAGES = {
    "node": ("node", "fs.closeSync(held);", "fs.rmSync(path, { force: true });"),
    "go": ("go", "return true, held.Close()", "os.Remove(path)\n"),
    "rust": ("rustc", "self.held = None;", "std::fs::remove_file(&self.path).ok();"),
    "java": ("javac", "if (file != null) file.close();", "new java.io.File(path).delete();"),
    "sh": ("sh", "exec 9>&-", 'rm -f "$path";'),
}


@pytest.mark.parametrize("language", [pytest.param(name, marks=needs_program(LANGUAGES[name][0])) for name in STARTERS])
@slow
def test_each_starter_passes_as_it_is_written_and_fails_once_its_release_deletes_the_file(
    language, tmp_path, monkeypatch
):
    def run_the_advice(instead, flags=""):
        """Runs the command that `init` has printed, which first builds the driver if its language needs that."""
        line = said.partition("Check it with: ")[2].strip().replace("lockfuzz check", instead)
        return subprocess.run(f"{line} {flags}", shell=True, capture_output=True, text=True)

    monkeypatch.chdir(tmp_path)
    said = cli(tmp_path, "init", "--language", language, "-o", "my locks/Mine" + STARTERS[language].file).stdout
    [file] = (tmp_path / "my locks").iterdir()
    sound, (_, closing, deleting) = file.read_text(), LANGUAGES[language]
    assert sound.count(closing) == 1

    file.write_text(sound.replace(closing, deleting + closing))
    done = run_the_advice(shlex.join(command_line("check")), "--until-bug --schedules 3 --budget 600 --jobs 1")
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == 1, done.stdout + done.stderr
    assert "BUG  one-holder" in done.stdout

    file.write_text(sound)
    program = run_the_advice("printf '%s\\n'").stdout.splitlines()[-1]
    [finding] = tmp_path.glob("reports/latest/findings/*one-holder*.json")
    assert lockfuzz.replay(finding, driver=program).passed
    bounds = [(2, 1, 1)] if language in ("java", "node") else []  # Their workers take long to start.
    result = check_within(None, *bounds, driver=program, until_bug=True)
    assert result.passed, str(result)
