"""Runs the commands of docs/tutorial.md and docs/races.md as they are written, and checks what they print."""

import os
import re
import subprocess
import sys

import pytest
from helpers import SUITE

_BLOCK = re.compile(r"(?ms)^```(python|console)\n(.*?)^```$")
_COMMAND = re.compile(r"(?ms)^\$ ([^\n]*)\n(.*?)(?=^\$ |\Z)")


@pytest.mark.slow
@pytest.mark.parametrize(("page", "expected"), [("tutorial", [1, 0, 1, 0, 0, 0]), ("races", [1, 0])])
def test_each_command_prints_what_the_page_shows(page, expected, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    statuses = []
    for kind, text in _BLOCK.findall((SUITE.parent / f"docs/{page}.md").read_text()):
        if kind == "python" and text.startswith("# "):
            (tmp_path / text.split()[1]).write_text(text)
        for command, shown in _COMMAND.findall(text):
            words = [sys.executable, "-m", *command.split()]
            done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert "Traceback" not in done.stdout + done.stderr, done.stdout + done.stderr
            assert [line for line in shown.splitlines() if line not in done.stdout] == [], done.stdout + done.stderr
            statuses.append(done.returncode)
    assert statuses == expected
