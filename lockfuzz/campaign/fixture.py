"""Sets up everything that one target needs inside a supervisor, and tears it down again."""

import os
import re
import shlex
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lockfuzz.campaign.messages import Caller
from lockfuzz.data.errors import UsageError
from lockfuzz.data.finding import A_COMMAND, Finding, other_lock
from lockfuzz.data.flags import flags_to_store, relative_to_folder
from lockfuzz.data.results import Subject
from lockfuzz.data.secrets import Secrets
from lockfuzz.data.settings import Workspace
from lockfuzz.data.target import Target
from lockfuzz.learning import driver
from lockfuzz.learning.beside import imports_from, together
from lockfuzz.learning.declared import service_of
from lockfuzz.learning.describe import describe
from lockfuzz.learning.learner import Learned, Learner
from lockfuzz.learning.race import RaceLearner, explained
from lockfuzz.oracle.checker import Case
from lockfuzz.services import PROVIDERS
from lockfuzz.targets import BUNDLED
from lockfuzz.triage.write_up import write_up
from lockfuzz.trial.executor import Beside, Executor, Setup
from lockfuzz.trial.timing import Timing
from lockfuzz.world.host import Host
from lockfuzz.world.kernel import procfs
from lockfuzz.world.launch.launcher import Launcher
from lockfuzz.world.launch.spawner import StartError
from lockfuzz.world.sandbox.sandbox import Sandbox
from lockfuzz.world.service import Service

_SCRIPTS = (".py", ".sh", ".js", ".mjs", ".cjs", ".rb", ".pl", ".php", ".jar")


class Fixture:
    """One loaded target with all that its schedules need: a sandbox, a server if any, and an `Executor` to run them."""

    def __init__(
        self, target: Target, workspace: Workspace, caller: Caller, patience: float, withheld: list[str]
    ) -> None:
        """`patience` is how many seconds the import may take, and an operation that runs alone.

        `withheld` names the user's environment variables that the workers do not get.
        """
        self.target = target
        self.workspace = workspace
        self.caller = caller
        self._timing = Timing()
        with ExitStack() as stack:
            secrets = Secrets(target.env)
            sandbox = Sandbox(workspace.folder, secrets.mask, is_for_a_race=bool(target.operations))
            stack.callback(sandbox.close)
            self._host = Host(sandbox, caller, target, secrets)
            stack.callback(self._host.close)
            self._stack, self._patience = stack, patience
            self._service: Service | None = None
            if target.operations:
                self._set_up_a_race(withheld)
            else:
                launcher, self.learned = self._learn(target, workspace.sys_path)
                self.executor = self._executor_of(launcher, self.learned.setup)
            if target.beside:
                sandbox.contents.reset()
                folders = (target.beside_path, *workspace.sys_path) if target.beside_path else workspace.sys_path
                other, learned = self._learn(target.beside, folders)
                self._check_beside_path(self._executor_of(other, learned.setup))
                setup = together(self.learned.setup, learned.setup)
                self.executor = self._executor_of(launcher, setup, Beside(other, learned.setup))
            self._stack = stack.pop_all()
        self.subject = Subject(
            learned=self._description(), version=_version(target), file_system=_file_system(sandbox.root)
        )

    def close(self) -> None:
        self._stack.close()

    def _description(self) -> str:
        """Returns a line for the user that says what was learned about the target and how it is called."""
        bundled = BUNDLED.get(self.target.source)
        name = (bundled.source if bundled else self.target.source or self.target.name).rpartition(":")[2]
        text = self._host.secrets.mask(describe(self.learned.setup, name, waits=self.learned.waits))
        return f"{text}; beside {other_lock(self.blank_finding())}" if self.target.beside else text

    def blank_finding(self) -> Finding:
        """Returns a finding with no schedule, which says only what the target is and how to load it for a replay."""
        target, folder = self.target, self.workspace.working_folder
        return Finding(
            target=target.name,
            invariant="",
            source=relative_to_folder(target.source, folder),
            operations=tuple(
                A_COMMAND if each.command else relative_to_folder(each.source, folder) for each in target.operations
            ),
            flags=flags_to_store(target, folder),
            lease_seconds=target.lease,
            service=target.needs,
            pooler=self.workspace.pooler and self.executor.service is not None,
            schedule=(),
        )

    def write_up(self, case: Case, promised: frozenset[str]) -> Finding:
        return write_up(self.blank_finding(), case, promised, self.executor, self.workspace.working_folder)

    def _executor_of(self, launcher: Launcher, setup: Setup, beside: Beside | None = None) -> Executor:
        return Executor(launcher, self._service, setup, self._timing, beside)

    def _learn(self, target: Target, sys_path: tuple[str, ...]) -> tuple[Launcher, Learned]:
        """Loads the main lock or that of --beside, starts the server that it needs, and learns how to call it."""
        is_first = target is self.target
        if target.needs and is_first:
            self._open_service(target.needs)
        launcher, facts = self._load(target, sys_path)
        if target.is_a_driver:
            facts = driver.facts_of(self._executor_of(launcher, Setup()))
        needs = service_of(facts["declared"], target)
        if not is_first and needs != self.learned.setup.traits.needs:
            raise UsageError(
                f"{self.target.name} and {target.name} do not keep their locks in the same kind of storage."
            )
        if needs and not self._service:
            service = self._open_service(needs)
            # The target was loaded before its server had started, which matters to a driver and to the environment.
            if target.env or target.is_a_driver or service.environment:
                launcher.close()
                launcher, loaded = self._load(replace(target, needs=needs), sys_path)
                facts = facts if target.is_a_driver else loaded
        if is_first:
            self._prepare(launcher, has_its_own=facts["has_prepare"] and bool(self._service or target.is_a_driver))
        facts = facts | {"has_prepare": facts["has_prepare"] or self.target.prepare}
        learned = Learner(self._executor_of(launcher, Setup()), target, facts).learn()
        if self.target.prepare:
            traits = replace(learned.setup.traits, is_prepared_for_one=True)
            learned = replace(learned, setup=replace(learned.setup, traits=traits))
        launcher.imports_in_containers = True  # That would only have slowed the learning.
        return launcher, learned

    def _set_up_a_race(self, withheld: list[str]) -> None:
        target, sandbox = self.target, self._host.sandbox
        if target.needs:
            self._open_service(target.needs)
        sandbox.contents.lay_out("missing", usual_folders=True)
        launcher, facts = self._load(target, self.workspace.sys_path)
        try:
            if target.prepare:
                launcher.prepare_once(self._service, as_given=True)
        except StartError as error:
            raise explained(f"cannot race {target.name}: {error}", target, self._host, withheld) from None
        self._host.end_processes()
        sandbox.contents.remember()
        if self._service:
            self._service.remember()
        learner = RaceLearner(
            self._executor_of(launcher, Setup()), target, facts, withheld, self.workspace.working_folder
        )
        self.learned, self.executor = learner.learn(self._patience)

    def _check_beside_path(self, other: Executor) -> None:
        """If the --beside-path folder went unused, the target would be tested against the same version, and pass."""
        folder = self.target.beside_path
        if folder and not imports_from(other, folder):
            raise UsageError(
                f"{self.target.name} imports nothing from {relative_to_folder(folder, self.workspace.working_folder)}."
                " --beside-path must be the folder that has the other version's package or file, under the same name."
            )

    def _open_service(self, name: str) -> Service:
        self._service = self._stack.enter_context(PROVIDERS[name].open(self._host, self.workspace))
        self._host.guard.network.service = self._service
        return self._service

    def _prepare(self, launcher: Launcher, *, has_its_own: bool) -> None:
        """Runs --prepare and the target's own `prepare` once, and saves what they make as each schedule's start."""
        try:
            if self.target.prepare:
                self._host.sandbox.contents.reset()
                launcher.prepare_once(self._service, as_given=True)
            if has_its_own:
                launcher.prepare_once(self._service, as_given=False)
        except StartError as error:
            raise UsageError(f"cannot load {self.target.name}: {error}") from None
        if self._service:
            self._service.remember()
        if self.target.prepare or (has_its_own and not self._service):
            self._host.end_processes()
            self._host.sandbox.contents.remember()

    def _load(self, target: Target, sys_path: tuple[str, ...]) -> tuple[Launcher, dict[str, Any]]:
        bundled = BUNDLED.get(target.source)
        source, extra = (bundled.source, bundled.extra) if bundled else (target.source, "")
        loadable = _with_absolute_scripts(replace(target, source=source), self.workspace.working_folder)
        workspace = replace(self.workspace, sys_path=sys_path)
        launcher = Launcher(self._host, loadable, workspace, self._patience, self._service)
        self._stack.callback(launcher.close)
        try:
            return launcher, launcher.load()
        except StartError as error:
            lacks_an_address = not self._service and any("{path}" in each for each in target.env)
            if lacks_an_address and error.needs:
                needs = service_of({"needs": error.needs}, target)
                self._open_service(needs)
                return self._load(replace(target, needs=needs), sys_path)
            cause = str(error) if str(error).endswith((".", "?")) else f"{error}."
            if extra and error.missing:
                cause += f' Install the `{extra}` extra: pip install ".[{extra}]" in a clone of lockfuzz.'
            elif lacks_an_address:
                cause += (
                    " In --env, {path} was the path of a file. If it should be a server's URL, pass"
                    f" --needs {' or --needs '.join(PROVIDERS)}, which starts the server before the import."
                )
            blind = "".join(f"\n{spot.advice}" for spot in self._host.blind_spots if spot.advice)
            raise UsageError(f"cannot load {target.name}: {cause}{blind}") from None


