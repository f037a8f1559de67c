"""However a run ends, nothing is left of it but whole findings."""

import json
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import acquire, cli, command_line, lock, play, summary
from requirements import needs_postgres

from lockfuzz.world import procfs
from lockfuzz.world.sandbox import Sandbox

# Says so, through a named pipe, once the run has begun, or has written its first finding.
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
    (folder / "tells.py").write_text(TELLS.format(module=f"lockfuzz.targets.{module}", name=name))
    (folder / "sandboxes").mkdir()
    os.mkfifo(folder / "tell")
    command = command_line(
        "check", "tells.py:Lock", "--hazards", "unlink,pause", "--budget", 300, "--jobs", 1, "--dir", "sandboxes"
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
    """Return when every process of the run has gone."""
    family, watched = procfs.family(process.pid), []
    for pid in family:
        with suppress(ProcessLookupError):
            watched.append(os.pidfd_open(pid))
    for pid in procfs.children(process.pid) if supervisor_too else ():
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
    assert json.loads((tmp_path / "reports/latest" / target["findings"][0]["file"]).read_text())["hazards"] == [
        "unlink"
    ]


def test_the_next_run_clears_a_leftover_sandbox_but_not_one_in_use(tmp_path):
    end(*start(tmp_path, "broken", "Flock", "begun"), signal.SIGKILL, supervisor_too=True)
    folder = tmp_path / "sandboxes"
    [leftover] = folder.iterdir()
    (folder / "lockfuzz-notes").mkdir()
    first, second = Sandbox(str(folder)), Sandbox(str(folder))
    assert set(folder.iterdir()) == {Path(first.root), Path(second.root), folder / "lockfuzz-notes"} != {leftover}
    first.close()
    second.close()


@needs_postgres
def test_ctrl_c_leaves_no_database_server(tmp_path):
    process, tell = start(tmp_path, "scheduler", "SchedulerLock", "begun")
    servers = [pid for pid in procfs.family(process.pid) if procfs.read(f"/proc/{pid}/comm") == "postgres\n"]
    data = os.readlink(f"/proc/{servers[0]}/cwd")
    end(process, tell, signal.SIGINT)
    assert not os.path.exists(data)


@pytest.mark.parametrize("name", ["SpinsForEver", "Floods"])
def test_a_call_that_never_ends_is_a_finding(name):
    assert play(lock(f"awkward:{name}"), *map(acquire, "ABB")).broken == [("clean-calls",)]


def test_a_full_disk_is_named(tmp_path):
    # Files may be created, but hardly written: what a full disk does, without needing one.
    full = "import os, resource as r, sys; r.setrlimit(r.RLIMIT_FSIZE, (99, 99)); os.execv(sys.argv[1], sys.argv[1:])"
    done = cli(tmp_path, "check", "flock", "--schedules", 1, "--jobs", 1, prefix=(sys.executable, "-c", full))
    assert (done.returncode, "cannot write" in done.stderr) == (2, True)
    assert not list(tmp_path.glob("reports/*/*.*"))
