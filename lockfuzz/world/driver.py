"""Speaks to a driver: a program in any language that takes one call a line, and answers each with one line.

A driver's worker starts as a fork of the Python template, and so gets the same filter, limits and container as any
other. At its first order it replaces itself with the driver. The driver's start is therefore a part of that call, and
can be paused like the rest of it.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from lockfuzz.data.errors import UsageError
from lockfuzz.data.words import printable, shortened
from lockfuzz.world.host import Host
from lockfuzz.world.kernel import procfs
from lockfuzz.world.tasks import Channel, Worker

_LONGEST_LINE = 65536  # In bytes.
_LINES_SHOWN, _CHARACTERS_SHOWN = 8, 300  # These limit how much of a driver's output goes into a message.
# Each call's status in a history after the answer yes, and after the answer no.
_STATUSES = {
    "acquire": ("held", "busy"),
    "acquire_shared": ("held", "busy"),
    "release": ("released", "released"),
    "release_shared": ("released", "released"),
    "held": ("yes", "no"),
    "work": ("worked", "refused"),
}
_ONLY_ANSWERS = "Its standard output is only for its answers. Print anything else to standard error."


class DriverChannel:
    """Takes the orders that a Python worker takes, and gives its answers in the same form."""

    def __init__(self, host: Host, worker: Worker, starter: Channel) -> None:
        """`starter` leads to the Python process that is to become the driver."""
        self.first_line: dict[str, Any] | None = None
        self._host, self._worker = host, worker
        worker.is_a_driver = True
        self._starter: Channel | None = starter
        far_input, self._input = os.pipe()
        self.descriptor, far_output = os.pipe()
        self._far_ends = [far_input, far_output]
        os.set_blocking(self.descriptor, False)
        self._call = ""  # This is the line that the driver has yet to answer.
        self._unread = b""

    def send(self, *order: Any) -> None:
        match order:
            case ("call", kind, _, _, path, shared, *_):
                name = "held" if kind == "check" else kind
                has_a_shared_form = name == "acquire" or f"{name}_shared" in (self.first_line or {}).get("calls", ())
                self._ask(path, f"{name}_shared" if shared and has_a_shared_form else name)
            case ("verify", path, done, begun):
                self._ask(path, f"verify {done} {begun}")
            case ("prepare", path):
                self._ask(path, "prepare")
            case ("start", path):
                self._ask(path, "")
            case ("exit", _):
                self._close_input()
            case _:
                raise UsageError("a driver has no Python object to call. It takes only the calls that it declares.")

    def receive(self) -> tuple[Any, bool] | None:
        """The answer is None until a whole line has come. A driver's threads are never known to be at rest."""
        data = os.read(self.descriptor, _LONGEST_LINE)
        if not data:
            return None
        *lines, self._unread = (self._unread + data).split(b"\n")
        if len(self._unread) > _LONGEST_LINE:
            raise self._wrong(f"prints a line of more than {_LONGEST_LINE:,} bytes. {_ONLY_ANSWERS}")
        answer = None
        for line in filter(None, (each.decode("utf-8-sig", "replace").strip() for each in lines)):
            if self.first_line is None:
                answer = self._take_the_first_line(line)
            elif self._call and self._is_an_answer(line):
                answer = self._as_an_answer(line)
            elif not self._worker.doomed:  # A program may say goodbye as it ends.
                when = f"in answer to `{self._call}`" if self._call else "though no call is under way"
                raise self._wrong(
                    f"prints {self._quoted(line)} {when}. Each call takes one line: yes, no, or error and a text."
                    f" {_ONLY_ANSWERS}"
                )
        return answer, False

    def close(self) -> None:
        self._close_input()
        if self._starter:
            self._close_the_starter()
        if self.descriptor >= 0:
            self._read_the_rest()
            os.close(self.descriptor)
            self.descriptor = -1

    def output(self) -> list[str]:
        """The last lines of its standard error, and anything on its standard output that was not taken as a line."""
        self._read_the_rest()
        errors = Path(self._host.sandbox.pipes, f"{self._worker.pid}.stderr")
        text = b"\n".join((self._unread, errors.read_bytes() if errors.exists() else b"")).decode(errors="replace")
        lines = [self._shareable(line) for line in text.splitlines() if line.strip()]
        if len(lines) > _LINES_SHOWN:  # Some runtimes put the cause before the stack, and some after it.
            lines[_LINES_SHOWN - 2 : -2] = ["..."]
        return lines

    def with_output(self, story: str) -> str:
        output = self.output()
        return "\n  ".join([f"{story} Its output:", *output]) if output else story

    def _ask(self, path: str, call: str) -> None:
        self._call = call
        if self._starter:
            self._starter.send_descriptors(self._far_ends, "become_a_driver", path)
            self._close_the_starter()
        else:
            self._write_the_call()

    def _write_the_call(self) -> None:
        with suppress(OSError):  # A death is noticed elsewhere.
            os.write(self._input, f"{self._call}\n".encode())

    def _take_the_first_line(self, line: str) -> dict[str, Any] | None:
        """Return it if it is all that was asked for."""
        with suppress(ValueError, RecursionError):
            declared = json.loads(line)
            self.first_line = declared if isinstance(declared, dict) else None
        if self.first_line is None:
            raise self._wrong(
                f"prints {self._quoted(line)} as its first line, which must be a JSON object such as {{}}."
                f" {_ONLY_ANSWERS}"
            )
        self._worker.program = frozenset(procfs.family(self._worker.pid))
        if not self._call:
            return self.first_line
        self._write_the_call()
        return None

    def _is_an_answer(self, line: str) -> bool:
        word, _, text = line.partition(" ")
        return word.rstrip(":") == "error" or line in ("yes", "no") or (word == "no" and self._may_follow_no(text))

    def _may_follow_no(self, text: str) -> bool:
        return self._call.startswith("verify") or (self._call.startswith("acquire") and text.isdecimal())

    def _as_an_answer(self, line: str) -> Any:
        call, self._call = self._call.partition(" ")[0], ""
        word, _, text = line.partition(" ")
        if call not in _STATUSES:  # The answer to verify or prepare is its complaint.
            return "" if word == "yes" else text or f"{call} answers {word}."
        if word not in ("yes", "no"):
            return "raised", line, "error", 0
        return _STATUSES[call][word == "no"], str(word == "yes"), "", int(text or 0)

    def _quoted(self, line: str) -> str:
        return repr(self._shareable(line))

    def _shareable(self, line: str) -> str:
        return shortened(printable(self._host.shareable(self._host.sandbox.shorten(line))), _CHARACTERS_SHOWN)

    def _wrong(self, story: str) -> UsageError:
        return UsageError(self.with_output(f"the driver {story}"))

    def _read_the_rest(self) -> None:
        with suppress(OSError):
            self._unread += os.read(self.descriptor, _LONGEST_LINE)

    def _close_input(self) -> None:
        if self._input >= 0:
            os.close(self._input)
            self._input = -1

    def _close_the_starter(self) -> None:
        assert self._starter
        self._starter.close()
        self._starter = None
        for descriptor in self._far_ends:
            os.close(descriptor)
