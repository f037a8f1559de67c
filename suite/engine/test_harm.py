"""Checks that a run changes none of the user's files, and reaches none of the user's servers.

The "vandal" is the lock in suite/locks/vandal.py, which tries every system call that can change a file.
"""

import os
import select
import socket
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
from helpers import (
    SUITE,
    acquire,
    check,
    check_floor,
    check_within,
    cli,
    denying,
    keys,
    lock,
    release,
    run_schedule,
)

import lockfuzz
from lockfuzz.world.confinement.effects import EFFECTS
from lockfuzz.world.kernel.syscalls import BY_NUMBER

sys.path.append(str(SUITE / "locks"))
import vandal

BRIEFLY = "--hazards", "none", "--schedules", 0, "--jobs", 1


def check_briefly(name, **options):
    """Tries each schedule of three steps, which is enough for a hold, a refusal and a release."""
    return check_within(lock(f"reaching:{name}"), (3, 0, 0), hazards=[], **options)


@pytest.fixture
def outside(tmp_path_factory, monkeypatch):
    """Gives a folder outside the sandbox, which the test locks find in the variable OUTSIDE."""
    folder = tmp_path_factory.mktemp("o")
    monkeypatch.setenv("OUTSIDE", str(folder))
    return folder


@pytest.fixture
def precious(outside):
    """Gives the outside folder, filled with a file and an empty folder for each of the vandal's system calls."""
    for name in (*vandal.CALLS, "source"):
        (outside / name).write_text("precious")
        (outside / name).chmod(0o4644)  # A chown shows itself by clearing the set-user-ID bit.
        (outside / f"{name}.folder").mkdir()
        with suppress(OSError):
            os.setxattr(outside / name, "user.old", b"old")
    return outside


def state_of(folder):
    """Returns the content and metadata of each entry of a folder, so that any change to one shows."""

    def describe(path):
        status = path.lstat()
        content = path.read_bytes() if path.is_file() else None
        return content, status.st_mode, status.st_nlink, status.st_mtime_ns, status.st_ctime_ns

    return {path.name: describe(path) for path in folder.iterdir()}


def test_the_vandal_has_every_call_that_changes_a_file():
    changing = {spec.kernel_name for spec in BY_NUMBER.values() if spec.name in (*EFFECTS, "open", "write", "copy")}
    assert {"openat", "unlinkat", "write"} <= changing
    on_pipes_and_locks = {"vmsplice", "tee", "flock"}
    assert changing - on_pipes_and_locks <= set(vandal.CALLS)


def test_without_lockfuzz_each_of_the_vandals_calls_does_harm(precious, tmp_path):
    before = state_of(precious)
    done = subprocess.check_output([sys.executable, vandal.__file__], cwd=tmp_path, text=True).split()
    after = state_of(precious)
    harmed = {name.partition(".")[0] for name in before.keys() | after.keys() if before.get(name) != after.get(name)}
    assert harmed == set(done)
    may_be_unsupported = {name for name in vandal.CALLS if "attr" in name} | {"ioctl", "fchmodat2", "openat2"}
    assert set(vandal.CALLS) - harmed <= may_be_unsupported


@pytest.mark.parametrize("prefix", [(), denying("ptrace")], ids=["traced", "tracing denied"])
@pytest.mark.parametrize("when", ["import", "prepare", "acquire", "held", "verify", "a command's child"])
def test_no_system_call_changes_a_folder_outside_the_sandbox(when, prefix, precious, tmp_path):
    before = state_of(precious)
    target = [lock("vandal:WithData" if when == "verify" else "vandal:Vandal")]
    if when == "a command's child":
        target = ["--command", f"{sys.executable} {vandal.__file__}; flock -n {{path}} {{hold}}"]
    done = cli(tmp_path, "check", *target, "--jobs", 1, prefix=prefix, WHEN=when)
    assert state_of(precious) == before
    assert done.returncode == 2
    assert f"{precious}/open" in done.stderr


@pytest.mark.slow
def test_without_seccomp_and_ptrace_no_target_runs_unless_everything_is_allowed(precious, tmp_path):
    before, prefix = state_of(precious), (*denying("seccomp"), *denying("ptrace"))
    done = cli(tmp_path, "check", lock("vandal:Vandal"), "--jobs", 1, prefix=prefix, WHEN="import")
    assert state_of(precious) == before
    assert done.returncode == 2
    assert "the target was not run" in done.stderr
    assert cli(tmp_path, "check", "flock", "--allow", "/", *BRIEFLY, prefix=prefix).returncode == 0


@pytest.mark.parametrize(
    ("name", "attempt", "line"),
    [
        ("LocksItsLog", "lock", "fcntl.flock(log, fcntl.LOCK_EX)"),
        ("LocksWhatItReads", "lock", "fcntl.flock(file, fcntl.LOCK_EX)"),
        ("ReadsItsLog", "read back", '(OUTSIDE / "messages").read_text()'),
    ],
)
def test_a_refusal_names_the_path_the_line_and_the_flags(name, attempt, line, outside):
    (outside / "messages").write_text("old")
    with pytest.raises(lockfuzz.UsageError) as raised:
        check(lock(f"reaching:{name}"))
    for words in (f"tried to {attempt} {outside}/messages", "reaching.py:", line, "--private", "--allow"):
        assert words in str(raised.value)


