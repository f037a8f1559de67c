"""Implements each subcommand of `lockfuzz`. Each public function takes parsed arguments and returns the exit status."""

import secrets
import signal
from argparse import Namespace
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
from lockfuzz.config.options import DECLARATIONS, Options, options_from
from lockfuzz.config.planning import plan_check, plan_checks, plan_entry
from lockfuzz.config.pyproject import Config, load_config, reports_folder
from lockfuzz.data.errors import CannotDrive, UsageError
from lockfuzz.data.finding import Finding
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


def _options(arguments: Namespace, **more: object) -> Options:
    return options_from(**{name: value for name, value in vars(arguments).items() if name in DECLARATIONS}, **more)


def check(arguments: Namespace) -> int:
    """Implements `check` and `race`. A target that cannot be run is reported, and the others are still checked."""
    is_a_race = arguments.name == "race"
    operations = [*arguments.targets, *arguments.commands] if is_a_race else []
    given, config = _options(arguments, race=operations or None), load_config()
    given = given.for_a_run(config.options, fresh_seed=secrets.randbelow(2**31))
    plans = _plans([] if is_a_race else arguments.targets, given, config, only_races=is_a_race)
    reports, profile, seed = Path(given["reports"]), given["profile"], given["seed"]
    memory = recall(reports, seed, with_examples=profile == "nightly")
    # The report first lists every target as "not tried", so that a run that is stopped early never looks like a pass.
    untried = [not_tried(plan.target.name) for plan in plans]
    folder = RunFolder(reports, new_run(seed, profile, given["shard"], memory.examples_from, untried))
    shards = "".join(f", shard {shard}" for shard in folder.run.shards)
    say(f"lockfuzz: seed {seed}, {profile} profile, {count(plans[0].jobs, 'job')}{shards}")
    unusable = 0
    try:
        for plan in plans:
            settings = memory.into(plan.settings, plan.target.name, nightly=profile == "nightly")
            try:
                _check_one(replace(plan, settings=settings), memory, folder, verbose=arguments.verbose)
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
    say(f"\nReport: {folder.page}")


def _to_replay(arguments: Namespace) -> tuple[Finding, Plan]:
    """Returns the finding of `replay` or `export`, and its plan. Several targets or commands are a race."""
    operations = [*arguments.targets, *arguments.commands]
    if len(operations) > 1:
        return prepare_replay(arguments.finding, None, _options(arguments, race=operations))
    given = _options(arguments, command=next(iter(arguments.commands), None))
    return prepare_replay(arguments.finding, next(iter(arguments.targets), None), given)


def replay(arguments: Namespace) -> int:
    outcome = replay_with(*_to_replay(arguments))
    text = replay_text(outcome, detailed=arguments.verbose, width=width())
    say(text, outcome.finding.kind if outcome.verdict == "failed" else "")
    return EXIT_STATUS[outcome.verdict]


def export(arguments: Namespace) -> int:
    finding, plan = _to_replay(arguments)
    name = "_".join((slug(finding.target), finding.invariant, *finding.hazards)).replace("-", "_").lower()
    file = Path(arguments.output or f"test_{name}.py")
    withheld = Withheld(plan.target.env)
    source = regression_test_source(finding, plan, file, withheld)
    return _create(file, source, f"Run it with: pytest {file}", *withheld.instructions())


def init(arguments: Namespace) -> int:
    """Writes a driver or an adapter. If no way to call a Python lock works, writes a guess and returns status 2."""
    target, given = arguments.target, _options(arguments)
    if starter := STARTERS.get(arguments.language):
        path = Path(arguments.output or starter.file)
        advice = f"Put your lock in its calls. Check it with: {starter.commands(path)}"
        return _create(path, starter.source(path), advice)
    plan, path = plan_check(target, given, load_config()), Path(arguments.output or "lockfuzz_adapter.py")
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


def _create(path: Path, source: str, *next_steps: str) -> int:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(source)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}. Choose another with --output.") from None
    say(f"Wrote {path}. " + "\n".join(next_steps))
    return 0


def merge(arguments: Namespace) -> int:
    run = merge_runs([Path(folder) for folder in arguments.folders])
    folder = RunFolder(Path(reports_folder(arguments.reports)), run)
    try:
        folder.finish()
    finally:
        for result in run.targets:
            show_result(result, folder, verbose=arguments.verbose)
    say(f"\nReport: {folder.page}")
    return EXIT_STATUS[verdict_of(run)]


def remove_old_runs(arguments: Namespace) -> int:
    if arguments.keep < 1:
        raise UsageError("--keep must be at least 1.")
    say(f"Removed {count(prune(Path(reports_folder(arguments.reports)), arguments.keep), 'run')}.")
    return 0


def list_all(_: Namespace) -> int:
    def section(title: str, rows: dict[str, str]) -> str:
        return "\n".join([title, *(f"  {name:<29}{text}" for name, text in rows.items())])

    targets = {name: each.summary + (f" [{each.extra}]" if each.extra else "") for name, each in BUNDLED.items()}
    hazards = {name: hazard.summary for name, hazard in HAZARDS.items()}
    invariants = {name: invariant.summary for name, invariant in INVARIANTS.items()}
    say("\n\n".join([section("Targets", targets), section("Hazards", hazards), section("Invariants", invariants)]))
    return 0
