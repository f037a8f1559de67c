"""Uses strace to reproduce the bugs that lockfuzz reports in whole programs. No part of lockfuzz runs them.

strace kills or delays worker A at one system call. If A is delayed, worker B runs meanwhile. If killed, A runs again.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import known_bugs
import real_programs

from lockfuzz.config.options import Options

_KILL, _DELAY = "signal=KILL", "delay_enter=10s"


def _fixed(row: int):
    bug = next(each for each in known_bugs.BUGS if each.row == row)
    return known_bugs.plan_for(bug, bug.fixed, Options())


# Each row has a plan, the system call with what is done there, and the path that the call must be on.
BUGS = {
    "git leaves index.lock": (lambda: real_programs.plan_for("git"), f"unlink:{_KILL}", ".git/index.lock"),
    "git leaves HEAD.lock": (lambda: real_programs.plan_for("git"), f"write:{_KILL}", ".git/logs/HEAD"),
    "npm leaves an empty package.json": (lambda: real_programs.plan_for("npm"), f"write:{_KILL}", "A/package.json"),
    "uv takes half a package for installed": (lambda: real_programs.plan_for("uv"), f"linkat:{_KILL}", "A/demo.py"),
    "virtualenv 20.0.26 loses the race for app-data": (lambda: _fixed(42), f"mkdir:{_DELAY}", "app-data"),
    "pip 23.3.1 leaves an empty wheel": (lambda: _fixed(41), f"sendfile:{_KILL}", "A/demo-1.0-py3-none-any.whl"),
}


def fails(target, injection: str, path: str, folder: Path) -> bool:
    """Returns whether the last run of A fails."""
    environment = os.environ | dict(each.split("=", 1) for each in target.env) | {"HOME": str(folder)}

    def start(command: str, worker: str, *prefix: str) -> subprocess.Popen:
        shell = [*prefix, "sh", "-c", command.replace("{worker}", worker)]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(shell, cwd=folder, env=environment, **quiet)

    assert not (target.prepare and start(target.prepare.command, "").wait())
    command, log = target.operations[0].command, folder / "strace.log"
    call = injection.partition(":")[0]
    strace = "strace", "-f", f"-o{log}", f"-etrace={call}", f"-einject={injection}", f"-P{path}", f"-P{folder / path}"
    os.mkfifo(log)
    first = start(command, "A", *strace)
    with log.open("rb", buffering=0) as pipe:
        # strace writes the start of a call's line before it delays the call.
        assert any(call.encode() in text for text in iter(lambda: pipe.read(4096), b"")), "A never made the call"
        assert _KILL in injection or not start(command, "B").wait()
        pipe.readall()
    if _KILL in injection:
        assert first.wait(), "A was not killed"
        return start(command, "A").wait() != 0
    return first.wait() != 0


if __name__ == "__main__":
    for name, (plan, injection, path) in BUGS.items():
        # uv's bug needs a listing that has a package's metadata before its module, which tmpfs gives.
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            print(f"{name}: {'confirmed' if fails(plan().target, injection, path, Path(folder)) else 'NOT confirmed'}")
