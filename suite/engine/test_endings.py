"""Checks that a run leaves no process, sandbox or half-written finding behind, however it ends."""

import json
import os
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest
from helpers import NEW_PROCESS, acquire, cli, command_line, keys, lock, run_schedule, summary
from requirements import needs_postgres, needs_redis

from lockfuzz.report.files import read_finding, read_run
from lockfuzz.report.memory import run_folders
from lockfuzz.worker.pidfd import open_process
from lockfuzz.world.kernel import procfs
from lockfuzz.world.sandbox.sandbox import Sandbox

pytestmark = pytest.mark.slow

# This is the source of a lock that tells the test how far the run has come, by writing to the named pipe $TELL.
# It writes at every acquire if $WHEN is "begun", and otherwise only once the run has stored a finding.
TELLS = """
import glob, os
from {module} import {name}

class Lock({name}):
    def acquire(self):
        summaries = [open(path).read() for path in glob.glob(os.environ["SUMMARY"])]
        if any("findings/" in summary or os.environ["WHEN"] == "begun" for summary in summaries):
            os.write(os.open(os.environ["TELL"], os.O_WRONLY | os.O_NONBLOCK), b"x")
        return super().acquire()
"""


def start(folder, module, name, when):
    """Starts a check of a bundled lock, and returns once it has "begun" or "found" something, as `when` says.

    The result is the process and the file descriptor of the named pipe, both of which `end` takes.
    """
    (folder / "tells.py").write_text(TELLS.format(module=f"lockfuzz.targets.{module}", name=name))
    (folder / "sandboxes").mkdir()
    os.mkfifo(folder / "tell")
    command = command_line(
        "check",
        "tells.py:Lock",
        "--hazards",
        "unlink,pause",
        "--budget",
        300,
        "--jobs",
        1,
        "--dir",
        "sandboxes",
        "--allow",
        "tell",
    )
    environment = os.environ | {
        "TELL": str(folder / "tell"),
        "SUMMARY": f"{folder}/reports/latest/summary.json",
        "WHEN": when,
    }
    tell = os.open(folder / "tell", os.O_RDWR)
    process = subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, process_group=0
    )
    os.read(tell, 1)
    return process, tell


def end(process, tell, number, *, supervisor_too=False):
    """Sends a signal to a run, waits until all of its processes have gone, and returns their PIDs."""
    family, watched = procfs.family(process.pid), []
    for pid in family:
        with suppress(ProcessLookupError):
            watched.append(open_process(pid))
    if supervisor_too:
        for pid in procfs.children(process.pid):
            os.kill(pid, number)
    os.killpg(process.pid, number)
    for descriptor in watched:
        assert select.select([descriptor], [], [], 60)[0], "a process outlived its run"
        os.close(descriptor)
    os.close(tell)
    assert b"Traceback" not in process.communicate()[1]
    return family


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_leaves_no_process_or_sandbox_and_keeps_the_findings(number, status, tmp_path):
    process, tell = start(tmp_path, "broken", "Flock", "found")
    assert len(end(process, tell, number)) > 3
    assert (process.returncode, os.listdir(tmp_path / "sandboxes")) == (status, [])
    [target] = summary(tmp_path)["targets"]
    assert target["verdict"] == "inconclusive"
    finding = json.loads((tmp_path / "reports/latest" / target["findings"][0]["file"]).read_text())
    assert finding["hazards"] == ["unlink"]


