"""Runs a script from `scripts.py` in lockfuzz workers, against lockfuzz's model of NFS."""

import pickle
import re
from pathlib import Path

from lockfuzz.campaign.parallel import run_request
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.history import RESOURCES, SENT_TWICE, Action, Fault, Point

MOUNTS = {"v3": Action("mount", how="3"), "v4": Action("mount", how="4"), "nolock": Action("mount-nolock")}


def answers(lines, mount):
    """Runs the script's lines, and returns each line with its answer. An empty `mount` means a local disk."""
    plan = plan_check(f"{Path(__file__).with_name('script_runner.py')}:Machine", options_from(), Config())
    return run_request(_answers, plan, lines, mount, keep_fixture=True)


def _answers(fixture, report, lines, mount):
    with fixture.executor.trial() as trial:
        if mount:
            trial.step(MOUNTS[mount])
        for name in "AB":
            _answer(trial, f"{name}: listing()")
        return [f"{line} -> {answer}" if (answer := _answer(trial, line)) else line for line in lines]


def _answer(trial, line):
    if call := re.fullmatch(r"(twice )?(\w): (.*)", line):
        world, name, code = trial.world, call[2], call[3]
        request = pickle.dumps(("next_time", (code,), {}))
        world.workers.order(name, "invoke", RESOURCES[0], world.address_of(RESOURCES[0]), request)
        fault = Fault(Point(code.partition("(")[0]), SENT_TWICE) if call[1] else None
        [reply] = trial.step(Action("acquire", name, fault=fault)).replies
        return reply.detail.removeprefix("Answer: ")
    verb, word = line.split()
    if verb == "wait":
        trial.step(Action("clock", seconds=float(word)))
    elif verb == "kill":
        trial.step(Action("crash", word, how="SIGKILL"))
    elif verb == "partition":
        assert trial.step(Action("partition", word))
    return ""
