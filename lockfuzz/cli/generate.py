"""Generates the Python files that users keep: the test of `lockfuzz export`, and the adapter of `lockfuzz init`."""

import builtins
import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lockfuzz.cli.withheld import Withheld
from lockfuzz.data.codec import encode
from lockfuzz.data.finding import A_COMMAND, FORMAT, Finding, needs, timeline
from lockfuzz.data.flags import relative_to_folder
from lockfuzz.data.settings import Plan
from lockfuzz.data.target import TEXT_FLAGS, Recipe, Target, Traits
from lockfuzz.data.words import printable


def _literal(value: object) -> str:
    """Returns Python source for a value, with double quotes around ASCII strings and with tuples written as lists."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return json.dumps(value) if isinstance(value, str) and value.isascii() else repr(value)


def _routine(target: Target, output: Path, withheld: Withheld) -> str:
    """Names a lock, a function or a command. A file is relative to the test, which thus runs from any folder."""
    if os.path.isabs(target.source):
        return f"str(Path(__file__).parent / {_literal(os.path.relpath(target.source, output.parent))})"
    return withheld.text(target.command) or _literal(target.command or target.source)


def _replay_arguments(plan: Plan, output: Path, withheld: Withheld) -> str:
    target = plan.target
    is_file = os.path.isabs(target.source)
    keywords: dict[str, object] = {"target": "" if is_file else target.source, target.command_flag: target.command}
    keywords |= {name: getattr(target, name) for name in (*TEXT_FLAGS, "lease", "needs")}
    keywords["env"] = [withheld.setting(each) for each in target.env]
    for name in ("private", "allow"):
        keywords[name] = [relative_to_folder(each, plan.workspace.working_folder) for each in getattr(target, name)]
    if target.beside:
        folder = os.path.relpath(target.beside_path) if target.beside_path else ""
        keywords |= {"beside": target.beside.command or target.beside.name, "beside_path": folder}
    keywords["pooler"] = plan.workspace.pooler
    arguments = ["FINDING", _routine(target, output, withheld)] if is_file else ["FINDING"]
    free_texts = (target.command_flag, *TEXT_FLAGS, *(["beside"] if target.beside and target.beside.command else []))
    hidden = {name: withheld.text(str(keywords[name])) for name in free_texts}
    arguments += [f"{name}={hidden.get(name) or _literal(value)}" for name, value in keywords.items() if value]
    if target.operations:
        arguments.append(f"race=[{', '.join(_routine(each, output, withheld) for each in target.operations)}]")
    routines = {"prepare": target.prepare, "observe": target.observe}
    arguments += [f"{name}={_routine(each, output, withheld)}" for name, each in routines.items() if each]
    return ", ".join(arguments)


def regression_test_source(finding: Finding, plan: Plan, output: Path, withheld: Withheld) -> str:
    target = plan.target
    tested = "operations" if target.operations else "lock"
    arguments = _replay_arguments(plan, output, withheld)
    header = [
        "`lockfuzz export` wrote this regression test. Run it with pytest. It replays the schedule below",
        f"in real processes. The test fails for as long as the schedule breaks the {tested}, and also if the",
        "replay is inconclusive. In the table, each worker process has a column, and time runs down.",
        *withheld.instructions(),
        "",
        f"{finding.invariant} ({needs(finding.hazards)}): {printable(finding.message)}",
        "",
        *timeline(finding).splitlines(),
    ]
    needs_path = any(os.path.isabs(each.source) for each in (target, *target.routines))
    imports = ["import os"] * withheld.needs_os + ["from pathlib import Path"] * needs_path
    about: dict[str, object] = {
        "format": FORMAT,
        "target": target.name,
        "invariant": finding.invariant,
        "hazards": finding.hazards,
    }
    if target.operations:
        about["operations"] = [A_COMMAND if each.command else "" for each in target.operations]
    name = "_".join((finding.invariant, *(["under", *finding.hazards] if finding.hazards else []))).replace("-", "_")
    return "\n".join(
        [
            *(f"# {line}".rstrip() for line in header),
            "",
            *([*imports, ""] if imports else []),
            "import lockfuzz",
            "",
            "# The schedule lists the steps to replay, and the invariant names the rule that they broke.",
            "FINDING = {",
            *(f"    {_literal(key)}: {_literal(value)}," for key, value in about.items()),
            '    "schedule": [',
            *(f"        {_literal(encode(action))}," for action in finding.schedule),
            "    ],",
            "}",
            "",
            "",
            f"def test_{name}():",
            f"    replay = lockfuzz.replay({arguments})",
            "    assert replay.passed, str(replay)",
            "",
        ]
    )


_ADAPTER_DOCSTRING = '''\
"""An adapter through which lockfuzz calls your lock. `lockfuzz init` wrote it, and you can edit it freely.

