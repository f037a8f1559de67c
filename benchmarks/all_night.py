"""Runs one long check, and prints its peak use of memory, descriptors, processes and disk in each tenth of the run.

python benchmarks/all_night.py [--minutes 30] [--schedules N] [--target lease-anchored]
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from lockfuzz.world.kernel import procfs

_SECONDS_BETWEEN_SAMPLES = 2
_COLUMNS = "Minute", "Schedules", "Controller, MB", "With supervisors, MB", "Descriptors", "Processes", "Disk, kB"


def megabytes(pid: int) -> float:
    found = re.search(r"VmRSS:\s*(\d+)", procfs.read(f"/proc/{pid}/status"))
    return int(found[1]) / 1024 if found else 0


def kilobytes_in(folder: Path) -> float:
    total = 0
    with suppress(OSError):  # The workers may delete files and folders during the scan.
        for path in folder.rglob("*"):
            with suppress(OSError):
                total += path.lstat().st_size
    return total / 1024


def sample(controller: int, folder: Path) -> list[float]:
    """Returns the current figures for the table's last five columns. `controller` is the PID of `lockfuzz check`."""
    lasting = [controller, *procfs.children(controller)]
    descriptors = sum(map(procfs.descriptor_count, lasting))
    processes = len(procfs.family(controller))
    return [megabytes(controller), sum(map(megabytes, lasting)), descriptors, processes, kilobytes_in(folder)]


def schedules_by(seconds: float, output: str) -> float:
    """Estimates how many schedules had run after `seconds`, from the rate in the progress line nearest to that time."""
    lines = re.findall(r"([\d,]+) schedules in ([\d.]+) s", output)
    count, at = min(lines, key=lambda line: abs(float(line[1]) - seconds))
    return int(count.replace(",", "")) * seconds / float(at)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--schedules", type=int, help="stop after this many schedules, unless the time runs out first")
    parser.add_argument("--target", default="lease-anchored")
    arguments = parser.parse_args()
    limits = ["--budget", str(60 * arguments.minutes)]
    limits += ["--schedules", str(arguments.schedules)] if arguments.schedules else []
    samples: dict[float, list[float]] = {}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        folders = ["--dir", folder, "--reports", f"{folder}/reports"]
        command = [sys.executable, "-m", "lockfuzz", "check", arguments.target, *limits, *folders]
        run, began = subprocess.Popen([*command, "--profile", "nightly"], stdout=log), time.monotonic()
        while run.poll() is None:
            samples[time.monotonic() - began] = sample(run.pid, Path(folder))
            time.sleep(_SECONDS_BETWEEN_SAMPLES)
        log.seek(0)
        output = log.read()
        summary = Path(folder, "reports/latest/summary.md").read_text()
    print(f"| {' | '.join(_COLUMNS)} |\n{'| --- ' * len(_COLUMNS)}|")
    tenth = max(samples) / 10
    for seconds in (tenth * number for number in range(1, 11)):
        within = [figures for at, figures in samples.items() if seconds - tenth <= at <= seconds]
        cells = [seconds / 60, schedules_by(seconds, output), *map(max, zip(*within, strict=True))]
        print(f"| {' | '.join(f'{cell:,.0f}' for cell in cells)} |")
    print(f"\n{output.splitlines()[0]}\n\n{summary}")


if __name__ == "__main__":
    main()
