"""Runs one sequence of calls in two plain processes and again in two workers, and compares each step's results."""

import multiprocessing
import pickle
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from differential import calls
from differential.sequences import DIE, sequence
from lockfuzz.campaign.parallel import run_request
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.history import RESOURCES, Action
from lockfuzz.strategies.explorer.follower import Follower
from lockfuzz.strategies.explorer.learn import Knowledge
from lockfuzz.strategies.explorer.runs import run_of
from lockfuzz.strategies.explorer.steps import Mode
from lockfuzz.world.kernel import procfs
from lockfuzz.world.kernel.syscalls import NAMES
from lockfuzz.world.record.trace import How

WAITS = "waits"


class Score(NamedTuple):
    """How many requests a run has made, and how many the model has answered before it met an opaque one."""

    requests: int = 0
    answered: int = 0
    wrong: tuple = ()


def _serve(link, folder):
    process = calls.Process(folder)
    while True:
        link.send(process.perform(*link.recv()))


class _PlainProcess:
    def __init__(self, folder):
        self.link, far_end = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=(far_end, folder))
        self._process.start()

    def end(self):
        self._process.kill()
        self._process.join()

    def result(self):
        """Waits for the current call's result, or returns WAITS once the process is asleep waiting for a lock."""
        while not self.link.poll(0.0005):
            number = procfs.read(f"/proc/{self._process.pid}/syscall").partition(" ")[0]
            is_locking = number.isdigit() and NAMES.get(int(number)) in ("flock", "fcntl")
            if is_locking and procfs.activity(self._process.pid)[0] == "S" and not self.link.poll():
                return WAITS
        return self.link.recv()


def _in_plain_processes(steps):
    """Runs the steps in two untraced processes. For each step, yields the result of each process that answered."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        processes, waiting = {name: _PlainProcess(folder) for name in "AB"}, set()
        stack.callback(lambda: [process.end() for process in processes.values()])
        for name, call in steps:
            if call == DIE:
                processes[name].end()
                processes[name], waiting = _PlainProcess(folder), waiting - {name}
                results = {name: ""}
            elif name in waiting:
                yield {}
                continue
            else:
                processes[name].link.send(call)
                results = {name: processes[name].result()}
            # A waiter that this call has woken may take or release a lock, and so wake the caller. The waiters and the
            # caller are therefore asked again.
            for other in (*waiting, *waiting, name):
                if results.get(other, WAITS) == WAITS:
                    results[other] = processes[other].result()
            yield {each: result for each, result in results.items() if result and (each == name or result != WAITS)}
            waiting = {each for each, result in results.items() if result == WAITS}


class _Scoring(Follower):
    """A worker is told by an unseen order which call to make, so each call starts a branch of its own."""

    def _graft(self, mind, cause, turn):
        return super()._graft(mind, cause and (cause, self.done), turn)


def _score(trial):
    knowledge, run = Knowledge(trial.state.traits), run_of(trial, Mode(counts=True))
    # A wrong answer is a lesson, after which the run is followed again without the model.
    knowledge.add(run, _Scoring)
    entries = (entry for step in trial.world.trace.steps for entry in step.entries)
    requests = sum(
        entry.how in (How.ASKS, How.ASKS_AGAIN, How.BORN) and entry.request.name != "reply" for entry in entries
    )
    return Score(requests, knowledge.tree.answers_compared, tuple(knowledge.tree.wrong_answers))


def _in_workers(fixture, report, steps, is_still):
    """Runs the steps in two lockfuzz workers. Returns each step's results, any blind spots, and the model's score.

    On a still clock, a second passes before each step, so that the times of files differ.
    """
    results = []
    with fixture.executor.trial(still=is_still) as trial:
        world = trial.world
        for name, call in steps:
            if is_still:
                trial.step(Action("clock", seconds=1))
            if call == DIE:
                event = trial.step(Action("crash", name, how="SIGKILL"))
            elif not trial.state.is_calling(name):
                request = pickle.dumps(("prepare_a_call", call, {}))
                world.workers.order(name, "invoke", RESOURCES[0], world.address_of(RESOURCES[0]), request)
                event = trial.step(Action("acquire", name))
            else:
                event = None
            replies = event.replies if event else ()
            results.append({each.worker: each.detail.removeprefix("Result: ") or WAITS for each in replies})
    score = Score()
    if is_still:
        score = _score(trial)
    return results, [spot.name for spot in fixture.executor.blind_spots], score


def compare(steps, *, is_still=False):
    """Returns a text that lists the steps up to the first whose results differ, and the model's score.

    The text is empty if the two runs and the model agree, and there is no blind spot.
    """
    plan = plan_check(f"{Path(__file__).parent / 'calls.py'}:Interpreter", options_from(), Config())
    ours, blind_spots, score = run_request(_in_workers, plan, steps, is_still, keep_fixture=True)
    lines = []
    for (name, call), plain, own in zip(steps, list(_in_plain_processes(steps)), ours, strict=True):
        lines.append(f"{name} {call} -> {plain}")
        if plain != own:
            return "\n".join([*lines, f"In our world: {own}"]), score
    if score.wrong:
        return "\n".join([*lines, f"The model is wrong about a {score.wrong[0]}"]), score
    return f"It has blind spots: {blind_spots}" if blind_spots else "", score


def disagreement(seed):
    return compare(sequence(seed))[0]