Check it with `lockfuzz check FILE.py:Adapter`, where FILE.py is this file. Each worker process makes its own Adapter.
Only acquire and release are needed, and the methods may be async. The class can also have these members:

    promises = ["fork"]      The lock must also survive these hazards. `lockfuzz list` shows them all.
    reentrant = True         A holder may acquire again, and must release once for each acquire.
    holder_is = "process"    All the threads and lock objects of one process count as one holder.
    capacity = 2             The lock is a semaphore that admits this many holders.
    lease_seconds = 30       The lock expires after this many seconds.
    renews = True            A holder renews its lease by itself.
    needs = "redis"          The lock gets the URL of a throwaway "redis" or "postgres" server instead of a path.
    prepare(path)            This static method makes whatever must be at the path before a schedule starts.
    acquire_shared()         This method acquires as a reader. release_shared(), or else release(), undoes it.
    held()                   This method returns whether a holder still has a lock that can be lost.
    holder()                 This method returns the PID that the last refusal named, or None.
    work()                   This method changes the data that the lock guards. It is used only with verify.
    verify(path, done, begun)
                             This static method asserts that the guarded data is right, given how many calls
                             of work() have finished and how many have started.
    durable = True           Finished work must survive a power cut.
"""'''
_AWAIT_HELPER = [
    "",
    "",
    "async def done(value):",
    '    """Returns the result of a call to the lock, and awaits it first if the call was async."""',
    "    return await value if inspect.isawaitable(value) else value",
]


def adapter_source(
    target: Target, recipe: Recipe, traits: Traits, is_async: bool, output: Path, withheld: Withheld
) -> str:
    module, _, name = target.source.rpartition(":")
    expressions = [withheld.code(each) for each in (recipe.call, recipe.acquire, recipe.release)]
    code = " ".join(expressions)
    is_file = module.endswith(".py")
    is_needed = {
        "import inspect": is_async,
        "import os": "os." in code or recipe.path_is != "missing",
        "import sys": is_file,
        "from pathlib import Path": is_file or "Path(" in code,
    }
    imports = [line for line in is_needed if is_needed[line]]
    if is_file:
        root, module = _importable(Path(module))
        imports += [
            "",
            f"sys.path.insert(0, str(Path(__file__).parent / {_literal(os.path.relpath(root, output.parent))}))",
        ]
    busy, busy_imports = _exceptions(recipe, module)
    imports += ["", f"import {module} as module", *busy_imports]
    call, acquire, release = (_in_adapter(each, name, is_async) for each in expressions)
    recipe = replace(recipe, call=call, acquire=acquire, release=release)
    helper = _AWAIT_HELPER if is_async else []
    notes = [f"# {line}" for line in withheld.instructions()]
    lines = [_ADAPTER_DOCSTRING, *notes, "", *imports, *helper, "", "", *_class(recipe, traits, busy, is_async), ""]
    # With no import from the standard library, there would be two blank lines before that of the lock's module.
    return "\n".join(lines).replace("\n\n\nimport", "\n\nimport")


def _importable(file: Path) -> tuple[Path, str]:
    """Returns the folder that must be on `sys.path` to import a file, and the module name that the file then has."""
    root, parts = file.parent, [file.stem]
    while (root / "__init__.py").exists():
        root, parts = root.parent, [root.name, *parts]
    return root, ".".join(parts).removesuffix(".__init__")


def _exceptions(recipe: Recipe, module: str) -> tuple[list[str], list[str]]:
    """Returns the adapter's names for the exceptions that mean busy, and the imports that those names need."""
    names, imports = [], []
    for kind in recipe.busy:
        home, _, name = kind.rpartition(".")
        if home == "builtins" or (not home and hasattr(builtins, name)):
            names.append(name)
        # A worker adds `_under_test` to the name of the lock's module if another module already has that name.
        elif home.removesuffix("_under_test") in ("", module):
            names.append(f"module.{name}")
        else:
            names.append(kind)
            imports.append(f"import {home}")
    return names, imports


