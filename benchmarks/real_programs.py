"""Races published programs, unedited and with no budget, and prints a Markdown table of the verdicts.

python benchmarks/real_programs.py [--show] [--stress SECONDS] [NAME ...]
"""

import argparse
import shlex
import sys
from dataclasses import replace

import package_index
import stress_races
from known_bugs import HERE, install_from_pypi

from lockfuzz.campaign.parallel import run_check
from lockfuzz.config.options import Options
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.settings import Plan

_PYTHON = shlex.quote(sys.executable)
_GIT = "git -c user.name=a -c user.email=a@example.com"
_HOOK = "[{id: fine, name: fine, entry: /bin/true, language: system}]"
_PRE_COMMIT = f"""
    git init -q hooks && cd hooks && echo '{_HOOK}' > .pre-commit-hooks.yaml && git add . && {_GIT} commit -qm 1
    git tag v1 && cd .. && git init -q app && cd app
    echo "repos: [{{repo: $(dirname $PWD)/hooks, rev: v1, hooks: [{{id: fine}}]}}]" > .pre-commit-config.yaml"""
_MODULES = "mkdir app; echo 'def f() -> int: return 1' > app/a.py; echo 'from a import f; x: int = f()' > app/b.py"
_NPM = "npm --silent --offline --no-audit --no-update-notifier"
_PACKAGE = f"""mkdir p && echo '{{"name": "p", "version": "1.0.0"}}' > p/package.json && {_NPM} pack ./p"""
_INSTALL = f"{_NPM} install --cache cache --prefix {{worker}} ./p-1.0.0.tgz"
_UV = f"{_PYTHON} -m uv --no-config pip install -q -p {_PYTHON} --cache-dir cache --target {{worker}} demo -i http://INDEX"

# For each program, what to install from PyPI, and the options of its race.
PROGRAMS = {
    "joblib": ("joblib==1.5.2", Options(race=(f"{HERE / 'programs/joblib_memory.py'}:operation",))),
    "pre-commit": (
        "pre-commit==4.3.0",
        Options(race=(f"cd app && {_PYTHON} -m pre_commit install-hooks",), prepare=_PRE_COMMIT),
    ),
    "Django": (
        "django==5.2.20",
        Options(race=(f"{_PYTHON} manage.py migrate -v0 sessions",), prepare=f"{_PYTHON} -m django startproject app ."),
    ),
    "mypy": ("mypy==1.18.2", Options(race=(f"{_PYTHON} -m mypy app",), prepare=_MODULES)),
    "npm": ("", Options(race=(f"{_INSTALL} && test -s {{worker}}/node_modules/p/package.json",), prepare=_PACKAGE)),
    "uv": ("uv==0.9.5", Options(race=(f"{_UV}/simple && test -f {{worker}}/demo.py",))),
    "git": (
        "",
        Options(
            race=(f"{_GIT} commit -q --allow-empty -m {{worker}}",),
            prepare=f"git init -q . && {_GIT} commit -q --allow-empty -m 0",
            observe="git log --format=%s",
            busy="128",
        ),
    ),
}


def plan_for(name: str) -> Plan:
    requirement, options = PROGRAMS[name]
    folders = (str(install_from_pypi(requirement)),) if requirement else ()
    options = Options(options, env=tuple(f"PYTHONPATH={folder}" for folder in folders) or None)
    if "INDEX" in options["race"][0]:
        index = package_index.address()
        options = Options(options, race=(options["race"][0].replace("INDEX", index),), allow=(index,))
    plan = plan_check(None, options, Config())
    return replace(plan, workspace=replace(plan.workspace, sys_path=(*folders, *plan.workspace.sys_path)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--show", action="store_true", help="print each result in full")
    parser.add_argument("--stress", type=float, metavar="SECONDS", help="also run an ordinary stress test")
    arguments = parser.parse_args()
    print(
        "| Program | Verdict | Seconds | Real schedules | Places settled | Bugs | Stress test |\n" + "| --- " * 7 + "|"
    )
    for name in arguments.names:
        result = run_check(plan_for(name))
        settled = f"{result.survey.settled:,} of {result.survey.places:,}" if result.survey else "-"
        bugs = "; ".join(f"{bug.invariant} ({', '.join(bug.hazards)})" for bug in result.bugs) or "-"
        cells = PROGRAMS[name][0] or name, result.verdict, f"{result.seconds:.0f}", str(result.schedules), settled, bugs
        stressed = stress_races.stress(plan_for(name), arguments.stress) if arguments.stress else "-"
        print(f"| {' | '.join(cells)} | {stressed} |", flush=True)
        if arguments.show:
            print(result, flush=True)


if __name__ == "__main__":
    main()