def _with_absolute_scripts(target: Target, folder: str) -> Target:
    """Commands run in the sandbox, where `./lock.sh` would not be found. Only a driver runs in the user's folder."""
    if target.is_a_driver:
        return replace(target, prepare=target.prepare and _with_absolute_scripts(target.prepare, folder))

    def absolute(word: re.Match[str]) -> str:
        path = os.path.abspath(os.path.join(folder, word[0]))
        is_program = word[0].endswith(_SCRIPTS) or ("/" in word[0] and os.access(path, os.X_OK))
        return shlex.quote(path) if is_program and os.path.isfile(path) else word[0]

    return replace(
        target,
        command=re.sub(r"(?<!\S)[\w.][\w./-]*(?!\S)", absolute, target.command),
        operations=tuple(_with_absolute_scripts(each, folder) for each in target.operations),
        prepare=target.prepare and _with_absolute_scripts(target.prepare, folder),
        observe=target.observe and _with_absolute_scripts(target.observe, folder),
    )


def _version(target: Target) -> str:
    bundled = BUNDLED.get(target.source)
    if not (bundled and bundled.distribution):
        return ""
    from importlib import metadata  # It takes a while to import.

    try:
        return metadata.version(bundled.distribution)
    except metadata.PackageNotFoundError:
        return ""


def _file_system(path: str) -> str:
    """Returns the type of the file system that the path is on, such as "ext4", or an empty string if unknown."""
    mounts = [line.split()[1:3] for line in procfs.read("/proc/self/mounts").splitlines() if line.count(" ") > 2]
    longest, file_system = 0, ""
    for point, kind in mounts:
        if f"{path}/".startswith(point.rstrip("/") + "/") and len(point) >= longest:
            longest, file_system = len(point), kind
    return file_system
