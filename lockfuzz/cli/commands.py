"""Implements each subcommand of `lockfuzz`. Each public function takes parsed arguments and returns the exit status."""

import secrets
import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lockfuzz.api import prepare_replay, replay_with
from lockfuzz.campaign import requests
from lockfuzz.campaign.parallel import note_unused_acceptances, run_check, run_request
from lockfuzz.cli.generate import adapter_source, regression_test_source
from lockfuzz.cli.starters import STARTERS
from lockfuzz.cli.terminal import ProgressLine, complain, say, show_result, width
from lockfuzz.cli.withheld import Withheld
from lockfuzz.config.options import Options
from lockfuzz.config.planning import plan_check, plan_checks, plan_entry
from lockfuzz.config.pyproject import Config, load_config, reports_folder
from lockfuzz.data.errors import CannotDrive, UsageError
from lockfuzz.data.flags import flags_to_show
from lockfuzz.data.results import Result, replay_text, verdict_text
from lockfuzz.data.settings import Plan
from lockfuzz.data.target import Recipe, Traits
from lockfuzz.data.verdict import EXIT_STATUS, not_tried, verdict_of, with_doubt
from lockfuzz.data.words import count, for_a_shell
from lockfuzz.hazards import HAZARDS
from lockfuzz.oracle.invariants import INVARIANTS
from lockfuzz.report.files import slug
from lockfuzz.report.folder import RunFolder, new_run
from lockfuzz.report.memory import Memory, prune, recall
from lockfuzz.report.merging import merge_runs
from lockfuzz.targets import BUNDLED

WRONG_USAGE = 2


def check(targets: list[str], given: Options, *, only_races: bool = False, verbose: bool = False) -> int:
    """A target that cannot be run is reported, and the remaining targets are still checked."""
    config = load_config()
    given = given.for_a_run(config.options, fresh_seed=secrets.randbelow(2**31))
    plans = _plans(targets, given, config, only_races=only_races)
    reports, profile, seed = Path(given["reports"]), given["profile"], given["seed"]
    memory = recall(reports, seed, with_examples=profile == "nightly")
    folder = RunFolder(reports, replace(new_run(seed, profile, given["shard"]), examples_from=memory.examples_from))
    shards = "".join(f", shard {shard}" for shard in folder.run.shards)
    say(f"lockfuzz: seed {seed}, {profile} profile, {count(plans[0].jobs, 'job')}{shards}")
    # The report first lists every target as "not tried", so that a run that is stopped early never looks like a pass.
    folder.run = replace(folder.run, targets=tuple(not_tried(plan.target.name) for plan in plans))
    unusable = 0
    try:
        for plan in plans:
            settings = memory.into(plan.settings, plan.target.name, nightly=profile == "nightly")
            try:
                _check_one(replace(plan, settings=settings), memory, folder, verbose=verbose)
            except UsageError as error:
                complain(error)
                unusable += 1
                so_far = next(each for each in folder.run.targets if each.target == plan.target.name)
                folder.record(with_doubt(replace(so_far, doubts=()), str(error)))
    finally:
        # Another interruption must not keep the report from being written.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        if unusable == len(plans) and not folder.is_written:
            folder.discard()
        else:
            _finish(folder)
    return WRONG_USAGE if unusable else EXIT_STATUS[verdict_of(folder.run)]


def _plans(targets: list[str], given: Options, config: Config, *, only_races: bool) -> list[Plan]:
    """Plans the checks of what the command line names or, if it names nothing, of the targets in pyproject.toml."""
    plain = Options(given, command=None, driver=None)
    wanted: list[tuple[str | None, Options]] = [(name, plain) for name in dict.fromkeys(targets)]
    wanted += [(None, Options(plain, **{name: each})) for name, each in given.only("command", "driver", "race").items()]
    if wanted:
        return [plan for name, options in wanted for plan in plan_checks(name, options, config)]
    if entries := [entry for entry in config.targets if "race" in entry.options or not only_races]:
        return [plan_entry(entry, given, config) for entry in entries]
    raise UsageError(
        "name an operation, as in `lockfuzz race app.py:update` or `lockfuzz race --command 'tool add {path}'`."
        if only_races
        else "name a target, as in `lockfuzz check lease`, or list targets under [tool.lockfuzz] in pyproject.toml."
    )


