"""The usual alternative: three processes loop on acquire and release, and one is killed now and then.

A holder also takes a flock on a witness file, which the kernel frees at a kill. Failing to get it is an overlap.
"""

import fcntl
import os
import random
import select
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

from known_bugs import Bug, plan_for

from lockfuzz.config.options import Options
from lockfuzz.targets import BUNDLED

_SECONDS_BETWEEN_KILLS = 0.5
_STUCK_AFTER = 10.0
_WON, _OVERLAP, _RAISED = b"w", b"o", b"r"
_SIGNS = {"one-holder": _OVERLAP, "last-release": _OVERLAP, "clean-calls": _RAISED}


def stress(bug: Bug, budget: float) -> str:
    """Whether the loop sees this row's invariant break. It may do so for another reason than the row's bug."""
    plan = plan_for(bug, bug.broken, Options())
    bundled = BUNDLED.get(plan.target.source)
    reader, writer = os.pipe()
    with tempfile.TemporaryDirectory() as folder:
        arguments = [
            bundled.source if bundled else plan.target.source,
            plan.target.command,
            folder,
            *plan.workspace.sys_path,
        ]

        def start() -> subprocess.Popen[bytes]:
            command = [sys.executable, __file__, *arguments]
            return subprocess.Popen(command, stdout=writer, stderr=subprocess.DEVNULL, process_group=0)

        def kill(worker: subprocess.Popen[bytes]) -> None:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()

        workers = [start() for _ in range(3)]
        began = last_win = last_kill = time.monotonic()
        try:
            while (now := time.monotonic()) - began < budget:
                signs = os.read(reader, 65536) if select.select([reader], [], [], 0.1)[0] else b""
                last_win = now if _WON in signs else last_win
                is_stuck = now - last_win > _STUCK_AFTER
                if is_stuck if bug.invariant == "frees-up" else _SIGNS[bug.invariant] in signs:
                    return f"{now - began:.1f} s"
                if now - last_kill > _SECONDS_BETWEEN_KILLS:
                    kill(workers.pop(random.randrange(len(workers))))
                    workers.append(start())
                    last_kill = now
        finally:
            for worker in workers:
                kill(worker)
            os.close(reader)
            os.close(writer)
    return "no"


def _loop(source: str, command: str, folder: str, *sys_path: str) -> None:
    from lockfuzz.worker.loading import load

    scratch = tempfile.mkdtemp(dir=folder)
    os.mkdir(f"{scratch}/pipes")
    request = {
        "source": source,
        "command": command,
        **dict.fromkeys(("pickle", "ready", "setup", "argv"), ""),
        "sys_path": list(sys_path),
        "scratch": scratch,
        "first": False,
    }
    loaded, _ = load(request)
    assert loaded
    lock = loaded.target(f"{folder}/app.db")
    while True:
        try:
            if lock.acquire():
                with open(f"{folder}/witness", "w") as witness:
                    try:
                        fcntl.flock(witness, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    except BlockingIOError:
                        os.write(1, _OVERLAP)
                    os.write(1, _WON)
                    time.sleep(0.0005)  # the work that the lock guards
                lock.release()
        except Exception:
            os.write(1, _RAISED)


if __name__ == "__main__":
    _loop(*sys.argv[1:])
