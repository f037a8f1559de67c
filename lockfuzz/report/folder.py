"""Writes one run's folder under `reports/`, and keeps that folder consistent and up to date while the run goes on."""

import os
import platform
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from lockfuzz.data.errors import UsageError
from lockfuzz.data.finding import Finding
from lockfuzz.data.names import run_name
from lockfuzz.data.results import Result, Run
from lockfuzz.report.examples import save_examples
from lockfuzz.report.files import as_json, file_of, finding_data, summary_data, write_atomically
from lockfuzz.report.junit import junit_xml
from lockfuzz.report.markdown import finding_markdown, run_markdown
from lockfuzz.report.page import page_html


def new_run(
    seed: int,
    profile: str,
    shard: tuple[int, int] | None = None,
    examples_from: str = "",
    results: Iterable[Result] = (),
) -> Run:
    return Run(
        seed=seed,
        profile=profile,
        shards=(f"{shard[0]}/{shard[1]}",) if shard else (),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        examples_from=examples_from,
        targets=tuple(results),
        kernel=f"Linux {platform.release()} {platform.machine()}",
        python=platform.python_version(),
    )


class RunFolder:
    def __init__(self, reports: Path, run: Run, name: str = "") -> None:
        self.run = run
        self.path = reports / (name or run_name())
        self._written: dict[str, Finding] = {}
        self.is_written = False
        try:
            (self.path / "findings").mkdir(parents=True)
        except OSError as error:
            raise UsageError(
                f"cannot write to the reports folder {reports}: {error.strerror}. Try --reports."
            ) from None
        latest = reports / "latest"
        if latest.exists() and not latest.is_symlink():
            self.discard()
            raise UsageError(
                f"{latest} is in the way: it should be a symlink to the latest run. Move it, or try --reports."
            )

    @property
    def page(self) -> str:
        """The path to print for the run's HTML page. It goes through `latest` if that link points to this run."""
        latest = self.path.parent / "latest"
        return from_here((latest if latest.resolve() == self.path.resolve() else self.path) / "index.html")

    def record(self, result: Result) -> None:
        """Replaces the target's earlier result, and writes nothing."""
        results = {each.target: each for each in self.run.targets} | {result.target: result}
        self.run = replace(self.run, targets=tuple(results.values()))

    def write(self) -> None:
        """The findings are written first, so that the summary never names a file that does not exist."""
        current = set()
        for finding in (finding for result in self.run.targets for finding in result.findings):
            path = self.path / file_of(finding)
            current.add(path.name)
            if self._written.get(path.name) != finding:
                write_atomically(path, as_json(finding_data(finding)))
                write_atomically(path.with_suffix(".md"), finding_markdown(finding))
                self._written[path.name] = finding
        write_atomically(self.path / "summary.json", as_json(summary_data(self.run)))
        # Delete the files of findings that another finding has explained or replaced since they were written.
        for name in self._written.keys() - current:
            del self._written[name]
            for suffix in (".json", ".md"):
                (self.path / "findings" / name).with_suffix(suffix).unlink(missing_ok=True)
        if not self.is_written:
            self.is_written = True
            link = self.path / ".latest"
            with suppress(OSError):  # Some file systems have no symlinks.
                link.symlink_to(self.path.name)
                link.replace(self.path.parent / "latest")

    def finish(self) -> None:
        self.write()
        write_atomically(self.path / "summary.md", run_markdown(self.run))
        write_atomically(self.path / "junit.xml", junit_xml(self.run))
        write_atomically(self.path / "index.html", page_html(self.run))
        for result in self.run.targets:
            save_examples(self.path, result.target, result._examples)

    def discard(self) -> None:
        """Removes the run's folder if nothing has been written to it, and otherwise does nothing."""
        with suppress(OSError):
            (self.path / "findings").rmdir()
            self.path.rmdir()


def from_here(path: Path) -> str:
    """Returns the path relative to the current folder if it lies inside that folder, and otherwise unchanged."""
    return os.path.relpath(path) if path.absolute().is_relative_to(Path.cwd()) else str(path)
