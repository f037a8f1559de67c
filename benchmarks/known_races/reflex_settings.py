"""Races updates of one of reflex's JSON files."""

import json
from pathlib import Path

from reflex.utils.path_ops import update_json_file


def prepare(path):
    Path(path, "reflex.json").write_text("{}")


def operation(path, worker):
    update_json_file(f"{path}/reflex.json", {worker: True})


def observe(path):
    return json.loads(Path(path, "reflex.json").read_text())
