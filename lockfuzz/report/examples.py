"""Stores the schedules that the next nightly run starts from, in a Hypothesis database with one key for each target."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hypothesis.database import ExampleDatabase


def _database(run: Path) -> "ExampleDatabase":
    from hypothesis.database import DirectoryBasedExampleDatabase

    return DirectoryBasedExampleDatabase(run / "examples")


def save_examples(run: Path, target: str, examples: Sequence[str]) -> None:
    if examples:
        database = _database(run)
        for example in examples:
            database.save(os.fsencode(target), example.encode())


def load_examples(run: Path, target: str) -> tuple[str, ...]:
    if not (run / "examples").is_dir():
        return ()
    return tuple(sorted(value.decode(errors="replace") for value in _database(run).fetch(os.fsencode(target))))