def _check_one(plan: Plan, memory: Memory, folder: RunFolder, *, verbose: bool) -> None:
    """Checks one target, shows its progress and its result, and saves each finding as soon as it is confirmed."""
    progress = ProgressLine(plan.settings)
    latest = recorded = None

    def on_progress(result: Result) -> None:
        nonlocal latest, recorded
        progress.show(result)
        # The report must be right if this process is killed before the check ends.
        latest = with_doubt(memory.label(result), "The run was interrupted.")
        if latest.findings != recorded:
            recorded = latest.findings
            _store(latest, folder)

    try:
        latest = note_unused_acceptances(memory.label(run_check(plan, on_progress=on_progress)), plan.settings)
    finally:
        if latest:
            _store(latest, folder)
            show_result(latest, folder, flags_to_show(plan.target, plan.workspace.working_folder), verbose=verbose)


def _store(result: Result, folder: RunFolder) -> None:
    folder.record(result)
    with suppress(UsageError):  # A full disk must not keep the result from being shown. `_finish` reports it.
        folder.write()


def _finish(folder: RunFolder) -> None:
    for result in folder.run.targets:
        if result == not_tried(result.target):
            say(verdict_text(result), result.verdict)
    folder.finish()
    say(f"\nReport: {folder.shown('index.html')}")


def replay(path: str, target: str | None, given: Options, *, detailed: bool) -> int:
    outcome = replay_with(*prepare_replay(path, target, given))
    text = replay_text(outcome, detailed=detailed, width=width())
    say(text, outcome.finding.kind if outcome.verdict == "failed" else "")
    return EXIT_STATUS[outcome.verdict]


def export(path: str, target: str | None, given: Options, output: str | None) -> int:
    finding, plan = prepare_replay(path, target, given)
    name = "_".join((slug(finding.target), finding.invariant, *finding.hazards)).replace("-", "_").lower()
    file = Path(output or f"test_{name}.py")
    withheld = Withheld(plan.target.env)
    source = regression_test_source(finding, plan, file, withheld)
    return _create(file, source, f"Run it with: pytest {file}", *withheld.instructions())


def init(target: str, given: Options, output: str | None) -> int:
    """Writes an adapter for a Python lock. If no way to call the lock works, writes a guess and returns status 2."""
    plan, path = plan_check(target, given, load_config()), Path(output or "lockfuzz_adapter.py")
    if target in BUNDLED:
        raise UsageError(f"{target} is bundled, and needs no adapter.")
    withheld = Withheld(plan.target.env)
    check = for_a_shell("lockfuzz", "check", f"{path}:Adapter")
    try:
        learned = run_request(requests.learn, plan)
    except CannotDrive as error:
        complain(error.tried)
        guess = adapter_source(plan.target, Recipe(), Traits(), False, path, withheld)
        _create(path, guess, f"It is only a guess. Edit it, then: {check}")
        return WRONG_USAGE
    source = adapter_source(plan.target, *learned, path, withheld)
    return _create(path, source, f"Check it with: {check}", *withheld.instructions())


def init_a_driver(language: str, output: str | None) -> int:
    starter = STARTERS[language]
    path = Path(output or starter.file)
    return _create(path, starter.source(path), f"Put your lock in its calls. Check it with: {starter.commands(path)}")


def _create(path: Path, source: str, *next_steps: str) -> int:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(source)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}. Choose another with --output.") from None
    say(f"Wrote {path}. " + "\n".join(next_steps))
    return 0


def merge(folders: list[str], reports: str | None, *, verbose: bool) -> int:
    run = merge_runs([Path(folder) for folder in folders])
    folder = RunFolder(Path(reports_folder(reports)), run)
    try:
        folder.finish()
    finally:
        for result in run.targets:
            show_result(result, folder, verbose=verbose)
    say(f"\nReport: {folder.shown('index.html')}")
    return EXIT_STATUS[verdict_of(run)]


def remove_old_runs(reports: str | None, keep: int) -> int:
    if keep < 1:
        raise UsageError("--keep must be at least 1.")
    say(f"Removed {count(prune(Path(reports_folder(reports)), keep), 'run')}.")
    return 0


def list_all() -> int:
    def section(title: str, rows: dict[str, str]) -> str:
        return "\n".join([title, *(f"  {name:<29}{text}" for name, text in rows.items())])

    targets = {name: each.summary + (f" [{each.extra}]" if each.extra else "") for name, each in BUNDLED.items()}
    hazards = {name: hazard.summary for name, hazard in HAZARDS.items()}
    invariants = {name: invariant.summary for name, invariant in INVARIANTS.items()}
    say("\n\n".join([section("Targets", targets), section("Hazards", hazards), section("Invariants", invariants)]))
    return 0
