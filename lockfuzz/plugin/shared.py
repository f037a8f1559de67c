"""The one run that a pytest session's campaigns share: its options, its memory, and the report at its end."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from lockfuzz.config.options import Options, options_from
from lockfuzz.config.pyproject import Config, read_config
from lockfuzz.data.codec import from_text, to_text
from lockfuzz.data.errors import UsageError
from lockfuzz.data.results import Result, verdict_text
from lockfuzz.data.verdict import with_doubt
from lockfuzz.report.folder import RunFolder, new_run
from lockfuzz.report.memory import Memory, recall
from lockfuzz.report.merging import merge_by_target


class SharedRun:
    def __init__(self, config: pytest.Config, told: dict[str, Any]) -> None:
        """`told` is what the controlling process hands to every xdist worker."""
        self.config = config
        self.told = told

    def project(self) -> Config:
        path = self.config.rootpath / "pyproject.toml"
        return read_config(path) if path.is_file() else Config(self.config.rootpath)

    def options(self) -> Options:
        """With the profile and the seed settled, the same in every worker."""
        names = "profile", "seed", "budget", "shard", "reports"
        given = options_from(**{name: self.config.getoption(f"lockfuzz_{name}") for name in names})
        options = given.over(self.project().options)
        if options.seed is None and options.profile == "nightly":
            options = replace(options, seed=self.told["fresh_seed"])
        reports = options.reports or str(self.config.rootpath / "reports")
        return replace(given, seed=options.with_seed().seed, profile=options.profile or "quick", reports=reports)

    def remember(self) -> None:
        with suppress(UsageError):  # each campaign will say what is wrong
            options = self.options()
            memory = recall(Path(options.reports or ""), options.seed or 0, with_examples=options.profile == "nightly")
            self.told["memory"] = to_text(memory)

    @cached_property
    def memory(self) -> Memory:
        if "memory" not in self.told and not hasattr(self.config, "workerinput"):
            self.remember()
        return from_text(Memory, self.told.get("memory", "{}"))

    def write(self, carried: list[str], lost: list[tuple[str, str]], *, has_campaigns: bool) -> tuple[list[str], bool]:
        """Return the lines for the terminal, and whether the report was written.

        `lost` has a target for each campaign without a result, and what became of it if it had begun.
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
            run = replace(
                new_run(options.seed or 0, options.profile or "", options.shard),
                examples_from=memory.examples_from,
                targets=tuple(map(memory.label, merged)),
            )
            folder = RunFolder(Path(options.reports or ""), run)
            folder.finish()
        except UsageError as error:
            return [*lines, f"No report was written: {error}"], False
        if has_campaigns:  # A LockMachine is repeated as any Hypothesis test is, and not by these options.
            lines.append(f"To repeat these campaigns: {_flags_for(options)}")
        return [*lines, f"Report: {folder.shown('index.html')}"], True


def _flags_for(options: Options) -> str:
    flags = f"--lockfuzz-profile {options.profile} --lockfuzz-seed {options.seed}"
    if options.shard:
        flags += f" --lockfuzz-shard {options.shard[0]}/{options.shard[1]}"
    return f"{flags} --lockfuzz-budget {options.budget:g}" if options.budget else flags
