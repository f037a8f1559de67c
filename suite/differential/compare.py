"""Runs one sequence of calls in two plain processes and again in two workers, and compares each step's results."""

import multiprocessing
import pickle
import tempfile
from contextlib import ExitStack
from pathlib import Path

from differential import calls
from differential.sequences import sequence
from lockfuzz.campaign.parallel import run_request
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.history import RESOURCES, Action
from lockfuzz.world.kernel import procfs
from lockfuzz.world.kernel.syscalls import NAMES

WAITS = "waits"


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
        for process in processes.values():
            stack.callback(process.end)
        for name, call in steps:
            if name in waiting:
                yield {}
                continue
            processes[name].link.send(call)
            results = {name: processes[name].result()}
            # A waiter that this call has woken may take or release a lock, and so wake the caller. The waiters and the
            # caller are therefore asked again.
            for other in (*waiting, *waiting, name):
                if results.get(other, WAITS) == WAITS:
                    results[other] = processes[other].result()
            yield {each: result for each, result in results.items() if each == name or result != WAITS}
            waiting = {each for each, result in results.items() if result == WAITS}


def _in_workers(fixture, report, steps):
    """Runs the steps in two lockfuzz workers. Returns the results of each step, and any blind spots that were seen."""
    results = []
    with fixture.executor.trial() as trial:
        world = trial.world
        for name, call in steps:
            if trial.state.is_calling(name):
                results.append({})
                continue
            request = pickle.dumps(("prepare_a_call", call, {}))
            world.workers.order(name, "invoke", RESOURCES[0], world.address_of(RESOURCES[0]), request)
            replies = trial.step(Action("acquire", name)).replies
            results.append({each.worker: each.detail.removeprefix("Result: ") or WAITS for each in replies})
    return results, [spot.name for spot in fixture.executor.blind_spots]


def disagreement(seed):
    """Returns a text that lists the seed's steps up to the first whose results differ, or that names a blind spot.

    The text is empty if the two runs agree and there is no blind spot.
    """
    steps, folder = sequence(seed), Path(__file__).parent
    plan = plan_check(f"{folder / 'calls.py'}:Interpreter", options_from(), Config())
    ours, blind_spots = run_request(_in_workers, plan, steps, keep_fixture=True)
    lines = [f"Seed {seed}"]
    for (name, call), plain, own in zip(steps, list(_in_plain_processes(steps)), ours, strict=True):
        lines.append(f"{name} {call} -> {plain}")
        if plain != own:
            return "\n".join([*lines, f"In our world: {own}"])
    return f"Seed {seed} has blind spots: {blind_spots}" if blind_spots else ""
