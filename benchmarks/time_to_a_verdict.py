"""Times the check of three sound locks, here and in another checkout, one after the other. Prints a Markdown table.

python benchmarks/time_to_a_verdict.py OTHER_CHECKOUT [--budget 120]
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_VERDICTS = {0: "passed", 1: "failed", 2: "refused", 3: "inconclusive"}


def timed(checkout: Path, arguments: list[str], folder: str) -> tuple[float, str]:
    subprocess.run([checkout / "dev", "true"], check=True)
    began = time.monotonic()
    done = subprocess.run([checkout / "dev", "lockfuzz", "check", *arguments], cwd=folder, capture_output=True)
    return time.monotonic() - began, _VERDICTS[done.returncode]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--budget", default="120")
    given = parser.parse_args()
    to_a_pass = ["--schedules", "1", "--until-bug", "--budget", given.budget]
    checks = {
        "`flock`, with no flag": ["flock"],
        "A fenced lease in SQLite": [f"{ROOT}/suite/locks/deep.py:FencedInSQLite", *to_a_pass],
        "A lease through a Java driver": ["--driver", "java -cp . LeaseDriver {path}", *to_a_pass],
    }
    print("| Lock | Here | There | Times sooner |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["javac", "-d", folder, ROOT / "benchmarks/LeaseDriver.java"], check=True)
        for name, arguments in checks.items():
            here, there = (timed(checkout, arguments, folder) for checkout in (ROOT, given.other.resolve()))
            cells = [f"{verdict} in {seconds:.1f} s" for seconds, verdict in (here, there)]
            print(f"| {name} | {' | '.join(cells)} | {there[0] / here[0]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
