"""Combines a target, the options given for it and the configuration into a `Plan` that can be run.

The caller's options take priority over the target's own entry in the configuration, and that entry takes priority over
the keys of the [tool.lockfuzz] table.
"""

import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from lockfuzz.config.locate import command_target, is_a_command, locate
from lockfuzz.config.options import PROFILES, Options
from lockfuzz.config.pyproject import Config, TargetEntry
from lockfuzz.config.races import operations_to_replay, race_target, with_race_options
from lockfuzz.data.errors import UsageError
from lockfuzz.data.finding import Finding, program_flag
from lockfuzz.data.secrets import MASK, Secrets
from lockfuzz.data.settings import Plan, Settings, Workspace
from lockfuzz.data.target import CALL_FLAGS, TEXT_FLAGS, Target
from lockfuzz.data.words import for_a_shell
from lockfuzz.targets import BUNDLED

# A replay never takes these flags from a finding file, because their values can run code or change what the workers can
# reach. The user has to give them again.
_NEVER_FROM_A_FINDING = [
    f"--{name}" for name in (*TEXT_FLAGS, "prepare", "observe", "env", "beside", "beside-path", "private", "allow")
]


def plan_checks(what: object, given: Options, config: Config) -> list[Plan]:
    """Returns a `Plan` for each time that pyproject.toml lists the target, or one if it is not listed.

    `what` is the lock or its name, or None if `given` has a command, a driver or a race.
    """
    if sum(each is not None for each in (what, given["command"], given["driver"], given["race"])) != 1:
        raise UsageError("give exactly one of a target, --command and --driver.")
    target = _target(what, given, config.roots)
    entries = [each for each in config.targets if _is_its_entry(each, target, config.roots)]
    plans = [_plan(target, given, each.options, config) for each in entries]
    plans = list(dict.fromkeys(plans)) or [_plan(target, given, Options(), config)]
    return [plans[0], *(_renamed(plan, f"{target.name} #{number}") for number, plan in enumerate(plans[1:], 2))]


def plan_check(what: object, given: Options, config: Config) -> Plan:
    return plan_checks(what, given, config)[0]


def plan_entry(entry: TargetEntry, given: Options, config: Config) -> Plan:
    target = _target(entry.target, entry.options, config.roots)
    return _renamed(_plan(target, given, entry.options, config), entry.name)


def _target(what: object, options: Options, roots: Sequence[Path]) -> Target:
    if "race" in options:
        return race_target(options["race"], roots)
    if options.program is None:
        return locate(what, roots)
    return command_target(options.program, is_a_driver="command" not in options)


def _is_its_entry(entry: TargetEntry, target: Target, roots: Sequence[Path]) -> bool:
    names = entry.options.get("race", ())
    if not (names or target.operations):
        return _is_same(entry.target, target, roots)
    pairs = zip(names, target.operations, strict=False)
    return len(names) == len(target.operations) and all(_is_same(str(name), each, roots) for name, each in pairs)


def _renamed(plan: Plan, name: str) -> Plan:
    return replace(plan, target=replace(plan.target, name=_masked(name, _has_a_command(plan.target), plan.target.env)))


def _has_a_command(target: Target) -> bool:
    return any(each.command for each in (target, *target.operations))


def _masked(name: str, has_a_command: bool, env: Iterable[str] | None) -> str:
    """Returns a target's name for reports. A command serves as its own name, so any secret in it is masked."""
    return Secrets(env or ()).mask(name) if has_a_command else name


