"""Joins all the lockfuzz tests of a pytest session into one run, with one set of options and one report."""

import zlib
from collections import Counter
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from lockfuzz.config.options import Options, options_from
from lockfuzz.config.pyproject import Config, read_config
from lockfuzz.data.codec import from_text, to_text
from lockfuzz.data.errors import UsageError
from lockfuzz.data.names import run_name
from lockfuzz.data.results import RANDOM, Result, verdict_text
from lockfuzz.data.verdict import with_doubt
from lockfuzz.data.words import count
from lockfuzz.report.folder import RunFolder, new_run
from lockfuzz.report.memory import Memory, recall
from lockfuzz.report.merging import merge_by_target


class SharedRun:
    def __init__(self, config: pytest.Config, session_data: dict[str, Any]) -> None:
        self.config = config
        self.session_data = session_data  # The controlling process sends it to every xdist worker.
        self.name = run_name(session_data["started"], session_data["fresh_seed"])

    def project(self) -> Config:
        path = self.config.rootpath / "pyproject.toml"
        return read_config(path) if path.is_file() else Config(self.config.rootpath)

    def options(self) -> Options:
        """Returns pytest's --lockfuzz-* options, which are the same in every xdist worker, even a nightly's seed."""
        names = "profile", "seed", "budget", "shard", "reports"
        given = options_from(**{name: self.config.getoption(f"lockfuzz_{name}") for name in names})
        if "seed" not in given and (seed := self.config.getoption("--hypothesis-seed", None)) is not None:
            given["seed"] = int(seed) if seed.isdecimal() else zlib.crc32(seed.encode())
        usual_reports = str(self.config.rootpath / "reports")
        return given.for_a_run(self.project().options, self.session_data["fresh_seed"], usual_reports)

    def remember(self) -> None:
        """Loads the findings of earlier runs from their reports into `session_data`, which xdist workers are sent."""
        with suppress(UsageError):  # An invalid option is ignored here, because each test reports it when it runs.
            options = self.options()
            memory = recall(Path(options["reports"]), options["seed"], with_examples=options["profile"] == "nightly")
            self.session_data["memory"] = to_text(memory)

    @cached_property
    def memory(self) -> Memory:
        """An xdist worker does not read the reports itself. It uses what the controlling process has sent."""
        if "memory" not in self.session_data and not hasattr(self.config, "workerinput"):
            self.remember()
        return from_text(Memory, self.session_data.get("memory", "{}"))

    def write(self, carried: list[str], lost: list[tuple[str, str]], *, has_campaigns: bool) -> tuple[list[str], bool]:
        """Writes the session's report. Returns the lines for the terminal, and whether the report could be written.

        `carried` has the tests' results, each encoded as JSON. `lost` lists the tests that gave no result, as pairs of
        the target's name and an explanation. The explanation is empty if the test never started.
        """
        results = [from_text(Result, each) for each in carried]
        for target, fate in lost:
            doubt = fate or "Not tried: pytest ended before it came to one of this target's campaigns."
            results.append(with_doubt(Result(target=target, verdict=""), doubt))
        results.sort(key=lambda result: result.target)
        merged = merge_by_target(results, side_by_side=False)
        lines = [verdict_text(result) for result in merged]
        try:
            options, memory = self.options(), self.memory
            labelled = map(memory.label, merged)
            run = new_run(options["seed"], options["profile"], options["shard"], memory.examples_from, labelled)
            folder = RunFolder(Path(options["reports"]), run, self.name)
            folder.finish()
        except UsageError as error:
            return [*lines, f"No report was written: {error}"], False
        if has_campaigns:  # A LockMachine is repeated like any other Hypothesis test.
            lines.append(f"To repeat these campaigns: {_flags_for(options)}")
        return [*lines, f"Report: {folder.page}"], True


def statistics_of(test: str, carried: list[str]) -> str:
    """Stands in for Hypothesis's own statistics, which stay in the process that has run the campaign."""
    results = [from_text(Result, each) for each in carried]
    rules = sum((Counter(each.exercised.rules) for each in results), Counter[str]())
    examples, runs = sum(each.spent.get(RANDOM, 0) for each in results), sum(each.schedules for each in results)
    lines = [
        f"  - {count(examples, 'example')} of {count(rules.total(), 'step')} in all, among {count(runs, 'real run')}"
    ]
    lines += [f"    * {number / rules.total():.2%}, {rule}" for rule, number in rules.most_common()]
    return "\n".join([f"{test}:", "", *lines, ""])


def _flags_for(options: Options) -> str:
    flags = f"--lockfuzz-profile {options['profile']} --lockfuzz-seed {options['seed']}"
    if shard := options["shard"]:
        flags += f" --lockfuzz-shard {shard[0]}/{shard[1]}"
    return f"{flags} --lockfuzz-budget {options['budget']:g}" if "budget" in options else flags
