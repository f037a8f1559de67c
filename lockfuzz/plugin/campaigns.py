"""Defines `lockfuzz.campaigns`, which turns one line of a test file into a pytest test for each hazard."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import pytest

import lockfuzz.api  # noqa: F401 (The plugin serves the session only if this module is loaded.)
from lockfuzz.campaign.parallel import note_unused_acceptances, run_check
from lockfuzz.config.keywords import CampaignKeywords, Folder, Lock, spelled_out
from lockfuzz.config.locate import race_name, target_name
from lockfuzz.config.options import Options, options_from
from lockfuzz.config.planning import plan_checks
from lockfuzz.data.codec import to_text
from lockfuzz.data.errors import UsageError
from lockfuzz.data.finding import Accepted, Finding, by_cause, finding_text, in_one_line, name_of
from lockfuzz.data.flags import flags_to_show
from lockfuzz.data.results import Result, verdict_text
from lockfuzz.data.secrets import Secrets
from lockfuzz.data.settings import Plan, derived_seed
from lockfuzz.data.target import Traits
from lockfuzz.data.verdict import with_verdict
from lockfuzz.hazards import HAZARDS
from lockfuzz.plugin import RESULTS, shared_run
from lockfuzz.report.files import file_of, read_finding
from lockfuzz.report.folder import from_here
from lockfuzz.services import medium_of
from lockfuzz.targets import BUNDLED

EVERY_HAZARD = "all"  # As in `test_lock[all]`.
_QUICK_SCHEDULES, _QUICK_SCHEDULES_OF_A_HAZARD = 100, 36
_QUICK_TIME_LIMIT = 300.0  # Seconds. It is generous, so that a slow machine tries the same schedules as a fast one.
_NIGHTLY_SECONDS = 60.0
_DIFFERS = "found no bug, but fails because its findings are not those of its `expected` folder."


@spelled_out
def campaigns(
    target: Lock | None = None, *, expected: Folder | None = None, **keywords: Unpack[CampaignKeywords]
) -> Callable[..., None]:
    """Returns a pytest test that searches for bugs in a lock or a race. Assign it to a name that pytest collects.

        test_my_lock = lockfuzz.campaigns(MyLock, promise=["fork"])

    pytest expands the test into several searches, called campaigns. There is one for each hazard, such as
    `test_my_lock[crash]`, and `test_my_lock[all]` tries all the hazards together. Unless `hazards` is set, each
    campaign also tries the promised hazards. A campaign fails on a bug, or if its result is inconclusive. That of a
    hazard is an expected failure if it finds a limit. `pytest -n auto` runs the campaigns in parallel, and one merged
    report is written to the folder `reports`.

    The `[all]` campaign also reaches the floor, which is the bounds that a pass needs. If that campaign is not among
    the selected tests, each of the others reaches it.

    The keywords mean the same as in `lockfuzz.check`, except for these:
        race: The operations of a race, to test instead of a lock. They, `observe`, `focus` and `busy` are
            given as for `lockfuzz.race`.
        schedules: How many schedules each campaign runs beyond the floor. The default is 100, or 36 for the campaign
            of a hazard if `[all]` runs too.
        expected: A folder of finding files, each with its reason under the key "accepted". Those findings fail
            nothing. A campaign then also fails on any other limit, and on an expected finding that no longer occurs.

    The seed and the time limit are pytest options. With `--lockfuzz-budget SECONDS` or `--lockfuzz-profile nightly`,
    each campaign runs for a length of time, and `schedules` is ignored. `pytest --help` lists the other options.
    """
    given = options_from(**keywords)

    def list_hazards(config: pytest.Config, path: Path) -> list[str]:
        try:
            chosen = [plan.settings.hazards for plan in _plans(config, path, target, given)]
        except UsageError:  # Collection goes on, and each test reports the error when it runs.
            chosen = [given["hazards"]]
        names = {name for each in chosen for name in (_likely_hazards(target, given) if each is None else each)}
        return [EVERY_HAZARD, *sorted(names)]

    name = race_name(given["race"]) if given["race"] else given.program

    @pytest.mark.lockfuzz(Secrets(given.get("env", ())).mask(name) if name else target_name(target))
    def test(request: pytest.FixtureRequest, hazard: str) -> None:
        try:
            problems = _run(request, target, given, hazard, Path(expected) if expected else None)
        except UsageError as error:
            problems = [f"lockfuzz: {error}"]
        if problems:
            pytest.fail("\n\n".join(problems), pytrace=False)

    vars(test)["lockfuzz_hazards"] = list_hazards
    return test


def _likely_hazards(target: object, given: Options) -> list[str]:
    """Guesses which hazards apply without loading the target. The `[all]` test tries any that the guess misses."""
    bundled = BUNDLED.get(target) if isinstance(target, str) else None
    medium = medium_of(given["needs"] or getattr(bundled or target, "needs", ""))
    is_command, has_beside = bool(given["command"] or given["race"]), bool(given["beside"] or given["beside_path"])
    traits = Traits(medium=medium, is_command=is_command, has_beside=has_beside, takes_path=not given["race"])
    traits = replace(traits, is_a_driver=bool(given["driver"]))
    fitting = (hazard for hazard in HAZARDS.values() if hazard.fits(traits))
    return [hazard.name for hazard in fitting if not hazard.is_asked_for_by or hazard.name in given.get("promise", ())]


def _plans(config: pytest.Config, path: Path, target: object, given: Options) -> list[Plan]:
    run = shared_run(config)
    return plan_checks(target, run.options().over(given), replace(run.project(), other_roots=(path.parent,)))


def _for_hazard(request: pytest.FixtureRequest, plan: Plan, hazard: str) -> Plan:
    """Gives one hazard's test its own seed, a time limit or a number of schedules, and what earlier runs found."""
    run = shared_run(request.config)
    session = run.options()
    is_nightly = session["profile"] == "nightly"
    has_a_floor = hazard == EVERY_HAZARD or not _is_every_hazard_test_selected(request)
    settings = replace(plan.settings, ends_when_done=False, has_a_floor=has_a_floor, budget_starts_at_the_floor=True)
    if is_nightly or session["budget"]:
        settings = replace(settings, budget=session["budget"] or _NIGHTLY_SECONDS, schedules=None)
    else:
        usual = _QUICK_SCHEDULES if has_a_floor else _QUICK_SCHEDULES_OF_A_HAZARD
        schedules = usual if settings.schedules is None else settings.schedules
        settings = replace(settings, budget=_QUICK_TIME_LIMIT, schedules=schedules)
    if hazard != EVERY_HAZARD:
        settings = replace(settings, hazards=frozenset([hazard]), with_promised=settings.hazards is None)
    settings = replace(settings, seed=derived_seed(settings.seed, hazard))
    settings = run.memory.into(settings, plan.target.name, nightly=is_nightly)
    return replace(plan, settings=settings, jobs=1)  # xdist parallelizes the tests.


