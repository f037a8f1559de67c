"""Talks to a driver: a program in any language that reads one call per line, and answers each with one line.

A driver's worker is forked from a Python process like any other worker, and so gets the same seccomp filter, resource
limits and container. On its first call the worker replaces itself with the driver. The driver's startup is therefore
part of the first call, and can be paused like the rest of that call.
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
from lockfuzz.world.state.channel import Channel
from lockfuzz.world.state.tasks import Worker

_LONGEST_LINE = 65536  # A driver may print at most this many bytes in one line.
# A message shows about this many lines of a driver's output, and this many characters of each line.
_LINES_SHOWN, _CHARACTERS_SHOWN = 8, 300
# The status of each call after a `yes`, and after a `no`.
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
    """Makes a driver look like a Python worker, by translating orders into lines and lines into answers."""

    def __init__(self, host: Host, worker: Worker, starter: Channel) -> None:
        """`starter` is the channel to the Python process that will become the driver."""
        self.first_line: dict[str, Any] | None = None  # The JSON object that the driver prints when it starts.
        self._host, self._worker = host, worker
        self._starter: Channel | None = starter
        far_input, self._input = os.pipe()
        self.descriptor, far_output = os.pipe()
        self._far_ends = [far_input, far_output]
        os.set_blocking(self.descriptor, False)
        self._call = ""  # The call that the driver has yet to answer, if any.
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
        """The answer is None until a whole line has arrived. A driver's threads are never known to be idle."""
        data = os.read(self.descriptor, _LONGEST_LINE)
        if not data:
            return None
        *lines, self._unread = (self._unread + data).split(b"\n")
        if len(self._unread) > _LONGEST_LINE:
            raise self._protocol_error(f"prints a line of more than {_LONGEST_LINE:,} bytes. {_ONLY_ANSWERS}")
        answer = None
        for line in filter(None, (each.decode("utf-8-sig", "replace").strip() for each in lines)):
            if self.first_line is None:
                answer = self._take_the_first_line(line)
            elif self._call and self._is_an_answer(line):
                answer = self._as_an_answer(line)
            elif not self._worker.death_is_expected:  # A driver that is being ended may print anything as it exits.
                when = f"in answer to `{self._call}`" if self._call else "though no call is under way"
                raise self._protocol_error(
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
        """Returns the driver's standard error and any unparsed standard output, cut to a few lines for a message."""
        self._read_the_rest()
        errors = Path(self._host.sandbox.pipes, f"{self._worker.pid}.stderr")
        text = b"\n".join((self._unread, errors.read_bytes() if errors.exists() else b"")).decode(errors="replace")
        lines = [self._shareable(line) for line in text.splitlines() if line.strip()]
        # A runtime may print an error's cause either before or after the stack, so both ends are kept.
        if len(lines) > _LINES_SHOWN:
            lines[_LINES_SHOWN - 2 : -2] = ["..."]
        return lines

    def with_output(self, message: str) -> str:
        output = self.output()
        return "\n  ".join([f"{message} Its output:", *output]) if output else message

    def _ask(self, path: str, call: str) -> None:
        """Sends a call to the driver. The first call starts the driver, and is written once its first line arrives."""
        self._call = call
        if self._starter:
            self._starter.send_descriptors(self._far_ends, "become_a_driver", path)
            self._close_the_starter()
        else:
            self._write_the_call()

    def _write_the_call(self) -> None:
        with suppress(OSError):  # If the driver has died, the code that watches processes reports the death.
            os.write(self._input, f"{self._call}\n".encode())

    def _take_the_first_line(self, line: str) -> dict[str, Any] | None:
        """Sends the call that was waiting for the driver to start. If none was, the line's object is the answer."""
        with suppress(ValueError, RecursionError):
            declared = json.loads(line)
            self.first_line = declared if isinstance(declared, dict) else None
        if self.first_line is None:
            raise self._protocol_error(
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
        """Returns whether a driver may answer `no <text>`: `verify` may add any message, and an acquire a PID."""
        return self._call.startswith("verify") or (self._call.startswith("acquire") and text.isdecimal())

    def _as_an_answer(self, line: str) -> Any:
        """Converts the driver's line into the answer that a Python worker would give to the pending call."""
        call, self._call = self._call.partition(" ")[0], ""
        word, _, text = line.partition(" ")
        if call not in _STATUSES:  # For `verify` and `prepare`, the answer is an error message, or empty on success.
            return "" if word == "yes" else text or f"{call} answers {word}."
        if word not in ("yes", "no"):
            return "raised", line, "error", 0
        after_yes, after_no = _STATUSES[call]
        status = after_yes if word == "yes" else after_no
        return status, str(word == "yes"), "", int(text or 0)

    def _quoted(self, line: str) -> str:
        return repr(self._shareable(line))

    def _shareable(self, line: str) -> str:
        return shortened(printable(self._host.shareable(self._host.sandbox.shorten(line))), _CHARACTERS_SHOWN)

    def _protocol_error(self, message: str) -> UsageError:
        return UsageError(self.with_output(f"the driver {message}"))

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
