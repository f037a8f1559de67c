"""Sets up all that one target needs inside a supervisor, and takes it down again."""

import os
import re
import shlex
from contextlib import ExitStack
from dataclasses import replace
from importlib import metadata
from typing import Any

from lockfuzz.campaign.messages import Inbox
from lockfuzz.data.errors import UsageError
from lockfuzz.data.finding import Finding
from lockfuzz.data.settings import Place
from lockfuzz.data.target import CALL_FLAGS, Target
from lockfuzz.learning.declared import service_of
from lockfuzz.learning.describe import describe
from lockfuzz.learning.learner import Learner
from lockfuzz.services import PROVIDERS
from lockfuzz.targets import BUNDLED
from lockfuzz.trial.executor import Executor, Setup
from lockfuzz.trial.timing import Timing
from lockfuzz.world.host import Host
from lockfuzz.world.kernel import procfs
from lockfuzz.world.launcher import Launcher, StartError
from lockfuzz.world.sandbox import Sandbox
from lockfuzz.world.service import BeginAgain, Service

_SCRIPTS = (".py", ".sh", ".js", ".mjs", ".cjs", ".rb", ".pl", ".php", ".jar")


class Fixture:
    def __init__(self, target: Target, place: Place, inbox: Inbox, import_patience: float) -> None:
        self.target = target
        self.place = place
        self.inbox = inbox
        with ExitStack() as stack:
            sandbox = Sandbox(place.folder)
            stack.callback(sandbox.close)
            bundled = BUNDLED.get(target.source)
            source = replace(target, source=bundled.source) if bundled else target
            source = replace(source, command=_with_absolute_scripts(target.command, place.working_folder))
            host = Host(sandbox, inbox)
            stack.callback(host.close)
            launcher = Launcher(host, source, list(place.sys_path), import_patience)
            stack.callback(launcher.close)
            facts = self._load(launcher, bundled.extra if bundled else "")
            provider = PROVIDERS.get(service_of(facts["declared"], target))
            service = stack.enter_context(provider.open(host, place)) if provider else None
            if service:
                self._prepare(launcher, service, has_prepare=facts["has_prepare"])
            unlearned = Executor(launcher, service, Setup(), Timing())
            try:
                self.learned = Learner(unlearned, target, facts).learn()
            except BeginAgain:
                self.learned = Learner(unlearned, target, facts).learn()
            self.executor = unlearned.with_setup(self.learned.setup)
            self._stack = stack.pop_all()
        self.version = _version(bundled.distribution if bundled else "")
        self.file_system = _file_system(sandbox.root)

    def close(self) -> None:
        self._stack.close()

    @property
    def description(self) -> str:
        bundled = BUNDLED.get(self.target.source)
        name = (bundled.source if bundled else self.target.source or self.target.name).rpartition(":")[2]
        return describe(self.executor.setup, name, waits=self.learned.waits)

    def blank_finding(self) -> Finding:
        """One that says only which target it is about, and how to get at that again."""
        target = self.target
        given = {name: getattr(target, name) for name in ("command", *CALL_FLAGS)}
        source = target.source
        if source.startswith(self.place.working_folder + "/"):
            source = os.path.relpath(source, self.place.working_folder)
        return Finding(
            target=target.name,
            invariant="",
            source=source,
            flags=tuple(word for flag, value in given.items() if value for word in (f"--{flag}", value)),
            lease_seconds=target.lease,
            service=target.needs,
            pooler=self.place.pooler and self.executor.service is not None,
            schedule=(),
        )

    def _prepare(self, launcher: Launcher, service: Service, *, has_prepare: bool) -> None:
        try:
            if has_prepare:
                launcher.prepare_service(service)
        except StartError as error:
            raise UsageError(f"cannot load {self.target.name}: {error}") from None
        service.remember()

    def _load(self, launcher: Launcher, extra: str) -> dict[str, Any]:
        try:
            return launcher.load()
        except StartError as error:
            cause = str(error) if str(error).endswith((".", "?")) else f"{error}."
            if extra and error.missing:
                cause += f' Install the `{extra}` extra: pip install ".[{extra}]" in a clone of lockfuzz.'
            raise UsageError(f"cannot load {self.target.name}: {cause}") from None


def _with_absolute_scripts(command: str, folder: str) -> str:
    """A command runs in the sandbox, where the user's `./lock.sh` is not."""

    def absolute(word: re.Match[str]) -> str:
        path = os.path.abspath(os.path.join(folder, word[0]))
        is_program = word[0].endswith(_SCRIPTS) or ("/" in word[0] and os.access(path, os.X_OK))
        return shlex.quote(path) if is_program and os.path.isfile(path) else word[0]

    return re.sub(r"(?<!\S)[\w.][\w./-]*(?!\S)", absolute, command)


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution) if distribution else ""
    except metadata.PackageNotFoundError:
        return ""


def _file_system(path: str) -> str:
    mounts = [line.split()[1:3] for line in procfs.read("/proc/self/mounts").splitlines() if line.count(" ") > 2]
    inside = [(len(point), kind) for point, kind in mounts if f"{path}/".startswith(point.rstrip("/") + "/")]
    return sorted(inside, key=lambda each: each[0])[-1][1] if inside else ""
