"""Runs an ordinary stress test on a race, for comparison with lockfuzz's search.

Two processes start the operation at the same moment, again and again, each time from a fresh folder or database. The
test ends when the results are not those of a run in which the operations took turns. Nobody is paused or killed.
"""

import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from inspect import signature
from itertools import count

_PROCESSES = multiprocessing.get_context("fork")


def stress(plan, budget: float) -> str:
    """Returns the time until the results were wrong, or "no"."""
    target = plan.target
    routines = [
        each and (each.command or each.source) for each in (target.operations[0], target.prepare, target.observe)
    ]
    given = json.dumps([routines, target.busy, target.needs, target.env, budget])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(plan.workspace.sys_path)}
    done = subprocess.run([sys.executable, __file__, given], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout.splitlines()[-1]


_module = cache(runpy.run_path)


def _routine(text: str, env: list[str]) -> Callable[[str, str], str]:
    file, _, name = text.rpartition(":")
    if file.endswith(".py"):
        function = _module(file)[name]
        return lambda path, worker: repr(function(*(path, worker)[: len(signature(function).parameters)]))

    def run(path: str, worker: str) -> str:
        variables = dict(each.replace("{path}", path).split("=", 1) for each in env)
        command = text.replace("{path}", path).replace("{worker}", worker)
        done = subprocess.run(command, shell=True, env=os.environ | variables, capture_output=True, text=True)
        return str(done.returncode) if worker else done.stdout

    return run


def _side_by_side(routine: Callable[[str, str], str], path: str, workers: list[str]) -> dict[str, str]:
    barrier, results = _PROCESSES.Barrier(len(workers)), _PROCESSES.SimpleQueue()

    def run(worker: str) -> None:
        barrier.wait()
        try:
            results.put((worker, routine(path, worker)))
        except Exception as error:
            results.put((worker, type(error).__name__))

    processes = [_PROCESSES.Process(target=run, args=[worker]) for worker in workers]
    for process in processes:
        process.start()
    found = dict(results.get() for _ in workers)
    for process in processes:
        process.join()
    return found


@contextmanager
def _databases() -> Iterator[Iterator[str]]:
    """Starts a PostgreSQL server, and gives the URLs of fresh databases."""
    import psycopg

    from lockfuzz.services.postgres.servers import find_program

    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        data = "-D", f"{folder}/data"
        subprocess.run([find_program("initdb"), "-N", "-U", "postgres", *data], user=user, cwd=folder, check=True)
        control, settings = (find_program("pg_ctl"), *data), f"-k {folder} -c listen_addresses= -c fsync=off"
        subprocess.run([*control, "-l", f"{folder}/log", "-o", settings, "start"], user=user, cwd=folder, check=True)
        try:
            with psycopg.connect(host=folder, user="postgres", autocommit=True) as connection:
                names = (f"round{number}" for number in count())
                made = (connection.execute(f"CREATE DATABASE {name}") and name for name in names)
                yield (f"postgresql://postgres@{folder.replace('/', '%2F')}/{name}" for name in made)
        finally:
            subprocess.run([*control, "-m", "immediate", "stop"], user=user, cwd=folder, capture_output=True)


def _loop(texts: list[str | None], busy: str, urls: Iterator[str] | None, env: list[str], budget: float) -> str:
    began = time.monotonic()
    operation, prepare, observe = (text and _routine(text, env) for text in texts)

    def outcome(*batches: list[str]) -> dict[str, str]:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            path, results = next(urls) if urls else folder, {}
            if prepare:
                _side_by_side(prepare, path, [""])
            for workers in batches:
                results |= _side_by_side(operation, path, workers)
            results |= _side_by_side(observe, path, [""]) if observe else {}
        return {worker: result for worker, result in results.items() if not (worker and result == busy)}

    serial = [outcome(*map(list, order)) for order in ("AB", "BA", *("A", "B", "") * bool(busy))]
    while time.monotonic() - began < budget:
        if outcome(["A", "B"]) not in serial:
            return f"{time.monotonic() - began:.1f} s"
    return "no"


if __name__ == "__main__":
    texts, busy, needs, env, budget = json.loads(sys.argv[1])
    if needs:
        with _databases() as urls:
            print(_loop(texts, busy, urls, env, budget))
    else:
        print(_loop(texts, busy, None, env, budget))
