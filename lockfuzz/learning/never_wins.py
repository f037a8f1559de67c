"""Explains a lock that no worker can ever acquire, by showing what its acquire was doing and what it printed."""

from pathlib import Path

from lockfuzz.data.table import syscall_text
from lockfuzz.data.words import joined
from lockfuzz.learning.steps import win
from lockfuzz.trial.executor import Executor
from lockfuzz.trial.trial import Trial

_LINES_SHOWN = 4  # Of the last system calls, and of the last output.
_LONGEST_LINE = 200


def what_its_acquire_did(executor: Executor) -> list[str]:
    """Runs an acquire with no rival, and returns lines that give its outcome, last system calls and last output."""
    with executor.trial(detailed=True) as trial:
        folder = Path(trial.world.sandbox.pipes)
        # Only a Python worker must be told to write its output to a file. A command or a driver does so already.
        if executor.traits.is_in_python:
            trial.ask("A", "write_output_to", str(folder / "worker.stderr"))
        status = win(trial, "A").status
        lines = [f"With no rival, its acquire {_ending(trial, status)}."]
        syscalls = (each for event in reversed(trial.history) for each in reversed(event.syscalls))
        latest = dict.fromkeys(joined("  at ", (syscall_text(each), each.line)) for each in syscalls)
        lines += [f"It called: {each}" for each in reversed(list(latest)[:_LINES_SHOWN])]
        output = "\n".join(file.read_text(errors="replace") for file in sorted(folder.glob("*.stderr")))
        said = [line for line in dict.fromkeys(executor.host.shareable(output).splitlines()) if line.strip()]
        lines += [f"It printed: {line[:_LONGEST_LINE]}" for line in said[-_LINES_SHOWN:]]
    return [trial.world.shareable(line) for line in lines]


def _ending(trial: Trial, status: str) -> str:
    if status != "waiting":
        return "is refused each time" if status == "busy" else "fails"
    worker_thread = trial.world.workers.thread("A")
    doing = "keeps making system calls" if worker_thread.call and worker_thread.call.is_spinning else "waits"
    line = trial.world.recorder.line_of(worker_thread.task) if worker_thread.task else ""
    return joined(" ", (f"still {doing} after {trial.state.time:.0f} s", line and f"at {line}"))
