"""Checks that a run changes no network, process or terminal outside it, and writes no secret into a generated file."""

import fcntl
import os
import resource
import shlex
import shutil
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from helpers import NEW_PROCESS, SUITE, acquire, cli, command_line, denying, lock, run_pytest, run_schedule, step

BRIEFLY = "--hazards", "none", "--schedules", 0, "--jobs", 1
MEDDLER = SUITE / "locks" / "meddling.py"
both_ways = pytest.mark.parametrize("prefix", [NEW_PROCESS, denying("ptrace")], ids=["traced", "tracing denied"])


def in_a_new_network(folder, command):
    """Runs a command as root of an empty network namespace. Returns its output, and then that namespace's addresses."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-Urn", "true"]).returncode:
        pytest.skip("this machine allows no network namespace")
    allow_ping = "echo 0 0 > /proc/sys/net/ipv4/ping_group_range"
    script = f"{allow_ping} && {shlex.join(map(str, command))} && cat /proc/net/fib_trie"
    environment = os.environ | {"GROUP": "network", "REAL_NETWORK": os.readlink("/proc/self/ns/net")}
    return subprocess.check_output(["unshare", "-Urn", "sh", "-c", script], cwd=folder, env=environment, text=True)


@both_ways
@pytest.mark.slow
def test_the_network_is_left_as_it_was(prefix, tmp_path):
    unguarded = in_a_new_network(tmp_path, [sys.executable, MEDDLER, "network"])
    assert unguarded.startswith("up send")
    assert "ping" in unguarded
    assert "127.9.9.9" in unguarded
    assert "127." not in in_a_new_network(
        tmp_path, [*prefix, *command_line("check", lock("meddling:Meddles"), *BRIEFLY)]
    )


@both_ways
@pytest.mark.slow
def test_another_process_and_its_terminal_are_left_as_they_were(prefix, tmp_path):
    def settings():
        limit, size = resource.prlimit(pid, resource.RLIMIT_NOFILE), fcntl.ioctl(master, termios.TIOCGWINSZ, bytes(8))
        return os.getpriority(os.PRIO_PROCESS, pid), os.sched_getscheduler(pid), os.sched_getaffinity(pid), limit, size

    ends = os.openpty()
    with (
        open(ends[0], "rb") as master,
        open(ends[1], "rb"),
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0) as bystander,
    ):
        pid = bystander.pid
        before, names = settings(), {"BYSTANDER": str(pid), "TERMINAL": os.ttyname(ends[1])}
        done = cli(tmp_path, "check", lock("meddling:Meddles"), *BRIEFLY, prefix=prefix, GROUP="bystander", **names)
        assert settings() == before
        assert done.returncode == 0, done.stdout + done.stderr
        unguarded = subprocess.check_output([sys.executable, MEDDLER, "bystander"], env=os.environ | names, text=True)
        assert {"setpriority", "prlimit", "group", "owner", "owner_ioctl", "terminal"} <= set(unguarded.split())


@both_ways
@pytest.mark.slow
def test_nothing_is_written_to_another_terminal(prefix, tmp_path):
    ends = os.openpty()
    with open(ends[0], "rb", buffering=0) as master, open(ends[1], "wb", buffering=0) as terminal:
        path = os.ttyname(ends[1])
        done = cli(tmp_path, "check", lock("meddling:WritesToATerminal"), *BRIEFLY, prefix=prefix, TERMINAL=path)
        terminal.write(b"last")
        assert master.read(100) == b"last"
    assert done.returncode == 2
    assert path in done.stderr


@both_ways
@pytest.mark.slow
def test_a_lock_may_change_its_own_settings_and_list_the_interfaces(prefix, tmp_path):
    done = cli(tmp_path, "check", lock("meddling:MindsItsOwn"), *BRIEFLY, prefix=prefix)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_worker_on_another_machine_changes_itself_by_the_pid_that_it_sees():
    run = run_schedule(lock("meddling:MindsItsOwn"), step("mount", how="4"), acquire("A"))
    assert run.said[-1] == "A held"


@pytest.mark.slow
def test_parallel_jobs_work_for_a_root_that_may_not_trace_others_as_in_docker(tmp_path):
    prefix = "setpriv", "--bounding-set", "-sys_ptrace"
    if os.getuid() or not shutil.which("setpriv") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("this needs root and setpriv")
    done = cli(tmp_path, "check", "flock", "--hazards", "crash", "--schedules", 0, "--jobs", 2, prefix=prefix)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_an_exported_test_reads_its_secrets_from_the_environment(tmp_path, monkeypatch):
    command = 'test "$TOKEN" = "$(echo 4321-ksa | rev)" && : db://me:hunter22@db && {hold}'
    flags = "--command", command, "--env", "TOKEN=ask-1234"
    cli(tmp_path, "check", *flags, *BRIEFLY, "--until-bug")
    [finding] = (tmp_path / "reports/latest/findings").glob("*one-holder*.json")
    done = cli(tmp_path, "export", finding, *flags, "-o", "exported.py")
    source = (tmp_path / "exported.py").read_text()
    assert "ask-1234" not in source
    assert "hunter22" not in source
    assert "TOKEN='***'" in done.stdout
    monkeypatch.setenv("TOKEN", "ask-1234")
    monkeypatch.setenv("LOCKFUZZ_SECRET_1", command)
    assert "It breaks again" in run_pytest(tmp_path, source)


@pytest.mark.slow
def test_a_generated_adapter_reads_its_secrets_from_the_environment(tmp_path):
    Path(tmp_path, "mine.py").write_text(
        "from lockfuzz.targets.broken import Flock\n\n"
        "def make(path, url):\n    assert len(url) == 19\n    return Flock(path)\n"
    )
    assert cli(tmp_path, "init", "mine.py:make", "--call", "make(path, f'db://me:hunter22@d{1}')").returncode == 0
    assert "hunter22" not in (tmp_path / "lockfuzz_adapter.py").read_text()
    done = cli(tmp_path, "check", "lockfuzz_adapter.py:Adapter", *BRIEFLY, LOCKFUZZ_SECRET_1="db://me:hunter22@d")
    assert done.returncode == 0, done.stdout + done.stderr
