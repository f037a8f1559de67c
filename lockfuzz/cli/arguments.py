"""Parses the `lockfuzz` command line, and calls the function in `commands` that does the work."""

import argparse
import io
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lockfuzz.cli import commands
from lockfuzz.cli.starters import STARTERS
from lockfuzz.cli.terminal import complain, open_closed_streams, say
from lockfuzz.config.options import Where, declared_for
from lockfuzz.data.errors import UsageError
from lockfuzz.data.settings import SEARCHES

_EXIT_STATUSES = """exit status:
  0  no bug was found (replay: the schedule no longer breaks the target)
  1  a bug was found (replay: the schedule breaks the target again)
  2  wrong usage, or lockfuzz found no way to call the target
  3  inconclusive, for a reason that the output gives"""

_IN_A_RACE: dict[str, dict[str, object]] = {
    "search": {
        "choices": [each for each in SEARCHES if each != "exhaustive"],
        "help": "what follows the floor: stateful (the default) mixes systematic and random schedules,"
        " and machine runs only random ones",
    },
    "busy": {"help": "the exceptions or exit statuses with which a call says that it is busy"},
}


class _Parser(argparse.ArgumentParser):
    def print_help(self, file: Any = None) -> None:
        if file:
            super().print_help(file)
        else:  # Unlike `say`, argparse's own printing fails if standard output is closed or full.
            say(self.format_help().rstrip("\n"))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="lockfuzz",
        description="Finds the shortest sequence of events that breaks an inter-process lock.",
        epilog=_EXIT_STATUSES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    subcommands = parser.add_subparsers(dest="name", metavar="COMMAND")

    def command(name: str, work: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        # Flags cannot be abbreviated, because adding a flag could make the abbreviation in a user's script ambiguous.
        own = subcommands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        own.set_defaults(work=work)
        return own

    check = command(
        "check", commands.check, "search for a schedule (a sequence of calls, pauses and faults) that breaks a lock"
    )
    check.add_argument(
        "targets",
        nargs="*",
        metavar="TARGET",
        help="the lock: path/to/file.py:Name, package.module:Name, or a name from `lockfuzz list`"
        " (default: the targets in pyproject.toml)",
    )
    _add_flags(check.add_argument_group("what to search"), Where.LOCK_SEARCH)
    _add_flags(check.add_argument_group("how to run the lock"), Where.LOCK)

    race = command(
        "race", commands.check, "run operations side by side, and search for results that they never give one at a time"
    )
    race.add_argument(
        "targets",
        nargs="*",
        metavar="OPERATION",
        help="a function, as path/to/file.py:name or package.module:name (default: the races in pyproject.toml)",
    )
    _add_flags(race.add_argument_group("what to search"), Where.RACE_SEARCH)
    group = race.add_argument_group("how to run the operations")
    _add_commands(
        group,
        "an operation that is a shell command, in which {path} is a fresh folder and {worker} is a letter"
        " for each process; repeat the flag for each operation",
    )
    _add_flags(group, Where.RACE)

    replay = command("replay", commands.replay, "run a finding's schedule again")
    export = command(
        "export",
        commands.export,
        "write a pytest file that fails for as long as a finding's schedule breaks the target",
    )
    for each in (replay, export):
        each.add_argument("finding", metavar="FINDING.json", help="a file from the findings folder of a run")
        each.add_argument(
            "--target",
            dest="targets",
            action="append",
            default=[],
            metavar="TARGET",
            help="use this lock instead of the finding's own; for a race, repeat the flag for each function",
        )
        group = each.add_argument_group("how to run the lock or the race")
        _add_commands(group, "the lock's shell command; for a race, repeat the flag for each command")
        _add_flags(group, Where.LOCK | Where.RACE, but="command")
    replay.add_argument("-v", "--verbose", action="store_true", help="show each system call and its source line")

    init = command("init", commands.init, "write a file for you to edit, through which lockfuzz can call your lock")
    what = init.add_mutually_exclusive_group(required=True)
    what.add_argument("target", nargs="?", metavar="TARGET", help="write an adapter class for this Python lock")
    what.add_argument(
        "--language", choices=STARTERS, help="write a driver, which is a program that calls a lock in this language"
    )
    _add_flags(init.add_argument_group("how to run the lock"), Where.LOCK)
    for each in (export, init):
        each.add_argument("-o", "--output", metavar="FILE", help="the file to create")

    merge = command("merge", commands.merge, "merge the reports of several --shard runs into one")
    merge.add_argument(
        "folders",
        nargs="+",
        metavar="RUN",
        help="the folder of one run, or a reports folder, whose newest run is then used",
    )
    prune = command("prune", commands.remove_old_runs, "remove old runs from the reports folder")
    prune.add_argument("--keep", type=int, required=True, metavar="N", help="how many of the newest runs to keep")
    for each in (check, race, merge):
        each.add_argument("-v", "--verbose", action="store_true", help="print every finding in full, limits too")
    for each in (check, race, merge, prune):
        _add_flags(each, Where.REPORTS)
    command(
        "list",
        commands.list_all,
        "list the bundled locks, the hazards (faults that are tried) and the invariants (rules that are checked)",
    )
    return parser


def _add_commands(group: Any, summary: str) -> None:
    """Adds a --command flag that can be repeated, since a race may have several commands."""
    group.add_argument("--command", dest="commands", action="append", default=[], metavar="COMMAND", help=summary)


def _add_flags(group: Any, where: Where, but: str = "") -> None:
    changes = _IN_A_RACE if where & (Where.RACE_SEARCH | Where.RACE) else {}
    for name, option in declared_for(where).items():
        if name != but:
            group.add_argument(f"--{name.replace('_', '-')}", **option.flag | changes.get(name, {}))


@contextmanager
def _signals_as_exceptions() -> Iterator[None]:
    def interrupt(number: int, _: object) -> None:
        raise KeyboardInterrupt(number)

    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    try:
        for number, handler in before.items():
            if (number, handler) != (signal.SIGHUP, signal.SIG_IGN):  # Under nohup, SIGHUP stays ignored.
                signal.signal(number, interrupt)
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run(argv: Sequence[str] | None = None) -> int:
    open_closed_streams()
    parser = _parser()
    arguments, extra = parser.parse_known_args(argv)
    if extra and (arguments.name not in ("check", "race") or any(word.startswith("-") for word in extra)):
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    if extra:  # Targets may also come after flags, where argparse leaves them unparsed.
        arguments.targets += extra
    if arguments.version:
        from importlib.metadata import version

        say(f"lockfuzz {version('lockfuzz')}")
        return 0
    if not arguments.name:
        parser.print_help(sys.stderr)
        return commands.WRONG_USAGE
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if sys.platform != "linux":
            raise UsageError("only Linux is supported.")
        with _signals_as_exceptions():
            return int(arguments.work(arguments))
    except UsageError as error:
        complain(error)
        return commands.WRONG_USAGE
    except KeyboardInterrupt as interruption:
        complain("interrupted.")
        return 128 + int(interruption.args[0] if interruption.args else signal.SIGINT)
