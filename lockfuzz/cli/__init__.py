"""Implements the `lockfuzz` command."""

import gc
import signal


def main() -> int:
    """Runs the command as the whole of a process, and returns the exit status. Other code calls `arguments.run`."""
    # Until there is something to clean up, Ctrl-C just ends the process. As an exception it would print a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.disable()  # The imports make many objects that last for ever, and that no collection needs to look at.
    from lockfuzz.cli.arguments import run

    gc.freeze()
    gc.enable()
    return run()