def _is_every_hazard_test_selected(request: pytest.FixtureRequest) -> bool:
    own = request.node
    functions = (each for each in request.session.items if isinstance(each, pytest.Function))
    siblings = (each for each in functions if (each.parent, each.originalname) == (own.parent, own.originalname))
    return any(each.callspec.params["hazard"] == EVERY_HAZARD for each in siblings)


def _run(request: pytest.FixtureRequest, target: object, given: Options, hazard: str, folder: Path | None) -> list[str]:
    """Runs one hazard's search, stores its results for the report, and returns each reason why the test fails."""
    results, problems = [], []
    run = shared_run(request.config)
    reports = from_here(Path(run.options()["reports"], run.name))
    for plan in _plans(request.config, request.path, target, given):
        if hazard == EVERY_HAZARD or plan.settings.hazards is None or hazard in plan.settings.hazards:
            expected = _expected_in(folder, plan.target.name) if folder else ()
            campaign = _for_hazard(request, plan, hazard)
            result = _check(campaign, expected, hazard)
            # A test that leaves the floor to the `[all]` test does not fail for lack of it. The stored result still
            # shows it as missing, so that the merged report passes only if the `[all]` test reaches it.
            judged = result if campaign.settings.has_a_floor else with_verdict(replace(result, sweep=None))
            own = _problems(plan, judged, expected, reports, is_strict=folder is not None)
            if own and judged.passed:
                result = replace(result, notes=(*result.notes, f"The test {request.node.name} {_DIFFERS}"))
            results.append(result)
            problems += own
    request.node.stash[RESULTS] = [to_text(result) for result in results]
    limits = [each for result in results for each in result.limits if hazard in each.hazards]
    if limits and not problems:
        pytest.xfail(in_one_line(limits[0]))
    # A hazard that cannot apply is no reason to skip, as when `corrupt` meets a lock that has no file.
    if not problems and all(hazard in result.not_tried and hazard not in result.inapplicable for result in results):
        pytest.skip(f"{hazard} was not tried, because {results[0].not_tried[hazard]}")
    return problems


def _check(plan: Plan, expected: tuple[Finding, ...], hazard: str) -> Result:
    """Runs the search for one pytest test. The findings in `expected` are replayed first, and do not fail the test."""
    # An expected bug is accepted only if its schedule pauses or fails at the same point as its file records, if the
    # file records one. Otherwise it could hide another bug with the same invariant and hazards.
    accepted = tuple(
        Accepted(each.invariant, each.hazards, each.accepted, place=each.place if each.kind == "bug" else "")
        for each in expected
    )
    settings = replace(
        plan.settings, earlier=expected + plan.settings.earlier, accepted=accepted + plan.settings.accepted
    )
    result = run_check(replace(plan, settings=settings), keep_fixture=True)
    return note_unused_acceptances(result, plan.settings) if hazard == EVERY_HAZARD else result


def _expected_in(folder: Path, target: str) -> tuple[Finding, ...]:
    if not folder.is_dir():
        raise UsageError(f"the folder of expected findings, {folder}, does not exist.")
    findings = {path: read_finding(path) for path in sorted(folder.glob("*.json"))}
    for path, finding in findings.items():
        if not finding.accepted.strip():
            raise UsageError(f'{path} is expected, so it needs a reason: add "accepted": "why this is so".')
    return tuple(finding for finding in findings.values() if finding.target == target)


def _problems(plan: Plan, result: Result, expected: tuple[Finding, ...], reports: str, *, is_strict: bool) -> list[str]:
    """Returns each reason why a result fails its test. With `is_strict`, a limit that is not accepted is one."""
    flags = flags_to_show(plan.target, plan.workspace.working_folder)
    unwanted = [each for each in result.findings if (each.fails or is_strict) and not each.accepted]
    problems = [
        finding_text(worst, f"{reports}/{file_of(worst)}", flags=flags, symptoms=others)
        for worst, *others in by_cause(unwanted)
    ]
    found = {finding.key for finding in result.findings}
    for finding in expected:
        name = name_of(finding.key)
        if finding.key not in found and (name in result.fixed or set(finding.hazards) <= set(result.tried)):
            problems.append(f"This finding is expected, but its schedule no longer breaks the lock: {name}.")
    if not result.passed:
        return [*problems, verdict_text(result)]
    return [*problems, f"This test {_DIFFERS}"] if problems else []
