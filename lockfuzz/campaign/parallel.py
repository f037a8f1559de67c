"""The caller's side of a check. It starts a supervisor for each job, follows their progress, and merges results."""

import math
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

from multiprocess.connection import wait

from lockfuzz.campaign import requests
from lockfuzz.campaign.messages import Request, SupervisorLost
from lockfuzz.campaign.pool import POOL, Supervisor
from lockfuzz.data.finding import name_of
from lockfuzz.data.results import Floor, Result
from lockfuzz.data.settings import LONGEST_ALONE, USUAL_SECONDS, Plan, Settings, derived_seed
from lockfuzz.data.verdict import merge, with_doubt
from lockfuzz.data.words import joined
from lockfuzz.world.kernel.capabilities import give_up_the_machine

Answer = TypeVar("Answer")
_SHORTEST_PATIENCE = 10.0


def run_check(
    plan: Plan, *, keep_fixture: bool = False, on_progress: Callable[[Result], None] = lambda result: None
) -> Result:
    """Checks one target in `plan.jobs` supervisors at once, and returns their merged result."""
    target, workspace, settings, job_count = plan.target, plan.workspace, plan.settings, plan.jobs
    began = time.monotonic()
    usual = LONGEST_ALONE if target.operations else USUAL_SECONDS
    patience = max(usual if settings.ends_when_done else settings.budget, _SHORTEST_PATIENCE)
    latest: dict[Supervisor, Result] = {}
    with ExitStack() as stack:
        # A process with a second thread must not fork, so the supervisors start first.
        supervisors = [stack.enter_context(POOL.lease()) for _ in range(job_count)]
        if job_count > 1:
            # The jobs share their runs through a temporary file, which has no name and so can never be left behind. The
            # supervisors open it through the /proc folder of a thread that has no more capabilities than they have,
            # since the kernel may deny them any other.
            keeper = stack.enter_context(ThreadPoolExecutor(1))
            keeper.submit(give_up_the_machine).result()
            tid = keeper.submit(threading.get_native_id).result()
            file = stack.enter_context(tempfile.TemporaryFile())
            settings = replace(settings, shared_runs=f"/proc/{tid}/fd/{file.fileno()}", epoch=int(time.time()))
        for number, supervisor in enumerate(supervisors):
            seed = derived_seed(settings.seed, settings.shard, number)
            schedules = settings.schedules and math.ceil(settings.schedules / job_count)
            own = replace(settings, seed=seed, schedules=schedules, job=(number, job_count))
            supervisor.start(Request(requests.check, target, workspace, (own, began), patience, keep_fixture))
            latest[supervisor] = Result(target=target.name, verdict="inconclusive", sweep=Floor(0, 1))
        working = {supervisor.connection: supervisor for supervisor in latest}
        while working:
            for connection in wait(list(working)):
                supervisor = working[connection]
                latest[supervisor] = _next_result(supervisor, latest[supervisor])
                if not supervisor.is_working or connection.closed:
                    del working[connection]
            so_far = merge(list(latest.values()))
            on_progress(so_far)
            if settings.until_bug and so_far.verdict == "failed" and job_count > 1:
                break
    return so_far


def run_request(function: Callable[..., Answer], plan: Plan, *arguments: object, keep_fixture: bool = False) -> Answer:
    """Has one supervisor load `plan.target` and call `function` with it, and returns the function's result."""
    with POOL.lease() as supervisor:
        supervisor.start(Request(function, plan.target, plan.workspace, arguments, keep_fixture=keep_fixture))
        while supervisor.is_working:  # Only the last message is the result.
            answer: Answer = supervisor.receive()
        return answer


def _next_result(supervisor: Supervisor, before: Result) -> Result:
    """Returns a supervisor's next result. If the supervisor has failed, returns `before` with that failure noted.

    Most progress reports leave the findings out, so a result without findings keeps those of `before`.
    """
    try:
        result: Result = supervisor.receive()
    except SupervisorLost as lost:
        return with_doubt(before, f"A search process failed: {lost}")
    return result if result.findings else replace(result, findings=before.findings)


def note_unused_acceptances(result: Result, settings: Settings) -> Result:
    """Notes each accepted finding that did not occur, although all of its hazards were tried."""
    used = {(finding.key, finding.accepted) for finding in result.findings}
    found = {finding.key for finding in result.findings}
    looked_for = (each for each in settings.accepted if set(each.hazards) <= set(result.tried))
    unused = [
        each for each in looked_for if each.key not in found or (each.place and (each.key, each.reason) not in used)
    ]
    notes = (
        f"Accepted, but it did not occur in this run: {joined(', ', (name_of(each.key), each.place))}."
        for each in unused
    )
    return replace(result, notes=(*result.notes, *notes))