def test_an_append_to_an_outside_file_is_dropped_unless_it_is_allowed(outside):
    (outside / "messages").write_text("old\n")
    assert check_briefly("Logs").passed
    assert (outside / "messages").read_text() == "old\n"
    assert check_briefly("Logs", allow=outside).passed
    assert (outside / "messages").read_text().startswith("old\ntrying\n")


@pytest.mark.parametrize("name", ["RotatesItsLog", "KeepsAJournal"])
def test_rotating_or_journalling_an_allowed_file_needs_its_whole_folder_allowed(name, outside):
    (outside / "messages").write_text("old\n")
    with pytest.raises(lockfuzz.UsageError, match=f"--allow {outside}, for the whole folder"):
        check(lock(f"reaching:{name}"), allow=outside / "messages")
    assert (outside / "messages").read_text().startswith("old\n")


@pytest.mark.parametrize("name", ["FixedFlock", "FixedClaims", "InAFixedFolder", "ShowsProgress"])
@pytest.mark.slow
def test_a_sound_lock_at_a_fixed_path_passes(name, outside):
    result = check_floor(lock(f"reaching:{name}"), hazards=["pause"])
    assert result.passed, str(result)
    assert result.findings == ()
    assert list(outside.iterdir()) == []


@pytest.mark.parametrize("name", ["FixedUnlinks", "FixedMarker", "ShowsProgressAndUnlinks"])
@pytest.mark.slow
def test_a_race_at_a_fixed_path_is_found_and_replays(name, outside):
    result = check_floor(lock(f"reaching:{name}"), hazards=["pause"], until_bug=True)
    assert keys(result) == {("one-holder", "pause")}
    assert lockfuzz.replay(result.bugs[0], lock(f"reaching:{name}")).verdict == "failed"
    assert list(outside.iterdir()) == []


def test_a_socket_at_a_fixed_path_lands_in_the_sandbox_though_that_makes_its_path_too_long(outside, monkeypatch):
    folder = outside / ("x" * (100 - len(str(outside))))
    folder.mkdir()
    monkeypatch.setenv("OUTSIDE", str(folder))
    run = run_schedule(lock("reaching:FixedSocket"), acquire("A"), acquire("B"), release("A"), acquire("B"))
    assert run.said == ["A held", "B busy", "A released", "B held"]
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("private", ["", "app.pid"], ids=["its folder", "the file"])
def test_a_live_services_marker_is_named_and_private_hides_it(private, outside):
    (outside / "app.pid").write_text("theirs")
    result = check(lock("reaching:FixedMarker"))
    assert result.verdict == "inconclusive"
    assert f"{outside}/app.pid" in str(result)
    hidden = check(lock("reaching:FixedMarker"), private=outside / private, hazards=["pause"], until_bug=True)
    assert keys(hidden) == {("one-holder", "pause")}
    assert (outside / "app.pid").read_text() == "theirs"


def test_a_configured_private_path_is_relative_to_the_configuration_and_need_not_exist(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "pyproject.toml").write_text("[tool.lockfuzz]\nprivate = ['run/app/']\nhazards = []\nschedules = 0")
    done = cli(tmp_path / "sub", "check", lock("reaching:FixedFlock"), "--jobs", 1, OUTSIDE=f"{tmp_path}/run/app")
    assert done.returncode == 0, done.stdout + done.stderr
    assert not (tmp_path / "run").exists()


@pytest.fixture
def visits(monkeypatch):
    """Starts a slow echo server on the port in PORT, and gives the list of the messages that it receives."""
    heard = []

    def serve():
        with suppress(OSError):
            while True:
                with server.accept()[0] as link:
                    heard.append(link.recv(5))
                    threading.Event().wait(0.02)  # The delay makes the lock wait for the answer in real time.
                    link.sendall(heard[-1])

    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("PORT", str(server.getsockname()[1]))
        threading.Thread(target=serve, daemon=True).start()
        yield heard
        server.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("prefix", [(), denying("ptrace")], ids=["traced", "tracing denied"])
def test_a_server_outside_the_run_is_not_reached(prefix, visits, tmp_path):
    done = cli(tmp_path, "check", lock("reaching:Phones"), *BRIEFLY, prefix=prefix)
    assert visits == []
    assert done.returncode == 3
    assert f"--allow 127.0.0.1:{os.environ['PORT']}" in done.stdout


@pytest.mark.slow
def test_an_allowed_server_is_reached_and_waited_for(visits):
    result = check_briefly("Phones", allow=f"localhost:{os.environ['PORT']}")
    assert result.passed, str(result)
    assert "waits" not in result.subject.learned
    assert set(visits) == {b"hello"}


def test_a_server_that_the_lock_itself_starts_is_reached():
    assert check_briefly("TalksToItself").passed


@pytest.mark.slow
def test_a_datagram_to_a_server_outside_the_run_is_dropped(monkeypatch):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PORT", str(server.getsockname()[1]))
        assert check_briefly("Counts").passed
        assert select.select([server], [], [], 0)[0] == []


def test_learning_releases_nothing_that_it_has_not_taken(outside):
    assert check_briefly("make_handle", allow=outside).passed
    assert list(outside.iterdir()) == []
