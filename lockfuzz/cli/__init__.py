"""Implements the `lockfuzz` command."""

import signal
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    # Until there is something to clean up, Ctrl-C just ends the process. As an exception it would print a traceback.
    before = signal.signal(signal.SIGINT, signal.SIG_DFL)
    from lockfuzz.cli.arguments import run

    try:
        return run(argv)
    finally:
        if argv is not None:
            signal.signal(signal.SIGINT, before)