def heed_sigint():
    """Restores the default action of SIGINT, which is ignored if the tests run as a shell's background job."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.nightly
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("seed", range(15))
def test_a_signal_at_a_random_moment_leaves_only_whole_findings(number, seed, tmp_path):
    (tmp_path / "sandboxes").mkdir()
    command = command_line("check", "lease", "--seed", seed, "--dir", "sandboxes")
    # Every process of the run inherits this variable, so a survivor can be found in /proc however late it was started.
    marked = os.environ | {"MARK_OF_THE_RUN": str(tmp_path)}
    with open(tmp_path / "output", "w") as file:
        process = subprocess.Popen(command, cwd=tmp_path, env=marked, stdout=file, stderr=file, preexec_fn=heed_sigint)
    with suppress(subprocess.TimeoutExpired):
        process.wait(Random(f"{number} {seed}").uniform(0.1, 4))
    process.send_signal(number)
    status = process.wait()
    output = (tmp_path / "output").read_text()
    if number == signal.SIGKILL:
        assert status == -number, output
    elif "lockfuzz: seed" in output:  # The run prints this line after it has set its signal handlers.
        assert status == 128 + number, output
    elif status == 1:  # Python exits with 1 if Ctrl-C interrupts certain parts of its own start or of an import.
        assert number == signal.SIGINT, output
        assert "KeyboardInterrupt" in output
    else:
        assert status in (128 + number, -number), output
    while survivors := [pid for pid in os.listdir("/proc") if f"={tmp_path}\0" in procfs.read(f"/proc/{pid}/environ")]:
        with suppress(ProcessLookupError, ValueError), open(open_process(int(survivors[0]))) as watched:
            assert select.select([watched], [], [], 60)[0], "a process outlived its run"
    for path in tmp_path.glob("reports/*/findings/*.json"):  # After an early signal, there are no findings yet.
        assert read_finding(path).schedule
    assert cli(tmp_path, "check", "flock", "--schedules", 1, "--jobs", 1, "--dir", "sandboxes").returncode == 0
    assert os.listdir(tmp_path / "sandboxes") == []


def test_two_runs_at_once_in_one_folder_do_not_collide(tmp_path):
    def check(target):
        options = "--hazards", "unlink", "--schedules", 15, "--jobs", 1, "--budget", 300, "--dir", "."
        return cli(tmp_path, "check", target, *options, prefix=NEW_PROCESS).returncode

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(check, ["flock", "lease"])) == [0, 0]
    results = [result for path in run_folders(tmp_path / "reports") for result in read_run(path).targets]
    split = {("one-holder", "unlink")}
    assert {result.target: keys(result) for result in results} == {"flock": split, "lease": split}
    assert os.listdir(tmp_path) == ["reports"]


def test_the_next_run_clears_a_leftover_sandbox_but_not_one_in_use(tmp_path):
    end(*start(tmp_path, "broken", "Flock", "begun"), signal.SIGKILL, supervisor_too=True)
    folder = tmp_path / "sandboxes"
    [leftover] = folder.iterdir()
    (folder / "lockfuzz-notes").mkdir()
    first, second = Sandbox(str(folder)), Sandbox(str(folder))
    assert not leftover.exists()
    assert set(folder.iterdir()) == {Path(first.root), Path(second.root), folder / "lockfuzz-notes"}
    first.close()
    second.close()


@pytest.mark.parametrize("how", ["Ctrl-C", "SIGKILL", "SIGKILL for the supervisor too"])
@pytest.mark.parametrize(
    ("module", "name", "program"),
    [
        pytest.param("scheduler", "SchedulerLock", "postgres", marks=needs_postgres),
        pytest.param("redis_libraries", "RedisPyLock", "-server", marks=needs_redis),
    ],
)
def test_no_server_is_left_behind(module, name, program, how, tmp_path):
    process, tell = start(tmp_path, module, name, "begun")
    servers = [pid for pid in procfs.family(process.pid) if procfs.read(f"/proc/{pid}/comm").endswith(f"{program}\n")]
    data = os.readlink(f"/proc/{servers[0]}/cwd")
    number = signal.SIGINT if how == "Ctrl-C" else signal.SIGKILL
    supervisor_too = how.endswith("too")
    ended = end(process, tell, number, supervisor_too=supervisor_too)
    assert servers[0] in ended
    if not supervisor_too:  # A killed supervisor leaves the server's data folder for the next run to remove.
        assert not os.path.exists(data)


@pytest.mark.parametrize("name", ["SpinsForEver", "Floods"])
def test_a_call_that_never_ends_is_a_finding(name):
    assert run_schedule(lock(f"awkward:{name}"), *map(acquire, "ABB")).broken == [("clean-calls",)]


def test_a_full_disk_exits_with_2_and_leaves_no_partial_report(tmp_path):
    # A limit of 99 bytes on the size of files imitates a full disk: files can be created, but hardly written.
    full = "import os, resource as r, sys; r.setrlimit(r.RLIMIT_FSIZE, (99, 99)); os.execv(sys.argv[1], sys.argv[1:])"
    done = cli(tmp_path, "check", "flock", "--schedules", 1, "--jobs", 1, prefix=(sys.executable, "-c", full))
    assert done.returncode == 2
    assert "cannot write" in done.stderr
    assert not list(tmp_path.glob("reports/*/*.*"))
