"""Measures how much slower a program starts as a traced worker than by itself. `speed.py` prints the results."""

import shlex
import subprocess
import time
from pathlib import Path
from statistics import median

from known_bugs import install_from_npm

from lockfuzz.campaign.fixture import Fixture
from lockfuzz.campaign.parallel import run_request
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.history import Action

_PAIRS = 25  # Each program is timed this many times by itself, and as many times as a worker.
_SMALL_JAVA_PROGRAM = """
import java.nio.channels.FileChannel;
import java.nio.file.*;

public class Small {
    public static void main(String[] arguments) throws Exception {
        try (var file = FileChannel.open(Path.of("lock"), StandardOpenOption.CREATE, StandardOpenOption.WRITE)) {
            file.lock();
        }
    }
}
"""


def commands(folder: Path) -> dict[str, str]:
    """Builds or installs the programs to time, and returns the shell command of each by its name."""
    (folder / "Small.java").write_text(_SMALL_JAVA_PROGRAM)
    subprocess.run(["javac", folder / "Small.java"], check=True)
    modules = install_from_npm("node-pg-migrate@5.10.0", "pg@8") / "node_modules"
    return {
        "node-pg-migrate": shlex.join(["node", str(modules / ".bin/node-pg-migrate"), "--version"]),
        "a small Java program": shlex.join(["java", "-cp", str(folder), "Small"]),
    }


def seconds_to_start(command: str, folder: Path) -> tuple[float, float]:
    """Returns the median seconds that a command takes by itself, and as the only operation of a schedule.

    The two kinds of run alternate, so that a drift in the machine's speed affects both alike.
    """
    plan = plan_check(None, options_from(race=[command]), Config())
    return run_request(_time_both, plan, command, folder)


def _time_both(fixture: Fixture, report: object, command: str, folder: Path) -> tuple[float, float]:
    plain, traced = [], []
    for _ in range(_PAIRS):
        began = time.monotonic()
        subprocess.run(command, shell=True, cwd=folder, stdout=subprocess.DEVNULL, check=True)
        plain.append(time.monotonic() - began)
        began = time.monotonic()
        with fixture.executor.trial(judged=False) as trial:
            trial.step(Action("work", "A"))
        traced.append(time.monotonic() - began)
        assert [reply.result for reply in trial.history[-1].replies] == ["exits with 0"], trial.history
    return median(plain), median(traced)