def _plan(target: Target, given: Options, own: Options, config: Config) -> Plan:
    options = given.with_absolute_paths(os.getcwd()).over(own.over(config.options))
    target = with_race_options(target, options, config.roots)
    calling = options.only(*CALL_FLAGS)
    if target.command and any(calling.values()):
        raise UsageError(
            f"--call, --acquire, --release and --busy are for Python targets, not for --{target.command_flag}."
        )
    accepted = (each for each in options["accepted"] if not each.target or _is_same(each.target, target, config.roots))
    settings = Settings(
        **options.only(
            "hazards", "promise", "no_promise", "schedules", "until_bug", "seed", "search", "bounds", "focus"
        ),
        budget=options["budget"] or PROFILES[options.get("profile", "quick")],
        ends_when_done=not options["budget"] and options["profile"] != "nightly",
        accepted=tuple(accepted),
        shard=options["shard"][0] - 1 if "shard" in options else 0,
    )
    workspace = _workspace(options, config.root)
    jobs = options["jobs"] or len(os.sched_getaffinity(0))
    target = _with_run_options(replace(target, **calling), options)
    return Plan(_with_beside(target, options, config.roots), workspace, settings, jobs)


def _workspace(options: Options, root: Path) -> Workspace:
    """Workers import whatever this process can, and from the working folder, the project's root and their `src`."""
    folder = options["dir"]
    if folder and not os.path.isdir(folder):
        raise UsageError(f"the folder for sandboxes, {folder}, does not exist.")
    projects = [os.getcwd(), str(root)]
    entries = [*projects, *map(os.path.abspath, sys.path), *(f"{project}/src" for project in projects)]
    return Workspace(
        folder=os.path.abspath(folder) if folder else "",
        sys_path=tuple(dict.fromkeys(entries)),
        working_folder=os.getcwd(),
        **options.only("dsn", "pooler"),
    )


def _with_run_options(target: Target, options: Options) -> Target:
    has_hold = "{hold}" in target.command
    if target.is_a_driver and (has_hold or not target.command.strip()):
        raise UsageError("--driver takes a program such as 'node lock.js {path}'. {hold} is for --command.")
    is_a_program = bool(target.command) and not (has_hold or target.is_a_driver)
    if is_a_program and not options["ready"]:
        raise UsageError(
            "the command must run {hold} while it has the lock, as in 'flock -n {path} {hold}'."
            " Or give --ready with what it prints once it has it. A program that takes one call a line is a --driver."
        )
    if "/" in options["private"]:
        raise UsageError("--private / would hide the target itself. Name the folder or the file that the lock uses.")
    env = tuple(map(_unmasked, options.get("env", ())))
    return replace(
        target,
        name=_masked(target.name, _has_a_command(target), env),
        ready=options["ready"] if is_a_program else "",
        env=env,
        **options.only("private", "allow", "lease", "needs", "setup", "argv"),
    )


def _unmasked(setting: str) -> str:
    """Returns a NAME=VALUE setting as it is, except that NAME=*** gets its value from this process's environment."""
    name, _, value = setting.partition("=")
    if value != MASK:
        return setting
    if name not in os.environ:
        raise UsageError(
            f"reports do not keep the value of --env {name}. Replace {MASK} with the value, or export {name}."
        )
    return f"{name}={os.environ[name]}"


def _with_beside(target: Target, options: Options, roots: Sequence[Path]) -> Target:
    """Adds the second lock, if any, that some workers run to test an upgrade.

    Another version of the same lock is called with the target's own --call, --acquire, --release and --busy. A
    different lock gets none of those, so lockfuzz works out separately how to call it.
    """
    given, folder = options["beside"], ""
    if path := options["beside_path"]:
        candidates = (root / path for root in (Path.cwd(), *roots))
        folder = next((os.path.abspath(each) for each in candidates if each.is_dir()), "")
        if not folder:
            raise UsageError(f"the folder for --beside-path, {path}, does not exist.")
    beside = target if folder else None
    if given is not None:
        is_command = isinstance(given, str) and ("{hold}" in given or ("ready" in options and " " in given))
        is_a_driver = target.is_a_driver and not is_command and given not in BUNDLED and is_a_command(given)
        is_a_program = is_command or is_a_driver
        named = command_target(str(given), is_a_driver=is_a_driver) if is_a_program else locate(given, roots)
        other = _with_run_options(named, options)
        is_same_lock = (other.source, other.command, other.pickled) == (target.source, target.command, target.pickled)
        beside = target if is_same_lock else other
    if options["ready"] and not any(each and each.ready for each in (target, beside)):
        raise UsageError("--ready is for a --command that has no {hold}.")
    if beside and folder and beside.command:
        raise UsageError("--beside-path is for a Python lock. Give the other version of a command with --beside.")
    if beside and folder and os.path.isabs(beside.source):
        beside = replace(beside, source=_in_folder(beside.source, folder))
    return replace(target, beside=beside, beside_path=folder)


