"""Runs an ordinary stress test on a lock, for comparison with lockfuzz's search.

Three processes acquire and release in a loop, and one of them is killed every half second. A holder also takes a flock
on a separate witness file, which the kernel frees when the holder is killed. If a holder cannot get that flock, two
processes hold the lock at once.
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
_STUCK_AFTER = 10.0  # The lock counts as stuck when nobody has acquired it for this many seconds.
# A process writes one of these bytes to its output when it acquires, meets a second holder, or gets an exception.
_WON, _OVERLAP, _RAISED = b"w", b"o", b"r"
# This maps each invariant to the byte that shows that it broke.
_SIGNS = {"one-holder": _OVERLAP, "last-release": _OVERLAP, "clean-calls": _RAISED}


def stress(bug: Bug, budget: float) -> str:
    """Runs the stress loop on a bug's broken version. Returns the time until the bug's invariant broke, or "no".

    The invariant may break for another reason than this bug.
    """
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
        has_ever_won = False
        began = last_win = last_kill = time.monotonic()
        try:
            while (now := time.monotonic()) - began < budget:
                signs = os.read(reader, 65536) if select.select([reader], [], [], 0.1)[0] else b""
                if _WON in signs:
                    last_win, has_ever_won = now, True
                is_stuck = now - last_win > _STUCK_AFTER
                if is_stuck and not has_ever_won:
                    raise RuntimeError(f"No process of the stress loop ever acquired {bug.target}.")
                is_broken = is_stuck if bug.invariant == "frees-up" else _SIGNS[bug.invariant] in signs
                if is_broken:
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
    """Acquires and releases the lock for ever. Each process of the stress test runs this function."""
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
        "operations": [],
        "is_a_driver": False,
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
                    time.sleep(0.0005)  # This sleep stands for the work that the lock guards.
                lock.release()
        except Exception:
            os.write(1, _RAISED)


if __name__ == "__main__":
    _loop(*sys.argv[1:])
