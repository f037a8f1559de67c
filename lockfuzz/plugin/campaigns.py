"""`lockfuzz.campaigns`: one line in a test file that stands for a test for each hazard."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pytest

from lockfuzz.api import Folder, Lock, Names, Paths, Refusals, Routine
from lockfuzz.campaign.parallel import point_out_unused, run_check
from lockfuzz.config.locate import race_name, target_name
from lockfuzz.config.options import Options, options_among
from lockfuzz.config.planning import plan_checks
from lockfuzz.data.codec import to_text
from lockfuzz.data.errors import UsageError
from lockfuzz.data.finding import Accepted, Finding, finding_text, name_of
from lockfuzz.data.flags import flags_to_show
from lockfuzz.data.results import Result, verdict_text
from lockfuzz.data.secrets import Secrets
from lockfuzz.data.settings import Plan, derived_seed
from lockfuzz.data.target import Traits
from lockfuzz.data.verdict import with_verdict
from lockfuzz.hazards import HAZARDS
from lockfuzz.plugin import RESULTS, shared_run
from lockfuzz.report.files import file_of, read_finding
from lockfuzz.services import medium_of
from lockfuzz.targets import BUNDLED

EVERY_HAZARD = "all"
_QUICK_SCHEDULES = 100
_QUICK_TIME_LIMIT = 300.0  # a count ends a quick campaign, so that a slow machine tests the same schedules
_NIGHTLY_SECONDS = 60.0
_DIFFERS = "found no bug, but fails because its findings are not those of its `expected` folder."


def campaigns(
    target: Lock | None = None,
    *,
    command: str | None = None,
    driver: str | None = None,
    race: Routine | Sequence[Routine] | None = None,
    prepare: Routine | None = None,
    observe: Routine | None = None,
    hazards: Names | None = None,
    promise: Names = (),
    no_promise: Names = (),
    accepted: Iterable[Accepted] = (),
    expected: Folder | None = None,
    schedules: int | None = None,
    call: str | None = None,
    acquire: str | None = None,
    release: str | None = None,
    busy: Refusals | None = None,
    lease: float | None = None,
    needs: str | None = None,
    ready: str | None = None,
    env: Names | Mapping[str, str] | None = None,
    setup: str | None = None,
    argv: str | None = None,
    private: Paths | None = None,
    allow: Paths | None = None,
    beside: Lock | None = None,
    beside_path: Folder | None = None,
    dsn: str | None = None,
    pooler: bool | None = None,
) -> Callable[..., None]:
    """A test to assign to a name that pytest collects: `test_my_lock = lockfuzz.campaigns(MyLock)`.

    In the place of a lock, `race` gives the operations of a race, with its `prepare` and `observe`.

    It runs a campaign for each hazard together with the promised ones, and one with all of them.
    Each fails on a bug, or if it is inconclusive. `schedules` is the length of each in the quick profile.
    The last campaign has the sweep on top of that. If it is not among the selected tests, each of the others has.

    `expected` is a folder of finding files, each with its reason under "accepted". With it, a campaign
    also fails on any limit that is not there, and on any of them that no longer breaks the lock.
    """
    given = options_among(locals())

    def list_hazards(config: pytest.Config, path: Path) -> list[str]:
        try:
            chosen = [plan.settings.hazards for plan in _plans(config, path, target, given)]
        except UsageError:  # each campaign will say what is wrong
            chosen = [given.hazards]
        names = {name for each in chosen for name in (_likely_hazards(target, given) if each is None else each)}
        return [*sorted(names), EVERY_HAZARD]

    name = race_name(given.race) if given.race else given.program

    @pytest.mark.lockfuzz(Secrets(given.env or ()).mask(name) if name else target_name(target))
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
    """As far as can be told without loading the target. The last campaign has any that this misses."""
    bundled = BUNDLED.get(target) if isinstance(target, str) else None
    medium = medium_of(given.needs or getattr(bundled or target, "needs", ""))
    is_command, has_beside = bool(given.command or given.race), bool(given.beside or given.beside_path)
    traits = Traits(medium=medium, is_command=is_command, has_beside=has_beside, takes_path=not given.race)
    traits = replace(traits, is_a_driver=bool(given.driver))
    fitting = (hazard for hazard in HAZARDS.values() if hazard.fits(traits))
    return [hazard.name for hazard in fitting if not hazard.is_asked_for_by or hazard.name in given.promise]


def _plans(config: pytest.Config, path: Path, target: object, given: Options) -> list[Plan]:
    run = shared_run(config)
    return plan_checks(target, run.options().over(given), run.project(), [path.parent])


def _for_hazard(request: pytest.FixtureRequest, plan: Plan, hazard: str) -> Plan:
    run = shared_run(request.config)
    session = run.options()
    settings, is_nightly = plan.settings, session.profile == "nightly"
    if is_nightly or session.budget:
        settings = replace(settings, budget=session.budget or _NIGHTLY_SECONDS, schedules=0, sweep_is_extra=True)
    else:
        schedules = settings.schedules or _QUICK_SCHEDULES
        settings = replace(settings, budget=_QUICK_TIME_LIMIT, schedules=schedules, sweep_is_extra=True)
    if hazard != EVERY_HAZARD:
        settings = replace(settings, hazards=frozenset([hazard]), with_promised=settings.hazards is None)
        if _is_the_last_campaign_selected(request):
            settings = replace(settings, sweep_part=None)
    settings = replace(settings, seed=derived_seed(settings.seed, hazard))
    settings = run.memory.into(settings, plan.target.name, nightly=is_nightly)
    return replace(plan, settings=settings, jobs=1)  # xdist does the spreading


def _is_the_last_campaign_selected(request: pytest.FixtureRequest) -> bool:
    own = request.node
    functions = (each for each in request.session.items if isinstance(each, pytest.Function))
    siblings = (each for each in functions if (each.parent, each.originalname) == (own.parent, own.originalname))
    return any(each.callspec.params["hazard"] == EVERY_HAZARD for each in siblings)


def _run(request: pytest.FixtureRequest, target: object, given: Options, hazard: str, folder: Path | None) -> list[str]:
    results, problems = [], []
    for plan in _plans(request.config, request.path, target, given):
        if hazard == EVERY_HAZARD or plan.settings.hazards is None or hazard in plan.settings.hazards:
            expected = _expected_in(folder, plan.target.name) if folder else ()
            campaign = _for_hazard(request, plan, hazard)
            result = _check(campaign, expected, hazard)
            # The run's report still needs the sweep from the campaign that has it, but this test does not.
            judged = result if campaign.settings.sweep_part else with_verdict(replace(result, sweep=None))
            own = _problems(plan, judged, expected, is_strict=folder is not None)
            if own and judged.passed:
                result = replace(result, notes=(*result.notes, f"The test {request.node.name} {_DIFFERS}"))
            results.append(result)
            problems += own
    request.node.stash[RESULTS] = [to_text(result) for result in results]
    # That a lock gives a hazard nothing to act on is an answer.
    if not problems and all(hazard in result.not_tried and hazard not in result.inapplicable for result in results):
        pytest.skip(f"{hazard} was not tried, because {results[0].not_tried[hazard]}")
    return problems


def _check(plan: Plan, expected: tuple[Finding, ...], hazard: str) -> Result:
    # An expected bug that names its place is accepted only there, so that it hides no other.
    accepted = tuple(
        Accepted(each.invariant, each.hazards, each.accepted, place=each.place if each.kind == "bug" else "")
        for each in expected
    )
    settings = replace(
        plan.settings, earlier=expected + plan.settings.earlier, accepted=accepted + plan.settings.accepted
    )
    result = run_check(replace(plan, settings=settings), keep_fixture=True)
    return point_out_unused(result, plan.settings) if hazard == EVERY_HAZARD else result


def _expected_in(folder: Path, target: str) -> tuple[Finding, ...]:
    if not folder.is_dir():
        raise UsageError(f"the folder of expected findings, {folder}, does not exist.")
    findings = {path: read_finding(path) for path in sorted(folder.glob("*.json"))}
    for path, finding in findings.items():
        if not finding.accepted.strip():
            raise UsageError(f'{path} is expected, so it needs a reason: add "accepted": "why this is so".')
    return tuple(finding for finding in findings.values() if finding.target == target)


def _problems(plan: Plan, result: Result, expected: tuple[Finding, ...], *, is_strict: bool) -> list[str]:
    """With `is_strict`, a limit that is not expected is a problem too."""
    flags = flags_to_show(plan.target, plan.workspace.working_folder)
    unwanted = [each for each in result.findings if (each.fails or is_strict) and not each.accepted]
    problems = [finding_text(each, f"reports/latest/{file_of(each)}", flags=flags) for each in unwanted]
    found = {finding.key for finding in result.findings}
    for finding in expected:
        if finding.key not in found and (
            name_of(finding.key) in result.fixed or set(finding.hazards) <= set(result.tried)
        ):
            problems.append(f"Expected, but its saved schedule no longer gives it: {name_of(finding.key)}.")
    if not result.passed:
        return [*problems, verdict_text(result)]
    return [*problems, f"This test {_DIFFERS}"] if problems else []
