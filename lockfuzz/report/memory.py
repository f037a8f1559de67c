"""Reads the findings and saved examples of earlier runs for the next run to use, and deletes old runs."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from lockfuzz.data.errors import UsageError
from lockfuzz.data.finding import Finding
from lockfuzz.data.results import Result, Run
from lockfuzz.data.settings import Settings
from lockfuzz.report.examples import load_examples
from lockfuzz.report.files import read_run

_RUN_NAME = re.compile(r"\d{8}-\d{6}-\d{6}-[0-9a-f]{4}")
_RUNS_TO_LOOK_BACK = 20


@dataclass(frozen=True)
class Memory:
    """Holds the findings and saved examples of earlier runs, each keyed by the name of the target."""

    findings: dict[str, tuple[Finding, ...]] = field(default_factory=dict)
    examples: dict[str, tuple[str, ...]] = field(default_factory=dict)
    examples_from: str = ""  # The name of a run's folder.

    def label(self, result: Result) -> Result:
        """Marks each finding as "known" or "new". The mark changes no verdict: a known bug still fails the run."""
        earlier = self.findings.get(result.target, ())

        def status(finding: Finding) -> str:
            return "known" if any(each.stands_for(finding) for each in earlier) else "new"

        return replace(result, findings=tuple(replace(each, status=status(each)) for each in result.findings))

    def into(self, settings: Settings, target: str, *, nightly: bool) -> Settings:
        """Returns the settings plus the target's earlier findings and, for a nightly run, its saved examples."""
        earlier = settings.earlier + self.findings.get(target, ())
        return replace(settings, earlier=earlier, examples=self.examples.get(target, ()) if nightly else None)


def run_folders(reports: Path) -> list[Path]:
    """Returns the folders of the runs in a reports folder, the newest first."""
    with suppress(OSError):
        folders = (path for path in reports.iterdir() if _RUN_NAME.fullmatch(path.name) and not path.is_symlink())
        return sorted((path for path in folders if (path / "summary.json").is_file()), reverse=True)
    return []


def recall(reports: Path, seed: int, *, with_examples: bool) -> Memory:
    runs = list(_readable_runs(reports))
    findings: dict[str, dict[object, Finding]] = {}
    looked_for: dict[str, list[set[str]]] = {}
    for _, run in runs:
        for result in run.targets:
            kept, newer = findings.setdefault(result.target, {}), looked_for.setdefault(result.target, [])
            for finding in result.findings:
                # An old finding is dropped if a newer run tried all of its hazards and ended without any doubt.
                if not any(set(finding.hazards) <= tried for tried in newer):
                    kept.setdefault((finding.key, finding.place), replace(finding, history=(), labels=()))
            if result.schedules and not result.doubts:
                newer.append(set(result.tried))
    memory = Memory({target: tuple(kept.values()) for target, kept in findings.items()})
    if not with_examples:
        return memory
    # A run with the seed of an earlier nightly run must start from the same saved examples as that run did, or it
    # would not repeat that run.
    repeated = next((run for _, run in runs if run.seed == seed and run.profile == "nightly"), None)
    newest = next((path.name for path, _ in runs if (path / "examples").is_dir()), "")
    source = repeated.examples_from if repeated else newest
    if not _RUN_NAME.fullmatch(source):
        return memory
    return replace(
        memory, examples={name: load_examples(reports / source, name) for name in findings}, examples_from=source
    )


def _readable_runs(reports: Path) -> Iterator[tuple[Path, Run]]:
    for path in run_folders(reports)[:_RUNS_TO_LOOK_BACK]:
        with suppress(UsageError):  # A damaged old run is skipped, so that it cannot stop the current run.
            yield path, read_run(path)


def prune(reports: Path, keep: int) -> int:
    """Removes all runs but the newest `keep` and the target of `latest`, and nothing else. Returns how many."""
    latest = (reports / "latest").resolve()
    old = [path for path in run_folders(reports)[keep:] if path.resolve() != latest]
    for path in old:
        try:
            shutil.rmtree(path)
        except OSError as error:
            raise UsageError(f"cannot remove {path}: {error.strerror}.") from None
    return len(old)