def _in_adapter(code: str, name: str, is_async: bool) -> str:
    """Rewrites an expression for the adapter class, in which `target(path)` is `module.MyLock(self.path)`."""
    code = re.sub(r"(?<![\w.])path\b(?!=)", "self.path", code)
    code = re.sub(rf"(?<![\w.])(target|{re.escape(name)})\(", f"module.{name}(", code)
    return f"await done({code})" if is_async and code else code


def _declarations(traits: Traits) -> Iterator[str]:
    if traits.reentrant:
        yield "reentrant = True"
    if traits.process_wide:
        yield 'holder_is = "process"'
    if traits.lease.seconds:
        yield f"lease_seconds = {traits.lease.seconds:g}"
    if traits.capacity > 1:
        yield f"capacity = {traits.capacity}"
    if traits.needs:
        yield f"needs = {_literal(traits.needs)}"
    yield '# List the hazards that the lock must survive in addition to pause and crash, such as "fork" or "unlink".'
    yield f"promises = {_literal(traits.promises)}"


def _constructor(recipe: Recipe, traits: Traits) -> Iterator[str]:
    if traits.takes_path or not traits.medium.files:
        given = "a path in a fresh folder" if traits.medium.files else "the URL of the server"
        yield from ("def __init__(self, path):", f"    self.path = path  # lockfuzz passes {given}.")
    else:
        yield "def __init__(self):"
    if recipe.reusable:
        yield "    self.lock = None  # The first acquire makes the lock object, and later ones reuse it."
    yield "    self.holds = []  # Each acquire that has not been released has a (lock, handle) pair here."


def _class(recipe: Recipe, traits: Traits, busy: list[str], is_async: bool) -> list[str]:
    """Returns the lines of the `Adapter` class. `busy` names the exceptions that its acquire turns into False."""
    define = "async def" if is_async else "def"
    declared = list(_declarations(traits))
    making = {"file": "os.close(os.open(path, os.O_CREAT))", "folder": "os.mkdir(path)"}.get(recipe.path_is)
    prepare = ["", "@staticmethod", "def prepare(path):", f"    {making}"] if making else []
    taking = [f"lock = {recipe.call}"]
    if recipe.reusable:
        taking = ["if self.lock is None:", f"    self.lock = {recipe.call}", "lock = self.lock"]
    taking.append(f"handle = {recipe.acquire or 'lock'}")
    if busy:
        caught = busy[0] if len(busy) == 1 else f"({', '.join(busy)})"
        taking = ["try:", *(f"    {line}" for line in taking), f"except {caught}:", "    return False"]
    methods = [
        "",
        *_constructor(recipe, traits),
        "",
        f"{define} acquire(self):",
        '    """Returns True once the lock is held, or False if it is busy. It may also wait for the lock."""',
        *(f"    {line}" for line in taking),
        "    if handle is False or handle is None:" if recipe.none_is_busy else "    if handle is False:",
        "        return False",
        "    self.holds.append((lock, handle))",
        "    return True",
        "",
    ]
    if traits.held_until_exit:
        methods.append("# With no release method, lockfuzz takes the lock to be held until its process ends.")
    else:
        methods += [
            f"{define} release(self):",
            '    """Undoes the latest successful acquire."""',
            "    lock, handle = self.holds[-1]",
            f"    {recipe.release}",
            "    self.holds.pop()",
        ]
    return ["class Adapter:", *(f"    {line}".rstrip() for line in declared + prepare + methods)]
