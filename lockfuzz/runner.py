"""The caller's side of a check: starts supervisors, follows them, and joins what they find."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

from multiprocess.connection import wait

from . import jobs
from .plan import Plan
from .results import Key, Result, name_of
from .settings import Settings, derived_seed
from .supervisor import POOL, Job, Supervisor, SupervisorLost
from .verdict import merge, with_doubt

Answer = TypeVar("Answer")
_SHORTEST_IMPORT_PATIENCE = 10.0


def run_check(
    plan: Plan, *, keep_bench: bool = False, on_progress: Callable[[Result], None] = lambda result: None
) -> Result:
    target, place, settings, job_count = plan.target, plan.place, plan.settings, plan.jobs
    began = time.monotonic()
    latest: dict[Supervisor, Result] = {}
    shared: set[Key] = set()
    with ExitStack() as stack:
        for number in range(job_count):
            supervisor = stack.enter_context(POOL.lease())
            seed = derived_seed(settings.seed, settings.shard, number)
            own = replace(settings, seed=seed, schedules=math.ceil(settings.schedules / job_count))
            patience = max(settings.budget, _SHORTEST_IMPORT_PATIENCE)
            supervisor.start(Job(jobs.check, target, place, (own, began), patience, keep_bench))
            latest[supervisor] = Result(target=target.name, verdict="inconclusive")
        working = {supervisor.connection: supervisor for supervisor in latest}
        while working:
            for connection in wait(list(working)):
                supervisor = working[connection]
                latest[supervisor] = _next_word(supervisor, latest[supervisor])
                if not supervisor.is_working or connection.closed:
                    del working[connection]
            so_far = merge(list(latest.values()))
            on_progress(so_far)
            # With a count and not a time to fill, each search stays as it would be alone, so that a run repeats.
            for key in {each.key for each in so_far.limits} - shared if not settings.schedules else ():
                shared.add(key)
                for supervisor in working.values() if job_count > 1 else ():
                    supervisor.tell(key)
            if settings.until_bug and so_far.verdict == "failed" and job_count > 1:
                break
    return so_far


def run_job(function: Callable[..., Answer], plan: Plan, *arguments: object, keep_bench: bool = False) -> Answer:
    with POOL.lease() as supervisor:
        answer: Answer = supervisor.run(Job(function, plan.target, plan.place, arguments, keep_bench=keep_bench))
        return answer


def _next_word(supervisor: Supervisor, before: Result) -> Result:
    try:
        result: Result = supervisor.receive()
    except SupervisorLost as lost:
        return with_doubt(before, f"A search was lost: {lost}")
    return result if result.findings else replace(result, findings=before.findings)


def point_out_unused(result: Result, settings: Settings) -> Result:
    """Note the accepted findings that were looked for and did not occur."""
    found = {finding.key for finding in result.findings}
    unused = [each for each in settings.accepted if each.key not in found and set(each.hazards) <= set(result.tried)]
    notes = (f"Accepted, but it did not occur in this run: {name_of(each.key)}." for each in unused)
    return replace(result, notes=(*result.notes, *notes))
