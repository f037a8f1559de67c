"""Unpacks the latest release, so that a benchmark can run it beside the present code."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "629ecfe"


def unpacked_in(folder: Path) -> Path:
    """Returns a folder to put on PYTHONPATH."""
    (source := folder / RELEASE).mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=source, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", source, ROOT / "lockfuzz"], check=True)
    return source
