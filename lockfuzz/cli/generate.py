"""Python files for users to keep: a regression test from a finding, and an adapter from a recipe."""

import builtins
import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lockfuzz.data.codec import encode
from lockfuzz.data.finding import A_COMMAND, FORMAT, Finding, needs, timeline
from lockfuzz.data.flags import env_to_show, from_folder
from lockfuzz.data.settings import Plan
from lockfuzz.data.target import TEXT_FLAGS, Recipe, Target, Traits
from lockfuzz.data.words import printable


def _literal(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return json.dumps(value) if isinstance(value, str) and value.isascii() else repr(value)


def _routine(target: Target, output: Path) -> str:
    """The expression for a function or a command. A file is found from the test's own."""
    if os.path.isabs(target.source):
        return f"str(Path(__file__).parent / {_literal(os.path.relpath(target.source, output.parent))})"
    return _literal(target.command or target.source)


def regression_test_source(finding: Finding, plan: Plan, output: Path) -> str:
    target = plan.target
    story = [f"{finding.invariant} ({needs(finding.hazards)}): {printable(finding.message)}", ""]
    story += timeline(finding).splitlines()
    arguments: dict[str, object] = {target.command_flag: target.command}
    arguments |= {name: getattr(target, name) for name in (*TEXT_FLAGS, "lease", "needs")}
    arguments["env"] = [env_to_show(each) for each in target.env]
    for name in ("private", "allow"):
        arguments[name] = [from_folder(each, plan.workspace.working_folder) for each in getattr(target, name)]
    if target.beside:
        folder = os.path.relpath(target.beside_path) if target.beside_path else ""
        arguments |= {"beside": target.beside.command or target.beside.name, "beside_path": folder}
    is_file = os.path.isabs(target.source)
    source = "" if is_file else target.source
    beside = f", {_routine(target, output)}" if is_file else ""
    arguments = {"target": source, **arguments, "pooler": plan.workspace.pooler}
    passed = "".join(f", {name}={_literal(value)}" for name, value in arguments.items() if value)
    routines = {"prepare": target.prepare, "observe": target.observe}
    passed += f", race=[{', '.join(_routine(each, output) for each in target.operations)}]" if target.operations else ""
    passed += "".join(f", {name}={_routine(each, output)}" for name, each in routines.items() if each)
    needs_path = is_file or any(os.path.isabs(each.source) for each in target.routines)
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
            f"# Fails for as long as this schedule breaks the {'operations' if target.operations else 'lock'}.",
            *(f"# {line}".rstrip() for line in ["", *story]),
            "",
            *(["from pathlib import Path", ""] if needs_path else []),
            "import lockfuzz",
            "",
            "FINDING = {",
            *(f"    {_literal(key)}: {_literal(value)}," for key, value in about.items()),
            '    "schedule": [',
            *(f"        {_literal(encode(action))}," for action in finding.schedule),
            "    ],",
            "}",
            "",
            "",
            f"def test_{name}():",
            f"    replay = lockfuzz.replay(FINDING{beside}{passed})",
            "    assert replay.passed, str(replay)",
            "",
        ]
    )


def adapter_source(target: Target, recipe: Recipe, traits: Traits, is_async: bool, output: Path) -> str:
    place, _, name = target.source.rpartition(":")
    header = ['"""An adapter for lockfuzz. Edit it freely: only acquire and release are required."""', ""]
    code = " ".join((recipe.call, recipe.acquire, recipe.release))
    is_file = place.endswith(".py")
    is_needed = {
        "import inspect": is_async,
        "import os": "os." in code or recipe.path_is != "missing",
        "import sys": is_file,
        "from pathlib import Path": is_file or "Path(" in code,
    }
    imports = [line for line in is_needed if is_needed[line]]
    if is_file:
        root, place = _importable(Path(place))
        imports += [
            "",
            f"sys.path.insert(0, str(Path(__file__).parent / {_literal(os.path.relpath(root, output.parent))}))",
        ]
    busy, busy_imports = _exceptions(recipe, place)
    imports += ["", f"import {place} as module", *busy_imports]
    call, acquire, release = (
        _in_adapter(each, name, is_async) for each in (recipe.call, recipe.acquire, recipe.release)
    )
    recipe = replace(recipe, call=call, acquire=acquire, release=release)
    return "\n".join(
        [*header, *imports, *(_HELPER if is_async else []), "", "", *_class(recipe, traits, busy, is_async), ""]
    ).replace("\n\n\nimport", "\n\nimport")


_HELPER = ["", "", "async def done(value):", "    return await value if inspect.isawaitable(value) else value"]


def _importable(file: Path) -> tuple[Path, str]:
    root, parts = file.parent, [file.stem]
    while (root / "__init__.py").exists():
        root, parts = root.parent, [root.name, *parts]
    return root, ".".join(parts).removesuffix(".__init__")


def _exceptions(recipe: Recipe, place: str) -> tuple[list[str], list[str]]:
    names, imports = [], []
    for kind in recipe.busy:
        home, _, name = kind.rpartition(".")
        if home == "builtins" or (not home and hasattr(builtins, name)):
            names.append(name)
        elif home.removesuffix("_under_test") in ("", place):
            names.append(f"module.{name}")
        else:
            names.append(kind)
            imports.append(f"import {home}")
    return names, imports


def _in_adapter(code: str, name: str, is_async: bool) -> str:
    code = re.sub(r"(?<![\w.])path\b(?!=)", "self.path", code)
    code = re.sub(rf"(?<![\w.])(target|{re.escape(name)})\(", f"module.{name}(", code)
    return f"await done({code})" if is_async and code else code


def _declarations(traits: Traits) -> Iterator[str]:
    if traits.reentrant:
        yield "reentrant = True"
    if traits.process_wide:
        yield 'holder_is = "process"'
    if traits.lease_seconds:
        yield f"lease_seconds = {traits.lease_seconds:g}"
    if traits.capacity > 1:
        yield f"capacity = {traits.capacity}"
    if traits.needs:
        yield f"needs = {_literal(traits.needs)}"
    yield f'promises = {_literal(traits.promises)}  # beside pause and crash, such as "fork" or "unlink"'


def _constructor(recipe: Recipe, traits: Traits) -> Iterator[str]:
    if traits.takes_path or not traits.medium.files:
        yield from ("def __init__(self, path):", "    self.path = path")
    else:
        yield "def __init__(self):"
    if recipe.reusable:
        yield "    self.lock = None"
    yield "    self.holds = []"


def _class(recipe: Recipe, traits: Traits, busy: list[str], is_async: bool) -> list[str]:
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
        *(f"    {line}" for line in taking),
        "    if handle is False or handle is None:" if recipe.none_is_busy else "    if handle is False:",
        "        return False",
        "    self.holds.append((lock, handle))",
        "    return True",
        "",
        f"{define} release(self):",
        "    lock, handle = self.holds[-1]",
        f"    {recipe.release}",
        "    self.holds.pop()",
    ]
    if traits.held_until_exit:  # which is learned again from the lack of a release
        del methods[methods.index(f"{define} release(self):") - 1 :]
    return ["class Adapter:", *(f"    {line}".rstrip() for line in declared + prepare + methods)]
