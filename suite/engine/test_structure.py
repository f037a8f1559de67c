"""Checks the structure of the code, and tests its extension points by using them.

The order in which packages may import each other is checked by `lint-imports` instead.
"""

import ast
import json
import os
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest
from helpers import NEW_PROCESS, SUITE, acquire, cli, lock, release, run_schedule, summary

import lockfuzz

PACKAGE = Path(lockfuzz.__file__).parent


def sources():
    """Yields the name, the path and the syntax tree of each module of lockfuzz."""
    for folder, _, names in os.walk(PACKAGE, followlinks=True):
        for path in (Path(folder, name) for name in names if name.endswith(".py")):
            parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
            yield ".".join(parts).removesuffix(".__init__"), path, ast.parse(path.read_text())


@pytest.mark.slow
def test_no_import_cycle_even_a_lazy_one():
    """This test is needed because `lint-imports` does not count a cycle through a package's own `__init__`."""
    modules = list(sources())
    graph = {name: set() for name, _, _ in modules}
    for name, path, tree in modules:
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                home = resolve_name("." * node.level + (node.module or ""), package)
                graph[name] |= {
                    f"{home}.{each.name}" if f"{home}.{each.name}" in graph else home for each in node.names
                }
    assert "lockfuzz.strategies.machine" in TopologicalSorter(graph).static_order()


def test_the_oracle_loads_nothing_that_touches_a_process():
    code = "import sys, lockfuzz.oracle.checker; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert {name.split(".")[1] for name in loaded if name.startswith("lockfuzz.")} == {"data", "oracle"}
    assert loaded.isdisjoint(("ctypes", "subprocess", "socket"))


def test_the_schemas_follow_from_the_code():
    pytest.importorskip("msgspec")
    for path, text in import_module("schemas").texts().items():
        assert path.read_text() == text, "Run: ./dev python suite/schemas.py"


def test_the_architecture_page_shows_the_toy_hazard_as_it_is():
    source = (SUITE / "locks/toy_hazard.py").read_text()
    code = source[source.index("import ") :]
    assert f"```python\n{code}```" in (SUITE.parent / "docs/architecture.md").read_text()


@pytest.mark.parametrize("search", ["stateful", "exhaustive"])
@pytest.mark.slow
def test_adding_one_file_adds_a_hazard_that_is_searched_and_replayed(search, tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "lockfuzz")
    shutil.copy(SUITE / "locks/toy_hazard.py", copy / "hazards/restore.py")
    options = "--hazards", "restore", "--promise", "restore", "--search", search, "--until-bug", "--jobs", 1
    assert cli(tmp_path, "check", lock("twins:TakesOverByAge"), *options, prefix=NEW_PROCESS).returncode == 1
    [entry] = summary(tmp_path)["targets"][0]["findings"]
    path = tmp_path / "reports/latest" / entry["file"]
    assert entry["hazards"] == ["restore"]
    assert [action["kind"] for action in json.loads(path.read_text())["schedule"]] == ["acquire", "backdate", "acquire"]
    assert cli(tmp_path, "replay", path, prefix=NEW_PROCESS).returncode == 1
    with pytest.raises(lockfuzz.UsageError, match="unknown hazard 'restore'"):
        lockfuzz.replay(path)


@pytest.mark.parametrize(
    ("other", "said"),
    [("awkward:Blocking", ["waiting", "held"]), ("twins:RecordLock", ["held"])],
    ids=["flock", "lockf"],
)
def test_a_second_target_contends_with_the_first_only_through_the_same_kind_of_kernel_lock(other, said):
    run = run_schedule("flock", acquire("A"), acquire("B", beside=True), release("A"), beside=lock(other))
    replies = [reply for event in run.history for reply in event.replies]
    assert [reply.status for reply in replies if reply.worker == "B"] == said
