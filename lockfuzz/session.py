"""A pytest session's side of a run: its options, its memory, and the one report at its end."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from .api import options_from
from .codec import decode, encode
from .config import Config, read_config
from .errors import UsageError
from .memory import Memory, recall
from .merging import merge_by_target
from .options import Options, parse_shard
from .plugin import SESSION
from .report.folder import RunFolder, new_run
from .report.text import verdict_text
from .results import Result
from .verdict import with_doubt

_MEMORY = pytest.StashKey[Memory]()


def project(config: pytest.Config) -> Config:
    path = config.rootpath / "pyproject.toml"
    return read_config(path) if path.is_file() else Config(config.rootpath)


def session_options(config: pytest.Config) -> Options:
    """With the profile and the seed settled, the same in every worker."""
    shard = config.getoption("lockfuzz_shard")
    said = {name: config.getoption(f"lockfuzz_{name}") for name in ("profile", "seed", "budget", "reports")}
    given = options_from(**said, shard=parse_shard(shard) if shard else None)
    options = given.over(project(config).options)
    if options.seed is None and options.profile == "nightly":
        options = replace(options, seed=config.stash[SESSION]["fresh_seed"])
    reports = options.reports or str(config.rootpath / "reports")
    return replace(given, seed=options.with_seed().seed, profile=options.profile or "quick", reports=reports)


def remember(config: pytest.Config) -> None:
    with suppress(UsageError):  # each campaign will say what is wrong
        options = session_options(config)
        memory = recall(Path(options.reports or ""), options.seed or 0, with_examples=options.profile == "nightly")
        config.stash[SESSION]["memory"] = encode(memory)


def session_memory(config: pytest.Config) -> Memory:
    if _MEMORY not in config.stash:
        if "memory" not in config.stash[SESSION] and not hasattr(config, "workerinput"):
            remember(config)
        config.stash[_MEMORY] = decode(Memory, config.stash[SESSION].get("memory", {}))
    return config.stash[_MEMORY]


def write_run(config: pytest.Config, carried: list[dict[str, Any]], lost: dict[str, str]) -> tuple[list[str], bool]:
    """Return the lines for the terminal, and whether the report was written."""
    results = [decode(Result, each) for each in carried]
    for test, target in lost.items():
        results.append(with_doubt(Result(target=target, verdict=""), f"The campaign {test} did not finish."))
    results.sort(key=lambda result: result.target)
    try:
        options, memory = session_options(config), session_memory(config)
        run = replace(
            new_run(options.seed or 0, options.profile or "", options.shard), examples_from=memory.examples_from
        )
        run = replace(run, targets=tuple(map(memory.label, merge_by_target(results, side_by_side=False))))
        folder = RunFolder(Path(options.reports or ""), run)
        folder.finish()
    except UsageError as error:
        return [f"No report was written: {error}"], False
    again = f"To repeat this search: --lockfuzz-profile {run.profile} --lockfuzz-seed {run.seed}"
    return [*map(verdict_text, run.targets), again, f"Report: {folder.shown('index.html')}"], True
