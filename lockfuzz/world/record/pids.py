"""Knows whose each PID of a schedule is, when its process started, and which processes a worker can see."""

from lockfuzz.data.history import Whom
from lockfuzz.world.state.tasks import Step, Task, Worker
from lockfuzz.world.time.clock import Clock


class Pids:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.workers: dict[int, Worker] = {}  # Includes the dead.
        self.stand_ins: dict[int, int] = {}  # For a dead worker's PID, the unrelated process that seems to have it now.
        self.starts: dict[int, int] = {}  # The virtual time at which each process started.

    def note_start(self, pid: int) -> None:
        self.starts[pid] = self._clock.now

    def owner_of(self, pid: int) -> Worker | None:
        """Returns the worker that has this PID or that started the process."""
        return self.workers.get(pid) or next((each for each in self.workers.values() if pid in each.helpers), None)

    def whom(self, pid: int) -> Whom:
        worker = self.workers.get(pid) or next((each for each in self.workers.values() if pid in each.program), None)
        return Whom(worker.name, worker.status is not None) if worker else Whom()

    def all(self) -> list[int]:
        return [pid for worker in self.workers.values() for pid in (worker.pid, *worker.helpers)]

    def latest_named(self, name: str) -> Worker | None:
        return next((each for each in reversed(self.workers.values()) if each.name == name), None)

    def reuse(self, freed: list[int], bystander: int) -> None:
        self.note_start(bystander)
        self.stand_ins |= dict.fromkeys(freed, bystander)

    def leave_as_a_zombie(self, freed: list[int], zombie: int) -> None:
        self.stand_ins |= dict.fromkeys(freed, zombie)
        if freed[0] in self.starts:
            self.starts[zombie] = self.starts[freed[0]]

    def left_by(self, name: str) -> list[int]:
        """Returns the PIDs that the named worker's death has freed, unless they are already reused.

        An external program may have stored the PID of any of its processes.
        """
        dead = [each for each in self.workers.values() if each.name == name and each.status is not None]
        if not dead or dead[-1].pid in self.stand_ins:
            return []
        worker = dead[-1]
        if not worker.runs.programs:
            return [worker.pid]
        living = {task.pid for task in worker.tasks.values()}
        return [worker.pid, *(worker.helpers - living - {worker.pid})]

    def real_pid(self, asker: Task, pid: int) -> int:
        """A worker in a container may see a false PID as its own."""
        return asker.worker.pid if asker.worker and pid and pid == asker.worker.shown_pid else pid

    def can_see(self, asker: Task, pid: int) -> bool:
        """A process in another PID namespace is invisible."""
        owner = None if self._clock.boots and pid in self.stand_ins else self.owner_of(pid)
        return not (owner and asker.worker) or owner.container is asker.worker.container

    def is_another_users(self, asker: Task, pid: int) -> bool:
        owner = self.owner_of(pid)
        return owner is not None and owner is not asker.worker and owner.is_other_user and owner.status is None

    def is_stopped_by_signal(self, pid: int) -> bool:
        tasks = (worker.tasks.get(pid) for worker in self.workers.values())
        return any(task and task.stopped is Step.WAIT_FOR_SIGCONT for task in tasks)

    def forget_paths(self) -> None:
        """Is called when a file that a process has open may have got another name."""
        for worker in self.workers.values():
            for process in worker.processes.values():
                for handle in process.handles.values():
                    handle.path = ""
