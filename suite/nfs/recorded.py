"""Loads the recorded answers of a real kernel. Run as a program, it stores new answers from a log of `.ci/nfs`."""

import json
import re
import sys
from pathlib import Path

FILE = Path(__file__).with_name("answers.json")


def load():
    """Returns the recorded answers, keyed by the name of the script and then by the kind of mount."""
    return json.loads(FILE.read_text())["answers"] if FILE.exists() else {}


def store(log):
    from scripts import SCRIPTS

    answers = load()
    for name, mount, lines in map(json.loads, re.findall(r"answers (\[.*\])", log)):
        answers.setdefault(name, {})[mount] = lines
    kept = {
        name: {mount: answers[name][mount] for mount in SCRIPTS[name].mounts} for name in SCRIPTS if name in answers
    }
    kernel = re.search(r"all scripts have run on (\S+)", log)[1]
    FILE.write_text(json.dumps({"kernel": kernel, "answers": kept}, indent=1) + "\n")


if __name__ == "__main__":
    store(Path(sys.argv[1]).read_text(errors="replace"))