def _in_folder(source: str, folder: str) -> str:
    """Points `source` into another version's folder: `/app/pkg/lock.py:Lock` may become `/old/pkg/lock.py:Lock`.

    If no file matches, `source` is kept. It may be an adapter that serves both versions, and imports the lock.
    """
    file, _, name = source.rpartition(":")
    parts = Path(file).parts
    copies = (Path(folder, *parts[start:]) for start in range(1, len(parts)))
    return f"{next((each for each in copies if each.is_file()), file)}:{name}"


def plan_replay(finding: Finding, what: object, given: Options, config: Config) -> Plan:
    """Returns the plan for replaying a finding, on the finding's own target unless the caller gives another.

    A finding file may come from anyone, so no command or expression is taken from it. The caller or the configuration
    must give each of those again, or else this function raises `UsageError`.
    """
    is_own_target = what is None and given.program is None and "race" not in given
    names = {
        _masked(each.name, bool(each.options.program or each.options["race"]), each.options["env"]): each
        for each in config.targets
    }
    entry = names.get(finding.target) if is_own_target else None
    if finding.operations and not entry:
        again = given["race"] or [each for each in (what, given["command"]) if each is not None]
        what, given = None, Options(given, command=None, race=operations_to_replay(finding, again))
    elif given["race"]:
        raise UsageError("this finding is about one lock. Give it with one --target, or with one --command.")
    elif is_own_target and not entry:
        flag = program_flag(finding) or "--target"
        if flag == "--target":
            what = finding.source or (finding.target if ":" in finding.target or finding.target in BUNDLED else None)
        if what is None:
            raise UsageError(
                f"this finding does not say where its lock is. Give it with {flag}. It was: {finding.target!r}"
            )
    stored = Options(lease=finding.lease_seconds or None, pooler=finding.pooler or None, needs=finding.service or None)
    if entry:
        plan = plan_entry(entry, given.over(stored), config)
    else:
        plans = plan_checks(what, given.over(stored), config)
        # If pyproject.toml lists the target several times, a name such as `NAME #2` tells which entry to use.
        plan = next((each for each in plans if each.target.name == finding.target), plans[0])
    asked = (flag.removeprefix("--") for flag in finding.flags[::2] if flag in _NEVER_FROM_A_FINDING)
    missing = [name for name in asked if not getattr(plan.target, name.replace("-", "_"))]
    if missing and (is_own_target or finding.operations):
        raise UsageError(
            f"replay runs no flag from a finding. Give --{missing[0]} again. It had: {for_a_shell(*finding.flags)}"
        )
    masked = {word.rstrip("\n") for word in finding.flags if MASK in word}
    if any(each.command.rstrip("\n") in masked for each in (plan.target, *plan.target.routines)):
        raise UsageError(
            f"this command has {MASK}, which reports write in place of a secret. Put the value back."
            " If the stars belong to the command, add a space at its end."
        )
    return _renamed(plan, finding.target) if is_own_target else plan


def _is_same(name: str, target: Target, roots: Iterable[Path]) -> bool:
    """Returns whether a name from the configuration refers to this target. A file may be relative to any of `roots`."""
    return name in (target.name, target.source, target.command) or any(
        os.path.abspath(root / name) == target.source for root in roots
    )
